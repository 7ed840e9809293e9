"""Searches for good hyperparameters with Optuna."""

import json
import sqlite3
import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from rl_toolkit.errors import DivergenceError, InputError, ToolkitError, import_optional, short_repr
from rl_toolkit.recipes.config import ACTOR_CRITICS
from rl_toolkit.recipes.parsing import read_document
from rl_toolkit.recipes.recipe import Recipe, as_before, parse_settings, with_default_algo
from rl_toolkit.runs.folder import RunFolder, new_folder
from rl_toolkit.settings import normalize_name, parse_bool, parse_number
from rl_toolkit.storage.archive import Document
from rl_toolkit.storage.atomic import PathLike
from rl_toolkit.workflows.request import make_request, require_names
from rl_toolkit.workflows.run import Options, dry_run, perform, score_of

_FRESH_SEEDS = 1_000_000  # Where the seeds that score the winner begin.
_EVERY_ALGO = {
    "learning_rate": {"low": 1e-4, "high": 1e-2, "log": True},
    "gamma": [0.95, 0.98, 0.99, 0.995],
}
_WITH_REPLAY = {
    "batch_size": [32, 64, 128],
    "n_steps": [1, 3, 5],
    "target_update_interval": {"low": 50, "high": 2000, "log": True},
    "exploration_fraction": {"low": 0.05, "high": 0.5},
}
_WITH_ROLLOUTS = {"q_lambda": {"low": 0.3, "high": 0.95}, "n_epochs": [1, 2, 4]}
_ACTOR_CRITIC = {"n_steps": [1, 3, 5], "tau": {"low": 0.002, "high": 0.05, "log": True}}
_DETERMINISTIC = {"action_noise": {"low": 0.05, "high": 0.5, "log": True}}
_STOCHASTIC = {"target_entropy": {"low": -2.0, "high": 0.0}}
_OFFLINE = {"conservative": {"low": 0.003, "high": 3, "log": True}, "batch_size": [32, 64, 128]}
_NO_EVALUATION = {"eval_every": 0, "target_return": None, "select_by": None, "tensorboard": False}


@dataclass(frozen=True)
class TuneResult:
    """The result of `tune`.

    Attributes:
        recipe: The best recipe that was found.
        path: The file that the best recipe was written to.
        changes: The settings that the search chose.
        search_return: The best trial's score, which is biased upwards as the best of many.
        mean_return: The best recipe's score on seeds that the search never used.
    """

    recipe: Recipe
    path: Path
    changes: Document
    search_return: float
    mean_return: float

    def __str__(self) -> str:
        found = ", ".join(f"{name}={value}" for name, value in self.changes.items())
        what = "Mean return" if self.recipe.env else "Estimated discounted return"
        return (
            f"Best settings: {found}\n{what} {self.mean_return:.2f} on fresh seeds "
            f"({self.search_return:.2f} in the search)\nSaved the recipe to {self.path}"
        )


def _default_space(recipe: Recipe) -> Document:
    if recipe.offline:  # Estimates with different discounts could not be compared.
        return {"learning_rate": _EVERY_ALGO["learning_rate"]} | _OFFLINE
    if recipe.algo in ACTOR_CRITICS:
        return _EVERY_ALGO | _ACTOR_CRITIC | (_STOCHASTIC if recipe.max_entropy else _DETERMINISTIC)
    return _EVERY_ALGO | (_WITH_REPLAY if recipe.q_lambda is None else _WITH_ROLLOUTS)


def _checked(space: Mapping[str, object]) -> Document:
    checked: Document = {}
    for key, given in space.items():
        name = normalize_name(key)
        if name in checked or name in ("seed", "env"):
            raise InputError(f"`{name}` is repeated in the search space, or cannot be searched.")
        if isinstance(given, list | tuple) and given:
            checked[name] = [json.dumps(parse_settings({name: choice})[name]) for choice in given]
            continue
        table = given if isinstance(given, Mapping) else {}
        bounds = {normalize_name(k): v for k, v in table.items()}
        if bounds.keys() - {"log"} != {"low", "high"}:
            raise InputError(
                f"Search `{name}` over a list of choices, or a table of low, high and log, not "
                f"{short_repr(given)}."
            )
        low, high = (parse_settings({name: bounds[side]})[name] for side in ("low", "high"))
        log = parse_bool("log", bounds.get("log", False))
        if type(low) not in (int, float) or not low < high or (log and low <= 0):
            raise InputError(
                f"The range of `{name}` needs numbers with low < high, and low > 0 for log."
            )
        checked[name] = {"low": low, "high": high, "log": log}
    if not checked:
        raise InputError("The search space is empty.")
    return checked


def _suggest(trial: Any, space: Document) -> Document:
    def one(name: str, given: list[str] | Document) -> object:
        if isinstance(given, list):
            return json.loads(trial.suggest_categorical(name, given))
        suggest = trial.suggest_int if isinstance(given["low"], int) else trial.suggest_float
        return suggest(name, **given)

    return {name: one(name, given) for name, given in space.items()}


