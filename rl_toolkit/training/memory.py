"""Estimates the least memory that a run needs, to refuse one that cannot fit."""

from typing import cast

import numpy as np

from rl_toolkit import resources
from rl_toolkit.agents.actor_critic.policy import features_of, predictions
from rl_toolkit.agents.base import BaseAgent, codec_of
from rl_toolkit.agents.encoders import Encoded
from rl_toolkit.agents.heads import head_of
from rl_toolkit.agents.recurrent import initial_state, is_recurrent
from rl_toolkit.agents.unroll import step_model
from rl_toolkit.autodiff.functions import stack
from rl_toolkit.autodiff.prepared import as_tensors
from rl_toolkit.autodiff.stateful import variables_in
from rl_toolkit.autodiff.tape import bytes_saved
from rl_toolkit.autodiff.tensor import Tensor, full
from rl_toolkit.envs.codecs.continuous import ContinuousCodec
from rl_toolkit.envs.spaces import Space
from rl_toolkit.nn.module import differentiable_inference
from rl_toolkit.program.ir import FLOAT32
from rl_toolkit.recipes.config import TrainConfig

_SMALL = 2e8  # A batch is not measured if one copy of the weights for each row takes fewer bytes.


def require_run_memory(agent: BaseAgent, config: TrainConfig, replay_bytes: float) -> float:
    """Return the bytes that a run needs, or raise and name the setting to lower."""
    state = sum(x.size * x.dtype.itemsize for x in variables_in(agent).values())
    uses_replay = config.q_lambda is None
    # The agent, an update's new values, the target network and the best agent so far.
    copies = 2 + uses_replay + bool(config.eval_every)
    # The exploration agent with its target network, and the clone that acts.
    copies += 2 * config.explore + config.overlap
    has_sequences = is_recurrent(agent.model) and uses_replay
    length = config.sequence_length + config.n_steps if has_sequences else 1
    needs = {"buffer_size" if uses_replay else "train_freq": replay_bytes}
    needs["net_arch"] = copies * state
    needs["batch_size"] = _batch_bytes(agent, config.batch_size * length, state)
    largest = max(needs, key=needs.__getitem__)
    remedy = f"Lower `{largest}`, which accounts for {needs[largest] / 1e9:,.1f} GB."
    resources.require_memory(sum(needs.values()), "This run", remedy)
    return sum(needs.values())


def _batch_bytes(agent: BaseAgent, size: int, state: int) -> float:
    """Return the size of a batch, plus what its forward pass saves for the backward pass."""
    space = cast(Space, agent.spec.observations)
    rows = 2 * size * sum(np.asarray(leaf).nbytes for leaf in space.zeros())
    if agent.config.head in ("quantile", "implicit"):  # The loss pairs all quantiles and targets.
        rows += 4 * size * agent.config.n_quantiles**2
    if size * state < _SMALL:
        return rows

    def saved(n: int) -> int:
        with differentiable_inference():
            x = agent.encoder(space.join(as_tensors(space.zeros(n), agent.device)))
            return bytes_saved(_values(agent, x, n))

    return rows + size * (saved(3) - saved(2))


def _values(agent: BaseAgent, x: Encoded, n: int) -> Tensor:
    """Run the Q-networks on `n` rows, as an update does."""

    def first_step(x: Encoded, *fractions: Tensor) -> Tensor:
        return step_model(agent.model, x, initial_state(agent.model, n), *fractions)[0]

    if isinstance(actions := codec_of(agent), ContinuousCodec):
        action = full((n, actions.size + actions.n), 0, FLOAT32, agent.device)
        return stack([each.q for each in predictions(agent, features_of(agent.model, x), action)])
    network = first_step if is_recurrent(agent.model) else agent.model
    return head_of(agent.config).predict(network, x).q
