"""`TensorEnv`."""

import inspect
from abc import ABC, abstractmethod
from typing import Any

import gymnasium as gym

from rl_toolkit.autodiff.random import RandomStream
from rl_toolkit.autodiff.tensor import Tensor
from rl_toolkit.autodiff.trees import Tree
from rl_toolkit.envs.tensor.adapters import EntryPoint, VectorEntryPoint
from rl_toolkit.errors import InputError


class TensorEnv(ABC):
    """An environment in tensor operations. Each method works on n lanes, along the first axis.

    The object holds only settings. All that changes is in the state, which is a tensor, or a tuple
    or dict of them, and keeps the shapes and dtypes that `start` gives it.
    """

    observation_space: gym.Space[Any]
    action_space: gym.Space[Any]
    max_episode_steps: int | None = None
    """Episodes are truncated after this many steps."""

    @abstractmethod
    def start(self, n: int, random: RandomStream) -> Tree:
        """The first state of `n` new episodes, drawn from the stream `random`."""

    @abstractmethod
    def step(self, state: Tree, action: Tensor, random: RandomStream) -> tuple[Tree, Any, Any]:
        """From `state` and `action`: the next state, and the reward and terminated, each (n,).

        All chance is drawn from `random`.
        """

    @abstractmethod
    def observe(self, state: Tree) -> Tree:
        """What the agent sees of `state`: (n, ...) in the form of `observation_space`."""

    def action_mask(self, state: Tree) -> Tree:
        """Which actions are legal in `state`, as booleans (n, actions). None allows all."""
        return None

    def info(self, state: Tree) -> dict[str, Tree]:
        """Tensors (n, ...) about `state`, for callbacks, `info_keys` and `select_by`."""
        return {}

    @classmethod
    def register(cls, id: str, *, reward_threshold: float | None = None, **kwargs: Any) -> None:
        """Let `gymnasium.make` and `make_vec` make it as `id`. `kwargs` go to the constructor.

        `reward_threshold` is the return at which it counts as solved.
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
