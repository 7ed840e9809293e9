"""`Step`: one transition, as a user's `on_step` gets it."""

from dataclasses import dataclass

from rl_toolkit.envs.kinds import Info, Raw
from rl_toolkit.envs.stepping import Single, Stepper
from rl_toolkit.program.ir import Array
from rl_toolkit.replay.transition import Transition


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


def steps_of(transition: Transition, now: Stepper) -> list[Step]:
    """One for each lane of the transition, which is the last that the stepper made."""
    if isinstance(now, Single):
        return [_step(transition, now, now.truncated, 0)]
    lanes = range(now.lanes) if transition.lanes is None else transition.lanes.tolist()
    return [_step(transition.pick(i), now, now.truncated[x], x) for i, x in enumerate(lanes)]


def _step(one: Transition, now: Stepper, truncated: bool, lane: int) -> Step:
    def joined(parts: list[Array]) -> Raw:
        return now.space.join(part.copy()[()] for part in parts)

    return Step(
        obs=joined(one.obs),
        action=one.action.copy(),
        reward=float(one.reward),
        next_obs=joined(one.next_obs),
        terminated=bool(one.terminated),
        truncated=bool(truncated),
        info=now.info(lane),
        lane=lane,
    )
