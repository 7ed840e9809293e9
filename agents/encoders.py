"""Turns an environment's observations into a network's input, inside the compiled program."""

import math
from typing import NamedTuple

from rl_toolkit.agents.config import DQNConfig
from rl_toolkit.agents.normalizers import Standardizer, UnitFreeStandardizer
from rl_toolkit.agents.rows import RowLeaf, along, fold, presence, row_leaves, unfold
from rl_toolkit.autodiff.functions import concatenate, flatten, one_hot
from rl_toolkit.autodiff.indexing import ensure
from rl_toolkit.autodiff.tensor import Tensor, full, where
from rl_toolkit.envs.sets import present_rows
from rl_toolkit.envs.spaces import ACHIEVED_GOAL, DESIRED_GOAL, MASK_KEY, PRESENT, Path, Space
from rl_toolkit.envs.types import Raw
from rl_toolkit.errors import InputError, logger
from rl_toolkit.nn import Module
from rl_toolkit.program.ir import FLOAT32, FLOAT64, Shape
from rl_toolkit.settings import conflict

MAX_INPUTS = 10_000_000
VECTOR = "vector"
InputShapes = Shape | dict[str, Shape]
Encoded = Tensor | dict[str, Tensor]


def is_large(image: Shape) -> bool:
    """Return whether an image (channels, height, width) is large enough for the Nature CNN."""
    return min(image[1:]) >= 36


def _image_layout(space: Space, setting: str) -> str | None:
    """Return where an image has its channels, or None for anything treated as a vector."""
    shape = space.shape
    if space.kind != "box" or setting == "flat" or not math.prod(shape):
        return None
    if len(shape) == 2 and space.pixels and min(shape) >= 16:
        return "channels_first"
    if len(shape) not in (3, 4) or (len(shape) == 4 and not space.pixels):
        return None
    first, middle, last = shape[-3:]
    if setting != "auto":
        return setting
    if first == last:
        raise InputError(
            f"Observations of shape {shape} could have their channels first or last. Set "
            "`image_layout` to channels_first or channels_last, or to flat if they are not images."
        )
    channels_last = first == middle or (middle != last and last < first)
    return "channels_last" if channels_last else "channels_first"


def _is_ambiguous(shape: Shape) -> bool:
    """Return whether no two sides are equal and neither end is clearly the shortest."""
    first, middle, last = shape[-3:]
    channels, side = min(first, last), min(middle, max(first, last))
    return middle not in (first, last) and side < channels * (2 if channels <= 4 else 4)


def _has_frames_last(shape: Shape) -> bool:
    """Return whether a shape begins with its height and width, as (84, 84, 3, 4) does."""
    return len(shape) == 4 and min(shape[:2]) >= 16 and max(shape[2:]) < min(shape[:2])


def _possible_images(space: Space) -> list[Space]:
    """Return the leaves that are neither the action mask nor in a set."""
    return [x.space for x in row_leaves(space) if x.owner is None and x.path[:1] != (MASK_KEY,)]


def set_name(path: Path) -> str:
    """Return the key of a set among a network's inputs."""
    name = ".".join(map(str, path))
    return f"{name}_set" if name == VECTOR else name


def guessed_layouts(space: Space) -> dict[Shape, str]:
    """Return the layout that is assumed for each ambiguous image, or raise if none is likely."""
    guessed = {}
    for leaf in _possible_images(space):
        if len(leaf.shape) < 3:
            continue
        if leaf.pixels and _has_frames_last(leaf.shape):
            raise InputError(
                f"Observations of shape {leaf.shape} seem to be frames that are stacked last. If "
                "so, set `image_layout` to frames_last, or else to channels_first or channels_last."
            )
        if (layout := _image_layout(leaf, "auto")) and _is_ambiguous(leaf.shape):
            guessed[leaf.shape] = layout
    return guessed


def check_layouts(space: Space, config: DQNConfig) -> None:
    """Warn of ambiguous images for a new agent. A saved agent keeps the layout that it has."""
    if config.image_layout != "auto":
        return
    for shape, layout in guessed_layouts(space).items():
        logger.warning(
            "Observations of shape %s are read as %s, but their layout is ambiguous. Set "
            "`image_layout` to channels_first or channels_last, or to flat if they are not images.",
            shape,
            layout,
        )


def _image_shape(shape: Shape, layout: str) -> Shape:
    if layout == "frames_last":
        return (math.prod(shape[2:]), *shape[:2])
    if layout == "channels_last":
        return (math.prod(shape[:-3]) * shape[-1], *shape[-3:-1])
    return (math.prod(shape[:-2]), *shape[-2:])


