"""Gymnasium's spaces as plain data, which agents save and compiled functions are keyed by."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, replace
from typing import ClassVar, NamedTuple, cast

import numpy as np
from gymnasium import spaces

from rl_toolkit.autodiff import trees
from rl_toolkit.envs.types import Raw
from rl_toolkit.errors import InputError, UnsupportedEnvError, short_repr
from rl_toolkit.program.ir import DTYPES, FLOAT32, Array, DType, Shape
from rl_toolkit.settings import fields_of
from rl_toolkit.storage.archive import Document

MASK_KEY = "action_mask"
ACHIEVED_GOAL, DESIRED_GOAL = "achieved_goal", "desired_goal"
Key = str | int
Path = tuple[Key, ...]
# The roles of a space whose rows are an unordered set. Each row of an action set is an action.
SET, ACTION_SET = "set", "action set"
ITEMS, PRESENT = "items", "present"  # The keys of a padded Sequence.
_DESCRIBED = "rl_toolkit_space"  # The attribute in which a Gymnasium space keeps its players.
_OPTIONAL = "low", "high", "role", "players"
# A value that is past a bound by this fraction is the bound itself in another precision.
BOUND_TOLERANCE = 1e-6
OLD_GYM = (
    "of the old `gym` package. Write `import gymnasium as gym` and `from gymnasium import spaces`, "
    "or wrap the environment with Shimmy."
)


@dataclass(frozen=True)
class Space:
    """An immutable description of a Gymnasium space.

    Attributes:
        kind: One of "box", "discrete" (also for MultiDiscrete), "binary", "tuple" or "dict".
        pixels: Whether the values are uint8 with an upper bound of 255.
        children: The parts by position, or sorted by key: the order of a Dict's keys is ignored.
        low: The lower bound of each component of a Box of actions. Observations have no bounds.
        high: The upper bounds, likewise.
        role: `SET` or `ACTION_SET` if the first axis of each leaf is the rows of a set.
        players: For the stacked space of a team, the name and the own space of each player.
        treedef: How the leaves nest. It is derived from `children`, and is not a field.
    """

    kind: str
    shape: Shape = ()
    dtype: str = ""
    sizes: tuple[int, ...] = ()
    starts: tuple[int, ...] = ()
    pixels: bool = False
    children: tuple[tuple[Key, Space], ...] = ()
    low: tuple[float, ...] = ()
    high: tuple[float, ...] = ()
    role: str = ""
    players: tuple[tuple[Key, Space], ...] = ()

    treedef: ClassVar[trees.TreeDef]

    def __post_init__(self) -> None:
        keys = tuple(key for key, _ in self.children)
        treedefs = tuple(child.treedef for _, child in self.children)
        forms = {"dict": (dict, keys, treedefs), "tuple": (tuple, None, treedefs)}
        object.__setattr__(self, "treedef", forms.get(self.kind))

    def __setstate__(self, state: Document) -> None:
        vars(self).update({name: state[name] for name in fields_of(Space) if name in state})
        self.__post_init__()

    @staticmethod
    def of(space: object) -> Space:
        if described := getattr(space, _DESCRIBED, None):
            return cast(Space, described)
        if isinstance(space, spaces.Box):
            dtype = np.dtype(space.dtype if space.dtype in DTYPES else np.float32)
            pixels = dtype == np.uint8 and bool((space.high == 255).all())
            return Space("box", space.shape, dtype.name, pixels=pixels)
        if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            counts = space.n if isinstance(space, spaces.Discrete) else space.nvec
            sizes, starts = (tuple(np.ravel(x).tolist()) for x in (counts, space.start))
            return Space("discrete", np.shape(counts), np.dtype(space.dtype).name, sizes, starts)
        if isinstance(space, spaces.MultiBinary):
            return Space("binary", tuple(map(int, space.shape)), "int8")
        if isinstance(space, spaces.Tuple) and len(space):
            return Space("tuple", children=tuple(enumerate(map(Space.of, space.spaces))))
        if isinstance(space, spaces.Dict) and {type(key) for key in space} in ({str}, {int}):
            keys = sorted(key for key, part in space.items() if not is_unusable(part))
            if keys:
                return Space("dict", children=tuple((key, Space.of(space[key])) for key in keys))
        if is_old_gym(space):
            raise UnsupportedEnvError(f"The space {short_repr(space)} is one {OLD_GYM}")
        raise UnsupportedEnvError(
            f"The space {short_repr(space)} is not supported. Use Box, Discrete, MultiDiscrete, "
            "MultiBinary, a Sequence with `set_obs`, or a Tuple or Dict of those, for example "
            "through gymnasium.wrappers.TransformObservation."
        )

    def to_gymnasium(self) -> spaces.Space[Raw]:
        """Return the Gymnasium space of the stored values. Unknown bounds are the widest."""
        if self.players:
            stacked = replace(self, players=()).to_gymnasium()
            setattr(stacked, _DESCRIBED, self)
            return stacked
        parts = {key: child.to_gymnasium() for key, child in self.children}
        if self.kind == "dict":
            return spaces.Dict(parts)  # type: ignore[arg-type]
        if self.kind == "tuple":
            return spaces.Tuple(parts.values())
        if self.kind == "binary":
            return spaces.MultiBinary(self.shape)
        if self.low:
            low, high = (np.array(x, self.dtype).reshape(self.shape) for x in (self.low, self.high))
            return spaces.Box(low, high, self.shape, np.dtype(self.dtype).type)
        if self.kind == "box":
            return spaces.Box(*self._widest_bounds(), self.shape, self.storage.type)
        sizes, starts = (np.reshape(x, self.shape) for x in (self.sizes, self.starts))
        if self.shape:
            return spaces.MultiDiscrete(sizes, start=starts)
        return spaces.Discrete(int(sizes), start=int(starts))

    def _widest_bounds(self) -> tuple[float, float]:
        if self.storage.kind == "f":
            return -math.inf, math.inf
        if self.dtype == "bool":
            return 0, 1
        limits = np.iinfo(self.dtype)
        return limits.min, limits.max if self.pixels else limits.max - 1

    def to_json(self) -> Document:
        """Leave out some empty fields, which the digests of stored datasets were made without."""

        def without_empty(fields: list[tuple[str, object]]) -> Document:
            return {name: x for name, x in fields if x or name not in _OPTIONAL}

        return asdict(self, dict_factory=without_empty)

    @staticmethod
    def from_json(data: Document) -> Space:
        shape, sizes, starts = (tuple(map(int, data[x])) for x in ("shape", "sizes", "starts"))
        children, players = (
            tuple((key, Space.from_json(part)) for key, part in parts)
            for parts in (data["children"], data.get("players", ()))
        )
        low, high = (tuple(map(float, data.get(x, ()))) for x in ("low", "high"))
        kind, dtype, pixels = data["kind"], data["dtype"], data["pixels"]
        role = data.get("role", "")
        return Space(kind, shape, dtype, sizes, starts, pixels, children, low, high, role, players)

    def __str__(self) -> str:
        if self.players:
            return f"Team({', '.join(f'{name!r}: {x}' for name, x in self.players)})"
        if self.role:
            return f"Set({dict(self.row.children)[ITEMS] if self.children else self.row})"
        if self.children:
            return f"{self.kind.title()}({', '.join(f'{k!r}: {x}' for k, x in self.children)})"
        if self.low:
            return f"Box({_bound(self.low)}, {_bound(self.high)}, {self.shape}, {self.dtype})"
        if self.kind == "box":
            return f"Box({self.shape}, {self.dtype})"
        if self.kind == "binary":
            return f"MultiBinary({self.shape})"
        sizes, starts = (np.reshape(x, self.shape).tolist() for x in (self.sizes, self.starts))
        name = "MultiDiscrete" if self.shape else "Discrete"
        return f"{name}({sizes}, start={starts})" if any(self.starts) else f"{name}({sizes})"

    def accepts(self, other: Space) -> bool:
        """Return whether an agent for this space works in `other`.

        Precision and the sizes of sets may differ, and `other` may allow a wider range of actions.
        """

        def essence(x: Space) -> object:
            if x.role:
                return x.role, essence(x.row)
            family = "uint8" if x.dtype == "uint8" else x.dtype[:3]
            own = x.kind, x.shape, x.sizes, x.starts, x.kind == "box" and family
            return own, [(key, essence(child)) for key, child in x.players or x.children]

        return essence(self) == essence(other) and all(
            theirs.holds(np.reshape(bound, ours.shape), BOUND_TOLERANCE).all()
            for ours, theirs in zip(self.parts, other.parts, strict=True)
            for bound in (ours.low, ours.high)
            if bound
        )

    def holds(self, values: Array, tolerance: float = 0.0) -> Array:
        """Return whether each element of (..., *shape) is in the range of this leaf.

        `tolerance` widens a Box by a fraction of the size of its bounds.
        """
        if self.kind != "box":
            low = np.reshape(self.starts, self.shape) if self.starts else 0
            high = low + (np.reshape(self.sizes, self.shape) if self.sizes else 2)
            return np.asarray((values >= low) & (values < high) & (values % 1 == 0))
        if not self.low:
            return np.ones(values.shape, bool)
        low, high = (np.reshape(x, self.shape) for x in (self.low, self.high))
        slack = tolerance * np.maximum(abs(low), abs(high))
        return np.asarray((values >= low - slack) & (values <= high + slack))

    def nearest(self, action: Raw) -> Raw:
        """Cast each Box in an action to its dtype, and clip what rounding took past its bounds."""

        def within(values: Raw, leaf: Space) -> Raw:
            if not leaf.low:
                return values
            low, high = (np.reshape(x, leaf.shape) for x in (leaf.low, leaf.high))
            return np.asarray(np.clip(values, low, high), leaf.dtype)

        return self.join(map(within, self.split(action), self.parts))

    @property
    def mask_space(self) -> Space | None:
        return dict(self.children).get(MASK_KEY)

    @property
    def goal_space(self) -> Space | None:
        """The space of a Dict's desired goal, if it also has an achieved goal of that shape."""
        achieved, desired = map(dict(self.children).get, (ACHIEVED_GOAL, DESIRED_GOAL))
        if not (achieved and desired) or achieved.children or desired.children:
            return None
        return desired if achieved.shape == desired.shape else None

    def with_part(self, path: Path, part: Space) -> Space:
        """Return this space with another part at `path`."""
        if not path:
            return part
        children = dict(self.children)
        children[path[0]] = children[path[0]].with_part(path[1:], part)
        return replace(self, children=tuple(children.items()))

    def stacked(self, rows: int) -> Space:
        """Return the space of so many observations, along a new first axis of each leaf."""
        if self.children:
            return replace(self, children=tuple((k, x.stacked(rows)) for k, x in self.children))
        sizes, starts = self.sizes * rows, self.starts * rows
        return replace(self, shape=(rows, *self.shape), sizes=sizes, starts=starts)

    @functools.cached_property
    def row(self) -> Space:
        """The space of one row, which undoes `stacked`."""
        if self.children:
            return Space(self.kind, children=tuple((key, x.row) for key, x in self.children))
        size = math.prod(shape := self.shape[1:])
        sizes, starts = self.sizes[:size], self.starts[:size]
        return Space(self.kind, shape, self.dtype, sizes, starts, self.pixels)

    @property
    def n_rows(self) -> int:
        return self.parts[0].shape[0]

    def sets(self, path: Path = ()) -> Iterator[tuple[Path, Space]]:
        if self.role:
            yield path, self
        for key, child in self.children:
            yield from child.sets((*path, key))

    @functools.cached_property
    def has_sets(self) -> bool:
        return any(self.sets())

    @functools.cached_property
    def action_set(self) -> Path | None:
        """The path of the set whose rows are the actions, if there is one."""
        return next((path for path, x in self.sets() if x.role == ACTION_SET), None)

    def leaves(self, path: Path = ()) -> Iterator[tuple[Path, Space]]:
        if not self.children:
            yield path, self
        for key, child in self.children:
            yield from child.leaves((*path, key))

    @property
    def parts(self) -> list[Space]:
        """The leaves without their paths."""
        return [leaf for _, leaf in self.leaves()]

    def split(self, value: Raw, what: str = "an observation") -> list[Raw]:
        """Return the arrays of a value, or of a batch of them, in the order of `leaves`."""
        try:
            return trees.pick(self.treedef, value)
        except (LookupError, TypeError):
            raise InputError(f"Expected {what} in {self}, but got {short_repr(value)}.") from None

    def join(self, parts: Iterable[object]) -> Raw:
        return trees.unflatten(self.treedef, iter(parts))

    @property
    def storage(self) -> DType:
        dtype = np.dtype(np.int64 if self.kind == "discrete" else self.dtype)
        return dtype if dtype in DTYPES else FLOAT32

    def zeros(self, *batch: int) -> list[Array]:
        """Return the arrays of a valid observation, with `batch` as their leading axes."""
        return [
            np.zeros(batch + x.shape, x.storage) + np.reshape(x.starts, x.shape)
            if x.starts
            else np.zeros(batch + x.shape, x.storage)
            for _, x in self.leaves()
        ]


