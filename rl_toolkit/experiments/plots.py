"""Draws learning curves with Matplotlib."""

from pathlib import Path
from typing import Any

import numpy as np

from rl_toolkit.errors import InputError, import_optional, pluralize
from rl_toolkit.experiments.comparison import find_runs
from rl_toolkit.runs.folder import METRICS_FILE
from rl_toolkit.runs.metrics import EVAL_INFO, INFO, MetricsRow, read_csv
from rl_toolkit.storage.atomic import PathLike, atomic_path

_RETURNS = {"episode_return": "Training return", "eval_return": "Evaluation return"}
_LEARNING = {"loss": "Loss", "q": "Mean Q-value", "grad_norm": "Gradient norm"}
Runs = list[list[MetricsRow]]


def _plain(value: float, position: object = None) -> str:
    """Format a tick label without an exponent, prefix or offset."""
    if abs(value) >= 1000:
        return f"{value:,.3f}".rstrip("0").rstrip(".")
    return np.format_float_positional(round(value, 14) + 0.0, 7, fractional=False, trim="-")


def _draw(axes: Any, runs: Runs, metric: str, color: str) -> None:
    """Draw the median of the runs, and the band from their first to their third quartile."""
    series = [np.array([(x["step"], x[metric]) for x in run if metric in x]) for run in runs]
    if not (series := [x for x in series if len(x)]):
        return
    steps = np.unique(np.concatenate([x[:, 0] for x in series]))
    values = [np.interp(steps, x[:, 0], x[:, 1], left=np.nan, right=np.nan) for x in series]
    low, middle, high = np.nanpercentile(values, [25, 50, 75], axis=0)
    axes.plot(steps, middle, color=color, marker="o" if len(steps) == 1 else None)
    axes.fill_between(steps, low, high, color=color, alpha=0.2, linewidth=0)


def _finish(axes: Any, metric: str, title: str) -> None:
    from matplotlib.ticker import MaxNLocator, NullFormatter

    low, high = axes.dataLim.intervaly
    if metric in ("loss", "grad_norm") and 0 < 100 * low < high < np.inf:
        axes.set_yscale("log")
    axes.set_title(title, parse_math=False)
    axes.set_xlabel("Environment steps")
    axes.xaxis.set_major_locator(MaxNLocator(4, integer=True))
    for axis in axes.xaxis, axes.yaxis:
        axis.set_major_formatter(_plain)
        axis.set_minor_formatter(NullFormatter())
    axes.grid(alpha=0.3)


def _rows_of_panels(variants: dict[str, Runs]) -> list[dict[str, str]]:
    """Return the rows of the figure, each with its panels' titles by metric."""
    names = (x for runs in variants.values() for run in runs for row in run for x in row)
    keys = dict.fromkeys(x.partition("/")[2] for x in names if x.startswith((INFO, EVAL_INFO)))
    about = [{INFO + x: f"Training {x}", EVAL_INFO + x: f"Evaluation {x}"} for x in keys]
    return [_RETURNS, *about, _LEARNING]


def _draw_environment(part: Any, env: str, variants: dict[str, Runs]) -> None:
    from matplotlib.lines import Line2D

    several = any(len(runs) > 1 for runs in variants.values())
    what = "median and interquartile range across seeds" if several else "learning curves"
    part.suptitle(what.capitalize() if env == "?" else f"{env}: {what}", parse_math=False)
    rows = _rows_of_panels(variants)
    panels = part.subplot_mosaic([[x for x in row for _ in range(6 // len(row))] for row in rows])
    lines, labels = [], []
    for i, (name, runs) in enumerate(variants.items()):
        if runs:
            for metric, axes in panels.items():
                _draw(axes, runs, metric, f"C{i}")
            lines.append(Line2D([], [], color=f"C{i}"))
            labels.append(f"{name} ({pluralize(len(runs), 'seed')})" if several else name)
    for row in rows:
        for metric, title in row.items():
            _finish(panels[metric], metric, title)
    for text in panels["episode_return"].legend(lines, labels).get_texts():
        text.set_parse_math(False)


def plot(*paths: PathLike, out: PathLike) -> None:
    """Draw learning curves of the sweep, variant or run folders `paths` to a PNG or SVG `out`."""
    if Path(out).suffix.lower() not in (".png", ".svg"):
        raise InputError(f"A plot's name must end in .png or .svg, but got '{out}'.")
    figures = import_optional("matplotlib.figure", "plot", "Plotting")
    groups = find_runs(paths)
    by_env = {
        env: {
            name: [read_csv(run / METRICS_FILE) for run in group.get(env, [])]
            for name, group in groups.items()
        }
        for env in sorted({env for group in groups.values() for env in group})
    }
    heights = [3.25 * len(_rows_of_panels(variants)) for variants in by_env.values()]
    figure = figures.Figure(figsize=(12, sum(heights)), layout="constrained")
    parts = figure.subfigures(len(heights), 1, squeeze=False, height_ratios=heights)[:, 0]
    for part, (env, variants) in zip(parts, by_env.items(), strict=True):
        _draw_environment(part, env, variants)
    with atomic_path(out) as partial:
        figure.savefig(partial, dpi=100)