def tune(
    recipe: Recipe,
    space: Mapping[str, object] | PathLike | None = None,
    *,
    trials: int = 30,
    seeds: int = 3,
    out: PathLike | None = None,
    episodes: int = 100,
    on_progress: Callable[[str], None] | None = None,
) -> TuneResult:
    """Search for better settings with Optuna, and return a `TuneResult`.

    Once five trials are complete, a trial that is behind their median after a seed is pruned.

    Args:
        recipe: The settings to start from.
        space: The choices or range of each setting to search, as a dict or a file.
        trials: The total number of trials, including those that the study in `out` already has.
        seeds: The number of seeds that each trial is trained with.
        out: The folder of the study, by default a new one under runs/.
        episodes: The number of episodes on which each run's last agent is scored.
        on_progress: A function that is called with a line of text after each trial.
    """
    optuna = import_optional("optuna", "tune", "Tuning")
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    trials = parse_number("trials", trials, int, 1)
    seeds = parse_number("seeds", seeds, int, 1, 1000)
    episodes = parse_number("episodes", episodes, int, 1, 10**7)
    require_names(recipe)
    recipe = with_default_algo(recipe)
    dry_run(recipe)
    space = _default_space(recipe) if space is None else space
    searched = _checked(space if isinstance(space, Mapping) else read_document(Path(space)))

    def score(changes: Document, seed: int) -> float:
        request = make_request(recipe, changes | _NO_EVALUATION | {"seed": seed, "keep": "last"})
        return score_of(perform(request, Options(episodes=episodes)))

    def objective(trial: Any) -> float:
        changes, scores = _suggest(trial, searched), []
        trial.set_user_attr("changes", changes)
        for seed in range(seeds):
            scores.append(score(changes, seed))
            trial.report(statistics.fmean(scores), seed)
            if seed < seeds - 1 and trial.should_prune():
                raise optuna.TrialPruned
        return statistics.fmean(scores)

    folder = RunFolder(new_folder(recipe) if out is None else out)
    with folder.locked():
        study = _open_study(optuna, folder.path / "study.db")
        recipe = _claim(study, folder.path, recipe, [searched, seeds, episodes])
        for trial in study.get_trials(states=[optuna.trial.TrialState.RUNNING]):
            study.tell(trial.number, state=optuna.trial.TrialState.FAIL)  # It was interrupted.
        while (done := sum("done" in trial.user_attrs for trial in study.trials)) < trials:
            # Seeded by the count, so a resumed search neither repeats nor strays from a whole one.
            study.sampler = optuna.samplers.TPESampler(seed=done)
            trial, value, state = study.ask(), None, optuna.trial.TrialState.COMPLETE
            try:
                outcome = f"{(value := objective(trial)):.2f}"
            except optuna.TrialPruned:
                outcome, state = "pruned", optuna.trial.TrialState.PRUNED
            except (DivergenceError, InputError) as error:
                outcome, state = f"failed: {error}", optuna.trial.TrialState.FAIL
            trial.set_user_attr("done", outcome)
            study.tell(trial, value, state)
            if on_progress:
                on_progress(f"[{done + 1}/{trials}] {outcome}  {trial.user_attrs['changes']}")
        if not any(trial.state.name == "COMPLETE" for trial in study.trials):
            raise ToolkitError(
                f"No trial finished. The last one {study.trials[-1].user_attrs.get('done')}"
            )
        changes, path = study.best_trial.user_attrs["changes"], folder.path / "best.toml"
        recipe.replace(**changes).save(path)
        fresh = statistics.fmean(score(changes, _FRESH_SEEDS + i) for i in range(seeds))
        return TuneResult(recipe.replace(**changes), path, changes, study.best_value, fresh)


def _open_study(optuna: ModuleType, path: Path) -> Any:
    # Connecting by function keeps the folder's name out of a URL, where ? and % have meanings.
    connect = {"creator": lambda: sqlite3.connect(path, check_same_thread=False)}
    storage = optuna.storages.RDBStorage("sqlite:///study.db", engine_kwargs=connect)
    return optuna.create_study(
        storage=storage,
        study_name="rl-toolkit",
        direction="maximize",
        load_if_exists=True,
        pruner=optuna.pruners.MedianPruner(),
    )


def _claim(study: Any, folder: Path, recipe: Recipe, search: list[object]) -> Recipe:
    """Check that the study is new or belongs to this search.

    Return the recipe that it began with.
    """

    def identity(recipe: Recipe, search: list[object]) -> str:
        return json.dumps([recipe.to_dict(), *search], sort_keys=True)

    stored, *rest = json.loads(study.user_attrs.get("identity", identity(recipe, search)))
    recipe = as_before(recipe, stored)
    # Through a Recipe, which fills in the settings that are newer than the study.
    if identity(Recipe(**stored), rest) != identity(recipe, search):
        raise InputError(
            f"'{folder / 'study.db'}' holds a search with another recipe, space, seeds or "
            "episodes. Choose another `out`."
        )
    study.set_user_attr("identity", identity(recipe, search))
    return recipe
