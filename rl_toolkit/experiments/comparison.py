"""Compares variants by IQM and probability of improvement, with bootstrap intervals.

This follows Agarwal et al., "Deep RL at the edge of the statistical precipice", 2021.
"""

import itertools
import json
import statistics
import tomllib
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rl_toolkit.agents.config import DQNConfig
from rl_toolkit.aliases import released_names
from rl_toolkit.envs.registry import is_versioned
from rl_toolkit.errors import InputError
from rl_toolkit.program.ir import Array
from rl_toolkit.recipes.config import FUNCTIONS, TrainConfig
from rl_toolkit.recipes.parsing import read_document
from rl_toolkit.recipes.recipe import as_toml
from rl_toolkit.runs.folder import METRICS_FILE, RECIPE_FILE, read_score, score_in
from rl_toolkit.storage.atomic import PathLike

RESAMPLES = 2000
ENOUGH_SEEDS = 10


class Interval(NamedTuple):
    """A value with its 95% stratified bootstrap interval."""

    value: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.value:.2f} [{self.low:.2f}, {self.high:.2f}]"


@dataclass(frozen=True)
class Comparison:
    """The result of `compare`. Each dict is keyed by the name of a variant.

    Attributes:
        runs: The number of finished runs.
        mean: The mean of the runs' final scores.
        iqm: The interquartile mean of the scores, with its 95% bootstrap interval.
        improvement: At `[a][b]`, the probability that a run of a beats a run of b.
        notes: Caveats, such as too few seeds.
    """

    runs: dict[str, int]
    mean: dict[str, float]
    iqm: dict[str, Interval]
    improvement: dict[str, dict[str, Interval]]
    notes: list[str]

    def __str__(self) -> str:
        width = max(7, *map(len, self.runs))
        lines = [f"{'variant':{width}}  runs       mean  IQM [95% interval]"]
        for name, n in self.runs.items():
            lines.append(f"{name:{width}}  {n:4}  {self.mean[name]:9.2f}  {self.iqm[name]}")
        for a, b in itertools.combinations(self.runs, 2):
            lines.append(f"P({a} > {b}) = {self.improvement[a][b]}")
        return "\n".join(lines + self.notes)


def interquartile_mean(strata: Sequence[Array]) -> float:
    scores = np.sort(np.concatenate(strata))
    return float(scores[len(scores) // 4 : len(scores) - len(scores) // 4].mean())


def probability_of_improvement(strata: Sequence[Array]) -> float:
    """Compare the first half of `strata`, one variant's, with the second half.

    A tie counts half.
    """
    pairs = zip(strata[: len(strata) // 2], strata[len(strata) // 2 :], strict=True)
    return float(np.mean([(1 + np.sign(x[:, None] - y).mean()) / 2 for x, y in pairs]))


def bootstrap_interval(
    statistic: Callable[[Sequence[Array]], float], strata: Sequence[Array]
) -> Interval:
    """Return a statistic with its interval, resampling runs within each stratum (environment)."""
    generator = np.random.default_rng(0)
    draws = [generator.choice(x, (RESAMPLES, len(x))) for x in strata]
    low, high = np.percentile(list(map(statistic, zip(*draws, strict=True))), [2.5, 97.5])
    return Interval(statistic(strata), float(low), float(high))


def compare(*paths: PathLike) -> Comparison:
    """Compare the final scores in the sweep, variant or run folders `paths`.

    Return a `Comparison`.
    """
    groups, notes = find_runs(paths), []
    envs = sorted({env for group in groups.values() for env in group})
    scores: dict[str, list[Array]] = {}
    for name, group in groups.items():
        found = [[read_score(run) for run in group.get(env, [])] for env in envs]
        scores[name] = [np.array([score_in(x) for x in stratum if x]) for stratum in found]
        if lacking := [env for env, x in zip(envs, scores[name], strict=True) if not len(x)]:
            raise InputError(
                f"'{name}' has no finished and scored run on {lacking[0]}, so it cannot be "
                "compared."
            )
        if any(x and "estimate" in x for stratum in found for x in stratum):
            notes.append(f"{name}: these are estimates of the discounted return, not scores.")
        if unfinished := sum(stratum.count(None) for stratum in found):
            notes.append(f"{name}: {unfinished} unfinished runs are left out.")
        if (fewest := min(map(len, scores[name]))) < ENOUGH_SEEDS:
            notes.append(
                f"{name}: too few seeds ({fewest}) to trust the intervals, which come out narrow. "
                f"Use {ENOUGH_SEEDS} or more."
            )
    if len(envs) > 1:
        notes.append("Each environment's scores run from 0 for its worst run to 1 for its best.")
        pooled = [np.concatenate(column) for column in zip(*scores.values(), strict=True)]
        for name, strata in scores.items():
            pairs = zip(strata, pooled, strict=True)
            scores[name] = [(x - every.min()) / (np.ptp(every) or 1) for x, every in pairs]

    def improvement(a: str, b: str) -> Interval:
        return bootstrap_interval(probability_of_improvement, scores[a] + scores[b])

    return Comparison(
        runs={name: sum(map(len, x)) for name, x in scores.items()},
        mean={name: statistics.fmean(map(np.mean, x)) for name, x in scores.items()},
        iqm={name: bootstrap_interval(interquartile_mean, x) for name, x in scores.items()},
        improvement={a: {b: improvement(a, b) for b in scores if b != a} for a in scores},
        notes=notes,
    )


Groups = dict[str, dict[str, list[Path]]]  # Run folders by variant, then by environment.


def find_runs(paths: tuple[PathLike, ...]) -> Groups:
    """Group runs by their settings. A group is named after its variant, or else its first run."""
    if not paths:
        raise InputError("Name at least one sweep, variant or run folder.")
    usual = asdict(DQNConfig()) | asdict(TrainConfig()) | dict.fromkeys(FUNCTIONS)
    defaults = tomllib.loads(as_toml(usual))
    found: dict[tuple[str, str], list[Path]] = {}
    for path in map(Path, paths):
        files = [x for depth in range(4) for x in sorted(path.glob("*/" * depth + METRICS_FILE))]
        if not files:
            raise InputError(f"There is no run in '{path}'.")
        for run in (file.parent.resolve() for file in files):
            # The defaults stand in for settings that are newer than a run.
            settings = defaults | read_document(run / RECIPE_FILE)
            variant = run.parent.name if run.name.startswith("seed-") else ""
            key = variant, json.dumps(settings | {"seed": 0, "track": None}, sort_keys=True)
            members = found.setdefault(key, [])
            if run not in members:
                members.append(run)
    groups: Groups = {}
    for (variant, settings_text), members in found.items():
        env = json.loads(settings_text).get("env", "?")
        env = env.rpartition(":")[2] if is_versioned(env) else env  # With or without its module.
        home = members[0].parent if variant else members[0]
        names = (home.name, f"{home.parent.name}/{home.name}", str(home))
        groups.setdefault(next(x for x in names if env not in groups.get(x, ())), {})[env] = members
    return groups


__getattr__ = released_names(__name__)
