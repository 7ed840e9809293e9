"""The policy: from observations to Q-values and actions, as tensor code.

Training, evaluation, opponents and exports all act through `select_actions`. In this module, `obs`
is a batch of observations as the list of leaves that `Space.split` returns, and `rnn_state` has one
row for each observation, or is None for a feedforward model.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from rl_toolkit.agents.base import BaseAgent, indexer_of, legal_actions
from rl_toolkit.agents.encoders import Encoded
from rl_toolkit.agents.heads import Prediction, head_of
from rl_toolkit.agents.recurrent import NEEDS_AN_ACTOR, is_recurrent, pack_state, unpack_state
from rl_toolkit.agents.unroll import step_model, with_last_action
from rl_toolkit.autodiff.indexing import ensure
from rl_toolkit.autodiff.tensor import Tensor, where
from rl_toolkit.autodiff.trees import Tree
from rl_toolkit.envs.codecs.base import ArrayOrTensor
from rl_toolkit.errors import DivergenceError, InputError
from rl_toolkit.nn.module import Mode, inference

NOT_FINITE = (
    "The network's output is not finite: the observation has NaN or inf, or training diverged."
)
# The extras of `select_actions`: the Q-values, and whether each action was exploratory.
Q_VALUES, EXPLORED = "q_values", "explored"


class PolicyOutput(NamedTuple):
    """What a policy returns for a batch of observations.

    Attributes:
        action: The encoded actions, shape (batch, *codec.shape).
        rnn_state: The recurrent state after these actions, or None.
        extras: Further values by name, each with a batch axis. Replay stores those that its schema
            has a column for.
    """

    action: ArrayOrTensor
    rnn_state: ArrayOrTensor | None
    extras: dict[str, ArrayOrTensor]


class Exploration(NamedTuple):
    """Actions that take the place of the greedy ones.

    Attributes:
        action: The encoded actions.
        applies: Booleans that broadcast to `action`, true where it is used.
        explored: Booleans of shape (batch,), true where the action counts as exploratory.
        noise: For an actor-critic, the noise on the continuous components that are not replaced.
    """

    action: ArrayOrTensor
    applies: ArrayOrTensor
    explored: ArrayOrTensor
    noise: ArrayOrTensor | None = None


def epsilon_greedy(
    random_action: ArrayOrTensor, uniform: ArrayOrTensor, epsilon: ArrayOrTensor
) -> Exploration:
    """Explore with `random_action` wherever `uniform` is below `epsilon`.

    `uniform` has one number in [0, 1) for each row, or for each component of a row. The caller
    draws it, because training, evaluation and `act` each have their own source of random numbers.
    """
    applies = uniform < epsilon
    explored = applies.reshape(len(applies), -1).any(1)
    applies = applies if applies.ndim == random_action.ndim else applies[:, None]
    return Exploration(random_action, applies, explored)


def _joined(agent: BaseAgent, obs: Sequence[Tensor]) -> Tree:
    return agent.spec.observations.join(obs) if agent.spec.observations else obs[0]


def forward(
    agent: BaseAgent, obs: Sequence[Tensor], rnn_state: Tensor | None, mode: Mode = Mode.EVAL
) -> tuple[Prediction, Tree]:
    """Run the network without gradients. Return its prediction and any new recurrent state."""
    model, head = agent.model, head_of(agent.config)
    states = []

    def recurrent_step(x: Encoded, *fractions: Tensor) -> Tensor:
        assert rnn_state is not None
        outputs, state = step_model(model, x, unpack_state(model, rnn_state), *fractions)
        states.append(state)
        return outputs

    if rnn_state is None and is_recurrent(model):
        raise InputError(NEEDS_AN_ACTOR)
    with inference(mode):
        x = agent.encoder(_joined(agent, obs))
        prediction = head.predict(model if rnn_state is None else recurrent_step, x)
    return prediction, states[0] if states else None


def next_rnn_state(agent: BaseAgent, state: Tree, action_index: Tensor) -> Tensor | None:
    """Pack the state that `forward` returned, together with the actions that were then taken."""
    return None if state is None else pack_state(with_last_action(agent.model, state, action_index))


def q_values(
    agent: BaseAgent, obs: Sequence[Tensor], rnn_state: Tensor | None = None, mode: Mode = Mode.EVAL
) -> Tensor:
    """Return Q-values of shape (batch, actions), in the environment's reward units."""
    return agent.units.denormalize(forward(agent, obs, rnn_state, mode)[0].q)


def distribution(agent: BaseAgent, obs: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Return the possible returns and their probabilities, each (batch, actions, width)."""
    values, probabilities = head_of(agent.config).distribution(forward(agent, obs, None)[0].outputs)
    return agent.units.denormalize(values), probabilities


@functools.singledispatch
def select_actions(
    agent: BaseAgent,
    obs: Sequence[Tensor],
    mask: Tensor | None,
    rnn_state: Tensor | None,
    exploration: Exploration | Tensor | None = None,
    mode: Mode = Mode.EVAL,
) -> PolicyOutput:
    """Choose the best legal action for each observation, except where `exploration` applies.

    A scalar `exploration` is an epsilon, for which the agent's own random stream draws.
    """
    prediction, state = forward(agent, obs, rnn_state, mode)
    q = agent.units.denormalize(prediction.q)
    ensure(q.isfinite(), DivergenceError, NOT_FINITE)
    actions = indexer_of(agent, q.shape[1])
    mask = legal_actions(agent, _joined(agent, obs), mask, len(q))
    index, extras = actions.argmax(q, mask), {Q_VALUES: q}
    if isinstance(exploration, Tensor):
        uniform = agent.stream.uniform((len(q), 1 + q.shape[1]))
        random_action = actions.argmax(uniform[:, 1:], mask)
        exploration = epsilon_greedy(random_action, uniform[:, 0], exploration)
    if exploration:
        index = where(exploration.applies, exploration.action, index)
        extras[EXPLORED] = exploration.explored
    return PolicyOutput(index, next_rnn_state(agent, state, index), extras)