def image_shapes(space: Space, setting: str) -> list[Shape]:
    """Return the (channels, height, width) of each image that a network would be given."""
    leaves = _possible_images(space)
    layouts = [_image_layout(leaf, setting) for leaf in leaves]
    return [_image_shape(x.shape, way) for x, way in zip(leaves, layouts, strict=True) if way]


class LeafEncoding(NamedTuple):
    """How one leaf of an observation is encoded.

    `name` is the network input that it goes into, or None for a mask, which the network never sees.
    `frequencies` are those of its Fourier features.
    """

    name: str | None
    space: Space
    layout: str | None
    standardizer: str | None
    frequencies: tuple[int, ...] = ()

    @staticmethod
    def of(leaf: RowLeaf, config: DQNConfig, alone: bool) -> "LeafEncoding":
        path, space, owner = leaf
        layout = _image_layout(space, config.image_layout) if owner is None else None
        marks_rows = owner is not None and path == (*owner, PRESENT)
        if marks_rows or (path[:1] == (MASK_KEY,) and not alone):
            return LeafEncoding(None, space, layout, None)
        name = ".".join(map(str, path))
        if owner is not None:
            name = set_name(owner)
        elif config.join_obs and (name == VECTOR or not layout):
            name = f"{name}_image" if layout else VECTOR
        scaled = config.normalize_obs and space.kind == "box"
        if layout and config.standardizer == "classic":
            scaled = scaled and not space.pixels
        elif layout:
            is_photo = space.pixels and is_large(_image_shape(space.shape, layout))
            scaled = scaled and not is_photo and space.storage.kind != "b"
        count = config.fourier_features if space.kind == "box" and not layout else 0
        frequencies = tuple(2 ** (i + 1) for i in range(count))
        return LeafEncoding(
            name, space, layout, config.standardizer if scaled else None, frequencies
        )

    @property
    def width(self) -> int:
        """The number of inputs that the leaf becomes."""
        numbers = sum(self.space.sizes) or math.prod(self.space.shape)
        return numbers * (1 + 2 * len(self.frequencies))

    def statistics(self) -> Standardizer | None:
        shape = self.space.shape
        if self.standardizer != "unit_free":
            return Standardizer(shape) if self.standardizer else None
        if self.layout == "channels_last":
            shape = (*shape[:-3], 1, 1, shape[-1])
        elif self.layout == "frames_last":
            shape = (1, 1, *shape[2:])
        elif self.layout:
            shape = (*shape[:-2], 1, 1)
        return UnitFreeStandardizer(shape)


class GoalDifference(Module):
    """Computes the desired goal minus the achieved one, followed by the magnitudes of that.

    A policy mostly depends on where the goal is relative to the agent, which a network is slow to
    work out by itself.
    """

    def __init__(self, observations: Space, config: DQNConfig) -> None:
        goal = observations.goal_space
        if goal is None or _image_layout(goal, config.image_layout):
            raise conflict(
                f"the observations must be a Dict whose `{ACHIEVED_GOAL}` and `{DESIRED_GOAL}` are "
                "vectors of one shape.",
                goal_difference=True,
            )
        self.width = 2 * math.prod(goal.shape)
        self.statistics = UnitFreeStandardizer((self.width,)) if config.normalize_obs else None

    def forward(self, obs: dict[str, Tensor]) -> Tensor:
        desired, achieved = flatten(obs[DESIRED_GOAL]), flatten(obs[ACHIEVED_GOAL])
        dtype = FLOAT64 if desired.dtype == FLOAT64 else FLOAT32
        difference = (desired.astype(dtype) - achieved.astype(dtype)).astype(FLOAT32)
        x = concatenate([difference, abs(difference)], 1)
        return self.statistics(x) if self.statistics else x


