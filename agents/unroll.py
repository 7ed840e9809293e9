"""Runs a recurrent model for one step, or along sequences."""

import functools

from rl_toolkit.agents.base import BaseAgent, indexer_of
from rl_toolkit.agents.encoders import Encoded
from rl_toolkit.agents.heads import Prediction, head_of
from rl_toolkit.agents.networks import RecurrentQNetwork
from rl_toolkit.agents.recurrent import initial_state, is_recurrent, unpack_state, where_state
from rl_toolkit.autodiff import trees
from rl_toolkit.autodiff.indexing import take_rows
from rl_toolkit.autodiff.random import RandomStream
from rl_toolkit.autodiff.scan import scan
from rl_toolkit.autodiff.tensor import Tensor
from rl_toolkit.autodiff.trees import Tree, map_leaves
from rl_toolkit.errors import InputError, short_repr
from rl_toolkit.nn import Module
from rl_toolkit.nn.module import inference
from rl_toolkit.replay.batch import Batch, SequenceSteps


def step_model(model: Module, x: Encoded, state: Tree, *fractions: Tensor) -> tuple[Tensor, Tree]:
    """The outputs, and the new state in the form of the old."""
    result = model(x, state, *fractions)
    if not (isinstance(result, tuple | list) and len(result) == 2):
        raise InputError(
            f"A recurrent model must return (outputs, state), not {short_repr(result)}."
        )
    old: list[Tensor] = []
    treedef = trees.flatten(state, old)
    try:
        new = trees.pick(treedef, result[1]) if treedef else [result[1]]
    except (LookupError, TypeError, ValueError):
        new = trees.leaves_of(result[1])
    if [getattr(x, "shape", None) for x in new] != [x.shape for x in old]:
        shapes = [getattr(x, "shape", type(x).__name__) for x in trees.leaves_of(result[1])]
        raise InputError(
            f"The model's new state has shapes {shapes}, but `initial_state` gives "
            f"{[x.shape for x in old]}."
        )
    return result[0], trees.unflatten(
        treedef, (x.astype(y.dtype) for x, y in zip(new, old, strict=True))
    )


def with_last_action(model: Module, state: Tree, action_index: Tensor) -> Tree:
    """The built-in network remembers the action that was taken."""
    return (
        model.core.with_last_action(state, action_index)
        if isinstance(model, RecurrentQNetwork)
        else state
    )


def _by_time(x: Tree, length: int) -> Tree:
    return trees.map_leaves(lambda y: y.reshape(length, len(y) // length, *y.shape[1:]), x)


def unroll_model(
    model: Module, x: Encoded, state: Tree, action_index: Tensor, *fractions: Tensor
) -> Tensor:
    """The outputs along sequences, in which `action_index` (time, batch) are the actions taken.

    The rows of `x`, of any fractions and of the result go through the batch for each time in turn.
    """
    if isinstance(model, RecurrentQNetwork):
        return model.unroll(x, state, action_index, *fractions)

    def step(state: Tree, given: Tree) -> tuple[Tree, Tensor]:
        outputs, state = step_model(model, given[0], state, *given[1:])
        return state, outputs

    _, outputs = scan(step, state, _by_time((x, *fractions), len(action_index)))
    flat: Tensor = outputs.reshape(-1, *outputs.shape[2:])
    return flat


def burn_in_model(
    model: Module, x: Encoded, state: Tree, action_index: Tensor, valid: Tensor, *fractions: Tensor
) -> Tree:
    """The state after those steps of the sequences that are `valid`."""
    if isinstance(model, RecurrentQNetwork):
        return model.burn_in(x, state, action_index, valid)

    def step(state: Tree, given: Tree) -> tuple[Tree, None]:
        counts, x = given
        return where_state(counts, step_model(model, x, state, *fractions)[1], state), None

    return scan(step, state, (valid, _by_time(x, len(valid))))[0]


_NO_SEQUENCES = (
    "An agent with a memory learns from sequences, but this batch has single transitions. Make "
    "the buffer with `sequence_length=`."
)


class BatchForward:
    """The agent encodes the observations, whichever model is then given them."""

    def __init__(self, agent: BaseAgent, batch: Batch) -> None:
        self._agent, self._batch, self._head = agent, batch, head_of(agent.config)

    def current(self, model: Module, stream: RandomStream | None = None) -> Prediction:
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


class _RecurrentBatchForward(BatchForward):
    """Each model runs once along the sequences, and both its predictions are read from that.

    Kapturowski et al., "Recurrent experience replay in distributed reinforcement learning", 2019.
    """

    def __init__(self, agent: BaseAgent, batch: Batch) -> None:
        super().__init__(agent, batch)
        if batch.history is None:
            raise InputError(_NO_SEQUENCES)
        self._history, self._runs = batch.history, dict[int, Prediction]()
        self._steps = self._read(self._history.steps)
        with inference():
            self._before = self._history.burn_in and self._read(self._history.burn_in)

    def current(self, model: Module, stream: RandomStream | None = None) -> Prediction:
        return self._at(self._history.position, model, stream)

    def next(self, model: Module, stream: RandomStream | None = None) -> Prediction:
        history, steps = self._history, 1 if self._batch.steps is None else self._batch.steps
        return self._at(history.position + history.steps.action.shape[1] * steps, model, stream)

    def _read(self, steps: SequenceSteps) -> tuple[Encoded, Tensor]:
        """The network's input with time and batch as one axis, and the actions' numbers."""
        obs, action = map_leaves(lambda x: x.reshape(-1, *x.shape[2:]), (steps.obs, steps.action))
        action_index = indexer_of(self._agent).to_index(action)
        return self._agent.encoder(obs), action_index.reshape(
            *steps.action.shape[:2], *action_index.shape[1:]
        )

    def _at(self, places: Tensor, model: Module, stream: RandomStream | None) -> Prediction:
        if id(model) not in self._runs:
            (x, action_index), state = self._steps, self._first_state(model)

            def network(x: Encoded, *fractions: Tensor) -> Tensor:
                return unroll_model(model, x, state, action_index, *fractions)

            self._runs[id(model)] = self._head.predict(network, x, stream)
        return map_leaves(lambda x: x if x is None else take_rows(x, places), self._runs[id(model)])

    def _first_state(self, model: Module) -> Tree:
        """The stored one, brought up to date by the steps before, which pass no gradient."""
        history, size = self._history, self._history.steps.action.shape[1]
        stored = history.rnn_state
        state = initial_state(model, size) if stored is None else unpack_state(model, stored)
        if not (history.burn_in and self._before):
            return state
        valid, fractions = history.burn_in.valid, self._head.even_fractions(size, self._before[0])
        with inference():
            burn_in = burn_in_model(
                model, self._before[0], state, self._before[1], valid, *fractions
            )
        return where_state(valid[-1], burn_in, state)


def batch_forward(agent: BaseAgent, batch: Batch) -> BatchForward:
    return (_RecurrentBatchForward if is_recurrent(agent.model) else BatchForward)(agent, batch)
