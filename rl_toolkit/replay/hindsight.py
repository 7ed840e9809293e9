"""Hindsight experience replay (HER), a batch transform.

Andrychowicz et al., "Hindsight experience replay", 2017.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

from rl_toolkit.autodiff.functions import concatenate, maximum, minimum
from rl_toolkit.autodiff.prepared import Execution, Owner, call
from rl_toolkit.autodiff.random import RandomStream
from rl_toolkit.autodiff.stateful import Stateful
from rl_toolkit.autodiff.tensor import Tensor, where
from rl_toolkit.autodiff.variable import Variable
from rl_toolkit.program.ir import FLOAT32, INT64
from rl_toolkit.replay.batch import ONE_STEP_OBS, Batch
from rl_toolkit.replay.schema import INFO_PREFIX
from rl_toolkit.replay.storage import Storage
from rl_toolkit.replay.transforms import (
    BonusFunction,
    at_times,
    bonus_of,
    discounted_sum,
    follow_links,
)
from rl_toolkit.replay.writer import RewardScaling
from rl_toolkit.storage.archive import Document

RELABELLED_SHARE = 0.8  # The paper's four relabelled transitions for each real one.
MAX_STEPS_AHEAD = 256


class GoalFunctions(Protocol):
    """Gives the rewards of steps, and whether they terminate if that is known, for any goals."""

    is_compiled: bool

    def outcomes(
        self, achieved: Tensor, desired: Tensor, info: Mapping[str, Tensor]
    ) -> tuple[Tensor, Tensor | None]: ...


class _Choice(NamedTuple):
    """The goals chosen for a batch.

    Attributes:
        relabelled: Whether each transition gets a new goal, shape (batch,).
        goal: The new goals, shape (batch, ...).
        rows: The rows of each n-step return, shape (n, batch).
        question: The arguments of `outcomes`: those rows with their own goals, then with the new.
    """

    relabelled: Tensor
    goal: Tensor
    rows: Tensor
    question: tuple[Tensor, Tensor, dict[str, Tensor]]


class HindsightRelabeling(Stateful):
    """Replaces the goal of most transitions with one that their episode went on to achieve.

    This is the paper's "future" strategy. It comes after `NStepReturns`, and sums each return again
    for its new goal. The part of a reward or a termination that the real goal does not explain,
    such as a crash, is kept.

    Args:
        goals: The environment's goal functions. They are called between the transform's two
            compiled halves, so they may be plain Python if the caller is not compiled itself.
        keys: The keys of the achieved and the desired goal in an observation.
        rewards: How the stored rewards were scaled.
        steps_ahead: The most steps by which a new goal may lie ahead.
        bonus: The user's `reward_bonus`, which must see the new goals.
        agent: The agent, whose setting `jit` applies to that function too.
    """

    _unlisted = frozenset({"_agent"})

    def __init__(
        self,
        goals: GoalFunctions,
        keys: tuple[str, str],
        rewards: RewardScaling,
        steps_ahead: int,
        bonus: BonusFunction | None,
        agent: Owner,
    ) -> None:
        self.goals, self._keys, self._rewards, self._bonus = goals, keys, rewards, bonus
        self._steps_ahead, self._agent = min(steps_ahead, MAX_STEPS_AHEAD), agent
        # The highest goal reward of a real step that did not terminate, and of one that did.
        self._best_midway, self._best_final = (Variable(-math.inf, FLOAT32) for _ in range(2))

    def __execution__(self) -> Execution:
        return Execution(self._agent.__execution__().jit, device=self._best_final.device)

    def relabel(
        self,
        batch: Batch,
        storage: Storage,
        stream: RandomStream,
        discounts: Sequence[float],
        failure_weight: Tensor | float,
    ) -> Batch:
        """Transform a batch whose rewards were summed with `discounts`, the powers of gamma.

        A step that terminates away from its goal pays the goal's cost `failure_weight` more times.
        """
        choice = call(
            HindsightRelabeling._choose, self, batch.index, storage, stream, len(discounts)
        )
        outcomes = self.goals.outcomes(*choice.question)
        arguments = batch, storage, choice[:3], outcomes, tuple(discounts), failure_weight
        relabelled: Batch = call(HindsightRelabeling._apply, self, *arguments)
        return relabelled

    def _choose(self, first: Tensor, storage: Storage, stream: RandomStream, n: int) -> _Choice:
        (achieved_key, desired_key), size = self._keys, len(first)
        ahead = max(self._steps_ahead, n) - 1
        rows, exists = follow_links(storage.next_rows, first, ahead)
        # A draw may round up to the count, where the last row repeats.
        time = (stream.uniform((size,)) * exists.sum(0)).astype(INT64).clip(max=ahead)
        goal = storage.read_observations("next", at_times(rows, time))[achieved_key]

        twice = concatenate([rows[:n].flatten()] * 2)
        after = storage.read_observations("next", twice)
        goal = goal.astype(after[desired_key].dtype)
        desired = concatenate([after[desired_key][: n * size], *[goal] * n])
        columns = (name for name, _ in storage.schema.extras if name.startswith(INFO_PREFIX))
        info = {name.removeprefix(INFO_PREFIX): storage.read(name, twice) for name in columns}
        relabelled = stream.uniform((size,)) < RELABELLED_SHARE
        return _Choice(relabelled, goal, rows[:n], (after[achieved_key], desired, info))

    def _apply(
        self,
        batch: Batch,
        storage: Storage,
        choice: tuple[Tensor, Tensor, Tensor],
        outcomes: tuple[Tensor, Tensor | None],
        discounts: Sequence[float],
        failure_weight: Tensor | float,
    ) -> Batch:
        (relabelled, goal, rows), (goal_rewards, ends) = choice, outcomes
        stored_reward, stored_end = storage.read("reward", rows), storage.read("terminated", rows)
        goal_rewards = goal_rewards.reshape(2, *rows.shape)
        if ends is None:
            ends = self._infer_ends(goal_rewards, stored_end)
        for_real, for_new = self._rewards.apply(goal_rewards)
        ends_real, ends_new = ends.reshape(goal_rewards.shape)
        reward = (stored_reward - for_real + for_new).clip(-self._rewards.clip, self._rewards.clip)
        reward = where(relabelled, reward, stored_reward)
        ended = where(relabelled, ends_new | (stored_end & ~ends_real), stored_end)

        def with_goal(obs: dict[str, Tensor], repeats: int = 1) -> dict[str, Tensor]:
            chosen = concatenate([relabelled] * repeats).reshape(-1, *[1] * (goal.ndim - 1))
            key = self._keys[1]
            return obs | {key: where(chosen, concatenate([goal] * repeats), obs[key])}

        if self._bonus:
            each = storage.read_batch(rows.flatten())
            obs, next_obs = (with_goal(x, len(rows)) for x in (each.obs, each.next_obs))
            each = replace(
                each,
                obs=obs,
                next_obs=next_obs,
                reward=reward.flatten(),
                terminated=ended.flatten(),
            )
            reward = reward + bonus_of(self._bonus, each).reshape(rows.shape)
        failed = ended & ~where(relabelled, ends_new, ends_real)
        cost = where(relabelled, for_new, for_real).clip(max=0)
        reward = reward + where(failed, cost * failure_weight, 0)

        # A return stops where it did before, or sooner if the new goal ends the episode.
        steps = minimum(
            (ended.cumsum(0) == ended).sum(0), 1 if batch.steps is None else batch.steps
        )
        last, extras = storage.read_batch(at_times(rows, steps - 1)), batch.extras
        if extras and ONE_STEP_OBS in extras:
            extras = extras | {ONE_STEP_OBS: with_goal(extras[ONE_STEP_OBS])}
        return replace(
            batch,
            obs=with_goal(batch.obs),
            reward=discounted_sum(reward, discounts, steps),
            next_obs=with_goal(last.next_obs),
            terminated=at_times(ended, steps - 1),
            next_mask=last.next_mask,
            steps=None if batch.steps is None else steps,
            extras=extras,
        )

    def _infer_ends(self, goal_rewards: Tensor, stored_end: Tensor) -> Tensor:
        """Stand in for `compute_terminated`, given the rewards for the real and the new goals.

        Once a real episode has ended on a reward that none has ever continued after, success is
        known to end episodes, and any reward above the best that they continue after counts as one.
        """
        for best, kind in (self._best_midway, ~stored_end), (self._best_final, stored_end):
            best.assign(maximum(best, where(kind, goal_rewards[0], -math.inf).max()))
        return (self._best_final > self._best_midway) & (goal_rewards > self._best_midway)

    def state_dict(self) -> Document:
        return {"midway": self._best_midway.numpy(), "final": self._best_final.numpy()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._best_midway.assign(state["midway"])
        self._best_final.assign(state["final"])
