"""What a model predicts for a batch's observations and the next ones, with a memory or without."""

import functools

from rl_toolkit.agents import memory, unrolling
from rl_toolkit.agents.actions import taken_action
from rl_toolkit.agents.encoding import Encoded
from rl_toolkit.agents.heads import Prediction, head_of
from rl_toolkit.agents.parts import AgentParts, actions_for
from rl_toolkit.autodiff.indexing import take_rows
from rl_toolkit.autodiff.random import RandomStream
from rl_toolkit.autodiff.tensor import Tensor
from rl_toolkit.autodiff.trees import Tree, map_leaves
from rl_toolkit.errors import InputError
from rl_toolkit.nn import Module
from rl_toolkit.nn.module import inference
from rl_toolkit.replay.batch import Batch, Steps

_NO_SEQUENCES = (
    "An agent with a memory learns from sequences, but this batch has single transitions. Make "
    "the buffer with `sequence_length=`."
)


class Foresight:
    """The agent encodes the observations, whichever model is then given them."""

    def __init__(self, agent: AgentParts, batch: Batch) -> None:
        self._agent, self._batch, self._head = agent, batch, head_of(agent.config)

    def now(self, model: Module, stream: RandomStream | None = None) -> Prediction:
        return self._head.predict(model, self._x, stream)

    def next(self, model: Module, stream: RandomStream | None = None) -> Prediction:
        return self._head.predict(model, self._x_next, stream)

    @functools.cached_property
    def _x(self) -> Encoded:
        x: Encoded = self._agent.encoder(self._batch.obs)
        return x

    @functools.cached_property
    def _x_next(self) -> Encoded:
        x: Encoded = self._agent.encoder(self._batch.next_obs)
        return x


class _WithMemory(Foresight):
    """Each model runs once along the sequences, and both its predictions are read from that.

    Kapturowski et al., "Recurrent experience replay in distributed reinforcement learning", 2019.
    """

    def __init__(self, agent: AgentParts, batch: Batch) -> None:
        super().__init__(agent, batch)
        if batch.history is None:
            raise InputError(_NO_SEQUENCES)
        self._history, self._runs = batch.history, dict[int, Prediction]()
        self._steps = self._read(self._history.steps)
        with inference():
            self._before = self._history.before and self._read(self._history.before)

    def now(self, model: Module, stream: RandomStream | None = None) -> Prediction:
        return self._at(self._history.place, model, stream)

    def next(self, model: Module, stream: RandomStream | None = None) -> Prediction:
        return self._at(self._history.next_place, model, stream)

    def _read(self, steps: Steps) -> tuple[Encoded, Tensor]:
        """The network's input with time and batch as one axis, and the actions' numbers."""
        obs, action = map_leaves(lambda x: x.reshape(-1, *x.shape[2:]), (steps.obs, steps.action))
        numbers = taken_action(action, actions_for(self._agent), (len(action), 2**62))
        return self._agent.encoder(obs), numbers.reshape(
            *steps.action.shape[:2], *numbers.shape[1:]
        )

    def _at(self, places: Tensor, model: Module, stream: RandomStream | None) -> Prediction:
        if id(model) not in self._runs:
            (x, numbers), state = self._steps, self._first_state(model)

            def network(x: Encoded, *fractions: Tensor) -> Tensor:
                return unrolling.unrolled(model, x, state, numbers, *fractions)

            self._runs[id(model)] = self._head.predict(network, x, stream)
        return map_leaves(lambda x: x if x is None else take_rows(x, places), self._runs[id(model)])

    def _first_state(self, model: Module) -> Tree:
        """The stored one, brought up to date by the steps before, which pass no gradient."""
        history, size = self._history, self._history.steps.action.shape[1]
        stored = history.memory
        state = (
            memory.initial_state(model, size) if stored is None else memory.recalled(model, stored)
        )
        if not (history.before and self._before):
            return state
        real, fractions = history.before.real, self._head.even_fractions(size, self._before[0])
        with inference():
            warm = unrolling.warmed(
                model, self._before[0], state, self._before[1], real, *fractions
            )
        return memory.chosen(real[-1], warm, state)


def foresight_of(agent: AgentParts, batch: Batch) -> Foresight:
    return (_WithMemory if memory.is_recurrent(agent.model) else Foresight)(agent, batch)
