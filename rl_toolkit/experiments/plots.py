"""Draws learning curves with Matplotlib."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rl_toolkit.errors import InputError, import_optional, pluralize
from rl_toolkit.experiments.comparison import Groups, find_runs
from rl_toolkit.program.ir import Array
from rl_toolkit.recipes.parsing import read_document
from rl_toolkit.runs.folder import METRICS_FILE, RECIPE_FILE
from rl_toolkit.runs.metrics import EVAL_INFO, INFO, MetricsRow, read_csv
from rl_toolkit.storage.atomic import PathLike, atomic_path

_RETURNS = {"episode_return": "Training return", "eval_return": "Evaluation return"}
_LEARNING = {"loss": "Loss", "q": "Mean Q-value", "grad_norm": "Gradient norm"}
_MAX_POINTS = 400
Runs = list[list[MetricsRow]]


class Curves(NamedTuple):
    """The metrics of each variant's runs on one task, and what their steps count."""

    variants: dict[str, Runs]
    unit: str

    @staticmethod
    def by_environment(groups: Groups) -> dict[str, "Curves"]:
        found = {}
        for env in sorted({env for group in groups.values() for env in group}):
            folders = {name: group.get(env, []) for name, group in groups.items()}
            kinds = {_unit_of(run) for runs in folders.values() for run in runs}
            rows = {
                name: [read_csv(x / METRICS_FILE) for x in runs] for name, runs in folders.items()
            }
            found[env] = Curves(rows, " or ".join(sorted(kinds)).capitalize())
        return found

    @property
    def has_several_seeds(self) -> bool:
        return any(len(runs) > 1 for runs in self.variants.values())

    def rows_of_panels(self) -> list[dict[str, str]]:
        """Return the titles, by metric, of the panels that have data. Related ones share a row."""
        rows = (row for runs in self.variants.values() for run in runs for row in run)
        names = dict.fromkeys(name for row in rows for name in row)
        keys = dict.fromkeys(x.partition("/")[2] for x in names if x.startswith((INFO, EVAL_INFO)))
        about = [{INFO + x: f"Training {x}", EVAL_INFO + x: f"Evaluation {x}"} for x in keys]
        panels = (
            {k: x for k, x in row.items() if k in names} for row in (_RETURNS, *about, _LEARNING)
        )
        return list(filter(None, panels))

    def draw(self, axes: Any, metric: str) -> None:
        for i, runs in enumerate(self.variants.values()):
            _draw(axes, runs, metric, f"C{i}")
        _finish(axes, metric, self.unit)

    def add_legend(self, axes: Any) -> None:
        from matplotlib.lines import Line2D

        lines, labels = [], []
        for i, (name, runs) in enumerate(self.variants.items()):
            if runs:
                lines.append(Line2D([], [], color=f"C{i}"))
                seeds = f" ({pluralize(len(runs), 'seed')})" if self.has_several_seeds else ""
                labels.append(name + seeds)
        for text in axes.legend(lines, labels).get_texts():
            text.set_parse_math(False)


def _unit_of(run: Path) -> str:
    return "updates" if read_document(run / RECIPE_FILE).get("offline") else "environment steps"


def _plain(value: float, position: object = None) -> str:
    """Format a tick label without an exponent, prefix or offset."""
    if abs(value) >= 1000:
        return f"{value:,.3f}".rstrip("0").rstrip(".")
    return np.format_float_positional(round(value, 14) + 0.0, 7, fractional=False, trim="-")


def _thinned(points: Array) -> Array:
    """Average neighbouring (step, value) points, so that a long run's curve stays small."""
    if len(points) <= _MAX_POINTS:
        return points
    return np.array([x.mean(0) for x in np.array_split(points, _MAX_POINTS)])


def _draw(axes: Any, runs: Runs, metric: str, color: str) -> None:
    """Draw the median of the runs, and the band from their first to their third quartile."""
    series = [np.array([(x["step"], x[metric]) for x in run if metric in x]) for run in runs]
    if not (series := [_thinned(x) for x in series if len(x)]):
        return
    steps = np.unique(np.concatenate([x[:, 0] for x in series]))
    steps = steps[np.unique(np.linspace(0, len(steps) - 1, _MAX_POINTS).round().astype(int))]
    values = [np.interp(steps, x[:, 0], x[:, 1], left=np.nan, right=np.nan) for x in series]
    low, middle, high = np.nanpercentile(values, [25, 50, 75], axis=0)
    axes.plot(steps, middle, color=color, marker="o" if len(steps) == 1 else None)
    axes.fill_between(steps, low, high, color=color, alpha=0.2, linewidth=0)


def _finish(axes: Any, metric: str, unit: str) -> None:
    from matplotlib.ticker import MaxNLocator, NullFormatter

    low, high = axes.dataLim.intervaly
    if metric in ("loss", "grad_norm") and 0 < 100 * low < high < np.inf:
        axes.set_yscale("log")
    axes.set_xlabel(unit)
    axes.xaxis.set_major_locator(MaxNLocator(4, integer=True))
    for axis in axes.xaxis, axes.yaxis:
        axis.set_major_formatter(_plain)
        axis.set_minor_formatter(NullFormatter())
    axes.grid(alpha=0.3)


def _draw_environment(part: Any, env: str, curves: Curves) -> None:
    several, rows = curves.has_several_seeds, curves.rows_of_panels()
    what = "median and interquartile range across seeds" if several else "learning curves"
    part.suptitle(what.capitalize() if env == "?" else f"{env}: {what}", parse_math=False)
    panels = part.subplot_mosaic([[x for x in row for _ in range(6 // len(row))] for row in rows])
    for row in rows:
        for metric, title in row.items():
            curves.draw(panels[metric], metric)
            panels[metric].set_title(title, parse_math=False)
    curves.add_legend(panels[next(iter(rows[0]))])


def plot(*paths: PathLike, out: PathLike) -> None:
    """Draw learning curves of the sweep, variant or run folders `paths` to a PNG or SVG `out`."""
    if Path(out).suffix.lower() not in (".png", ".svg"):
        raise InputError(f"A plot's name must end in .png or .svg, but got '{out}'.")
    figures = import_optional("matplotlib.figure", "plot", "Plotting")
    found = Curves.by_environment(find_runs(paths))
    if not (by_env := {env: curves for env, curves in found.items() if curves.rows_of_panels()}):
        raise InputError("There is nothing to plot yet: no run has ended an episode or an update.")
    heights = [3.25 * len(curves.rows_of_panels()) for curves in by_env.values()]
    figure = figures.Figure(figsize=(12, sum(heights)), layout="constrained")
    parts = figure.subfigures(len(heights), 1, squeeze=False, height_ratios=heights)[:, 0]
    for part, (env, curves) in zip(parts, by_env.items(), strict=True):
        _draw_environment(part, env, curves)
    with atomic_path(out) as partial:
        figure.savefig(partial, dpi=100)