class Encoder(Module):
    """Converts observations to float32 images (batch, channels, height, width) and one vector.

    Discrete values become one-hot. With several inputs, the result is a dict of the images by key,
    and "vector". Without `join_obs`, each vector has its own key too. A set becomes (batch, rows,
    width), whose last column is 1 in the rows that are present. The other rows are all 0.
    A team's inputs have an axis of players after the batch axis, which `shapes` leaves out too.
    """

    goal: GoalDifference | None = None

    def __init__(self, space: Space | None, config: DQNConfig) -> None:
        self.space = space
        leaves = list(row_leaves(space)) if space else []
        self.plan = tuple(LeafEncoding.of(leaf, config, alone=len(leaves) == 1) for leaf in leaves)
        if sum(x.width for x in self.plan) > MAX_INPUTS:
            raise InputError(f"Observations may have at most {MAX_INPUTS:,} inputs once encoded.")
        self.by_key = not config.join_obs and bool(space and space.children)
        self.statistics = tuple(x.statistics() for x in self.plan)
        if space and config.goal_difference:
            self.goal = GoalDifference(space, config)

    @property
    def shapes(self) -> InputShapes:
        """The shape of the network's input without the batch axis, or a dict of such shapes."""
        shapes: dict[str, Shape] = {}
        for x in self.plan:
            if x.name is not None and x.layout:
                shapes[x.name] = _image_shape(x.space.shape, x.layout)
            elif x.name is not None:
                shapes[x.name] = (shapes.get(x.name, (0,))[0] + x.width,)
        for path, part in self.space.sets() if self.space else ():
            shapes[set_name(path)] = part.n_rows, shapes[set_name(path)][0] + 1
        if self.goal:
            shapes[VECTOR] = (shapes.get(VECTOR, (0,))[0] + self.goal.width,)
        return shapes if self.by_key or len(shapes) != 1 else next(iter(shapes.values()))

    def forward(self, obs: Raw) -> Encoded:
        if self.space is None:
            array: Tensor = obs
            return array if array.dtype == FLOAT32 else array.astype(FLOAT32)
        inputs: dict[str, list[Tensor]] = {}
        leaves = zip(self.space.split(obs), presence(self.space, obs), self.plan, strict=True)
        for i, (x, present, encoding) in enumerate(leaves):
            if encoding.name is None:
                continue
            leading = 1 if present is None else 2
            if x.ndim < leading or x.shape[leading:] != encoding.space.shape:
                raise InputError(
                    f"Expected a batch of observations in {self.space.parts[i]}, but got shape "
                    f"{x.shape}."
                )
            encoded = self._encode(i, x) if present is None else self._encode_rows(i, x, present)
            inputs.setdefault(encoding.name, []).extend(encoded)
        for path, _ in self.space.sets():
            present, name = present_rows(self.space, obs, path), set_name(path)
            inputs[name].append(present[:, :, None].astype(FLOAT32))
            if not present.shape[1]:  # A Box without rows gets an absent one, as a Sequence has.
                inputs[name] = [
                    full((len(present), 1, x.shape[2]), 0, FLOAT32, x.device) for x in inputs[name]
                ]
        if self.goal:
            inputs.setdefault(VECTOR, []).append(self.goal(obs))
        joined = {key: xs[0] if len(xs) == 1 else concatenate(xs, -1) for key, xs in inputs.items()}
        return joined if self.by_key or len(joined) != 1 else next(iter(joined.values()))

    def _encode(self, i: int, x: Tensor, present: Tensor | None = None) -> list[Tensor]:
        """Return the inputs that a batch of leaf `i` becomes."""
        (_, leaf, layout, _, frequencies), standardize = self.plan[i], self.statistics[i]
        if standardize:
            x = standardize(x, present)
        elif layout and leaf.pixels:
            x = x.astype(FLOAT32) * (1 / 255)
        encoded = [as_image(x, leaf, layout)] if layout else _vectors(x, leaf)
        return [*encoded, _fourier_features(encoded[0], frequencies)] if frequencies else encoded

    def _encode_rows(self, i: int, x: Tensor, present: Tensor) -> list[Tensor]:
        encoded = unfold(self._encode(i, fold(x), fold(present)), len(x))
        return [where(along(present, y), y, 0) for y in encoded]


def _fourier_features(x: Tensor, frequencies: tuple[int, ...]) -> Tensor:
    """Return sines and cosines of each input, with which a network tells nearby values apart.

    Tancik et al., "Fourier features let networks learn high frequency functions in low dimensional
    domains", 2020.
    """
    angles = concatenate([x * frequency for frequency in frequencies], 1)
    return concatenate([angles.sin(), angles.cos()], 1)


def as_image(x: Tensor, space: Space, layout: str) -> Tensor:
    """Convert a batch in `layout` to float32 of shape (batch, channels, height, width)."""
    x = x.astype(FLOAT32)
    if layout == "channels_last":
        x = x.transpose(*range(x.ndim - 3), -1, -3, -2)
    elif layout == "frames_last":
        x = x.transpose(0, *range(3, x.ndim), 1, 2)
    return x.reshape(len(x), *_image_shape(space.shape, layout))


def _vectors(x: Tensor, space: Space) -> list[Tensor]:
    x = flatten(x)
    if space.kind != "discrete":
        return [x.astype(FLOAT32)]
    offsets = [x[:, i] - start for i, start in enumerate(space.starts)]
    for offset, size in zip(offsets, space.sizes, strict=True):
        ensure((offset >= 0) & (offset < size), InputError, f"An observation is outside {space}.")
    return [one_hot(i, n).astype(FLOAT32) for i, n in zip(offsets, space.sizes, strict=True)]
