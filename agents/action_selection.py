"""From observations, masks and memories to values and actions, as tensor code.

Each function takes a batch of observations in parts, as `Space.split` gives them. `memory` has a
row for each, or is None for a model without one.
"""

from collections.abc import Sequence

from rl_toolkit.agents.actions import shuffled_by_chance
from rl_toolkit.agents.base import BaseAgent, indexer_of
from rl_toolkit.agents.branches import branches_of
from rl_toolkit.agents.encoders import Encoded
from rl_toolkit.agents.heads import Prediction, head_of
from rl_toolkit.agents.recurrent import NEEDS_AN_ACTOR, is_recurrent, pack_state, unpack_state
from rl_toolkit.agents.unroll import step_model, with_last_action
from rl_toolkit.autodiff.indexing import ensure
from rl_toolkit.autodiff.tensor import Tensor, where
from rl_toolkit.autodiff.trees import Tree
from rl_toolkit.errors import DivergenceError, InputError
from rl_toolkit.nn.module import Mode, inference

_NOT_FINITE = "A Q-value is not finite: the observation has NaN or inf, or the weights diverged."


def forward(
    agent: BaseAgent, parts: Sequence[Tensor], memory: Tensor | None, mode: Mode = Mode.EVAL
) -> tuple[Prediction, Tree]:
    """Also gives the model's new state, or None."""
    space, model, head = agent.spec.observations, agent.model, head_of(agent.config)
    states = []

    def one_step(x: Encoded, *fractions: Tensor) -> Tensor:
        assert memory is not None
        outputs, state = step_model(model, x, unpack_state(model, memory), *fractions)
        states.append(state)
        return outputs

    if memory is None and is_recurrent(model):
        raise InputError(NEEDS_AN_ACTOR)
    with inference(mode):
        x = agent.encoder(space.join(parts) if space else parts[0])
        prediction = head.predict(model if memory is None else one_step, x)
    return prediction, states[0] if states else None


def remember(agent: BaseAgent, state: Tree, numbers: Tensor) -> Tensor | None:
    """The memory after `think` has given that state, and these actions were taken."""
    return None if state is None else pack_state(with_last_action(agent.model, state, numbers))


def q_values(
    agent: BaseAgent, parts: Sequence[Tensor], mode: Mode = Mode.EVAL, memory: Tensor | None = None
) -> Tensor:
    return agent.units.denormalize(forward(agent, parts, memory, mode)[0].q)


def distribution(agent: BaseAgent, parts: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    prediction, _ = forward(agent, parts, None)
    values, probabilities = head_of(agent.config).distribution(prediction.outputs)
    return agent.units.denormalize(values), probabilities


def act(
    agent: BaseAgent,
    parts: Sequence[Tensor],
    mask: Tensor | None,
    memory: Tensor | None = None,
    forced: Tensor | None = None,
    mode: Mode = Mode.EVAL,
    epsilon: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The numbers of the best legal actions, and the memory after them.

    With probability `epsilon` they are random ones. Where `forced` is not negative, it holds.
    """
    prediction, state = forward(agent, parts, memory, mode)
    q = agent.units.denormalize(prediction.q)
    ensure(q.isfinite(), DivergenceError, _NOT_FINITE)
    if epsilon is not None:
        q = shuffled_by_chance(q, epsilon, agent.stream)
    numbers = branches_of(indexer_of(agent)).best(q, mask)
    if forced is not None:
        numbers = where(forced < 0, numbers, forced)
    return numbers, remember(agent, state, numbers)


def choose(
    agent: BaseAgent, parts: Sequence[Tensor], mask: Tensor | None, epsilon: Tensor | None = None
) -> Tensor:
    """`act` for an agent without memory."""
    return act(agent, parts, mask, epsilon=epsilon)[0]
