"""The least memory that a run needs, by the setting that it depends on."""

from typing import NamedTuple

import numpy as np

from rl_toolkit import resources
from rl_toolkit.agents.encoding import Encoded
from rl_toolkit.agents.heads import head_of
from rl_toolkit.agents.memory import initial_state, is_recurrent
from rl_toolkit.agents.parts import AgentParts
from rl_toolkit.agents.unrolling import stepped
from rl_toolkit.autodiff.prepared import as_tensors
from rl_toolkit.autodiff.stateful import variables_in
from rl_toolkit.autodiff.tape import bytes_saved
from rl_toolkit.autodiff.tensor import Tensor
from rl_toolkit.nn.module import differentiable_inference
from rl_toolkit.runs.config import TrainConfig

_SMALL = 2e8  # No batch is measured if one copy of the weights for each of its rows is below this.


class Footprint(NamedTuple):
    """In bytes."""

    replay: float
    network: float
    batch: float

    def require(self, config: TrainConfig) -> None:
        rows = "buffer_size" if config.q_lambda is None else "train_freq"
        parts = {rows: self.replay, "net_arch": self.network, "batch_size": self.batch}
        largest = max(parts, key=parts.__getitem__)
        remedy = f"Lower `{largest}`, which accounts for {parts[largest] / 1e9:,.1f} GB."
        resources.require_memory(sum(self), "This run", remedy)


def footprint(agent: AgentParts, config: TrainConfig, replay_bytes: float) -> Footprint:
    state = sum(x.size * x.dtype.itemsize for x in variables_in(agent).values())
    # The agent, an update's new values, and the clones that are the target and the best.
    copies = 2 + (config.q_lambda is None) + bool(config.eval_every)
    by_sequences = is_recurrent(agent.model) and config.q_lambda is None
    size = config.batch_size * (config.sequence_length + config.n_steps if by_sequences else 1)
    return Footprint(replay_bytes, copies * state, _batch_bytes(agent, size, state))


def _batch_bytes(agent: AgentParts, size: int, state: int) -> float:
    """The rows, and what a forward pass saves of them for the backward one."""
    space = agent.spec.observations
    assert space
    rows = 2 * size * sum(np.asarray(part).nbytes for part in space.zeros())
    if size * state < _SMALL:
        return rows

    def saved(n: int) -> int:
        def first_step(x: Encoded, *fractions: Tensor) -> Tensor:
            return stepped(agent.model, x, initial_state(agent.model, n), *fractions)[0]

        network = first_step if is_recurrent(agent.model) else agent.model
        with differentiable_inference():
            x = agent.encoder(space.join(as_tensors(space.zeros(n), agent.device)))
            return bytes_saved(head_of(agent.config).predict(network, x).q)

    return rows + size * (saved(3) - saved(2))
