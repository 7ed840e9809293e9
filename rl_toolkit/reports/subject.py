"""Opens what a report plays with: a run's agent, and its environment or its data."""

import statistics
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rl_toolkit.agents.agent import Agent
from rl_toolkit.agents.recurrent import is_recurrent
from rl_toolkit.agents.serialization import AGENT_FILE
from rl_toolkit.datasets.dataset import Dataset
from rl_toolkit.envs.factory import opened_env
from rl_toolkit.envs.types import EnvLike
from rl_toolkit.errors import InputError
from rl_toolkit.evaluation.evaluate import REPORT_SEEDS, Evaluation, derive_seeds, play
from rl_toolkit.evaluation.rollout import Rollouts
from rl_toolkit.names import name_of
from rl_toolkit.recipes.recipe import Recipe
from rl_toolkit.replay.checkpoint import latest_observations
from rl_toolkit.replay.schema import MASK, RNN_STATE
from rl_toolkit.runs.folder import RunFolder
from rl_toolkit.storage.archive import Document
from rl_toolkit.workflows.explanation.explain import STEPS
from rl_toolkit.workflows.explanation.states import States, room_for
from rl_toolkit.workflows.saved import open_agent, open_environment

_SAMPLES, _SECONDS = (STEPS, 2000, 1000, 500, 200), 2
_TIMED_STEPS, _EPISODES = 20, 30


@dataclass(frozen=True, kw_only=True)
class Given:
    """What the user gave in place of what a run stores. `named` has the settings that name code."""

    env: EnvLike | Dataset | None = None
    agent: Agent | None = None
    named: Document = field(default_factory=dict)


class Subject(NamedTuple):
    """A run, with whatever of it could be opened.

    Attributes:
        steps: How many steps to play at a time. A slow environment gets fewer.
        obstacle: Why the agent or its environment is missing.
    """

    folder: Path
    recipe: Recipe
    agent: Agent | None
    env: EnvLike | None
    data: Dataset | None
    steps: int
    obstacle: str | None

    def play(self, agent: Agent | None) -> Evaluation | None:
        """Score an agent, or random play, on the first of the run's final episodes."""
        if self.env is None:
            return None
        first, *spare = derive_seeds(_EPISODES, self.recipe.seed, REPORT_SEEDS)
        rollouts = Rollouts(seeds=[first], spare_seeds=spare, min_steps=self.steps, like=self.agent)
        rollouts.max_steps, rollouts.epsilon = self.recipe.eval_max_steps, self.recipe.eval_epsilon
        with opened_env(self.env) as env:
            return play(agent, env, rollouts)

    def replayed_states(self) -> States | None:
        """Return the newest states in the last checkpoint's replay, if it has any."""
        agent, folder = self.agent, RunFolder(self.folder)
        replay = (folder.peek() or {}).get("replay")
        if not (
            agent and agent.spec.observations and replay and replay["total"] > replay["oldest"]
        ):
            return None
        shapes = [x.shape for x in agent.spec.observations.parts]
        parts, rows = latest_observations(replay, folder.replay, shapes, room_for(agent, STEPS))
        if is_recurrent(agent.model) and RNN_STATE not in rows:
            return None
        return States(parts, rows.get(MASK), rows.get(RNN_STATE))


def open_subject(folder: Path, given: Given) -> Subject:
    """Open a run under `eval`'s rule of trust. What the user gave must work, or this raises."""
    recipe, agent, named, obstacle = Recipe.load(folder), given.agent, given.named, None
    data, env = (given.env, None) if isinstance(given.env, Dataset) else (None, given.env)
    if isinstance(env, str) or (recipe.env and name_of(env) == recipe.env):
        # By name, the environment also gets the run's arguments and wrappers.
        named, env = named | {"env": env if isinstance(env, str) else recipe.env}, None
    try:
        if not (folder / AGENT_FILE).is_file():
            raise InputError("The run has not saved an agent yet.")
        agent = agent or open_agent(folder, named)
        if env is None and data is None and ("env" in named or recipe.env or not recipe.offline):
            env = open_environment(folder, named)
        elif env is None and data is None and Path(recipe.dataset or "").is_file():
            data = Dataset.load(recipe.dataset)
    except InputError as error:
        if given.named or given.env is not None:
            raise
        obstacle = str(error)
    if env is None and data is None and not obstacle:
        obstacle = "The run's dataset is not at hand. Pass it as --dataset, or in Python as `env`."
    return Subject(folder, recipe, agent, env, data, _steps_to_play(env, agent), obstacle)


def _steps_to_play(env: EnvLike | None, agent: Agent | None) -> int:
    """Time some random steps, and return the largest sample that the environment is quick for."""
    times: list[float] = []
    if env is not None:
        first, *spare = range(_TIMED_STEPS)
        rollouts = Rollouts(seeds=[first], spare_seeds=spare, min_steps=_TIMED_STEPS, like=agent)
        rollouts.max_steps = _TIMED_STEPS
        rollouts.before_step = lambda: times.append(time.perf_counter())
        with opened_env(env) as made:
            play(None, made, rollouts)
    each = statistics.median(np.diff(times)) if times[1:] else 0
    return next((steps for steps in _SAMPLES if steps * each < _SECONDS), _SAMPLES[-1])
