"""Plays an environment at random, to find out what its spaces do not tell."""

import itertools
from collections.abc import Iterator

import numpy as np

from rl_toolkit.envs.actions import own_observation_space, spaces_of
from rl_toolkit.envs.inspection import preserving_statistics
from rl_toolkit.envs.sets import (
    MAX_ITEMS,
    NO_SETS,
    SetSettings,
    possible_sets,
    sequences_in,
)
from rl_toolkit.envs.spaces import PRESENT, is_unusable
from rl_toolkit.envs.stepping import SingleStepper, Stepper
from rl_toolkit.envs.types import AnyEnv
from rl_toolkit.envs.vector import stepper_for
from rl_toolkit.envs.vectorize import first_of
from rl_toolkit.settings import conflict

PROBED_STEPS = 1000
_FEWEST_ROWS = 8


def random_play(env: AnyEnv, sets: SetSettings = NO_SETS) -> Iterator[Stepper]:
    """Yield the stepper after each reset and each random step, always of the same episodes."""
    env, generator = first_of(env), np.random.default_rng(0)
    stepper = stepper_for(env, None, spaces_of(env, sets))
    actions = stepper.actions
    with preserving_statistics(env):
        stepper.reset(0)
        while True:
            yield stepper
            uniform = generator.random((stepper.n_envs, *actions.shape))
            index = actions.sample(uniform, stepper.choices())
            if not isinstance(stepper, SingleStepper):
                stepper.step(actions[index])
            elif any(stepper.step(actions.lookup[index[0]])[1:]):
                yield stepper
                stepper.reset()


def completed_sets(env: AnyEnv, sets: SetSettings) -> SetSettings:
    """Name the set where only one choice makes sense, and choose `max_items` for a Sequence."""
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
    for stepper in itertools.islice(random_play(env, sets), PROBED_STEPS):
        obs = dict(zip((path for path, _ in stepper.space.leaves()), stepper.obs, strict=True))
        counts = [obs[*path, PRESENT].sum() for path, x in stepper.space.sets() if x.children]
        most = max(most, *counts)
    return int(most)
