"""Runs a recurrent model for one step, or along sequences."""

import functools

from rl_toolkit.agents.base import BaseAgent, indexer_of
from rl_toolkit.agents.encoders import Encoded
from rl_toolkit.agents.heads import Prediction, head_of
from rl_toolkit.agents.networks import RecurrentQNetwork
from rl_toolkit.agents.recurrent import initial_state, unpack_state, where_state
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
    """Run one step. Return the outputs, and the new state in the form of the old one."""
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
    typed = (x.astype(y.dtype) for x, y in zip(new, old, strict=True))
    return result[0], trees.unflatten(treedef, typed)


@functools.singledispatch
def with_last_action(model: Module, state: Tree, action_index: Tensor) -> Tree:
    """Store the action that was taken in the state, if the model is the built-in one."""
    if isinstance(model, RecurrentQNetwork):
        return state._replace(action=action_index.reshape(state.action.shape))
    return state


def _by_time(x: Tree, length: int) -> Tree:
    return trees.map_leaves(lambda y: y.reshape(length, len(y) // length, *y.shape[1:]), x)


@functools.singledispatch
def unroll_model(
    model: Module, x: Encoded, state: Tree, action_index: Tensor, *fractions: Tensor
) -> Tensor:
    """Return the outputs along sequences, whose actions `action_index` have shape (time, batch).

    The rows of `x`, of any fractions and of the result are in time-major order.
    """
    if isinstance(model, RecurrentQNetwork):
        return model.unroll(x, state, action_index, *fractions)

    def step(state: Tree, given: Tree) -> tuple[Tree, Tensor]:
        outputs, state = step_model(model, given[0], state, *given[1:])
        return state, outputs

    _, outputs = scan(step, state, _by_time((x, *fractions), len(action_index)))
    flat: Tensor = outputs.reshape(-1, *outputs.shape[2:])
    return flat


@functools.singledispatch
def burn_in_model(
    model: Module, x: Encoded, state: Tree, action_index: Tensor, valid: Tensor, *fractions: Tensor
) -> Tree:
    """Return the state after the `valid` steps of the sequences."""
    if isinstance(model, RecurrentQNetwork):
        return model.burn_in(x, state, action_index, valid)

    def step(state: Tree, given: Tree) -> tuple[Tree, None]:
        counts, x = given
        return where_state(counts, step_model(model, x, state, *fractions)[1], state), None

    return scan(step, state, (valid, _by_time(x, len(valid))))[0]


_NO_SEQUENCES = (
    "A recurrent agent learns from sequences, but this batch has single transitions. Make "
    "the buffer with `sequence_length=`."
)


class SequenceForward:
    """The `BatchForward` of a recurrent agent, with stored state and burn-in as in R2D2.

    Each model runs once along the sequences, and both its predictions are read from that run.
    """

    def __init__(self, agent: BaseAgent, batch: Batch) -> None:
        if batch.history is None:
            raise InputError(_NO_SEQUENCES)
        self._agent, self._head = agent, head_of(agent.config)
        self._history, self._runs = batch.history, dict[int, Prediction]()
        self._steps = self._read(self._history.steps)
        with inference():
            self._before = self._history.burn_in and self._read(self._history.burn_in)

    def current(self, model: Module, stream: RandomStream | None = None) -> Prediction:
        return self._at(self._history.position, model, stream)

    def next(self, model: Module, stream: RandomStream | None = None) -> Prediction:
        return self._at(self._history.next_position, model, stream)

    def _read(self, steps: SequenceSteps) -> tuple[Encoded, Tensor]:
        """Return the encoded observations, with time and batch merged, and the action indices."""
        obs, action = map_leaves(lambda x: x.reshape(-1, *x.shape[2:]), (steps.obs, steps.action))
        index = indexer_of(self._agent).encode(action)
        return self._agent.encoder(obs), index.reshape(*steps.valid.shape, *index.shape[1:])

    def _at(self, places: Tensor, model: Module, stream: RandomStream | None) -> Prediction:
        if id(model) not in self._runs:
            (x, action_index), state = self._steps, self._first_state(model)

            def network(x: Encoded, *fractions: Tensor) -> Tensor:
                return unroll_model(model, x, state, action_index, *fractions)

            self._runs[id(model)] = self._head.predict(network, x, stream)
        return map_leaves(lambda x: x if x is None else take_rows(x, places), self._runs[id(model)])

    def _first_state(self, model: Module) -> Tree:
        """Return the stored state, advanced through the burn-in steps without gradients."""
        history, size = self._history, self._history.steps.valid.shape[1]
        stored = history.rnn_state
        state = initial_state(model, size) if stored is None else unpack_state(model, stored)
        if not (history.burn_in and self._before):
            return state
        (x, action_index), valid = self._before, history.burn_in.valid
        fractions = self._head.even_fractions(size, x)
        with inference():
            advanced = burn_in_model(model, x, state, action_index, valid, *fractions)
        return where_state(valid[-1], advanced, state)
