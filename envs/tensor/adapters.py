"""Adapters that give a tensor environment Gymnasium's single and vector interfaces."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, TimeLimit

from rl_toolkit.autodiff import trees
from rl_toolkit.autodiff.indexing import ensure
from rl_toolkit.autodiff.prepared import Execution, PreparedCall
from rl_toolkit.autodiff.stateful import Stateful
from rl_toolkit.autodiff.tensor import Tensor, full, where
from rl_toolkit.autodiff.variable import Variable
from rl_toolkit.envs.actions import action_codec, spaces_of
from rl_toolkit.envs.codecs.discrete import sizes_of
from rl_toolkit.envs.spaces import MASK_KEY
from rl_toolkit.envs.tensor.purity import require_pure
from rl_toolkit.envs.tensor.simulation import Simulation, StateLeaves, key_from, where_rows
from rl_toolkit.envs.tensor.validation import checked_mask, is_within
from rl_toolkit.envs.types import AnyEnv, Env, Info, Raw, TensorEnvLike, wrapper_stack
from rl_toolkit.errors import InputError, TraceError, short_repr
from rl_toolkit.program.ir import BOOL, FLOAT64, INT64, Array, Type
from rl_toolkit.settings import parse_number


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


_OWN = ("max_episode_steps", "observation_space", "action_space", "metadata", "spec")


class _Adapter:
    """Forwards reads and writes of the tensor environment's own attributes to it."""

    tensor_env: TensorEnvLike
    _running: CompiledSimulation | None = None

    def _stands_for(self, name: str) -> bool:
        own = name.startswith("_") or name in _OWN or hasattr(type(self), name)
        return not own and hasattr(vars(self).get("tensor_env"), name)

    def __getattr__(self, name: str) -> Any:
        if self._stands_for(name):
            return getattr(self.tensor_env, name)
        raise AttributeError(f"'{type(self).__name__}' object has no attribute '{name}'")

    def __setattr__(self, name: str, value: object) -> None:
        if self._stands_for(name):
            setattr(self.tensor_env, name, value)
        else:
            super().__setattr__(name, value)

    def _begun(self) -> CompiledSimulation:
        if self._running is None:
            raise gym.error.ResetNeeded("Call `reset` before `step`.")
        return self._running


def _as_batch(value: Raw) -> Array:
    return np.asarray(value)[None]


def _first(array: Array) -> Raw:
    return array[0].copy() if array.ndim > 1 else array[0]


class TensorEnvAdapter(_Adapter, gym.Env[Any, Any]):
    """A tensor environment as one Gymnasium environment, without a time limit."""

    def __init__(self, env: TensorEnvLike) -> None:
        spaces_of(env)
        self.tensor_env = env
        self.observation_space, self.action_space = env.observation_space, env.action_space

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Raw, Info]:
        super().reset(seed=seed)
        if self._running is None:
            self._running = CompiledSimulation(self.tensor_env, 1, None, autoreset=False)
        self._running.seed([key_from(self.np_random)])
        obs, info = self._running.reset(True, _first)
        return obs, info

    def step(self, action: Raw) -> tuple[Raw, float, bool, bool, Info]:
        obs, reward, terminated, _, info = self._begun().step(action, _as_batch, _first)
        return obs, float(reward), bool(terminated), False, info


