"""Independent Q-learning in a team: each player's transition is a row of the usual loss."""

from dataclasses import replace
from typing import Any, Protocol

from rl_toolkit.agents.heads import Prediction
from rl_toolkit.agents.rows import fold, for_each_row
from rl_toolkit.autodiff.random import RandomStream
from rl_toolkit.autodiff.tensor import Tensor, full
from rl_toolkit.envs.codecs.discrete import BranchedIndexer
from rl_toolkit.nn import Module
from rl_toolkit.replay.batch import Batch


class Forward(Protocol):
    """Runs a model on a batch's observations, or on its next ones."""

    def current(self, model: Module, stream: RandomStream | None = None) -> Prediction: ...

    def next(self, model: Module, stream: RandomStream | None = None) -> Prediction: ...


class PlayerForward:
    """Cuts a team's predictions into one row for each player."""

    def __init__(self, forward: Forward, actions: BranchedIndexer) -> None:
        self._forward, self._actions = forward, actions

    def current(self, model: Module, stream: RandomStream | None = None) -> Prediction:
        return self._by_player(self._forward.current(model, stream))

    def next(self, model: Module, stream: RandomStream | None = None) -> Prediction:
        return self._by_player(self._forward.next(model, stream))

    def _by_player(self, team: Prediction) -> Prediction:
        outputs, q = (fold(self._actions.by_branch(x)) for x in (team.outputs, team.q))
        players, fractions = len(self._actions.sizes), team.fractions
        return Prediction(
            outputs, q, None if fractions is None else for_each_row(fractions, players)
        )


def player_batch(batch: Batch, actions: BranchedIndexer) -> Batch:
    """Return a team's batch with a row for each player, except in its observations.

    A field of shape (batch, players) has each player's own value, and the others are shared.
    """
    size, players = len(batch.reward), len(actions.sizes)

    def each(x: Tensor | None) -> Tensor | None:
        return x if x is None else fold(x) if x.ndim > 1 else for_each_row(x, players)

    columns = full((size, actions.n), 0, "float32", batch.reward.device)
    mask, next_mask = (actions.split_branches(columns, x)[1] for x in (batch.mask, batch.next_mask))
    names = "reward", "terminated", "steps", "weight", "caution"
    fields: dict[str, Any] = {name: each(getattr(batch, name)) for name in names}
    action = actions.index_in_branch(actions.encode(batch.action))
    return replace(batch, action=action, mask=mask, next_mask=next_mask, **fields)
