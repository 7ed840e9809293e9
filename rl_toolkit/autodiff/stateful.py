"""The base class through which modules, optimizers and agents expose their state."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike

from rl_toolkit.autodiff.random import RandomStream
from rl_toolkit.autodiff.torch_compat import attribute_error
from rl_toolkit.autodiff.variable import Structure, Variable
from rl_toolkit.devices import find_device
from rl_toolkit.errors import InputError
from rl_toolkit.program.ir import Array
from rl_toolkit.settings import as_seed


class Stateful:
    """An object that holds variables and other such objects, directly or in lists and dicts.

    Attributes:
        _unlisted: The attributes that hold no state, and that no compiled function depends on.
    """

    _unlisted: ClassVar[frozenset[str]] = frozenset()

    def __setattr__(self, name: str, value: object) -> None:
        unchanged = vars(self).get(name, self) is value
        super().__setattr__(name, value)
        if not unchanged and name not in self._unlisted:
            Structure.changed()

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> object:
            if hasattr(type(self), name):  # A property has failed, and its own error says why.
                return object.__getattribute__(self, name)
            raise attribute_error(self, name)

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name)
        Structure.changed()

    def _members(self) -> list[tuple[str, object]]:
        return [item for item in vars(self).items() if item[0] not in self._unlisted]

    def _walk(self) -> Iterator[tuple[str, Variable | Stateful]]:
        """Yield every nested variable and stateful object once, with the first path to it."""
        seen = set()

        def visit(path: str, value: object) -> Iterator[tuple[str, Variable | Stateful]]:
            if isinstance(value, Variable | Stateful):
                if id(value) in seen:
                    return
                seen.add(id(value))
                yield path, value
            members: Iterable[tuple[object, object]]
            if isinstance(value, Stateful):
                members = [(name.lstrip("_"), member) for name, member in value._members()]
            elif isinstance(value, list | tuple | dict):
                members = value.items() if isinstance(value, dict) else enumerate(value)
            else:
                return
            for name, member in members:
                yield from visit(f"{path}.{name}" if path else str(name), member)

        return visit("", self)

    def _variables(self) -> dict[str, Variable]:
        found = [(path, value) for path, value in self._walk() if isinstance(value, Variable)]
        if len(variables := dict(found)) < len(found):
            raise InputError(
                f"Two parts of this {type(self).__name__} have the same path, since leading "
                "underscores are ignored in paths. Rename one of the attributes."
            )
        return variables

    def state_dict(self) -> dict[str, Array]:
        """Return a copy of all state, as a dict of arrays by path."""
        return {path: variable.numpy() for path, variable in self._variables().items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Load `state`, as `state_dict` returns it. If any entry does not fit, nothing changes."""
        for variable, array in match_state(self._variables(), state, type(self).__name__):
            variable.assign(array)

    def clone(self) -> Self:
        """Return an independent deep copy, as `copy.deepcopy` does."""
        return copy.deepcopy(self)

    def to(self, device: str) -> Self:
        """Move all state to `device` in place, and return this object."""
        target = find_device(device)
        for variable in self._variables().values():
            variable._move(target)
        return self


def members_in(owner: Stateful) -> Iterator[tuple[str, Variable | Stateful]]:
    """Yield the owner and every nested variable and stateful object, each with its path."""
    return owner._walk()


def variables_in(owner: Stateful) -> dict[str, Variable]:
    """Return every nested variable, by its path in `state_dict`."""
    return owner._variables()


def reseed(owner: Stateful, seed: int) -> None:
    """Restart every random stream inside `owner` from `seed`."""
    generator = np.random.default_rng([as_seed(seed), 1])
    for variable in owner._variables().values():
        if isinstance(variable, RandomStream):
            variable._restart(generator)


def match_state(
    variables: Mapping[str, Variable], state: Mapping[str, ArrayLike], owner: str
) -> list[tuple[Variable, Array]]:
    """Pair each variable with its new value, or raise one error that lists every mismatch."""
    arrays = {path: np.asarray(value) for path, value in state.items()}
    problems = [f"'{path}' is missing" for path in variables if path not in arrays]
    for path, array in arrays.items():
        if (variable := variables.get(path)) is None:
            problems.append(f"'{path}' is unexpected")
        elif array.shape != variable.shape:
            problems.append(f"'{path}' has shape {array.shape}, not {variable.shape}")
        elif not np.can_cast(array.dtype, variable.dtype, "same_kind"):
            problems.append(f"'{path}' has dtype {array.dtype}, not {variable.dtype}")
    if problems:
        more = f"; and {len(problems) - 8} more" if len(problems) > 8 else ""
        raise InputError(
            f"This state does not fit the {owner}, which is unchanged: "
            f"{'; '.join(problems[:8])}{more}."
        )
    return [(variable, arrays[path]) for path, variable in variables.items()]