def _bound(values: tuple[float, ...]) -> str:
    shown = ", ".join(f"{x:.8g}" for x in values[:8]) + (", ..." if values[8:] else "")
    return f"{values[0]:.8g}" if len(set(values)) == 1 else f"[{shown}]"


def is_old_gym(value: object) -> bool:
    return any(kind.__module__.startswith("gym.") for kind in type(value).__mro__)


def is_unusable(space: object) -> bool:
    """Return whether `space` is a valid space that no network can take, such as text or a graph."""
    if isinstance(space, spaces.Dict):
        return all(map(is_unusable, space.values()))
    if isinstance(space, spaces.Tuple):
        return not len(space) or any(map(is_unusable, space.spaces))
    usable = spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary
    return isinstance(space, spaces.Space) and not isinstance(space, usable)


def parts_of(space: object) -> list[tuple[Key, object]]:
    """Return the keys and parts of a Gymnasium Dict or Tuple. Other spaces have none."""
    if isinstance(space, spaces.Dict):
        return list(space.items())
    return list(enumerate(space)) if isinstance(space, spaces.Tuple) else []


def ignored_parts(space: object, seen: Space | None, name: str = "obs") -> Iterator[str]:
    """Yield a description of each part of a Gymnasium space that `seen` leaves out."""
    if seen is None:
        yield f"{name} ({type(space).__name__})"
        return
    kept = dict(seen.players or seen.children)
    if isinstance(space, spaces.Sequence):
        yield from ignored_parts(space.feature_space, kept[ITEMS], f"{name}[i]")
    for key, part in parts_of(space):
        yield from ignored_parts(part, kept.get(key), f"{name}[{key!r}]")


class Spaces(NamedTuple):
    """The observation and action space of a single environment."""

    observations: Space
    actions: Space

    def accepts(self, other: Spaces) -> bool:
        observations, actions = other
        if self.observations.action_set is not None:  # There may then be any number of actions.
            actions = replace(actions, sizes=self.actions.sizes)
            if observations.mask_space and (mask := self.observations.mask_space):
                observations = observations.with_part((MASK_KEY,), mask)
        return self.observations.accepts(observations) and self.actions.accepts(actions)

    def __str__(self) -> str:
        return f"observations {self.observations} and actions {self.actions}"
