"""Creates environments from plain data: a name, keyword arguments and wrappers."""

import inspect
import json
import re
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, cast

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator
from gymnasium.vector import VectorEnv

from rl_toolkit.envs import atari, registry
from rl_toolkit.envs.games import GameEnv, from_pettingzoo, is_pettingzoo
from rl_toolkit.envs.spaces import OLD_GYM, is_old_gym
from rl_toolkit.envs.stepping import adapt_old_resets
from rl_toolkit.envs.team_envs import ParallelTeamEnv, tuple_team
from rl_toolkit.envs.tensor.adapters import as_gymnasium
from rl_toolkit.envs.tensor.base import TensorEnv
from rl_toolkit.envs.types import AnyEnv, Env, EnvLike
from rl_toolkit.errors import (
    InputError,
    UnsupportedEnvError,
    did_you_mean,
    install_hint,
    short_repr,
)
from rl_toolkit.names import import_module_of, import_object, name_of
from rl_toolkit.settings import parse_bool, parse_number
from rl_toolkit.storage.archive import Document

# These write files or open windows, so a saved file cannot ask for them.
WRAPPERS_WITH_SIDE_EFFECTS = ("RecordVideo", "HumanRendering")
Creator = Callable[..., Any]
_NOT_FOR_GAMES = "`{}` is Gymnasium's. Change a game in its factory, with PettingZoo's wrappers."
_CLASSIC_GAME = re.compile(r"pettingzoo\.classic(\.[a-z]\w*){1,2}:(raw_)?env")


@dataclass(frozen=True)
class EnvFactory:
    """A description of an environment. Calling it creates the environment.

    Attributes:
        env: An id, `module:id`, `module:Name`, or the class or function itself.
        raw_frames: Whether an Atari game skips our preprocessing, whatever its wrappers.
    """

    env: str | Creator
    env_kwargs: Mapping[str, object] = field(default_factory=dict)
    wrappers: Sequence[Mapping[str, Mapping[str, object]]] = ()
    raw_frames: bool = False

    def __call__(self, **overrides: object) -> AnyEnv:
        with warnings.catch_warnings():
            # Box2D crashes Python if this warning, which it raises on import, is an error.
            warnings.filterwarnings("ignore", "builtin type")
            warnings.filterwarnings("ignore", ".*MinAtar.* is out of date")  # v1 is a variant.
            env = self._make(overrides)
        require_environment(env)
        if self.wrappers and isinstance(env.unwrapped, GameEnv | ParallelTeamEnv):
            raise InputError(_NOT_FOR_GAMES.format("wrappers"))
        for wrapper in self.wrappers:
            ((name, kwargs),) = wrapper.items()
            try:
                env = (wrap := _wrapper(name))(env, **with_declared_types(kwargs, wrap))
            except (TypeError, ValueError, AssertionError) as error:
                raise InputError(f"Cannot apply the wrapper {short_repr(name)}: {error}") from error
        adapt_old_resets(env)
        return tuple_team(env) or env

    def _make(self, overrides: Document) -> AnyEnv:
        try:
            source, kwargs = self._source(), self.arguments() | overrides
            if callable(source):
                return _create(source, kwargs)
            return atari.make(source, kwargs, raw_frames=self._has_own_preprocessing())
        except gym.error.DependencyNotInstalled as error:
            hint = install_hint("box2d") if "Box2D" in str(error) else str(error)
            raise InputError(f"{self} needs a package that is missing. {hint}") from error
        except InputError:
            raise
        except (gym.error.Error, ModuleNotFoundError) as error:
            raise InputError(f"Cannot make the environment {self}: {error}") from error
        except (TypeError, ValueError, KeyError, AssertionError, AttributeError) as error:
            if unfit := _refusal_by_gymnasium(error):
                raise UnsupportedEnvError(f"{self} {unfit}") from error
            if not (self.env_kwargs or overrides):
                raise
            raise InputError(f"Cannot make {self} with these `env_kwargs`: {error}") from error

    def __str__(self) -> str:
        return short_repr(getattr(self.env, "__qualname__", self.env))

    def _source(self) -> str | Creator:
        """Return the registered id without its module, or else the class or function."""
        if callable(self.env):
            return self.env
        module = import_module_of(self.env) if ":" in self.env else None
        name = self.env.rpartition(":")[2]
        atari.register(name)
        # Gymnasium takes "highway" for highway-v0, but a function of that name is something else.
        spec, own = registry.find(name), getattr(module, name, None)
        if spec and (spec.id == name or not callable(own) or own is _creator_of(spec)):
            return spec.id
        if module and name.isidentifier():
            creator = import_object(self.env)
            if not callable(creator):
                raise InputError(f"{self} is neither a registered id, a class nor a function.")
            return creator
        if game := registry.game_creator(name):
            return game
        old_registry = getattr(sys.modules.get("gym.envs.registration"), "registry", None)
        if name in getattr(old_registry, "env_specs", old_registry or ()):
            raise UnsupportedEnvError(f"{self} is registered only as an environment {OLD_GYM}")
        try:
            gym.spec(name)
        except gym.error.Error as error:
            unknown = isinstance(error, gym.error.NameNotFound | gym.error.NamespaceNotFound)
            hint = f" {registry.how_to_find(name)}" if unknown and not module else ""
            raise InputError(f"Cannot make the environment {self}: {error}{hint}") from error
        return name

    def registration(self) -> EnvSpec | None:
        return None if callable(source := self._source()) else gym.registry[source]

    def arguments(self) -> Document:
        """Return `env_kwargs`, converted to the types that the environment's signature declares."""
        if not self.env_kwargs:
            return {}
        creator = _creator_of(spec) if (spec := self.registration()) else self._source()
        return with_declared_types(self.env_kwargs, creator, gym.make)

    def _has_own_preprocessing(self) -> bool:
        """Return whether the wrappers preprocess Atari frames. Ids in ALE/ always get ours."""
        if str(self.env).startswith("ALE/"):
            return False
        names = [name.removeprefix("gymnasium.wrappers.") for x in self.wrappers for name in x]
        return self.raw_frames or any(
            not _is_gymnasium_wrapper(x) or "Observation" in x or "Atari" in x for x in names
        )

    def to_document(self) -> Document:
        """Return plain data that recreates the environment in a new process, or {} if none can."""
        name = _importable_name(self.env) if callable(self.env) else registry.qualified(self.env)
        fields = {"env": name, "env_kwargs": self.env_kwargs, "wrappers": self.wrappers}
        try:
            return json.loads(json.dumps(fields)) if name else {}
        except (TypeError, ValueError):
            return {}

    def third_party_names(self) -> list[str]:
        """Return the names that are neither Gymnasium's nor ours, without importing them."""
        names = [name for wrapper in self.wrappers for name in wrapper]
        wrappers = [
            x for x in names if not _is_gymnasium_wrapper(x) or x in WRAPPERS_WITH_SIDE_EFFECTS
        ]
        return wrappers if _is_built_in(str(self.env)) else [str(self.env), *wrappers]


