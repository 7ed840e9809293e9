"""`run`, which is the `train` command, and scoring a saved agent, which is `eval`."""

import itertools
import json
import logging
import re
import shlex
from collections.abc import Iterable
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rl_toolkit.agents import files
from rl_toolkit.agents.agent import DQNAgent, seeded
from rl_toolkit.agents.config import NETWORK_SETTINGS, DQNConfig
from rl_toolkit.agents.encoding import Encoder
from rl_toolkit.devices import find_device
from rl_toolkit.envs.actions import actions_of
from rl_toolkit.envs.making import Blueprint, import_object, spaces_of
from rl_toolkit.envs.normalizers import statistics_of
from rl_toolkit.envs.spaces import Space
from rl_toolkit.errors import InputError, brief
from rl_toolkit.runs import documents
from rl_toolkit.runs.folder import RECIPE_FILE, SCORE_FILE
from rl_toolkit.runs.recipe import Recipe, clean
from rl_toolkit.settings import number
from rl_toolkit.storage import archive
from rl_toolkit.storage.atomic import PathLike, write_text
from rl_toolkit.training.callbacks import Callback
from rl_toolkit.training.evaluation import REPORT, Evaluation, derive_seeds, play
from rl_toolkit.training.trainer import Trainer

_ARCHITECTURE = (
    *NETWORK_SETTINGS,
    "head",
    "n_atoms",
    "v_min",
    "v_max",
    "n_quantiles",
    "n_cosines",
    "normalize_obs",
    "image_layout",
)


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


def _own_model(name: str, observations: Space, actions: Space, config: DQNConfig) -> Any:
    return import_object(name)(Encoder(observations, config).shapes, actions_of(actions).n)


def make_agent(recipe: Recipe) -> DQNAgent:
    with closing(blueprint(recipe)()) as env, seeded(recipe.seed):
        spaces = spaces_of(env)
        model = recipe.model and _own_model(recipe.model, *spaces, recipe.agent_config)
        if recipe.model and model is None:
            raise InputError(f"The model factory {brief(recipe.model)} returned None.")
        agent = DQNAgent.for_env(
            env, recipe.agent_config, model=model, device=recipe.device, seed=recipe.seed
        )
    agent._origin = {"algo": recipe.algo, "model": recipe.model}
    return agent


def _start_from(recipe: Recipe, path: PathLike) -> tuple[Recipe, DQNAgent]:
    """Take the network, its weights and its statistics. The optimizer and random state are new."""
    saved = archive.read(files.agent_path(path), "agent")
    chosen = recipe._found_with or recipe._given
    recipe = recipe.replace(**{x: saved["config"][x] for x in _ARCHITECTURE if x not in chosen})
    agent = make_agent(recipe)
    learned = ("model.", "encoder.")
    state = {k: v for k, v in agent.state_dict().items() if not k.startswith(learned)}
    try:
        if saved["spaces"]:
            agent._require(*map(Space.from_json, saved["spaces"]))
        agent.load_state_dict(
            state | {k: v for k, v in saved["state"].items() if k.startswith(learned)}
        )
    except InputError as error:
        raise InputError(
            f"Cannot start from '{path}': its spaces and network must be this run's. {error}"
        ) from error
    return recipe, agent


def new_folder(recipe: Recipe, parent: PathLike = "runs") -> Path:
    """Creates it, so that runs which start together get different ones."""
    stem = re.sub(r"[^\w.-]+", "_", f"{recipe.env}-{recipe.algo}")[:100].lstrip(".-")
    for count in itertools.count(1):
        with suppress(FileExistsError):
            (path := Path(parent, f"{stem}-{count}")).mkdir(parents=True)
            return path
    raise AssertionError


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
        with statistics_of(trainer._collector.stepper.env, env):
            evaluation = play(kept, env, seeds, recipe.eval_max_steps)
    if trainer.out and trainer.finished:
        score = {"mean_return": evaluation.mean, "episodes": len(seeds), "recipe": recipe.to_dict()}
        if score != read_score(trainer.out):
            write_text(trainer.out / SCORE_FILE, json.dumps(score, indent=1))
    return RunResult(trainer, kept, evaluation)


def read_score(folder: Path) -> dict[str, Any] | None:
    """What `run` found for a finished run. None if it is unfinished, or has been extended since."""
    try:
        score = dict(json.loads((folder / SCORE_FILE).read_bytes()))
        current = score["recipe"]["steps"] == documents.read(folder / RECIPE_FILE)["steps"]
    except (OSError, ValueError, LookupError, TypeError):
        return None
    return score if current else None


def open_saved(
    path: PathLike, named: dict[str, Any], device: str = "cpu"
) -> tuple[DQNAgent, Blueprint]:
    """A saved agent and its environment. Code that is not ours runs only if `named` names it."""
    file = files.agent_path(path)
    saved = archive.read(file, "agent")
    origin = json.loads(saved["origin"])
    stored = clean(
        {key: origin[key] for key in ("env", "env_kwargs", "wrappers", "model") if key in origin}
    )
    if named.get("env", stored.get("env")) != stored.get("env") and ":" not in named["env"]:
        stored.pop("env_kwargs", None)
    settings = stored | named
    if not settings.get("env"):
        raise InputError(f"'{file}' does not name its environment. Pass it with --env.")
    kwargs = {k: v for k, v in settings.get("env_kwargs", {}).items() if k != "render_mode"}
    plan = Blueprint(settings["env"], kwargs, settings.get("wrappers", []))

    needed = []
    if "env" not in named and plan.env in plan.foreign():
        needed += ["--env", plan.env]
    if saved["network"] != "built-in" and not named.get("model"):
        if not stored.get("model"):
            raise InputError(
                f"'{file}' has a network of your own. Pass --model module:factory, or use rl.load."
            )
        needed += ["--model", stored["model"]]
    if "wrappers" not in named and set(plan.foreign()) - {plan.env}:
        recipe = file.with_name(RECIPE_FILE)
        needed = (
            ["--recipe", str(recipe)]
            if recipe.is_file()
            else [*needed, "--wrappers", json.dumps(plan.wrappers)]
        )
    if needed:
        raise InputError(
            f"'{file}' needs code that is not Gymnasium's or ours, and a file alone never makes us "
            f"import any. If you trust it, add: {shlex.join(needed)}"
        )
    if any("Normalize" in name for wrapper in plan.wrappers for name in wrapper):
        logging.getLogger("rl_toolkit").warning(
            "A normalising wrapper starts with new statistics here. Train with `normalize_obs` "
            "to keep them in the agent."
        )
    place = find_device(device)
    return _restore_named(saved, file, named.get("model")).to(place), plan


def load_named(path: PathLike, model: str | None) -> DQNAgent:
    """A saved agent, with its network from the factory `module:name` if it is the user's own."""
    file = files.agent_path(path)
    return _restore_named(archive.read(file, "agent"), file, model).to("cpu")


def _restore_named(saved: dict[str, Any], file: Path, model: str | None) -> DQNAgent:
    if model is None:
        return files.restore(saved, file)
    if not saved["spaces"]:
        raise InputError(
            f"The agent in '{file}' has no spaces to give a factory. Use rl.load with `model=`."
        )
    observations, actions = map(Space.from_json, saved["spaces"])
    network = _own_model(model, observations, actions, DQNConfig(**saved["config"]))
    return files.restore(saved, file, network)
