"""The state of a tensor environment's sub-environments, and checked code that advances it."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

import numpy as np

from rl_toolkit.autodiff import trees
from rl_toolkit.autodiff.context import scope
from rl_toolkit.autodiff.random import PerEnvStreams
from rl_toolkit.autodiff.stateful import Stateful
from rl_toolkit.autodiff.tensor import Tensor, host_array, where
from rl_toolkit.autodiff.trees import Tree
from rl_toolkit.autodiff.variable import Variable
from rl_toolkit.devices import CPU
from rl_toolkit.envs.actions import spaces_of
from rl_toolkit.envs.spaces import MASK_KEY
from rl_toolkit.envs.tensor.validation import (
    checked_leaves,
    checked_observation,
    checked_reward,
    checked_state,
    checked_terminated,
)
from rl_toolkit.envs.types import TensorEnvLike
from rl_toolkit.errors import EnvError, short_repr
from rl_toolkit.program.ir import INT64

StateLeaves = Sequence[Tensor]  # The tensors of an environment's state, flattened.


class TensorStepResult(NamedTuple):
    state: StateLeaves
    reward: Tensor
    terminated: Tensor
    truncated: Tensor


def where_rows(chosen: Tensor, yes: Tensor, no: Tensor) -> Tensor:
    return where(chosen.reshape(len(chosen), *[1] * (yes.ndim - 1)), yes, no)


def key_from(generator: np.random.Generator) -> int:
    """Draw the key of one sub-environment's random stream."""
    return int(generator.integers(2**63))


class Simulation(Stateful):
    """Holds the state of `n_envs` sub-environments.

    `settings` are the environment's own variables.
    """

    def __init__(self, env: TensorEnvLike, n_envs: int, limit: int | None) -> None:
        self.spaces, self.n_envs, self.limit = spaces_of(env), n_envs, limit
        # As methods, so that a compiled call follows whatever attributes their code reads.
        self._start, self._step, self._observe = env.start, env.step, env.observe
        self._action_mask, self._info = env.action_mask, env.info
        self.settings = tuple(x for x in vars(env).values() if isinstance(x, Variable | Stateful))
        self.random, self._starts = PerEnvStreams(n_envs), PerEnvStreams(n_envs)
        self.elapsed = Variable(np.zeros(n_envs), INT64)
        self.to(CPU)
        self._treedef, first = self._started()
        self.state = tuple(map(Variable, first))

    def _users_code(self) -> AbstractContextManager[None]:
        return scope(default_device=self.random.device, grad_enabled=False)

    def whole(self, state: StateLeaves) -> Tree:
        return trees.unflatten(self._treedef, (x.detach() for x in state))

    def _started(self) -> tuple[trees.TreeDef, list[Tensor]]:
        with self._users_code():
            return checked_leaves("`start`", self._start(self.n_envs, self._starts), self.n_envs)

    def seed(self, keys: Sequence[int]) -> None:
        """Seed the streams. Resets have their own, so that they do not disturb running episodes."""
        self.random.assign([*keys, 0])
        self._starts.assign([*keys, 2**62])

    def restart(self, selected: Tensor | None = None) -> None:
        """Start new episodes in the selected sub-environments, or by default in all."""
        state = checked_state("`start`", *self._started(), self._treedef, self.state)
        self.enter(state, self.elapsed * 0, selected)

    def enter(self, state: StateLeaves, elapsed: Tensor, selected: Tensor | None = None) -> None:
        for variable, new in zip([*self.state, self.elapsed], [*state, elapsed], strict=True):
            variable.assign(new if selected is None else where_rows(selected, new, variable))

    def outcome(self, action: Tree, checked: Tensor | bool = True) -> TensorStepResult:
        """Return the result of a step without applying it. Only `checked` rows are validated."""
        action = trees.map_leaves(lambda x: x if x.dtype.kind == "f" else x.astype(INT64), action)
        with self._users_code():
            result = self._step(self.whole(self.state), action, self.random)
            if not (isinstance(result, tuple | list) and len(result) == 3):
                raise EnvError(
                    "`step` must return (state, reward, terminated), but gave "
                    f"{short_repr(result)}. Time limits come from `max_episode_steps`."
                )
            found = checked_leaves("`step`", result[0], self.n_envs)
            return TensorStepResult(
                state=checked_state("`step`", *found, self._treedef, self.state),
                reward=checked_reward(result[1], self.n_envs, checked),
                terminated=checked_terminated(result[2], self.n_envs, checked),
                truncated=self.elapsed + 1 >= (self.limit or 2**62),
            )

    def observe(
        self, state: StateLeaves, checked: Tensor | bool = True
    ) -> tuple[list[Tensor], Tree]:
        """Return the observation's tensors, and the mask in the environment's own form."""
        space = self.spaces.observations
        with self._users_code():
            parts = checked_observation(
                space, self._observe(self.whole(state)), self.n_envs, checked
            )
            if space.mask_space:
                return parts, space.join(parts)[MASK_KEY]
            return parts, self._placed("`action_mask`", self._action_mask(self.whole(state)))

    def info(self, state: StateLeaves) -> dict[str, Tree]:
        with self._users_code():
            if not isinstance(info := self._info(self.whole(state)), dict):
                raise EnvError(f"`info` must give a dict of tensors, not {short_repr(info)}.")
            if MASK_KEY in info:
                raise EnvError(f"Give the mask from a method `{MASK_KEY}`, and not in `info`.")
            return dict(self._placed("`info`", info))

    def _placed(self, method: str, tree: Tree) -> Tree:
        if tree is None:
            return None
        treedef, leaves = checked_leaves(method, tree, self.n_envs)
        return trees.unflatten(treedef, iter(leaves))


def rows_of(tree: Tree, rows: range) -> list[Tree]:
    """Return a tree of copied arrays for each of the given rows of a tree of tensors."""
    leaves: list[Tensor] = []
    treedef = trees.flatten(tree, leaves)
    columns = [host_array(x)[: rows.stop].copy() for x in leaves]
    return [trees.unflatten(treedef, (x[row] for x in columns)) for row in rows]