class TensorVectorEnv(_Adapter, VectorEnv[Any, Any, Any]):
    """A tensor environment as a Gymnasium vector environment, with next-step autoreset."""

    def __init__(
        self, env: TensorEnvLike, n_envs: int, limit: int | None, spec: EnvSpec | None = None
    ) -> None:
        spaces_of(env)
        self.tensor_env, self.max_episode_steps, self.spec = env, limit, spec
        self.num_envs = parse_number("num_envs", n_envs, int, 1)
        self.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP, "render_modes": []}
        self.single_observation_space = env.observation_space
        self.single_action_space = env.action_space
        self.observation_space = batch_space(env.observation_space, n_envs)
        self.action_space = batch_space(env.action_space, n_envs)

    def reset(
        self, *, seed: int | Sequence[int] | None = None, options: Info | None = None
    ) -> tuple[Raw, Info]:
        """Reset. Sub-environment i starts as a single environment does with `seed + i`."""
        selected = (options or {}).get("reset_mask", True) if self._running else True
        if self._running is None:
            env, limit = self.tensor_env, self.max_episode_steps
            self._running = CompiledSimulation(env, self.num_envs, limit, autoreset=True)
        if seed is not None:
            seeds = seed if isinstance(seed, Sequence) else range(seed, seed + self.num_envs)
            super().reset(seed=seeds[0])
            self._running.seed([key_from(np.random.default_rng(x)) for x in seeds])
        elif selected is True:
            self._running.seed([key_from(self.np_random) for _ in range(self.num_envs)])
        obs, info = self._running.reset(selected, np.array)
        return obs, self._marked(info)

    def step(self, actions: Raw) -> tuple[Raw, Raw, Raw, Raw, Info]:
        obs, reward, terminated, truncated, info = self._begun().step(actions, np.asarray, np.array)
        return obs, reward, terminated, truncated, self._marked(info)

    def _marked(self, info: Info) -> Info:
        """Add the keys `_x`, by which Gymnasium marks the sub-environments that gave `x`."""
        inner = {key: self._marked(x) if isinstance(x, dict) else x for key, x in info.items()}
        return inner | {f"_{key}": np.ones(self.num_envs, bool) for key in info}


def _refuse_rendering(render_mode: object) -> None:
    if render_mode is not None:
        raise InputError(
            "A tensor environment cannot be rendered. Its agent can play in an ordinary one with "
            "the same spaces, such as CartPole-v1 for rl_toolkit/CartPole-v1."
        )


def _as_limit(steps: object) -> int | None:
    return None if steps in (None, -1) else parse_number("max_episode_steps", steps, int, 1)


def as_gymnasium(env: TensorEnvLike, limit: object = None, render_mode: object = None) -> Env:
    """Wrap a tensor environment, with its own time limit or `limit`, where -1 means none."""
    _refuse_rendering(render_mode)
    steps = _as_limit(env.max_episode_steps if limit is None else limit)
    return TensorEnvAdapter(env) if steps is None else TimeLimit(TensorEnvAdapter(env), steps)


class _BaseEntryPoint:
    """An entry point with the module and signature of the class that it creates."""

    def __init__(self, kind: Callable[..., TensorEnvLike]) -> None:
        self.kind, self.__module__ = kind, kind.__module__
        self.__signature__ = inspect.signature(kind)

    def __deepcopy__(self, memo: object) -> "_BaseEntryPoint":
        return self

    def _make(self, render_mode: str | None, kwargs: dict[str, Any]) -> TensorEnvLike:
        _refuse_rendering(render_mode)
        env, usual = self.kind(**kwargs), getattr(self.kind, "max_episode_steps", None)
        if usual not in (None, env.max_episode_steps):
            raise InputError(
                f"{type(env).__name__} sets `max_episode_steps` in its class, which Gymnasium has "
                "registered, and then to another value in `__init__`. Keep only one of the two."
            )
        return env


class EntryPoint(_BaseEntryPoint):
    def __call__(self, render_mode: str | None = None, **kwargs: Any) -> Env:
        env = self._make(render_mode, kwargs)
        # Gymnasium adds the class's limit, or the one that `make` is given in its place.
        return as_gymnasium(env, -1 if type(env).max_episode_steps else None)


class VectorEntryPoint(_BaseEntryPoint):
    def __call__(
        self,
        num_envs: int = 1,
        max_episode_steps: int | None = None,
        render_mode: str | None = None,
        **kwargs: Any,
    ) -> TensorVectorEnv:
        env = self._make(render_mode, kwargs)
        return TensorVectorEnv(env, num_envs, _as_limit(max_episode_steps or env.max_episode_steps))


class TensorTask(NamedTuple):
    env: TensorEnvLike
    limit: int | None


def tensor_task_of(env: AnyEnv) -> TensorTask | None:
    """Return the tensor environment behind `env` and its time limit, unless wrappers change it."""
    *wrappers, inner = wrapper_stack(env)
    if type(inner) is TensorVectorEnv and not wrappers:
        return TensorTask(inner.tensor_env, inner.max_episode_steps)
    plain = all(type(x) in (PassiveEnvChecker, OrderEnforcing, TimeLimit) for x in wrappers)
    if type(inner) is not TensorEnvAdapter or not plain:
        return None
    limits = (x._max_episode_steps for x in wrappers if isinstance(x, TimeLimit))  # noqa: SLF001
    return TensorTask(inner.tensor_env, min(limits, default=None))
