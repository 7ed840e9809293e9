"""Trains every combination of variant and seed, in parallel."""

import os
import re
import statistics
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rl_toolkit import resources
from rl_toolkit.datasets.dataset import episodes_of
from rl_toolkit.envs.registry import qualified
from rl_toolkit.errors import InputError, import_optional, logger, short_repr
from rl_toolkit.experiments.worker import Job, LocalWorkers, work
from rl_toolkit.recipes.recipe import Recipe, as_before, sources_of, with_default_algo
from rl_toolkit.runs.folder import new_folder, read_score, score_in
from rl_toolkit.settings import as_seed, parse_number
from rl_toolkit.storage.archive import Document
from rl_toolkit.storage.atomic import PathLike
from rl_toolkit.training.run_settings import settings_begun_with
from rl_toolkit.workflows.request import require_names
from rl_toolkit.workflows.run import dry_run

_PROCESS_BYTES = 1e8  # Python, NumPy and LLVM.
MAX_SEEDS = 10_000


@dataclass(frozen=True)
class SweepResult:
    """The result of `sweep`.

    Attributes:
        out: The folder that holds the runs.
        scores: The mean return of each finished run, by variant and then by seed.
        failures: The error of each run that failed, by the name of its folder.
        estimated: Whether the scores are off-policy estimates, because there was no environment.
    """

    out: Path
    scores: dict[str, dict[int, float]]
    failures: dict[str, str]
    estimated: bool = False

    def __str__(self) -> str:
        what = "estimated discounted return" if self.estimated else "mean return"
        lines = [
            f"{name}: {what} {statistics.fmean(found.values()):.2f} over {len(found)} seeds"
            for name, found in self.scores.items()
            if found
        ]
        lines += [f"{name} failed: {why.strip()}" for name, why in self.failures.items()]
        return "\n".join(lines)


def _variants(recipe: Recipe, variants: object, keep: str) -> dict[str, Recipe]:
    variants = {recipe.algo: {}} if variants is None else variants
    if not isinstance(variants, Mapping) or not variants:
        raise InputError(
            "`variants` maps names to changes, as in {'fast': {'learning_rate': 0.01}}."
        )
    for name, changes in variants.items():
        if not isinstance(name, str) or not re.fullmatch(r"\w([\w .,=+-]{0,78}[\w+-])?", name):
            raise InputError(
                f"{short_repr(name)} cannot name a variant's folder: use up to 80 letters, digits, "
                "spaces and .,=+-_"
            )
        if not isinstance(changes, Mapping) or "seed" in changes:
            raise InputError(
                f"The variant {short_repr(name)} must be a table of settings other than `seed`."
            )
    if len({name.casefold() for name in variants}) < len(variants):
        raise InputError("Two variants' names differ only in case, so their folders could be one.")
    return {name: recipe.replace(**{"keep": keep, **changes}) for name, changes in variants.items()}


def _warn_if_unlike(recipes: dict[str, Recipe]) -> None:
    """Warn if a variant's loss also turns off the normalisation that other variants have."""
    if not any(recipe.normalize_returns for recipe in recipes.values()):
        return
    for name, recipe in recipes.items():
        sources = sources_of(recipe)
        if recipe.loss_fn and sources.uses_auto and "normalize_returns" not in sources.chosen:
            logger.warning(
                "The variant %s differs in more than its loss, since the auto recipe turns "
                "`normalize_returns` off for a loss of your own. Set it for the whole sweep: to "
                "true if your loss builds on `td_loss`, and otherwise to false.",
                short_repr(name),
            )


def _as_begun(recipe: Recipe, folder: Path) -> Recipe:
    """Give a variant the settings of its first seed, even if our recipes have since changed."""
    for run in sorted(folder.glob("seed-*")) if sources_of(recipe).has_recipe else ():
        done = read_score(run)
        if begun := done["recipe"] if done else settings_begun_with(run, recipe.env or ""):
            return as_before(recipe, begun)
    return recipe


def _is_for(score: Document, recipe: Recipe, episodes: int, data: str | None) -> bool:
    found = Recipe(**score["recipe"]), score["episodes"], score.get("data")
    return found == (recipe, episodes, data)


