"""Refuses a tensor environment with randomness or state that compiled code would freeze."""

from contextlib import suppress

import numpy as np

from rl_toolkit.autodiff import trees
from rl_toolkit.autodiff.random import PerEnvStreams
from rl_toolkit.autodiff.tensor import tensor
from rl_toolkit.envs.actions import actions_of, spaces_of
from rl_toolkit.envs.kinds import TensorRules
from rl_toolkit.errors import EnvError

_LANES = 29


def _first_step(env: TensorRules) -> list[bytes]:
    actions, random = actions_of(spaces_of(env).actions, None), PerEnvStreams(_LANES)
    random.assign(np.arange(_LANES + 1))
    results = [state := env.start(_LANES, random)]
    results.append(env.observe(state))
    with suppress(IndexError):  # The action may be an illegal one.
        numbers = actions.at(np.zeros((_LANES, *actions.shape)), None)
        results.append(env.step(state, tensor(actions[numbers], np.int64), random))
    return [np.asarray(x).tobytes() for x in trees.leaves_of(results)]


def require_pure(env: TensorRules) -> None:
    if _first_step(env) != _first_step(env):
        raise EnvError(
            f"{type(env).__name__} gave two results for the same state and random numbers. Draw "
            "only from the argument `random`, and keep all that changes in the state: compiled "
            "code would repeat NumPy's draws, and would not change the object's attributes."
        )
