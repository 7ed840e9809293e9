"""Plays an environment at random, to find out what its spaces do not tell."""

from collections.abc import Iterator

import numpy as np

from rl_toolkit.envs.stepping import SingleStepper, Stepper
from rl_toolkit.envs.types import Info

PROBED_STEPS = 1000


def random_play(stepper: Stepper) -> Iterator[bool]:
    """Play the same episodes every time. Yield False after each reset, and True after each step."""
    actions, generator = stepper.actions, np.random.default_rng(0)
    stepper.reset(0)
    yield False
    while True:
        index = actions.sample(
            generator.random((stepper.n_envs, *actions.shape)), stepper.choices()
        )
        if isinstance(stepper, SingleStepper):
            _, terminated, truncated = stepper.step(actions.lookup[index[0]])
            yield True
            if terminated or truncated:
                stepper.reset()
                yield False
        else:
            stepper.step(actions[index])  # type: ignore[attr-defined]
            yield True


def random_infos(stepper: Stepper) -> Iterator[Info]:
    """Yield the `info` of each random step of the first sub-environment."""
    return (stepper.info() for stepped in random_play(stepper) if stepped)
