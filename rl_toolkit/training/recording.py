"""`record`."""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from rl_toolkit.agents.agent import DQNAgent
from rl_toolkit.data.dataset import Dataset, dataset_of
from rl_toolkit.data.episodes import Played, joined
from rl_toolkit.envs.actions import actions_of, spaces_of
from rl_toolkit.envs.kinds import EnvLike
from rl_toolkit.envs.making import opened
from rl_toolkit.envs.spaces import Spaces
from rl_toolkit.training.evaluation import evaluate
from rl_toolkit.training.players import Policy
from rl_toolkit.training.steps import Step


def record(
    policy: Policy,
    env: EnvLike,
    episodes: int = 100,
    seed: int = 0,
    max_steps: int | None = None,
    *,
    epsilon: float = 0.0,
    progress: bool | None = None,
) -> Dataset:
    """The episodes that `evaluate` plays with the same arguments, as a `Dataset`.

    Those are `policy`, `env`, `episodes`, `seed`, `max_steps`, `epsilon` and `progress`. An episode
    that is capped is truncated.
    """
    begun: list[list[Step]] = []
    latest = defaultdict[int, list[Step]](list)

    def keep(step: Step) -> None:
        if step.time == 0:
            latest[step.lane] = []
            begun.append(latest[step.lane])
        # Each observation is kept once, and of `info` nothing.
        latest[step.lane].append(replace(step, obs=None if step.time else step.obs, info={}))

    with opened(env) as made:
        spaces = spaces_of(made)
        evaluate(
            policy,
            made,
            episodes,
            seed,
            max_steps,
            epsilon=epsilon,
            on_step=keep,
            progress=progress,
        )
    branching = policy.config.branching if isinstance(policy, DQNAgent) else None
    return dataset_of(joined((_played(steps, spaces, branching) for steps in begun), spaces))


def _played(steps: list[Step], spaces: Spaces, branching: bool | None) -> Played:
    space, actions = spaces.observations, actions_of(spaces.actions, branching)
    states = map(space.split, [steps[0].obs, *(x.next_obs for x in steps)])
    mask = None
    if steps[0].mask is not None:
        masks = np.array([steps[0].mask, *(x.next_mask for x in steps)])
        mask = tuple(np.split(masks, np.cumsum(actions.branches)[:-1], 1))
    return Played(
        obs=space.join(map(np.array, zip(*states, strict=True))),
        mask=mask,
        action=np.array([x.action for x in steps]),
        reward=np.array([x.reward for x in steps]),
        terminated=steps[-1].terminated,
    )
