"""The plain attributes of an environment or wrapper, as data for a checkpoint."""

import random
from typing import TypeGuard

import gymnasium as gym
import numpy as np

from rl_toolkit.program.ir import Array
from rl_toolkit.storage.archive import Document

_MAX_ATTRIBUTE_BYTES = 1 << 20
_NUMBERS = (bool, int, float)
GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)


def _plain(value: object) -> Document | None:
    """A description of a number, array, generator or running mean. None for anything else."""
    if type(value) in _NUMBERS:
        return {"number": value}
    if isinstance(value, np.ndarray | np.generic):
        storable = value.dtype.kind in "biuf" and value.itemsize <= 8 and value.dtype.isnative
        fits = storable and value.nbytes <= _MAX_ATTRIBUTE_BYTES
        return (
            {"array" if isinstance(value, np.ndarray) else "scalar": np.array(value)}
            if fits
            else None
        )
    if isinstance(value, np.random.Generator):
        return {"generator": value.bit_generator.state}
    if isinstance(value, np.random.RandomState):
        return {"legacy": value.get_state(legacy=False)}
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return {"python": value.getstate()}
    if isinstance(value, gym.wrappers.utils.RunningMeanStd):
        return {"statistics": attributes(value)}
    return None


def attributes(owner: object) -> Document:
    """An object's plain attributes. They carry counters and normalisers from episode to episode."""
    return {name: plain for name, value in vars(owner).items() if (plain := _plain(value))}


def attribute(owner: object, name: str) -> Document:
    """As `attributes`, for one of them."""
    return {name: plain} if (plain := _plain(getattr(owner, name, None))) else {}


def set_attributes(owner: object, saved: Document) -> None:
    for name, plain in saved.items():
        ((kind, value),) = plain.items()
        current = vars(owner).get(name)
        if current is not None and (_plain(current) is None and not isinstance(current, tuple)):
            continue
        if kind == "array" and _fits(current, value):
            current[...] = value
        elif kind in ("number", "array", "scalar"):
            if not hasattr(type(owner), name) or type(getattr(type(owner), name)) in (
                *_NUMBERS,
                type(None),
            ):
                vars(owner)[name] = value[()] if kind == "scalar" else value
        elif isinstance(current, np.random.Generator):
            current.bit_generator.state = value
        elif isinstance(current, np.random.RandomState):
            current.set_state(value)
        elif isinstance(current, random.Random):
            current.setstate((value[0], tuple(value[1]), value[2]))
        elif current is not None:
            set_attributes(current, value)


def _fits(current: object, value: Array) -> TypeGuard[Array]:
    return (
        isinstance(current, np.ndarray)
        and current.flags.writeable
        and (current.shape, current.dtype) == (value.shape, value.dtype)
    )
