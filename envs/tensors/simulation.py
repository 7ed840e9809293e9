"""Lanes of a tensor environment: their state, and checked tensor code that moves it on."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

import numpy as np

from rl_toolkit.autodiff import trees
from rl_toolkit.autodiff.context import scope
from rl_toolkit.autodiff.random import PerEnvStreams
from rl_toolkit.autodiff.stateful import Stateful
from rl_toolkit.autodiff.tensor import Tensor, where
from rl_toolkit.autodiff.trees import Tree
from rl_toolkit.autodiff.variable import Variable
from rl_toolkit.devices import CPU
from rl_toolkit.envs.actions import spaces_of
from rl_toolkit.envs.kinds import TensorRules
from rl_toolkit.envs.spaces import MASK_KEY
from rl_toolkit.envs.tensors import conforming
from rl_toolkit.errors import EnvError, short_repr
from rl_toolkit.program.ir import INT64

State = Sequence[Tensor]
"""The leaves of what the environment calls its state."""


class Outcome(NamedTuple):
    state: State
    reward: Tensor
    terminated: Tensor
    truncated: Tensor


def by_lane(chosen: Tensor, yes: Tensor, no: Tensor) -> Tensor:
    return where(chosen.reshape(len(chosen), *[1] * (yes.ndim - 1)), yes, no)


def key_from(generator: np.random.Generator) -> int:
    """The key of one lane's random numbers."""
    return int(generator.integers(2**63))


class Simulation(Stateful):
    def __init__(self, env: TensorRules, lanes: int, limit: int | None) -> None:
        self.spaces, self.lanes, self.limit = spaces_of(env), lanes, limit
        # As methods, so that a compiled call follows whatever attributes their code reads.
        self._start, self._step, self._observe = env.start, env.step, env.observe
        self._action_mask, self._info = env.action_mask, env.info
        self.settings = tuple(x for x in vars(env).values() if isinstance(x, Variable | Stateful))
        """The environment's own state, which is moved and saved with its lanes."""
        self.random, self._starts = PerEnvStreams(lanes), PerEnvStreams(lanes)
        self.elapsed = Variable(np.zeros(lanes), INT64)
        self.to(CPU)
        self._treedef, first = self._started()
        self.state = tuple(map(Variable, first))

    def _users_code(self) -> AbstractContextManager[None]:
        return scope(default_device=self.random.device, grad_enabled=False)

    def _whole(self, state: State) -> Tree:
        return trees.unflatten(self._treedef, (x.detach() for x in state))

    def _started(self) -> tuple[trees.TreeDef, list[Tensor]]:
        with self._users_code():
            return conforming.leaves("`start`", self._start(self.lanes, self._starts), self.lanes)

    def seed(self, keys: Sequence[int]) -> None:
        """Starts draw apart from steps, so that other lanes' resets leave an episode alone."""
        self.random.assign([*keys, 0])
        self._starts.assign([*keys, 2**62])

    def restart(self, lanes: Tensor | None = None) -> None:
        """Begin new episodes in those lanes, or in all."""
        state = conforming.state("`start`", *self._started(), self._treedef, self.state)
        self.enter(state, self.elapsed * 0, lanes)

    def enter(self, state: State, elapsed: Tensor, lanes: Tensor | None = None) -> None:
        for variable, new in zip([*self.state, self.elapsed], [*state, elapsed], strict=True):
            variable.assign(new if lanes is None else by_lane(lanes, new, variable))

    def outcome(self, action: Tensor, counted: Tensor | bool = True) -> Outcome:
        """Of a step from the present state, which stays. Only `counted` lanes are checked."""
        with self._users_code():
            result = self._step(self._whole(self.state), action.astype(INT64), self.random)
            if not (isinstance(result, tuple | list) and len(result) == 3):
                raise EnvError(
                    f"`step` must return (state, reward, terminated), but gave {short_repr(result)}. "
                    "Time limits come from `max_episode_steps`."
                )
            found = conforming.leaves("`step`", result[0], self.lanes)
            return Outcome(
                state=conforming.state("`step`", *found, self._treedef, self.state),
                reward=conforming.reward(result[1], self.lanes, counted),
                terminated=conforming.flags(result[2], self.lanes),
                truncated=self.elapsed + 1 >= (self.limit or 2**62),
            )

    def look(self, state: State, counted: Tensor | bool = True) -> tuple[list[Tensor], Tree]:
        """The parts of the observation, and any mask in the form that the environment gives it."""
        space = self.spaces.observations
        with self._users_code():
            parts = conforming.observation(
                space, self._observe(self._whole(state)), self.lanes, counted
            )
            if space.mask_space:
                return parts, space.join(parts)[MASK_KEY]
            return parts, self._placed("`action_mask`", self._action_mask(self._whole(state)))

    def info(self, state: State) -> dict[str, Tree]:
        with self._users_code():
            if not isinstance(info := self._info(self._whole(state)), dict):
                raise EnvError(f"`info` must give a dict of tensors, not {short_repr(info)}.")
            if MASK_KEY in info:
                raise EnvError(f"Give the mask from a method `{MASK_KEY}`, and not in `info`.")
            return dict(self._placed("`info`", info))

    def _placed(self, method: str, tree: Tree) -> Tree:
        if tree is None:
            return None
        treedef, leaves = conforming.leaves(method, tree, self.lanes)
        return trees.unflatten(treedef, iter(leaves))
