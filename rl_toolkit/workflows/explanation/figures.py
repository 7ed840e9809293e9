"""Draws the panels of an explanation with Matplotlib."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from rl_toolkit.agents.base import BaseAgent, codec_of, to_user_actions
from rl_toolkit.datasets.in_memory import Name
from rl_toolkit.envs.codecs.continuous import ContinuousCodec
from rl_toolkit.program.ir import Array
from rl_toolkit.workflows.explanation.inputs import Input, name_of_leaf
from rl_toolkit.workflows.explanation.rules import action_text
from rl_toolkit.workflows.explanation.saliency import Saliency
from rl_toolkit.workflows.explanation.states import States

_BARS, _BINS, _COLOURS, _COMPONENTS = 12, 24, 10, 4
_FEW = 6  # More numbered actions than this get a colour scale, in place of a legend.


class Panel(NamedTuple):
    """A picture with its title. `draw` fills a Matplotlib figure, of `height` inches."""

    title: str
    draw: Callable[[Any], None]
    height: float = 3.1


def label_for(text: object) -> str:
    """Return text that fits a label, and that Matplotlib does not take for a formula."""
    line = " ".join("".join(x if x.isprintable() else " " for x in str(text)).split())
    return (line if len(line) <= 28 else line[:27] + "…").replace("$", r"\$")


def importance_panel(importance: dict[Name, float]) -> Panel:
    shown = dict(itertools.islice(importance.items(), _BARS))

    def draw(figure: Any) -> None:
        axes = figure.subplots()
        bars = axes.barh(
            range(len(shown)), list(shown.values()), tick_label=list(map(label_for, shown))
        )
        axes.bar_label(bars, [f"{x:.0%}" for x in shown.values()], padding=3)
        axes.set(xticks=[], xlim=(0, 1.15 * max(*shown.values(), 0.01)))
        axes.invert_yaxis()
        axes.spines[["top", "right", "bottom"]].set_visible(False)

    some = f" (the first {_BARS} of {len(importance):,})" if len(importance) > _BARS else ""
    return Panel(f"Importance of each input{some}", draw, 0.4 + 0.25 * max(len(shown), 4))


class _Axis(NamedTuple):
    """An input cut into bins: each state's bin, the bins' edges, and any text for each bin."""

    name: str
    bins: Array
    edges: Array
    ticks: list[str]

    @staticmethod
    def of(x: Input | None, states: States) -> "_Axis":
        if x is None:
            return _Axis("", np.zeros(len(states), int), np.array([-0.5, 0.5]), [""])
        values = x.values(states.parts).astype(float)
        distinct, bins, counts = np.unique(values, return_inverse=True, return_counts=True)
        if x.labels or len(distinct) <= _BINS:
            kept = np.sort(np.argsort(-counts)[:_BINS])
            bins = np.where(np.isin(bins, kept), np.searchsorted(kept, bins), -1)
            ticks = [label_for(x.text_of(v) if x.labels else f"{v:.6g}") for v in distinct[kept]]
            return _Axis(label_for(x.name), bins, np.arange(len(kept) + 1) - 0.5, ticks)
        low, high = np.quantile(distinct, [0.005, 0.995])
        edges = np.linspace(low, high, _BINS + 1)
        return _Axis(label_for(x.name), np.digitize(values, edges[1:-1]), edges, [])

    def label(self, axis: Any, **style: Any) -> None:
        axis.set_label_text(self.name)
        if self.ticks:
            skip = 1 + len(self.ticks) // 13
            axis.set_ticks(range(0, len(self.ticks), skip), self.ticks[::skip], **style)


def action_panels(
    agent: BaseAgent, states: States, chosen: Array, top: list[Input]
) -> Iterator[Panel]:
    """Yield maps of the agent's action over the first two of `top`, in the states that it met."""
    x, y = _Axis.of(top[0], states), _Axis.of(top[1] if top[1:] else None, states)
    by = " and ".join(str(each.name) for each in top[:2])
    codec, space = codec_of(agent), agent.spec.actions
    assert space
    if isinstance(codec, ContinuousCodec):
        boxes = zip(space.leaves(), space.split(to_user_actions(agent, chosen)), strict=True)
        components = [
            (name_of_leaf(("action", *path)) + (f"[{i}]" if part[0].size > 1 else ""), column)
            for (path, leaf), part in boxes
            for i, column in enumerate(part.reshape(len(part), -1).T if leaf.kind == "box" else ())
        ]
        for name, values in components[:_COMPONENTS]:
            yield Panel(f"Mean {name} by {by}", functools.partial(_draw_means, x, y, values))
        if codec.discrete is None:
            return
        index = codec.split(chosen)[1]
        distinct, codes = np.unique(index, axis=0, return_inverse=True)
        names = [", ".join(str(part) for part in codec.discrete[each]) for each in distinct]
    else:
        distinct, codes = np.unique(chosen, axis=0, return_inverse=True)
        if len(distinct) > _FEW and not (space.shape or space.children or agent.spec.labels):
            draw = functools.partial(_draw_numbers, x, y, to_user_actions(agent, chosen))
            yield Panel(f"Most frequent action by {by}", draw)
            return
        names = [action_text(agent, each) for each in distinct]
    draw = functools.partial(_draw_choices, x, y, codes.ravel(), names)
    yield Panel(f"Most frequent action by {by}", draw)