def require_environment(given: object) -> None:
    if is_old_gym(given):
        raise UnsupportedEnvError(f"{type(given).__name__} is an environment {OLD_GYM}")
    if not isinstance(given, gym.Env | gym.vector.VectorEnv):
        raise UnsupportedEnvError(
            "Expected a Gymnasium environment, a vector environment, an id, or a class or function "
            f"that makes one, but got {short_repr(given)}. Environments must derive from "
            "gymnasium.Env, rl.envs.TensorEnv, pettingzoo.AECEnv or pettingzoo.ParallelEnv."
        )


def _creator_of(spec: EnvSpec) -> object:
    entry = spec.entry_point
    return load_env_creator(entry) if isinstance(entry, str) else entry


def _create(creator: Creator, kwargs: Document) -> AnyEnv:
    """Call a class or function, supplying `max_episode_steps` and `render_mode` as for an id."""
    try:
        signature = inspect.signature(creator)
    except ValueError:  # Native code may have none.
        return cast(AnyEnv, creator(**kwargs))
    undeclared = {"max_episode_steps", "render_mode"} - signature.parameters.keys()
    if any(x.kind is x.VAR_KEYWORD for x in signature.parameters.values()):
        undeclared.discard("render_mode")
    extra = {name: kwargs.pop(name) for name in undeclared & kwargs.keys()}
    try:
        signature.bind(**kwargs)
    except TypeError as error:
        raise InputError(
            f"Cannot call {EnvFactory(creator)}: {error}. Give its arguments in `env_kwargs`."
        ) from None
    if inspect.isabstract(creator) and issubclass(cast(type, creator), TensorEnv):
        raise InputError(f"{EnvFactory(creator)} must define `start`, `step` and `observe`.")
    made = creator(**kwargs)
    if isinstance(made, TensorEnv):
        return as_gymnasium(made, extra.get("max_episode_steps"), extra.get("render_mode"))
    env: AnyEnv = from_pettingzoo(made) if is_pettingzoo(made) else made
    if isinstance(env, GameEnv) and extra.get("max_episode_steps") not in (None, -1):
        raise InputError(_NOT_FOR_GAMES.format("max_episode_steps"))
    require_environment(env)
    if "render_mode" in extra:
        env.unwrapped.render_mode = extra["render_mode"]
    if (limit := extra.get("max_episode_steps")) not in (None, -1):
        return gym.wrappers.TimeLimit(env, limit)  # type: ignore[arg-type]
    return env


