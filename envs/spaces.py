"""Gymnasium's spaces as plain data, which agents save and compiled functions are keyed by."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from typing import ClassVar, NamedTuple

import numpy as np
from gymnasium import spaces

from rl_toolkit.autodiff import trees
from rl_toolkit.envs.types import Raw
from rl_toolkit.errors import InputError, UnsupportedEnvError, short_repr
from rl_toolkit.program.ir import DTYPES, Array, DType, Shape
from rl_toolkit.settings import fields_of
from rl_toolkit.storage.archive import Document

MASK_KEY = "action_mask"
Key = str | int
OLD_GYM = (
    "of the old `gym` package. Write `import gymnasium as gym` and `from gymnasium import spaces`, "
    "or wrap the environment with Shimmy."
)


@dataclass(frozen=True)
class Space:
    """An immutable description of a Gymnasium space, without its bounds.

    Attributes:
        kind: One of "box", "discrete" (also for MultiDiscrete), "binary", "tuple" or "dict".
        pixels: Whether the values are uint8 with an upper bound of 255.
        children: The parts by position, or sorted by key: the order of a Dict's keys is ignored.
        treedef: How the leaves nest. It is derived from `children`, and is not a field.
    """

    kind: str
    shape: Shape = ()
    dtype: str = ""
    sizes: tuple[int, ...] = ()
    starts: tuple[int, ...] = ()
    pixels: bool = False
    children: tuple[tuple[Key, Space], ...] = ()

    treedef: ClassVar[trees.TreeDef]

    def __post_init__(self) -> None:
        keys = tuple(key for key, _ in self.children)
        treedefs = tuple(child.treedef for _, child in self.children)
        forms = {"dict": (dict, keys, treedefs), "tuple": (tuple, None, treedefs)}
        object.__setattr__(self, "treedef", forms.get(self.kind))

    def __setstate__(self, state: Document) -> None:
        vars(self).update({name: state[name] for name in fields_of(Space)})
        self.__post_init__()

    @staticmethod
    def of(space: object) -> Space:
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
            "MultiBinary, or a Tuple or Dict of those, for example through "
            "gymnasium.wrappers.TransformObservation."
        )

    def unbounded(self) -> spaces.Space[Raw]:
        """Return the Gymnasium space of observations as they are stored, with the widest bounds."""
        parts = {key: child.unbounded() for key, child in self.children}
        if self.kind == "dict":
            return spaces.Dict(parts)  # type: ignore[arg-type]
        if self.kind == "tuple":
            return spaces.Tuple(parts.values())
        if self.kind == "binary":
            return spaces.MultiBinary(self.shape)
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
        return asdict(self)

    @staticmethod
    def from_json(data: Document) -> Space:
        shape, sizes, starts = (tuple(map(int, data[x])) for x in ("shape", "sizes", "starts"))
        children = tuple((key, Space.from_json(child)) for key, child in data["children"])
        return Space(data["kind"], shape, data["dtype"], sizes, starts, data["pixels"], children)

    def __str__(self) -> str:
        if self.children:
            return f"{self.kind.title()}({', '.join(f'{k!r}: {x}' for k, x in self.children)})"
        if self.kind == "box":
            return f"Box({self.shape}, {self.dtype})"
        if self.kind == "binary":
            return f"MultiBinary({self.shape})"
        sizes, starts = (np.reshape(x, self.shape).tolist() for x in (self.sizes, self.starts))
        name = "MultiDiscrete" if self.shape else "Discrete"
        return f"{name}({sizes}, start={starts})" if any(self.starts) else f"{name}({sizes})"

    def accepts(self, other: Space) -> bool:
        """Return whether an agent for this space works in `other`.

        Bounds and precision may differ.
        """

        def essence(x: Space) -> object:
            family = "uint8" if x.dtype == "uint8" else x.dtype[:3]
            own = x.kind, x.shape, x.sizes, x.starts, x.kind == "box" and family
            return own, [(key, essence(child)) for key, child in x.children]

        return bool(essence(self) == essence(other))

    @property
    def mask_space(self) -> Space | None:
        return dict(self.children).get(MASK_KEY)

    def leaves(self, path: tuple[Key, ...] = ()) -> Iterator[tuple[tuple[Key, ...], Space]]:
        if not self.children:
            yield path, self
        for key, child in self.children:
            yield from child.leaves((*path, key))

    def split(self, value: Raw) -> list[Raw]:
        """Return the arrays of an observation, or of a batch of them, in the order of `leaves`."""
        try:
            return trees.pick(self.treedef, value)
        except (LookupError, TypeError):
            raise InputError(
                f"Expected an observation in {self}, but got {short_repr(value)}."
            ) from None

    def join(self, parts: Iterable[object]) -> Raw:
        return trees.unflatten(self.treedef, iter(parts))

    @property
    def storage(self) -> DType:
        return np.dtype(np.int64 if self.kind == "discrete" else self.dtype)

    def zeros(self, *batch: int) -> list[Array]:
        """Return the arrays of a valid observation, with `batch` as their leading axes."""
        return [
            np.zeros(batch + x.shape, x.storage) + np.reshape(x.starts, x.shape)
            if x.starts
            else np.zeros(batch + x.shape, x.storage)
            for _, x in self.leaves()
        ]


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


def ignored_parts(space: object, path: str = "obs") -> Iterator[str]:
    """Yield a description of each part of a Dict that `Space.of` leaves out."""
    if is_unusable(space):
        yield f"{path} ({type(space).__name__})"
    elif isinstance(space, spaces.Dict | spaces.Tuple):
        for key, part in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from ignored_parts(part, f"{path}[{key!r}]")


class Spaces(NamedTuple):
    """The observation and action space of a single environment."""

    observations: Space
    actions: Space

    def accepts(self, other: Spaces) -> bool:
        return self.observations.accepts(other.observations) and self.actions.accepts(other.actions)

    def __str__(self) -> str:
        return f"observations {self.observations} and actions {self.actions}"
