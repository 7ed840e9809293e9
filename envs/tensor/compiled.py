"""Steps a tensor environment on NumPy arrays, as Gymnasium's interfaces need."""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from rl_toolkit.autodiff import trees
from rl_toolkit.autodiff.indexing import ensure
from rl_toolkit.autodiff.prepared import Execution, PreparedCall
from rl_toolkit.autodiff.stateful import Stateful
from rl_toolkit.autodiff.tensor import Tensor, full, where
from rl_toolkit.autodiff.variable import Variable
from rl_toolkit.envs.actions import action_codec
from rl_toolkit.envs.codecs.discrete import sizes_of
from rl_toolkit.envs.spaces import MASK_KEY
from rl_toolkit.envs.tensor.purity import require_pure
from rl_toolkit.envs.tensor.simulation import Simulation, StateLeaves, where_rows
from rl_toolkit.envs.tensor.validation import checked_mask, is_within
from rl_toolkit.envs.types import Info, Raw, TensorEnvLike
from rl_toolkit.errors import InputError, TraceError, short_repr
from rl_toolkit.program.ir import BOOL, FLOAT64, INT64, Array, Type


class _ObsAndInfo(NamedTuple):
    obs: Raw
    info: Info


class _GymnasiumSteps(Stateful):
    def __init__(self, simulation: Simulation, autoreset: bool) -> None:
        self.simulation, self.autoreset, self.jit = simulation, autoreset, True
        self.ended = Variable(np.zeros(simulation.n_envs), BOOL)

    def __execution__(self) -> Execution:
        return Execution(self.jit)

    def obs_and_info(self, state: StateLeaves) -> _ObsAndInfo:
        simulation, space = self.simulation, self.simulation.spaces.observations
        (parts, mask), info = simulation.observe(state), simulation.info(state)
        if mask is not None and not space.mask_space:  # Gymnasium's `sample` takes masks as int8.
            info[MASK_KEY] = trees.map_leaves(lambda x: x.astype(np.int8), mask)
        typed = (x.astype(leaf.dtype) for x, (_, leaf) in zip(parts, space.leaves(), strict=True))
        return _ObsAndInfo(space.join(typed), info)

    def reset(self, selected: Tensor) -> _ObsAndInfo:
        self.simulation.restart(selected)
        self.ended.assign(self.ended & ~selected)
        return self.obs_and_info(self.simulation.state)

    def step(self, parts: list[Tensor]) -> tuple[Tensor, Tensor, Tensor, _ObsAndInfo]:
        """Step every sub-environment. One whose episode has ended spends the step on its reset."""
        simulation, space, valid = self.simulation, self.simulation.spaces.actions, ~self.ended
        for x, leaf in zip(parts, space.parts, strict=True):
            # As in Gymnasium, an environment clips continuous actions itself.
            if leaf.kind != "box":
                in_space = is_within(x, leaf.starts or (0,) * len(sizes_of(leaf)), sizes_of(leaf))
                ensure(in_space.all(1) | ~valid, InputError, f"An action is not in {space}.")
        if self.autoreset:
            simulation.restart(self.ended)
            _, mask = simulation.observe(simulation.state)
            actions = action_codec(space, None)
            legal = None if mask is None else checked_mask(mask, actions, ~valid)
            first_legal = actions.sample(full((len(valid), *actions.shape), 0, FLOAT64), legal)
            pairs = zip(parts, space.split(actions.decode(first_legal)), strict=True)
            parts = [where_rows(valid, x, spare.astype(x.dtype)) for x, spare in pairs]
        state, reward, terminated, truncated = simulation.outcome(space.join(parts), valid)
        simulation.enter(state, simulation.elapsed + 1, valid)
        terminated, truncated = terminated & valid, truncated & valid
        if self.autoreset:
            self.ended.assign(terminated | truncated)
        return where(valid, reward, 0), terminated, truncated, self.obs_and_info(simulation.state)


class CompiledSimulation:
    """Runs a simulation on arrays. Code that cannot be traced runs eagerly."""

    def __init__(self, env: TensorEnvLike, n_envs: int, limit: int | None, autoreset: bool) -> None:
        simulation = Simulation(env, n_envs, limit)
        self._envs = _GymnasiumSteps(simulation, autoreset)
        self._treedef = trees.flatten(self._envs.obs_and_info(simulation.state), [])
        require_pure(env)
        self._prepare()

    def _prepare(self) -> None:
        n_envs, leaves = self._envs.simulation.n_envs, self._envs.simulation.spaces.actions.parts
        self._types = [Type((n_envs, *x.shape), x.storage if x.low else INT64) for x in leaves]
        self._reset = PreparedCall(_GymnasiumSteps.reset, self._envs, np.ones(n_envs, bool))
        self._step = PreparedCall(
            _GymnasiumSteps.step, self._envs, [np.zeros(*x) for x in self._types]
        )

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | dict.fromkeys(("_reset", "_step"))

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self._prepare()

    def seed(self, keys: Sequence[int]) -> None:
        self._envs.simulation.seed(keys)

    def states(self) -> list[Raw]:
        """Return the state of each sub-environment, as arrays without the first axis."""
        simulation = self._envs.simulation
        state = trees.map_leaves(Tensor.numpy, simulation.whole(simulation.state))
        return [trees.map_leaves(itemgetter(i), state) for i in range(simulation.n_envs)]

    def reset(self, selected: Array | bool, pick: Callable[[Array], Raw]) -> _ObsAndInfo:
        """Reset the selected sub-environments. `pick` copies each result for the caller."""
        return self._obs_and_info(self._run(self._reset, [selected]), pick)

    def step(
        self, action: Raw, to_batch: Callable[[Raw], Array], pick: Callable[[Array], Raw]
    ) -> tuple[Raw, Raw, Raw, Raw, Info]:
        space = self._envs.simulation.spaces.actions
        parts = list(map(to_batch, space.split(action, "an action")))
        if not all(map(_fits, parts, self._types)):
            raise InputError(
                f"Expected an action in {space} for each sub-environment, not {short_repr(action)}."
            )
        reward, terminated, truncated, *rest = self._run(self._step, parts)
        obs, info = self._obs_and_info(rest, pick)
        return obs, pick(reward), pick(terminated), pick(truncated), info

    def _run(self, call: PreparedCall, values: Sequence[Array | bool]) -> Sequence[Array]:
        try:
            return call.run(values)
        except TraceError:
            self._envs.jit = False
            return call.run(values)

    def _obs_and_info(self, arrays: Sequence[Array], pick: Callable[[Array], Raw]) -> _ObsAndInfo:
        obs_and_info: _ObsAndInfo = trees.unflatten(self._treedef, map(pick, arrays))
        return obs_and_info


def _fits(values: Array, type_: Type) -> bool:
    needs_whole = type_.dtype.kind != "f" and values.dtype.kind not in "biu"
    return values.shape == type_.shape and not (needs_whole and (values % 1).any())
