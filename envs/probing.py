"""Finds the settings of sets and teams that follow from an environment."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from rl_toolkit.envs.actions import is_team, own_observation_space, spaces_of
from rl_toolkit.envs.inspection import preserving_statistics
from rl_toolkit.envs.random_play import PROBED_STEPS, random_infos, random_play
from rl_toolkit.envs.sets import MAX_ITEMS, NO_SETS, SetSettings, possible_sets, sequences_in
from rl_toolkit.envs.spaces import PRESENT, is_unusable
from rl_toolkit.envs.stepping import Stepper
from rl_toolkit.envs.types import AnyEnv
from rl_toolkit.envs.vector import stepper_for
from rl_toolkit.envs.vectorize import first_of
from rl_toolkit.players import ABSENT, REWARDS_KEY, STATUS_KEY
from rl_toolkit.settings import conflict

_FEWEST_ROWS = 8
_LONGEST_WAIT = 10_000  # Steps of random play, for a team's first reward.


@contextmanager
def _stepper(env: AnyEnv, sets: SetSettings) -> Iterator[Stepper]:
    env = first_of(env)
    with preserving_statistics(env):
        yield stepper_for(env, None, spaces_of(env, sets))


def completed_sets(env: AnyEnv, sets: SetSettings) -> SetSettings:
    """Name the set where only one choice makes sense, and choose `max_items` for a Sequence."""
    if is_team(env):
        return sets
    space = own_observation_space(env)
    if not sets.set_obs and sets.item_actions:
        names = sequences_in(space) or tuple(name for name, _ in possible_sets(space))
        if len(names) != 1:
            listed = f"one of {', '.join(names)}" if names else "a Sequence or a 2-D Box"
            reason = f"`set_obs` must begin with the set whose rows are the actions: {listed}."
            raise conflict(reason, item_actions=True)
        sets = sets._replace(set_obs=names)
    if not sets.set_obs and is_unusable(space):
        sets = sets._replace(set_obs=sequences_in(space))
    if sets.max_items is None and set(sets.set_obs) & set(sequences_in(space)):
        # A trained policy may meet larger sets than random play does.
        rows = max(2 * _most_items(env, sets), _FEWEST_ROWS)
        sets = sets._replace(max_items=min(rows, MAX_ITEMS))
    return sets


def _most_items(env: AnyEnv, sets: SetSettings) -> int:
    most = 0
    with _stepper(env, sets) as stepper:
        space = stepper.space
        marks = [(*path, PRESENT) for path, x in space.sets() if x.children]
        for _ in itertools.islice(random_play(stepper), PROBED_STEPS):
            leaves = zip(space.leaves(), stepper.obs, strict=True)
            most = max(most, *(int(x.sum()) for (path, _), x in leaves if path in marks))
    return most


def pays_all_alike(env: AnyEnv, run_steps: int) -> bool | None:
    """Return whether random play gave all players the same rewards, or None if it gave none.

    It waits for a rare reward for up to a tenth of the run's steps.
    """
    limit = min(max(run_steps // 10, PROBED_STEPS), _LONGEST_WAIT)
    paid = False
    with _stepper(env, NO_SETS) as stepper:
        for step, info in enumerate(itertools.islice(random_infos(stepper), limit), 1):
            rewards = info[REWARDS_KEY][info[STATUS_KEY] != ABSENT]
            if np.ptp(rewards) > 1e-6 * abs(rewards[0]):
                return False
            paid = paid or bool(rewards[0] and len(rewards) > 1)
            if paid and step >= PROBED_STEPS:
                break
    return True if paid else None
