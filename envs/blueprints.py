"""An environment as plain data: its name, arguments and wrappers."""

import importlib
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym

from rl_toolkit.envs import arcade
from rl_toolkit.envs.arguments import as_declared
from rl_toolkit.envs.kinds import Env
from rl_toolkit.errors import InputError, brief, install_line, suggestion
from rl_toolkit.storage.archive import Document

# These write files or open windows, so a saved file cannot ask for them.
SIDE_EFFECTS = ("RecordVideo", "HumanRendering")


def import_object(name: str) -> Callable[..., Any]:
    """What `module:attribute` names."""
    module, _, attribute = name.partition(":")
    if not module or not attribute or module.startswith("."):
        raise InputError(f"{brief(name)} must have the form module:name.")
    try:
        found = importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(f"Cannot import {brief(name)}: {error}.") from error
    if not hasattr(found, attribute):
        raise InputError(f"Module {module} has no `{attribute}`{suggestion(attribute, dir(found))}")
    named: Callable[..., Any] = getattr(found, attribute)
    return named


@dataclass(frozen=True)
class Blueprint:
    """An environment as plain data. Calling it makes one."""

    env: str
    env_kwargs: Mapping[str, object] = field(default_factory=dict)
    wrappers: Sequence[Mapping[str, Mapping[str, object]]] = ()

    def __call__(self, **overrides: object) -> Env:
        arcade.register(self.env)
        try:
            with warnings.catch_warnings():
                # Box2D crashes Python if this warning, which it raises on import, is an error.
                warnings.filterwarnings("ignore", "builtin type")
                warnings.filterwarnings("ignore", ".*MinAtar.* is out of date")  # v1 is a variant.
                env = arcade.make(self.env, self.arguments() | overrides)
        except gym.error.DependencyNotInstalled as error:
            hint = install_line("box2d") if "Box2D" in str(error) else str(error)
            raise InputError(
                f"{brief(self.env)} needs a package that is missing. {hint}"
            ) from error
        except (gym.error.Error, ModuleNotFoundError) as error:
            raise InputError(f"Cannot make the environment {brief(self.env)}: {error}") from error
        except (TypeError, ValueError, KeyError) as error:
            if not (self.env_kwargs or overrides or self.env.count(":") > 1 or self.env[0] in ":."):
                raise
            raise InputError(
                f"Cannot make {brief(self.env)} with these `env_kwargs`: {error}"
            ) from error
        for wrapper in self.wrappers:
            ((name, kwargs),) = wrapper.items()
            try:
                env = (wrap := _wrapper(name))(env, **as_declared(kwargs, wrap))
            except (TypeError, ValueError, AssertionError) as error:
                raise InputError(f"Cannot apply the wrapper {brief(name)}: {error}") from error
        return env

    def registration(self) -> gym.envs.registration.EnvSpec | None:
        return gym.registry.get(self.env.rpartition(":")[2])

    def arguments(self) -> Document:
        """`env_kwargs`, in the types that the environment declares."""
        module, _, name = self.env.rpartition(":")
        if module and self.env_kwargs:
            importlib.import_module(module)
        creator = getattr(gym.registry.get(name), "entry_point", None)
        if isinstance(creator, str) and self.env_kwargs:
            creator = gym.envs.registration.load_env_creator(creator)
        return as_declared(self.env_kwargs, creator, gym.make)

    def foreign(self) -> list[str]:
        """The names in it that are neither Gymnasium's nor ours. Finding them imports nothing."""
        entry = getattr(gym.registry.get(self.env), "entry_point", None)
        known = isinstance(entry, str) and entry.startswith(("gymnasium.", "rl_toolkit."))
        known |= self.env.startswith(("ALE/", "MinAtar/")) and ":" not in self.env
        names = [name for wrapper in self.wrappers for name in wrapper]
        wrappers = [x for x in names if not _is_gymnasiums(x) or x in SIDE_EFFECTS]
        return wrappers if known else [self.env, *wrappers]


def _is_gymnasiums(name: str) -> bool:
    return name in gym.wrappers.__all__ and name[0].isupper()


def _wrapper(name: str) -> Callable[..., Env]:
    short = name.removeprefix("gymnasium.wrappers.")
    if _is_gymnasiums(short):
        return import_object(f"gymnasium.wrappers:{short}")
    if ":" in name or "." in name:
        return import_object(name if ":" in name else ":".join(name.rsplit(".", 1)))
    raise InputError(
        "it is not in gymnasium.wrappers, nor written "
        f"module:Name{suggestion(name, gym.wrappers.__all__)}"
    )
