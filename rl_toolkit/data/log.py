"""`Log`: checked episodes, end to end. One of T steps passes through T + 1 states."""

from __future__ import annotations

import functools
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rl_toolkit.data.legend import Legend
from rl_toolkit.envs.spaces import Space, Spaces
from rl_toolkit.program.ir import Array
from rl_toolkit.storage import archive
from rl_toolkit.storage.archive import Document


class Frames(NamedTuple):
    """One array of every state. If each is the last with one frame shifted in, that is kept."""

    values: Array
    stack: int

    @staticmethod
    def of(states: Array, lengths: Array) -> Frames:
        firsts = np.cumsum(lengths + 1) - lengths - 1
        if states.ndim < 3 or states.shape[1] < 2:
            return Frames(states, 1)
        slides = np.ones(len(states), bool)
        for i in range(1, states.shape[1]):
            slides[1:] &= (states[1:, i - 1] == states[:-1, i]).reshape(len(states) - 1, -1).all(1)
        slides[firsts] = True
        if not slides.all():
            return Frames(states, 1)
        new = np.zeros(states.shape[:2], bool)
        new[firsts] = new[:, -1] = True
        return Frames(states[new], states.shape[1])


@dataclass(frozen=True, eq=False, kw_only=True)
class Log:
    spaces: Spaces
    legend: Legend | None = None
    frames: tuple[Frames, ...]
    """For each leaf of the observations."""
    masks: Array | None
    """For each state, over `actions_of(spaces.actions, None)`."""
    action: Array
    reward: Array
    lengths: Array
    """This and the rest have a value for each episode."""
    terminated: Array
    unfollowed: Array
    """The reward of a table's last row, where that is no step since nothing followed it."""
    file: str | None = None
    """What it was loaded from."""

    def __len__(self) -> int:
        return len(self.reward)

    @functools.cached_property
    def lasts(self) -> Array:
        """Each episode's last step."""
        return np.asarray(np.cumsum(self.lengths) - 1)

    @property
    def firsts(self) -> Array:
        return np.asarray(self.lasts - self.lengths + 1)

    @functools.cached_property
    def before(self) -> Array:
        """The state in which each step was taken. It led to the next one."""
        episodes = np.repeat(np.arange(len(self.lengths)), self.lengths)
        return np.asarray(np.arange(len(self)) + episodes)

    @functools.cached_property
    def episode_of_state(self) -> Array:
        return np.repeat(np.arange(len(self.lengths)), self.lengths + 1)

    def at_ends(self, each: Array) -> Array:
        """From a truth for each episode to one for each step."""
        steps = np.zeros(len(self), bool)
        steps[self.lasts] = each
        return steps

    def frame_numbers(self, stack: int, states: Array) -> Array:
        first = states + (stack - 1) * self.episode_of_state[states]
        return np.asarray(first[:, None] + np.arange(stack))

    def parts(self, states: Array) -> list[Array]:
        """The observations of these states, leaf by leaf."""
        leaves = self.spaces.observations.leaves()
        return [
            values[self.frame_numbers(stack, states)].reshape(len(states), *leaf.shape)
            for (values, stack), (_, leaf) in zip(self.frames, leaves, strict=True)
        ]

    @functools.cached_property
    def digest(self) -> str:
        return archive.digest(self.to_document())

    def to_document(self) -> Document:
        # Names and labels are the user's, so they go as text.
        described = [[x.to_json() for x in self.spaces], self.legend and self.legend.to_json()]
        arrays = {name: getattr(self, name) for name in _ARRAYS}
        return arrays | {"described": json.dumps(described), "frames": self.frames}

    @staticmethod
    def from_document(saved: Document) -> Log:
        spaces, legend = json.loads(saved["described"])
        log = Log(
            spaces=Spaces(*map(Space.from_json, spaces)),
            legend=legend and Legend.from_json(legend),
            frames=tuple(Frames(*x) for x in saved["frames"]),
            **{name: saved[name] for name in _ARRAYS},
        )
        steps, episodes = len(log), len(log.lengths)
        counts = {
            len(log.action),
            log.lengths.sum(),
            *(len(x) - n * episodes for x, n in log.frames),
        }
        if counts != {steps} or log.lengths.min() < 1:
            raise ValueError("its columns differ in length")
        return log


_ARRAYS = ("masks", "action", "reward", "lengths", "terminated", "unfollowed")


def frames_of(states: Sequence[Array], lengths: Array) -> tuple[Frames, ...]:
    return tuple(Frames.of(x, lengths) for x in states)
