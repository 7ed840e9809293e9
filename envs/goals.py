"""Environments with goals, in Gymnasium-Robotics' form: their rewards for any other goal.

Such an environment has the keys `achieved_goal` and `desired_goal` in its observations. It promises
that `compute_reward(obs["achieved_goal"], obs["desired_goal"], info)` is the reward of the step
that returned `obs` and `info`. It may have a `compute_terminated` with the same arguments.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import closing, suppress

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from rl_toolkit.autodiff.context import scope
from rl_toolkit.autodiff.stateful import Stateful
from rl_toolkit.autodiff.tensor import Tensor, tensor
from rl_toolkit.autodiff.variable import Variable
from rl_toolkit.envs.actions import spaces_of
from rl_toolkit.envs.inspection import preserving_statistics
from rl_toolkit.envs.spaces import ACHIEVED_GOAL, DESIRED_GOAL, Space
from rl_toolkit.envs.stepping import SingleStepper
from rl_toolkit.envs.tensor.adapters import tensor_task_of
from rl_toolkit.envs.tensor.simulation import Simulation
from rl_toolkit.envs.tensor.validation import checked_reward, checked_terminated
from rl_toolkit.envs.types import AnyEnv, Env, Info, Raw, TensorEnvLike, wrapper_stack
from rl_toolkit.envs.vectorize import SubEnv
from rl_toolkit.errors import EnvError, UnsupportedEnvError, short_repr
from rl_toolkit.program.ir import FLOAT32, FLOAT64, Array, Type

GoalFunction = Callable[[Raw, Raw, Info], Raw]
_REWARD_WRAPPERS = (
    gym.RewardWrapper,
    gym.wrappers.NormalizeReward,
    gym.vector.VectorRewardWrapper,
    gym.wrappers.vector.NormalizeReward,
)
_NO_COMPUTE_REWARD = "the environment has no method `compute_reward`"


class Goals(Stateful, ABC):
    """Computes the rewards and terminations that steps would have had with other goals.

    Attributes:
        is_compiled: Whether `outcomes` is tensor code.
        info_types: The type of each entry of `info` that must be stored with a step.
    """

    is_compiled: bool
    info_types: dict[str, Type]

    @abstractmethod
    def outcomes(
        self, achieved: Tensor, desired: Tensor, info: Mapping[str, Tensor]
    ) -> tuple[Tensor, Tensor | None]:
        """Return the rewards and `terminated`, which is None without a `compute_terminated`.

        The arguments have a row for each step. In `info`, NaN marks an entry that a step lacked.
        """


def goals_of(env: AnyEnv) -> Goals:
    """Return the environment's goal functions, or raise UnsupportedEnvError with the reason.

    If they read `info`, the environment is reset and stepped once, to see what that holds.
    """
    space = spaces_of(env).observations.goal_space
    if space is None:
        raise _unsupported(
            f"the observations must be a Dict whose `{ACHIEVED_GOAL}` and `{DESIRED_GOAL}` are "
            "arrays of one shape"
        )
    if task := tensor_task_of(env):
        return _TensorGoals(task.env)
    inner, outer = env.unwrapped, wrapper_stack(env)
    if isinstance(inner, AsyncVectorEnv):
        with closing(inner.env_fns[0]()) as local:
            return _GymnasiumGoals(local, outer, space)
    if isinstance(inner, SyncVectorEnv):
        return _GymnasiumGoals(inner.envs[0], outer, space)
    if isinstance(env, gym.Env):
        return _GymnasiumGoals(env, [], space)
    raise _unsupported("the sub-environments of a native vector environment cannot be asked")


def _unsupported(reason: str) -> UnsupportedEnvError:
    return UnsupportedEnvError(f"`her` cannot relabel goals: {reason}.")


class _WatchedInfo(dict[str, Raw]):
    """An `info` that tells `on_read` of each key that is asked for, whether it is there or not."""

    def __init__(self, values: Info, on_read: Callable[[str], None]) -> None:
        super().__init__(values)
        self._on_read = on_read

    def __getitem__(self, key: str) -> Raw:
        self._on_read(key)
        return super().__getitem__(key)

    def __contains__(self, key: Raw) -> bool:
        self._on_read(key)
        return super().__contains__(key)

    def get(self, key: str, default: Raw = None) -> Raw:
        self._on_read(key)
        return super().get(key, default)


class _TensorGoals(Goals):
    is_compiled = True

    def __init__(self, env: TensorEnvLike) -> None:
        if not hasattr(env, "compute_reward"):
            raise _unsupported(_NO_COMPUTE_REWARD)
        self._reward: GoalFunction = env.compute_reward
        self._terminated: GoalFunction | None = getattr(env, "compute_terminated", None)
        self.settings = tuple(x for x in vars(env).values() if isinstance(x, Variable | Stateful))
        simulation = Simulation(env, 1, None)
        entries = simulation.info(simulation.state).items()
        self.info_types = {k: Type(x.shape[1:], x.dtype) for k, x in entries if type(x) is Tensor}

    def outcomes(
        self, achieved: Tensor, desired: Tensor, info: Mapping[str, Tensor]
    ) -> tuple[Tensor, Tensor | None]:
        typed = {key: x.astype(self.info_types[key].dtype) for key, x in info.items()}
        with scope(default_device=achieved.device, grad_enabled=False):
            reward = checked_reward(self._reward(achieved, desired, typed), len(achieved), True)
            if self._terminated is None:
                return reward.astype(FLOAT32), None
            ended = checked_terminated(
                self._terminated(achieved, desired, typed), len(reward), True
            )
        return reward.astype(FLOAT32), ended


class _GymnasiumGoals(Goals):
    """Calls the environment's methods for one step at a time, or for a batch if they take one.

    Args:
        env: A single environment.
        outer: The wrappers of the vector environment that it is part of, if any.
        space: The space of a goal, as the agent sees it.
    """

    is_compiled = False
    _unlisted = frozenset({"_functions", "_batched"})

    def __init__(self, env: Env, outer: list[AnyEnv], space: Space) -> None:
        env = env.env if isinstance(env, SubEnv) else env
        owner = _owner_of_compute_reward([*outer, *wrapper_stack(env)], space)
        names = [x for x in ("compute_reward", "compute_terminated") if env.has_wrapper_attr(x)]
        self._functions = {name: env.get_wrapper_attr(name) for name in names}
        self._dtype = space.dtype
        examples = _example_goals(owner, space)
        self.info_types = self._info_to_store(env, *examples[:2, 0])
        self._batched = {
            x for x in names if not self.info_types and self._takes_batch(x, *examples)
        }

    def _info_to_store(self, env: Env, achieved: Raw, desired: Raw) -> dict[str, Type]:
        if not self._keys_read(achieved, desired, {}):
            return {}
        info = _first_info(env)
        asked = self._keys_read(achieved, desired, info)
        arrays = {
            k: np.asarray(x) for k, x in info.items() if isinstance(k, str) and _is_numeric(x)
        }
        if others := sorted(asked & (info.keys() - arrays.keys())):
            raise _unsupported(f"`info[{others[0]!r}]` is needed, and only numbers can be stored")
        kept = {k: Type(x.shape, x.dtype) for k, x in arrays.items() if k in asked or not x.ndim}
        return dict.fromkeys(sorted(asked), Type((), FLOAT64)) | kept

    def _keys_read(self, achieved: Raw, desired: Raw, info: Info) -> set[str]:
        """Return the keys of `info` that are read for a missed goal, or for a reached one."""
        keys: set[str] = set()
        for name, function in self._functions.items():
            for goal in desired, achieved:
                try:
                    function(achieved, goal, _WatchedInfo(info, keys.add))
                except Exception as error:
                    if keys <= info.keys():  # Otherwise a missing entry explains the error.
                        raise _unsupported(f"`{name}` raised {error!r} for one goal") from error
        return keys

    def _takes_batch(self, name: str, achieved: Array, desired: Array) -> bool:
        """Return whether a batch gives the same as its rows. The convention leaves that open."""
        function = self._functions[name]
        each = [function(a, d, {}) for a, d in zip(achieved, desired, strict=True)]
        with suppress(Exception):
            together = function(achieved, desired, {})
            return np.shape(together) == (len(each),) and np.allclose(together, np.ravel(each))
        return False

    def outcomes(
        self, achieved: Tensor, desired: Tensor, info: Mapping[str, Tensor]
    ) -> tuple[Tensor, Tensor | None]:
        goals = [x.numpy().astype(self._dtype, copy=False) for x in (achieved, desired)]
        infos = self._infos({key: x.numpy() for key, x in info.items()}, len(achieved))
        results = {}
        for name, function in self._functions.items():
            if name in self._batched:
                values = function(*goals, infos[0])
            else:
                values = list(map(function, *goals, infos))
            results[name] = np.asarray(values, np.float32).reshape(-1)
            if len(results[name]) != len(achieved) or not np.isfinite(results[name]).all():
                raise EnvError(
                    f"`{name}` must give one finite number for each goal, not {short_repr(values)}."
                )
        answers = {name: tensor(x, device=achieved.device) for name, x in results.items()}
        ended = answers.get("compute_terminated")
        return answers["compute_reward"], None if ended is None else ended != 0

    def _infos(self, columns: Mapping[str, Array], count: int) -> list[_WatchedInfo]:
        if not columns:
            return [_WatchedInfo({}, self._require_stored)] * count
        infos = [_WatchedInfo({}, self._require_stored) for _ in range(count)]
        for key, column in columns.items():
            rows = np.flatnonzero(~np.isnan(column).reshape(count, -1).all(1))
            # An entry that began as a whole number, as in `cost = 0`, may hold fractions later.
            values = column[rows].astype(self.info_types[key].dtype)
            values = values if (values == column[rows]).all() else column[rows]
            for row, value in zip(rows, values, strict=True):
                infos[row][key] = value
        return infos

    def _require_stored(self, key: str) -> None:
        if key not in self.info_types:
            raise EnvError(
                f"For a relabelled goal, the environment read `info[{key!r}]`, which was not "
                "stored. Read it for every goal, so that `her` knows of it from the start."
            )


def _owner_of_compute_reward(layers: list[AnyEnv], space: Space) -> AnyEnv:
    """Return the outermost layer with that method, unless the layers above it outdate it."""
    for layer in layers:
        if hasattr(layer, "compute_reward"):
            own = Space.of(layer.observation_space).goal_space
            if own is None or own.shape != space.shape:
                raise _unsupported("a wrapper changes the goals that `compute_reward` takes")
            return layer
        if isinstance(layer, _REWARD_WRAPPERS):
            raise _unsupported(
                f"{type(layer).__name__} changes the rewards that `compute_reward` gives. Use "
                "`reward_scale` or `reward_clip` in its place"
            )
    raise _unsupported(_NO_COMPUTE_REWARD)


def _example_goals(env: AnyEnv, space: Space) -> Array:
    """Return achieved and desired goals, shape (2, count, ...). Only the last pair is equal."""
    goals = copy.deepcopy(env.observation_space[DESIRED_GOAL])  # type: ignore[index]
    goals.seed(0)
    count = next(n for n in range(5, 100) if n not in space.shape)  # So no axis passes for it.
    pairs = np.array([[goals.sample() for _ in range(count)] for _ in range(2)], space.dtype)
    pairs[1, -1] = pairs[0, -1]
    return pairs


def _first_info(env: Env) -> Info:
    stepper = SingleStepper(env)
    with preserving_statistics(env):
        stepper.reset(0)
        actions, mask = stepper.actions, None if stepper.mask is None else stepper.mask[None]
        stepper.step(actions[actions.sample(np.full((1, *actions.shape), 0.5), mask)[0]])
    return stepper.info()


def _is_numeric(value: object) -> bool:
    is_array = isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf"
    return is_array or isinstance(value, int | float)
