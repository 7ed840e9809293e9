"""Adapters that give a tensor environment Gymnasium's single and vector interfaces."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from gymnasium.wrappers import HumanRendering, OrderEnforcing, PassiveEnvChecker, TimeLimit

from rl_toolkit.envs.actions import spaces_of
from rl_toolkit.envs.tensor.compiled import CompiledSimulation
from rl_toolkit.envs.tensor.simulation import key_from
from rl_toolkit.envs.types import AnyEnv, Env, Info, Raw, TensorEnvLike, wrapper_stack
from rl_toolkit.errors import EnvError, InputError, short_repr
from rl_toolkit.program.ir import Array
from rl_toolkit.settings import parse_number

_FPS = 10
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
            raise gym.error.ResetNeeded("Call `reset` before `step` or `render`.")
        return self._running

    def _frames(self) -> tuple[Array, ...]:
        """Return an image of each sub-environment."""
        render = cast(Any, self.tensor_env).render
        return tuple(_checked_frame(render(state)) for state in self._begun().states())


def _checked_frame(given: Raw) -> Array:
    frame = np.asarray(given)
    if frame.dtype != np.uint8 or frame.ndim != 3 or frame.shape[2] != 3:
        raise EnvError(
            "`render` must return a uint8 array of shape (height, width, 3), not "
            f"{frame.dtype} of shape {frame.shape}."
        )
    return frame


def _as_batch(value: Raw) -> Array:
    return np.asarray(value)[None]


def _first(array: Array) -> Raw:
    return array[0].copy() if array.ndim > 1 else array[0]


class TensorEnvAdapter(_Adapter, gym.Env[Any, Any]):
    """A tensor environment as one Gymnasium environment, without a time limit."""

    def __init__(self, env: TensorEnvLike, render_mode: str | None = None) -> None:
        spaces_of(env)
        _check_render_mode(env, render_mode)
        self.tensor_env, self.render_mode, self.metadata = env, render_mode, _metadata_of(env)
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

    def render(self) -> Raw:
        return self._frames()[0] if self.render_mode else None


class TensorVectorEnv(_Adapter, VectorEnv[Any, Any, Any]):
    """A tensor environment as a Gymnasium vector environment, with next-step autoreset."""

    def __init__(
        self,
        env: TensorEnvLike,
        n_envs: int,
        limit: int | None,
        spec: EnvSpec | None = None,
        render_mode: str | None = None,
    ) -> None:
        spaces_of(env)
        _check_render_mode(env, render_mode)
        self.tensor_env, self.max_episode_steps, self.spec = env, limit, spec
        self.num_envs = parse_number("num_envs", n_envs, int, 1)
        self.metadata = _metadata_of(env) | {"autoreset_mode": AutoresetMode.NEXT_STEP}
        self.render_mode = render_mode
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

    def render(self) -> Raw:
        return self._frames() if self.render_mode else None

    def _marked(self, info: Info) -> Info:
        """Add the keys `_x`, by which Gymnasium marks the sub-environments that gave `x`."""
        inner = {key: self._marked(x) if isinstance(x, dict) else x for key, x in info.items()}
        return inner | {f"_{key}": np.ones(self.num_envs, bool) for key in info}


def _metadata_of(env: object) -> Info:
    """Return Gymnasium's metadata for a tensor environment, or for its class."""
    modes = ["rgb_array"] if hasattr(env, "render") else []
    return {"render_modes": modes, "render_fps": getattr(env, "render_fps", _FPS)}


def _check_render_mode(env: TensorEnvLike, render_mode: object) -> None:
    if render_mode is not None and not hasattr(env, "render"):
        raise InputError(
            f"{type(env).__name__} cannot be rendered, since it has no `render` method. Its agent "
            "can also play in an ordinary environment with the same spaces, such as CartPole-v1 "
            "for rl_toolkit/CartPole-v1."
        )
    if render_mode not in (None, "rgb_array"):
        raise InputError(
            f"A tensor environment renders in the mode 'rgb_array', not {short_repr(render_mode)}."
        )


def _as_limit(steps: object) -> int | None:
    return None if steps in (None, -1) else parse_number("max_episode_steps", steps, int, 1)


def as_gymnasium(env: TensorEnvLike, limit: object = None, render_mode: str | None = None) -> Env:
    """Wrap a tensor environment, with its own time limit or `limit`, where -1 means none."""
    if render_mode == "human":
        return HumanRendering(as_gymnasium(env, limit, "rgb_array"))
    steps = _as_limit(env.max_episode_steps if limit is None else limit)
    adapter = TensorEnvAdapter(env, render_mode)
    return adapter if steps is None else TimeLimit(adapter, steps)


class _BaseEntryPoint:
    """An entry point with the module and signature of the class that it creates."""

    def __init__(self, kind: Callable[..., TensorEnvLike]) -> None:
        self.kind, self.__module__ = kind, kind.__module__
        self.__signature__ = inspect.signature(kind)
        self.metadata = _metadata_of(kind)  # With it, `make` adds the modes that wrappers give.

    def __deepcopy__(self, memo: object) -> "_BaseEntryPoint":
        return self

    def _make(self, kwargs: dict[str, Any]) -> TensorEnvLike:
        env, usual = self.kind(**kwargs), getattr(self.kind, "max_episode_steps", None)
        if usual not in (None, env.max_episode_steps):
            raise InputError(
                f"{type(env).__name__} sets `max_episode_steps` in its class, which Gymnasium has "
                "registered, and then to another value in `__init__`. Keep only one of the two."
            )
        return env


class EntryPoint(_BaseEntryPoint):
    def __call__(self, render_mode: str | None = None, **kwargs: Any) -> Env:
        env = self._make(kwargs)
        # Gymnasium adds the class's limit, or the one that `make` is given in its place.
        return as_gymnasium(env, -1 if type(env).max_episode_steps else None, render_mode)


class VectorEntryPoint(_BaseEntryPoint):
    def __call__(
        self,
        num_envs: int = 1,
        max_episode_steps: int | None = None,
        render_mode: str | None = None,
        **kwargs: Any,
    ) -> TensorVectorEnv:
        env = self._make(kwargs)
        limit = _as_limit(max_episode_steps or env.max_episode_steps)
        return TensorVectorEnv(env, num_envs, limit, render_mode=render_mode)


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