def _refusal_by_gymnasium(error: Exception) -> str | None:
    """Reword the error if `gymnasium.make` rejected an environment's class or spaces."""
    text = str(error)
    if "Gym is incompatible with Gymnasium" in text or "<class 'gym." in text:
        return f"uses classes {OLD_GYM}"
    about_kind = (
        "not inherit from",
        "must inherit from",
        "environment must specify",
        "not an instance of Space",
    )
    if not any(x in text for x in about_kind):
        return None
    hint = f". It may use classes {OLD_GYM}" if "gym" in sys.modules else ""
    return f"is refused by Gymnasium: {text}{hint}"


def _importable_name(creator: Creator) -> str | None:
    name = name_of(creator)
    # A registered id of that name would be taken in its place, with its arguments and time limit.
    return None if not name or EnvFactory(name).registration() else name


def _is_built_in(env: str) -> bool:
    name = env.removeprefix("ale_py:")
    if ":" in name:
        return bool(_CLASSIC_GAME.fullmatch(name))
    if name.startswith(("ALE/", "MinAtar/", "classic/")):
        return True
    atari.register(name)
    home = registry.entry_module(spec) if (spec := registry.find(name)) else ""
    return home.startswith(("gymnasium.", "rl_toolkit.", "ale_py."))


def _is_gymnasium_wrapper(name: str) -> bool:
    return name in gym.wrappers.__all__ and name[0].isupper()


def _wrapper(name: str) -> Callable[..., Env]:
    short = name.removeprefix("gymnasium.wrappers.")
    if _is_gymnasium_wrapper(short):
        return import_object(f"gymnasium.wrappers:{short}")
    if ":" in name or "." in name:
        return import_object(name if ":" in name else ":".join(name.rsplit(".", 1)))
    raise InputError(
        "it is not in gymnasium.wrappers, nor written "
        f"module:Name{did_you_mean(name, gym.wrappers.__all__)}"
    )


def arcade_family(env: str) -> str | None:
    """Return "ALE" or "MinAtar" for one of their games, or None.

    This may import the id's module.
    """
    name = env.rpartition(":")[2]
    if name.startswith(("ALE/", "MinAtar/")):
        return name.partition("/")[0]
    if atari.LEGACY_ID.fullmatch(name):
        return "ALE"
    with suppress(InputError):
        return atari.family(EnvFactory(env).registration())
    return None


def _declared_type(parameter: inspect.Parameter) -> type | None:
    words = set(re.findall(r"\w+", str(parameter.annotation)))
    if "str" in words:
        return None
    kinds = [kind for kind in (float, int, bool) if kind.__name__ in words]
    default = type(parameter.default)
    return next(iter(kinds), default if default in (float, int, bool) else None)


def with_declared_types(kwargs: Mapping[str, object], *creators: object) -> Document:
    """Convert text such as "5" to a number or boolean, but only where a signature declares one."""
    typed: Document = dict(kwargs)
    parameters: dict[str, inspect.Parameter] = {}
    for creator in filter(callable, creators):
        with suppress(TypeError, ValueError):
            parameters.update(inspect.signature(creator).parameters)
    for name, value in kwargs.items():
        kind = _declared_type(parameters[name]) if name in parameters else None
        if kind is bool and isinstance(value, str):
            typed[name] = parse_bool(name, value)
        elif kind and isinstance(value, str) and re.search(r"\d", value):
            typed[name] = parse_number(name, value, float)
        if kind is int and isinstance(typed[name], float) and typed[name].is_integer():
            typed[name] = int(typed[name])
    return typed


def factory_of(source: EnvLike) -> EnvFactory | None:
    """Return the factory for an id, class or function, or None for an environment instance."""
    if isinstance(source, EnvFactory):
        return source
    if isinstance(source, gym.Env | VectorEnv) or is_pettingzoo(source):
        return None
    if isinstance(source, TensorEnv):  # It holds no episode, so all can share it.
        return EnvFactory(lambda: source)
    if not (callable(source) or (isinstance(source, str) and source)):
        require_environment(source)
    return EnvFactory(cast(str | Creator, source))


def as_env(env: EnvLike) -> AnyEnv:
    """Return a user's environment instance, or the adapter of a game or a team."""
    return from_pettingzoo(env) if is_pettingzoo(env) else tuple_team(env) or cast(AnyEnv, env)


def open_env(source: EnvLike) -> AnyEnv:
    factory = factory_of(source)
    return factory() if factory else as_env(source)


@contextmanager
def opened_env(source: EnvLike) -> Iterator[AnyEnv]:
    """Yield the environment for `source`, and close it afterwards if it was created here."""
    env = open_env(source)
    try:
        yield env
    finally:
        if factory_of(source):
            env.close()