def _totals(x: _Axis, y: _Axis, weights: Array) -> Array:
    totals, shown = np.zeros((len(y.edges) - 1, len(x.edges) - 1)), (x.bins >= 0) & (y.bins >= 0)
    np.add.at(totals, (y.bins[shown], x.bins[shown]), weights[shown])
    return totals


def _draw_cells(figure: Any, x: _Axis, y: _Axis, cells: Array, **style: Any) -> Any:
    axes, unseen = figure.subplots(), _totals(x, y, np.ones(len(x.bins))) == 0
    mesh = axes.pcolormesh(x.edges, y.edges, np.ma.array(cells, mask=unseen), **style)
    x.label(axes.xaxis, **{"rotation": 40, "ha": "right"} if len("".join(x.ticks)) > 40 else {})
    y.label(axes.yaxis)
    return mesh


def _draw_means(x: _Axis, y: _Axis, values: Array, figure: Any) -> None:
    means = _totals(x, y, values) / _totals(x, y, np.ones(len(values))).clip(min=1)
    figure.colorbar(_draw_cells(figure, x, y, means))


def _draw_numbers(x: _Axis, y: _Axis, actions: Array, figure: Any) -> None:
    distinct = np.unique(actions)
    cells = distinct[np.argmax([_totals(x, y, actions == each) for each in distinct], 0)]
    scale = figure.colorbar(_draw_cells(figure, x, y, cells), label="Action")
    scale.locator.set_params(integer=True)


def _draw_choices(x: _Axis, y: _Axis, codes: Array, names: list[str], figure: Any) -> None:
    from matplotlib import colormaps
    from matplotlib.patches import Patch

    has_others = len(names) > _COLOURS
    usual = np.sort(np.argsort(-np.bincount(codes))[: _COLOURS - has_others])
    groups = [codes == code for code in usual] + [~np.isin(codes, usual)] * has_others
    labels = [label_for(names[code]) for code in usual] + ["any other"] * has_others
    cells, colours = np.argmax([_totals(x, y, group) for group in groups], 0), colormaps["tab10"]
    axes = _draw_cells(figure, x, y, cells, cmap=colours, vmin=-0.5, vmax=_COLOURS - 0.5).axes
    patches = [Patch(color=colours(i)) for i in range(len(labels))]
    axes.legend(patches, labels, title="Action", loc="upper left", bbox_to_anchor=(1, 1))


def saliency_panel(name: str, saliency: Saliency) -> Panel:
    def draw(figure: Any) -> None:
        grid = figure.subplots(2, len(saliency.maps), squeeze=False)
        for (above, below), image, heat, action in zip(grid.T, *saliency, strict=True):
            image = (image - image.min()) / (np.ptp(image) or 1)
            above.imshow(image.transpose(1, 2, 0) if len(image) == 3 else _grey(image), "gray")
            above.set_title(f"Action {label_for(action)}".replace(", ", ",\n"), fontsize="small")
            below.imshow(heat, "inferno", vmin=0, vmax=1)
        for axes in grid.flat:
            axes.set_axis_off()

    return Panel(f"What the agent saw in {name}, and its saliency", draw)


def _grey(image: Array) -> Array:
    """Blend the channels, the later ones brighter, so that stacked frames show a trail."""
    return np.tensordot(np.arange(1, len(image) + 1), image, 1)
