"""`plot`."""

from pathlib import Path
from typing import Any

import numpy as np

from rl_toolkit.errors import InputError, counted, require
from rl_toolkit.experiments.groups import find_runs
from rl_toolkit.runs.folder import METRICS_FILE
from rl_toolkit.runs.metrics import Row, read_csv
from rl_toolkit.storage.atomic import PathLike, replacing

_PANELS = {
    "episode_return": "Training return",
    "eval_return": "Evaluation return",
    "loss": "Loss",
    "q": "Mean Q-value",
    "grad_norm": "Gradient norm",
}


def _draw(axes: Any, runs: list[list[Row]], metric: str, color: str) -> None:
    """The median of the runs, and the band from their first to their third quartile."""
    series = [
        np.array([(row["step"], row[metric]) for row in run if metric in row]) for run in runs
    ]
    if not (series := [x for x in series if len(x)]):
        return
    steps = np.unique(np.concatenate([x[:, 0] for x in series]))
    values = [np.interp(steps, x[:, 0], x[:, 1], left=np.nan, right=np.nan) for x in series]
    low, middle, high = np.nanpercentile(values, [25, 50, 75], axis=0)
    axes.plot(steps, middle, color=color, marker="o" if len(steps) == 1 else None)
    axes.fill_between(steps, low, high, color=color, alpha=0.2, linewidth=0)
    if metric in ("loss", "grad_norm") and low.min() > 0:
        axes.set_yscale("log")


def plot(*paths: PathLike, out: PathLike) -> None:
    """Draw the learning curves of sweep, variant or run folders, as a PNG or SVG."""
    if Path(out).suffix.lower() not in (".png", ".svg"):
        raise InputError(f"A plot's name must end in .png or .svg, but got '{out}'.")
    figures = require("matplotlib.figure", "plot", "Plotting")
    from matplotlib.lines import Line2D
    from matplotlib.ticker import EngFormatter

    groups = find_runs(paths)
    envs = sorted({env for group in groups.values() for env in group})
    figure = figures.Figure(figsize=(12, 6.5 * len(envs)), layout="constrained")
    for env, part in zip(envs, figure.subfigures(len(envs), 1, squeeze=False)[:, 0], strict=True):
        part.suptitle(f"{env}: median and interquartile range across seeds", parse_math=False)
        panels = part.subplot_mosaic(
            [
                ["episode_return"] * 3 + ["eval_return"] * 3,
                [x for x in list(_PANELS)[2:] for _ in range(2)],
            ]
        )
        lines, labels = [], []
        for i, (name, group) in enumerate(groups.items()):
            if runs := [read_csv(run / METRICS_FILE) for run in group.get(env, [])]:
                for metric, axes in panels.items():
                    _draw(axes, runs, metric, f"C{i}")
                lines.append(Line2D([], [], color=f"C{i}"))
                labels.append(f"{name} ({counted(len(runs), 'seed')})")
        for metric, axes in panels.items():
            axes.set(title=_PANELS[metric], xlabel="Environment steps")
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
            axes.grid(alpha=0.3)
        for text in panels["episode_return"].legend(lines, labels).get_texts():
            text.set_parse_math(False)
    with replacing(out) as partial:
        figure.savefig(partial, dpi=100)
