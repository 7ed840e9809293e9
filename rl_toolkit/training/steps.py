"""`Step`: one transition, as a user's `on_step` gets it."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass

from rl_toolkit.envs.kinds import Info, Raw
from rl_toolkit.envs.spaces import Space
from rl_toolkit.program.ir import Array
from rl_toolkit.replay.transition import Transition
from rl_toolkit.training.sources.base import Source


@dataclass(frozen=True, kw_only=True, eq=False)
class Step:
    """Its arrays are copies, which may be kept or changed."""

    obs: Raw
    action: Raw
    reward: float
    """The environment's own, before any scaling or clipping."""
    next_obs: Raw
    """At an episode's end, its last observation."""
    terminated: bool
    truncated: bool
    info: Info
    lane: int
    """Which of several environments took it."""
    time: int = 0
    """How many steps of its episode came before it."""
    mask: Array | None = None
    """The legal actions in `obs`, and below in `next_obs`."""
    next_mask: Array | None = None


def step_of(one: Transition, space: Space, info: Info, time: int, lane: int = 0) -> Step:
    """From one lane's transition."""

    def joined(parts: Sequence[Array]) -> Raw:
        return space.join(part.copy()[()] for part in parts)

    return Step(
        obs=joined(one.obs),
        action=one.action.copy(),
        reward=float(one.reward),
        next_obs=joined(one.next_obs),
        terminated=bool(one.terminated),
        truncated=bool(one.truncated),
        info=info,
        lane=lane,
        time=time,
        mask=copy.copy(one.mask),
        next_mask=copy.copy(one.next_mask),
    )


def present_steps(source: Source) -> list[Step]:
    """One for each lane that has taken the step in progress."""
    now, infos = source.now, source.infos()
    steps = now.in_memory()
    steps.action = now.actions[steps.action]
    lanes = now.real.numpy().nonzero()[0].tolist()
    times = now.lengths.tolist()
    return [step_of(steps.pick(i), now.space, infos[i], times[i], i) for i in lanes]
