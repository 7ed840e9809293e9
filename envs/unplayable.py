"""What stands where the environment would, in a run that has only a dataset."""

from typing import Any, NoReturn

import gymnasium as gym

from rl_toolkit.envs.spaces import Spaces
from rl_toolkit.errors import InputError


class Unplayable(gym.Env[Any, Any]):
    """It has spaces, and nothing else."""

    def __init__(self, spaces: Spaces) -> None:
        self.observation_space, self.action_space = (x.unbounded() for x in spaces)

    def reset(self, *_: object, **__: object) -> NoReturn:
        raise InputError("A dataset cannot be played, so it needs `offline`, or an environment.")

    step = reset
