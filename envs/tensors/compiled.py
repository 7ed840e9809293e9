"""A tensor environment's lanes, for callers that have arrays and take one step at a time."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from rl_toolkit.autodiff import trees
from rl_toolkit.autodiff.indexing import ensure
from rl_toolkit.autodiff.prepared import Execution, PreparedCall
from rl_toolkit.autodiff.stateful import Stateful
from rl_toolkit.autodiff.tensor import Tensor, where
from rl_toolkit.autodiff.variable import Variable
from rl_toolkit.envs.actions import actions_of, sizes_of
from rl_toolkit.envs.kinds import Info, Raw, TensorRules
from rl_toolkit.envs.spaces import MASK_KEY
from rl_toolkit.envs.tensors.conforming import harmless_actions, is_within
from rl_toolkit.envs.tensors.purity import require_pure
from rl_toolkit.envs.tensors.simulation import Simulation, State, by_lane
from rl_toolkit.errors import InputError, TraceError, short_repr
from rl_toolkit.program.ir import BOOL, INT64, Array


class Sight(NamedTuple):
    obs: Raw
    info: Info


class _Lanes(Stateful):
    def __init__(self, simulation: Simulation, autoreset: bool) -> None:
        self.simulation, self.autoreset, self.jit = simulation, autoreset, True
        self.ended = Variable(np.zeros(simulation.lanes), BOOL)

    def __execution__(self) -> Execution:
        return Execution(self.jit)

    def sight(self, state: State) -> Sight:
        simulation, space = self.simulation, self.simulation.spaces.observations
        (parts, mask), info = simulation.look(state), simulation.info(state)
        if mask is not None and not space.mask_space:  # Gymnasium's `sample` takes masks as int8.
            info[MASK_KEY] = trees.map_leaves(lambda x: x.astype(np.int8), mask)
        typed = (x.astype(leaf.dtype) for x, (_, leaf) in zip(parts, space.leaves(), strict=True))
        return Sight(space.join(typed), info)

    def reset(self, lanes: Tensor) -> Sight:
        self.simulation.restart(lanes)
        self.ended.assign(self.ended & ~lanes)
        return self.sight(self.simulation.state)

    def step(self, action: Tensor) -> tuple[Tensor, Tensor, Tensor, Sight]:
        """A lane that has ended spends the step on its reset."""
        simulation, space, real = self.simulation, self.simulation.spaces.actions, ~self.ended
        sizes = sizes_of(space)
        valid = is_within(action, space.starts or (0,) * len(sizes), sizes).all(1)
        ensure(valid | ~real, InputError, f"An action is not in {space}.")
        if self.autoreset:
            simulation.restart(self.ended)
            _, mask = simulation.look(simulation.state)
            action = by_lane(real, action, harmless_actions(mask, actions_of(space, None), ~real))
        state, reward, terminated, truncated = simulation.outcome(action, real)
        simulation.enter(state, simulation.elapsed + 1, real)
        terminated, truncated = terminated & real, truncated & real
        if self.autoreset:
            self.ended.assign(terminated | truncated)
        return where(real, reward, 0), terminated, truncated, self.sight(simulation.state)


class CompiledLanes:
    """Code that cannot be traced, such as an `if` on a tensor, runs eagerly."""

    def __init__(self, env: TensorRules, lanes: int, limit: int | None, autoreset: bool) -> None:
        simulation = Simulation(env, lanes, limit)
        self._lanes = _Lanes(simulation, autoreset)
        self._treedef = trees.flatten(self._lanes.sight(simulation.state), [])
        require_pure(env)
        self._shape = (lanes, *simulation.spaces.actions.shape)
        self._prepare()

    def _prepare(self) -> None:
        self._reset = PreparedCall(_Lanes.reset, self._lanes, np.ones(self._shape[0], bool))
        self._step = PreparedCall(_Lanes.step, self._lanes, np.zeros(self._shape, INT64))

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | dict.fromkeys(("_reset", "_step"))

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self._prepare()

    def seed(self, keys: Sequence[int]) -> None:
        self._lanes.simulation.seed(keys)

    def reset(self, lanes: Array | bool, pick: Callable[[Array], Raw]) -> Sight:
        """`pick` makes each array the caller's own."""
        return self._sight(self._run(self._reset, lanes), pick)

    def step(self, action: Array, pick: Callable[[Array], Raw]) -> tuple[Raw, Raw, Raw, Raw, Info]:
        if action.shape != self._shape or (action.dtype.kind not in "biu" and (action % 1).any()):
            space = self._lanes.simulation.spaces.actions
            raise InputError(
                f"Expected an action in {space} for each lane, not {short_repr(action)}."
            )
        reward, terminated, truncated, *rest = self._run(self._step, action)
        obs, info = self._sight(rest, pick)
        return obs, pick(reward), pick(terminated), pick(truncated), info

    def _run(self, call: PreparedCall, value: Array | bool) -> Sequence[Array]:
        try:
            return call.run((value,))
        except TraceError:
            self._lanes.jit = False
            return call.run((value,))

    def _sight(self, arrays: Sequence[Array], pick: Callable[[Array], Raw]) -> Sight:
        sight: Sight = trees.unflatten(self._treedef, map(pick, arrays))
        return sight
