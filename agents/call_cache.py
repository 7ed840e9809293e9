"""Prepared calls for a user's own loop, which makes the same few calls again and again."""

import operator
import threading
from collections.abc import Hashable, Iterable
from weakref import WeakKeyDictionary

import numpy as np

from rl_toolkit.agents import inputs
from rl_toolkit.agents.actor import SingleActor
from rl_toolkit.agents.base import BaseAgent, mark_masked
from rl_toolkit.agents.update import UpdateTensors, policy_is_due, polyak_update, update_for_user
from rl_toolkit.autodiff import trees
from rl_toolkit.autodiff.context import context
from rl_toolkit.autodiff.prepared import PreparedCall, call
from rl_toolkit.autodiff.tensor import Tensor, as_weak_scalar
from rl_toolkit.program.ir import Array
from rl_toolkit.replay.batch import Batch
from rl_toolkit.settings import fields_of

# Every field of a batch that an update reads.
_batch_fields = operator.attrgetter(*(x for x in fields_of(Batch) if x not in ("index", "gamma")))
_Update = tuple[list[Hashable], PreparedCall]  # A batch's layout, and the call for it.


def _flatten_batch(batch: Batch) -> tuple[list[Hashable], list[Array]]:
    """Return a batch's shapes and dtypes, and its arrays.

    Both are empty if it holds other things.
    """
    layout: list[Hashable] = []
    arrays: list[Array] = []
    for field in _batch_fields(batch):
        if field is None:
            layout.append(None)
        elif type(field) is np.ndarray:
            layout += field.shape, field.dtype
            arrays.append(field)
        else:
            parts: list[Array] = []
            layout.append(trees.flatten(field, parts))
            if any(type(x) is not np.ndarray for x in parts):
                return [], []
            layout += [(x.shape, x.dtype) for x in parts]
            arrays += parts
    return layout, arrays


class CallCache(threading.local):
    """The prepared calls of one agent in one thread. They keep no other agent alive."""

    def __init__(self) -> None:
        self.actor: SingleActor | None = None
        # By whether the update trains a policy, and then by the target.
        self._updates = {x: WeakKeyDictionary[BaseAgent, _Update]() for x in (True, False)}
        self._syncs = WeakKeyDictionary[BaseAgent, tuple[bool, PreparedCall]]()

    def update(self, agent: BaseAgent, given: Batch, target: BaseAgent) -> Iterable[Tensor | Array]:
        """Update the agent. A batch laid out like the last valid one skips the Python checks."""
        plain = type(given) is Batch and not (context.trace or context.uncompiled)
        layout, arrays = _flatten_batch(given) if plain else ([], [])
        updates = self._updates[with_policy := policy_is_due(agent)]
        if (known := updates.get(target)) and known[0] == layout:
            if given.gamma is not None:
                inputs.require_discount(agent.config.gamma, given.gamma)
            return known[1].run(arrays)
        batch = inputs.batch(agent, given)
        result: UpdateTensors = call(update_for_user, agent, batch, target, with_policy)
        if batch.next_mask is not None:
            mark_masked(agent)
        _, checked = _flatten_batch(batch)
        if layout and list(map(id, arrays)) == list(map(id, checked)) and agent.config.jit:
            prepared = PreparedCall(update_for_user, agent, batch, target, with_policy)
            updates[target] = layout, prepared
        return result

    def sync(self, agent: BaseAgent, source: BaseAgent, tau: float) -> None:
        is_hard = tau == 1
        if context.trace or context.uncompiled or not agent.config.jit:
            call(polyak_update, agent, source, None if is_hard else tau)
            return
        known = self._syncs.get(source)
        if known is None or known[0] != is_hard:
            staged = None if is_hard else np.zeros(())
            known = self._syncs[source] = (
                is_hard,
                PreparedCall(_polyak_update, agent, source, staged),
            )
        known[1].run(() if is_hard else (tau,))


def _polyak_update(agent: BaseAgent, source: BaseAgent, tau: Tensor | None) -> None:
    polyak_update(agent, source, None if tau is None else as_weak_scalar(tau))