def _how_many(workers: int | None, runs: int, each: float, threads: int) -> int:
    """Return the number of local workers, by default as many as fit.

    A run takes `each` bytes, and keeps so many `threads` busy.
    """
    each += _PROCESS_BYTES
    fitting = max(1, int(resources.memory() // each))
    if workers is None:
        return min(max(1, resources.processors() // threads), fitting)
    count = min(parse_number("workers", workers, int, 1, 4096), runs)
    what = f"A sweep with {count} runs of {each / 1e9:,.1f} GB at a time"
    resources.require_memory(count * each, what, f"Lower `workers` to {fitting}.")
    return count


@contextmanager
def _workers(count: int, scheduler: str | None) -> Iterator[Callable[[Job], Future[Document]]]:
    if scheduler is None:
        with LocalWorkers(count) as pool:
            yield lambda job: pool.submit(pool.work, job)
        return
    distributed = import_optional("distributed", "dask", "A cluster")
    try:
        client = distributed.Client(scheduler, timeout=10, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(
            f"Cannot reach a Dask scheduler at {short_repr(scheduler)}: {error}"
        ) from error
    with client:
        executor = client.get_executor(pure=False)
        yield lambda job: executor.submit(work, job)


def _as_they_end(futures: Iterable[Future[Document]]) -> Iterator[Future[Document]]:
    """Yield futures as they finish. Each wait is short, since on Windows it blocks Ctrl-C."""
    left = set(futures)
    while left:
        ended, left = wait(left, 0.2, FIRST_COMPLETED)
        yield from ended


def sweep(
    recipe: Recipe,
    variants: Mapping[str, Mapping[str, object]] | None = None,
    seeds: int | Iterable[int] = 5,
    *,
    out: PathLike | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    episodes: int = 100,
    keep: str = "last",
    on_progress: Callable[[str], None] | None = None,
) -> SweepResult:
    """Train every variant with every seed, and return a `SweepResult`. Finished runs are kept.

    Args:
        recipe: The settings that all runs share.
        variants: The changes to the recipe by variant name, by default one variant without changes.
        seeds: The number of seeds, or a list of them.
        out: The folder in which each run gets VARIANT/seed-N, by default a new one under runs/.
        workers: The number of local processes, by default one per core as far as memory allows.
        scheduler: The address of a Dask scheduler, to run on a cluster instead.
        episodes: The number of episodes for each run's final score.
        keep: Which agent of each run is scored and saved: "last" or "best".
        on_progress: A function that is called with a line of text as each run ends.
    """
    require_names(recipe)
    if recipe.env and (name := qualified(recipe.env)) != recipe.env:
        recipe = recipe.replace(env=name)  # Workers have not imported its module.
    recipe = with_default_algo(recipe)
    counted = isinstance(seeds, str) or not isinstance(seeds, Iterable)
    listed: Any = range(parse_number("seeds", seeds, int, 1, MAX_SEEDS)) if counted else seeds
    listed = [as_seed(seed) for seed, _ in zip(listed, range(MAX_SEEDS + 1), strict=False)]
    if not 0 < len(listed) <= MAX_SEEDS or len(set(listed)) < len(listed):
        raise InputError(f"`seeds` must list 1 to {MAX_SEEDS:,} different seeds.")
    recipes = _variants(recipe, variants, keep)
    _warn_if_unlike(recipes)
    episodes = parse_number("episodes", episodes, int, 1, 10**7)
    path = [os.path.abspath(x) for x in sys.path] if scheduler is None else [os.getcwd()]
    # Whatever would make every run fail is raised now.
    each = dry_run(recipe.replace(device="cpu"), warn=not variants or bool(scheduler))
    for variant in recipes.values() if variants and not scheduler else ():
        with suppress(Exception):  # That variant's runs will say what is wrong with it.
            each = max(each, dry_run(variant.replace(device="cpu")))
    threads = max(x.threads + x.overlap for x in recipes.values())
    count = 0 if scheduler else _how_many(workers, len(recipes) * len(listed), each, threads)

    with _workers(count, scheduler) as submit:
        folder = (new_folder(recipe) if out is None else Path(out)).absolute()
        scores: dict[str, dict[int, float]] = {name: {} for name in recipes}
        pending, failures = {}, {}
        for name, planned in recipes.items():
            variant = _as_begun(planned, folder / name)
            data = variant.dataset and episodes_of(variant.dataset).digest
            for seed in listed:
                seeded, place = variant.replace(seed=seed), folder / name / f"seed-{seed}"
                done = read_score(place)
                if done and _is_for(done, seeded, episodes, data):
                    scores[name][seed] = score_in(done)
                else:
                    job = {"recipe": seeded.to_dict(), "out": str(place), "episodes": episodes}
                    pending[submit(job | {"path": path})] = name, seed
        for count, future in enumerate(_as_they_end(pending), 1):
            name, seed = pending[future]
            error = future.exception()
            outcome: Document = {"error": repr(error)} if error else future.result()
            if "error" in outcome:
                failures[f"{name}/seed-{seed}"] = outcome["error"]
            else:
                scores[name][seed] = outcome["score"]
            if on_progress:
                told = "failed" if "error" in outcome else f"{outcome['score']:.2f}"
                on_progress(f"[{count}/{len(pending)}] {name}, seed {seed}: {told}")
    in_order = {name: dict(sorted(x.items())) for name, x in scores.items()}
    return SweepResult(folder, in_order, failures, estimated=recipe.env is None)
