"""`run`, which is the `train` command."""

import json
from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass

from rl_toolkit.agents.agent import DQNAgent
from rl_toolkit.agents.building import OwnParts, build, fit
from rl_toolkit.agents.config import ENCODER_SETTINGS, HEAD_SETTINGS, NETWORK_SETTINGS
from rl_toolkit.agents.loading import SavedAgent
from rl_toolkit.agents.spec import Spec
from rl_toolkit.envs.blueprints import Blueprint
from rl_toolkit.envs.making import opened, spaces_of
from rl_toolkit.envs.normalizers import statistics_of
from rl_toolkit.errors import InputError, brief
from rl_toolkit.runs.folder import SCORE_FILE, read_score
from rl_toolkit.runs.recipe import Recipe, under_choices
from rl_toolkit.settings import number
from rl_toolkit.storage.atomic import PathLike, write_text
from rl_toolkit.training.callbacks import Callback
from rl_toolkit.training.evaluation import Evaluation, play
from rl_toolkit.training.seeds import REPORT, derive_seeds
from rl_toolkit.training.trainer import Trainer

_ARCHITECTURE = (*NETWORK_SETTINGS, *HEAD_SETTINGS, *ENCODER_SETTINGS, "v_min", "v_max")


@dataclass(frozen=True)
class RunResult:
    trainer: Trainer
    agent: DQNAgent
    """The one that `keep` names."""
    evaluation: Evaluation
    """Of that agent, on episodes that played no part in training or in choosing it."""


def blueprint(recipe: Recipe) -> Blueprint:
    if not isinstance(recipe, Recipe):
        raise InputError(
            f"Expected an rl.Recipe, such as Recipe.find('CartPole-v1'), not {brief(recipe)}."
        )
    if recipe.env is None:
        raise InputError("No environment is named. Give its id, or set `env` in the recipe.")
    return Blueprint(recipe.env, recipe.env_kwargs, recipe.wrappers)


def make_agent(recipe: Recipe) -> DQNAgent:
    with opened(blueprint(recipe)) as env:
        spaces = spaces_of(env)
    origin = {"algo": recipe.algo, "model": recipe.model}
    spec = Spec(spaces, network="model" if recipe.model else "built-in", origin=origin)
    own = OwnParts(model_factory=recipe.model)
    return build(DQNAgent, spec, recipe.agent_config, own, device=recipe.device, seed=recipe.seed)


def _start_from(recipe: Recipe, path: PathLike) -> tuple[Recipe, DQNAgent]:
    """Take the network, its weights and its statistics. The optimizer and random state are new."""
    saved = SavedAgent(path)
    recipe = under_choices(recipe, {name: getattr(saved.config, name) for name in _ARCHITECTURE})
    agent = make_agent(recipe)
    learned = ("model.", "encoder.")
    state = {k: v for k, v in agent.state_dict().items() if not k.startswith(learned)}
    state |= {k: v for k, v in saved.state.items() if k.startswith(learned)}
    try:
        if saved.spec.spaces:
            fit(agent, saved.spec.spaces)
        agent.load_state_dict(state)
    except InputError as error:
        raise InputError(
            f"Cannot start from '{path}': its spaces and network must be this run's. {error}"
        ) from error
    return recipe, agent


def run(
    recipe: Recipe,
    out: PathLike | None = None,
    *,
    resume: bool = False,
    init_from: PathLike | None = None,
    callbacks: Iterable[Callback] = (),
    episodes: int = 100,
) -> RunResult:
    """Train by a recipe, then score the kept agent on fresh episodes. `out` is the run folder."""
    plan = blueprint(recipe)
    seeds = derive_seeds(number("episodes", episodes, int, 1, 10**7), recipe.seed, REPORT)
    recipe, agent = (
        (recipe, make_agent(recipe)) if init_from is None else _start_from(recipe, init_from)
    )
    trainer = Trainer(
        agent,
        plan,
        recipe.steps,
        recipe.seed,
        recipe.train_config,
        callbacks=callbacks,
        out=out,
        resume=resume,
    )
    with closing(trainer), closing(plan()) as env:
        trainer.run()
        kept = trainer.best if recipe.keep == "best" else trainer.agent
        with statistics_of(trainer.env, env):
            evaluation = play(kept, env, seeds, recipe.eval_max_steps)
    if trainer.out and trainer.finished:
        score = {"mean_return": evaluation.mean, "episodes": len(seeds), "recipe": recipe.to_dict()}
        if score != read_score(trainer.out):
            write_text(trainer.out / SCORE_FILE, json.dumps(score, indent=1))
    return RunResult(trainer, kept, evaluation)
