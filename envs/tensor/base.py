"""The base class of environments that are written in tensor operations."""

import inspect
from abc import ABC, abstractmethod
from typing import Any

import gymnasium as gym

from rl_toolkit.autodiff.random import RandomStream
from rl_toolkit.autodiff.trees import Tree
from rl_toolkit.envs.tensor.adapters import EntryPoint, VectorEntryPoint
from rl_toolkit.errors import InputError


class TensorEnv(ABC):
    """An environment in tensor operations, which simulates n sub-environments at once.

    The object holds only settings. Everything that changes is in the state: a tensor, or a tuple or
    dict of tensors, each with a first axis of length n and a fixed shape and dtype.

    To be rendered, it may also define `render(state)` and `render_fps`, which is 10 by default.
    That method is ordinary Python. It gets one sub-environment's state, as NumPy arrays without the
    first axis, and returns a uint8 image of shape (height, width, 3).

    Attributes:
        max_episode_steps: The number of steps after which episodes are truncated, or None.
    """

    observation_space: gym.Space[Any]
    action_space: gym.Space[Any]
    max_episode_steps: int | None = None

    @abstractmethod
    def start(self, n: int, random: RandomStream) -> Tree:
        """Return the first state of `n` new episodes, drawn from the stream `random`."""

    @abstractmethod
    def step(self, state: Tree, action: Tree, random: RandomStream) -> tuple[Tree, Any, Any]:
        """Take one step in every sub-environment.

        Args:
            state: The current state, in the form that `start` returns.
            action: The actions, shape (n, *action_space.shape), or a dict or tuple of such tensors.
                Discrete ones are int64.
            random: The stream that all chance must be drawn from.

        Returns:
            The next state, the rewards of shape (n,), and the terminated flags of shape (n,).
        """

    @abstractmethod
    def observe(self, state: Tree) -> Tree:
        """Return the observations of `state`, shape (n, ...), as in `observation_space`."""

    def action_mask(self, state: Tree) -> Tree:
        """Return the legal actions in `state` as booleans (n, actions), or None to allow all."""
        return None

    def info(self, state: Tree) -> dict[str, Tree]:
        """Return tensors (n, ...) that describe `state`, for callbacks, `info_keys` and
        `select_by`.
        """
        return {}

    @classmethod
    def register(cls, id: str, *, reward_threshold: float | None = None, **kwargs: Any) -> None:
        """Register the class with Gymnasium, for both `gymnasium.make` and `make_vec`.

        Args:
            id: The id to register, such as "Maze-v0".
            reward_threshold: The return at which the task counts as solved.
            kwargs: The arguments for the constructor.
        """
        if inspect.isabstract(cls):
            missing = "`, `".join(sorted(cls.__abstractmethods__))
            raise InputError(f"{cls.__name__} must define `{missing}`.")
        gym.register(
            id,
            entry_point=EntryPoint(cls),
            vector_entry_point=VectorEntryPoint(cls),
            max_episode_steps=kwargs.pop("max_episode_steps", cls.max_episode_steps),
            reward_threshold=reward_threshold,
            kwargs=kwargs,
        )
