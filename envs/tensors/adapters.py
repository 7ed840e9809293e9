"""A tensor environment as an ordinary Gymnasium environment, and as a vector of them."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, TimeLimit

from rl_toolkit.envs.actions import spaces_of
from rl_toolkit.envs.kinds import Env, Info, Raw, SomeEnv, TensorRules, layers
from rl_toolkit.envs.tensors.compiled import CompiledLanes
from rl_toolkit.envs.tensors.simulation import key_from
from rl_toolkit.errors import InputError
from rl_toolkit.program.ir import Array
from rl_toolkit.settings import parse_number

_OWN = ("max_episode_steps", "observation_space", "action_space", "metadata", "spec")


class _Adapter:
    """The tensor environment's settings can be read and set through this."""

    tensor_env: TensorRules
    _running: CompiledLanes | None = None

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

    def _begun(self) -> CompiledLanes:
        if self._running is None:
            raise gym.error.ResetNeeded("Call `reset` before `step`.")
        return self._running


def _first(array: Array) -> Raw:
    return array[0].copy() if array.ndim > 1 else array[0]


class TensorSingle(_Adapter, gym.Env[Any, Any]):
    """It has no time limit of its own."""

    def __init__(self, env: TensorRules) -> None:
        spaces_of(env)
        self.tensor_env = env
        self.observation_space, self.action_space = env.observation_space, env.action_space

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Raw, Info]:
        super().reset(seed=seed)
        self._running = self._running or CompiledLanes(self.tensor_env, 1, None, autoreset=False)
        self._running.seed([key_from(self.np_random)])
        obs, info = self._running.reset(True, _first)
        return obs, info

    def step(self, action: Raw) -> tuple[Raw, float, bool, bool, Info]:
        obs, reward, terminated, _, info = self._begun().step(np.asarray(action)[None], _first)
        return obs, float(reward), bool(terminated), False, info


class TensorVector(_Adapter, VectorEnv[Any, Any, Any]):
    """As in Gymnasium's own, the step after an episode's end resets that lane."""

    def __init__(
        self, env: TensorRules, lanes: int, limit: int | None, spec: EnvSpec | None = None
    ) -> None:
        spaces_of(env)
        self.tensor_env, self.max_episode_steps, self.spec = env, limit, spec
        self.num_envs = parse_number("num_envs", lanes, int, 1)
        self.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP, "render_modes": []}
        self.single_observation_space = env.observation_space
        self.single_action_space = env.action_space
        self.observation_space = batch_space(env.observation_space, lanes)
        self.action_space = batch_space(env.action_space, lanes)

    def reset(
        self, *, seed: int | Sequence[int] | None = None, options: Info | None = None
    ) -> tuple[Raw, Info]:
        """With a number as the seed, lane i begins as one environment does with `seed + i`."""
        lanes = (options or {}).get("reset_mask", True) if self._running else True
        if self._running is None:
            limit = self.max_episode_steps
            self._running = CompiledLanes(self.tensor_env, self.num_envs, limit, autoreset=True)
        if seed is not None:
            seeds = seed if isinstance(seed, Sequence) else range(seed, seed + self.num_envs)
            super().reset(seed=seeds[0])
            self._running.seed([key_from(np.random.default_rng(x)) for x in seeds])
        elif lanes is True:
            self._running.seed([key_from(self.np_random) for _ in range(self.num_envs)])
        obs, info = self._running.reset(lanes, np.array)
        return obs, self._marked(info)

    def step(self, actions: Raw) -> tuple[Raw, Raw, Raw, Raw, Info]:
        obs, reward, terminated, truncated, info = self._begun().step(np.asarray(actions), np.array)
        return obs, reward, terminated, truncated, self._marked(info)

    def _marked(self, info: Info) -> Info:
        """A key `_x` says which lanes gave `x`."""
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


def as_gymnasium(env: TensorRules, limit: object = None, render_mode: object = None) -> Env:
    """With its own time limit, unless there is another. -1 is none."""
    _refuse_rendering(render_mode)
    steps = _as_limit(env.max_episode_steps if limit is None else limit)
    return TensorSingle(env) if steps is None else TimeLimit(TensorSingle(env), steps)


class _Maker:
    """To the registry, it looks like the class that it makes."""

    def __init__(self, kind: Callable[..., TensorRules]) -> None:
        self.kind, self.__module__, self.__signature__ = (
            kind,
            kind.__module__,
            inspect.signature(kind),
        )

    def __deepcopy__(self, memo: object) -> "_Maker":
        return self

    def _make(self, render_mode: str | None, kwargs: dict[str, Any]) -> TensorRules:
        _refuse_rendering(render_mode)
        env, usual = self.kind(**kwargs), getattr(self.kind, "max_episode_steps", None)
        if usual not in (None, env.max_episode_steps):
            raise InputError(
                f"{type(env).__name__} sets `max_episode_steps` in its class, which Gymnasium has "
                "registered, and then to another value in `__init__`. Keep only one of the two."
            )
        return env


class EntryPoint(_Maker):
    def __call__(self, render_mode: str | None = None, **kwargs: Any) -> Env:
        env = self._make(render_mode, kwargs)
        # Gymnasium adds the class's limit, or the one that `make` is given in its place.
        return as_gymnasium(env, -1 if type(env).max_episode_steps else None)


class VectorEntryPoint(_Maker):
    def __call__(
        self,
        num_envs: int = 1,
        max_episode_steps: int | None = None,
        render_mode: str | None = None,
        **kwargs: Any,
    ) -> TensorVector:
        env = self._make(render_mode, kwargs)
        return TensorVector(env, num_envs, _as_limit(max_episode_steps or env.max_episode_steps))


class Rules(NamedTuple):
    env: TensorRules
    limit: int | None


def tensor_rules(env: SomeEnv) -> Rules | None:
    """Those that `env` follows, if it is a tensor environment in no wrapper that changes it."""
    *wrappers, inner = layers(env)
    if type(inner) is TensorVector and not wrappers:
        return Rules(inner.tensor_env, inner.max_episode_steps)
    plain = all(type(x) in (PassiveEnvChecker, OrderEnforcing, TimeLimit) for x in wrappers)
    if type(inner) is not TensorSingle or not plain:
        return None
    limits = (x._max_episode_steps for x in wrappers if isinstance(x, TimeLimit))  # noqa: SLF001
    return Rules(inner.tensor_env, min(limits, default=None))
