"""The charts of a report, apart from those of the explanation."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from rl_toolkit.experiments.plots import Curves
from rl_toolkit.program.ir import Array
from rl_toolkit.workflows.explanation.figures import Panel, label_for

_GREY = "#8a93a2"


def curve_panels(curves: Curves) -> Iterator[Panel]:
    def draw(metric: str, figure: Any) -> None:
        curves.draw(axes := figure.subplots(), metric)
        if len(curves.variants) > 1:
            curves.add_legend(axes)

    for row in curves.rows_of_panels():
        yield from (Panel(title, functools.partial(draw, metric)) for metric, title in row.items())


def histogram(returns: Array, random: Array | None) -> Panel:
    samples = {"Agent": (returns, "C0")} | (
        {} if random is None else {"Random play": (random, _GREY)}
    )

    def draw(figure: Any) -> None:
        axes = figure.subplots()
        edges = np.histogram_bin_edges(np.concatenate([x for x, _ in samples.values()]), 30)
        for name, (x, color) in samples.items():
            axes.hist(
                x, edges, weights=np.full(len(x), 100 / len(x)), color=color, alpha=0.7, label=name
            )
        axes.set(xlabel="Return", ylabel="Percent of episodes")
        axes.legend()

    return Panel("Returns of single episodes", draw)


def _rows(figure: Any, names: list[str], xlabel: str) -> Any:
    axes = figure.subplots()
    axes.set_yticks(range(len(names)), list(map(label_for, names)))
    axes.set(xlabel=xlabel, ylim=(len(names) - 0.5, -0.5))
    axes.grid(axis="x", alpha=0.3)
    return axes


def _height_for(rows: int) -> float:
    return 1 + 0.4 * rows


def intervals(
    title: str, xlabel: str, values: Mapping[str, tuple[float, ...]], line: float | None = None
) -> Panel:
    """Draw each (value, low, high) as a dot on a bar, with any reference `line`."""

    def draw(figure: Any) -> None:
        axes = _rows(figure, list(values), xlabel)
        for i, (value, low, high) in enumerate(values.values()):
            axes.plot([low, high], [i, i], f"C{i}", linewidth=6, alpha=0.4, solid_capstyle="butt")
            axes.plot(value, i, "o", color=f"C{i}")
        if line is not None:
            axes.axvline(line, color=_GREY, linestyle="--")

    return Panel(title, draw, _height_for(len(values)))


def dots(title: str, xlabel: str, values: Mapping[str, list[float]]) -> Panel:
    def draw(figure: Any) -> None:
        axes = _rows(figure, list(values), xlabel)
        for i, each in enumerate(values.values()):
            axes.plot(
                each, i + np.linspace(-0.2, 0.2, len(each) + 2)[1:-1], "o", color=f"C{i}", alpha=0.6
            )

    return Panel(title, draw, _height_for(len(values)))
