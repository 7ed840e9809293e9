"""Looks up ids in Gymnasium's registry, and finds the module whose import registers one."""

import ast
import functools
import importlib.util
import inspect
import re
import sys
from abc import ABCMeta
from collections.abc import Callable, Iterator
from types import ModuleType

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from rl_toolkit.envs.tensor.base import TensorEnv
from rl_toolkit.errors import InputError, import_optional

# The start of an id, the module that registers it, and that module's package.
_PACKAGES = (
    (r"(MiniGrid|BabyAI)-", "minigrid", "minigrid"),
    (r"(highway|merge|roundabout|intersection|racetrack)-", "highway_env", "highway-env"),
    (r"popgym-", "popgym", "popgym"),
    (r"(stocks|forex)-v", "gym_anytrading", "gym-anytrading"),
    (r"mpe/", "mpe2", "mpe2"),
    (r"Foraging-", "lbforaging", "lbforaging"),
)
_GAME_NAMESPACES = ("atari/", "butterfly/", "classic/", "sisl/")
_NEEDS_NO_IMPORT = ("gymnasium", "rl_toolkit", "ale_py", "minatar")


def find(name: str) -> EnvSpec | None:
    """Return the spec of an id. Without a version it is the latest, as in `gymnasium.make`."""
    versions = [x for x in gym.registry.values() if x.id == f"{name}-v{x.version}"]
    return gym.registry.get(name) or max(versions, key=lambda x: x.version or 0, default=None)


def game_creator(name: str) -> Callable[..., object] | None:
    """Return a function that makes the environment with this id in PettingZoo's registry, or None.

    It is the parallel form if there is one, except for the classic games, which are contests.
    """
    if name.startswith(_GAME_NAMESPACES):
        import_optional("pettingzoo", "games", f"The game {name}")
    # PettingZoo takes both name-v3 and name_v3.
    pettingzoo, key = sys.modules.get("pettingzoo"), re.sub(r"_(v\d+)$", r"-\1", name)
    for form in ["aec"] if name.startswith("classic/") else ["parallel", "aec"]:
        if pettingzoo and key in getattr(pettingzoo, f"{form}_registry", ()):
            return functools.partial(_make_game, pettingzoo, form, name)
    return None


def _make_game(pettingzoo: ModuleType, form: str, name: str, /, **arguments: object) -> object:
    try:
        return pettingzoo.make(form, name, **arguments)
    except pettingzoo.env_registry.exceptions.FailedToImport as error:
        raise InputError(f"Cannot make the game {name!r}: {error}") from error


def is_versioned(name: str) -> bool:
    """Return whether a name ends like an id, so that it cannot be a class or a function."""
    return re.search(r"-v\d+$", name) is not None


def entry_module(spec: EnvSpec) -> str:
    entry = spec.entry_point
    return entry.partition(":")[0] if isinstance(entry, str) else getattr(entry, "__module__", "")


def known_module(env_id: str) -> str | None:
    return next((module for start, module, _ in _PACKAGES if re.match(start, env_id)), None)


def how_to_find(env_id: str) -> str:
    """Return advice for an id that is not registered."""
    for start, module, package in _PACKAGES:
        if re.match(start, env_id):
            install = "" if importlib.util.find_spec(module) else f" (pip install {package})"
            return f"It belongs to {package}{install}, so name it as module:id: {module}:{env_id}"
    return (
        "If a package or a file of yours registers it, name it as module:id. A class or function "
        "needs no registering: module:Name."
    )


def qualified(env_id: str) -> str:
    """Return `module:id` if a new process must import a module to know the id, or else the id.

    Resumed runs and sweep workers depend on this. Gymnasium does not record who registered an id,
    and importing the candidates again would run users' code, so their source is searched.
    """
    if ":" in env_id or (spec := find(env_id)) is None:
        return env_id
    if spec.namespace == "rl_toolkit":
        return env_id
    home = entry_module(spec)
    # A package may compute its ids, so the environment's own ones need not spell this one out.
    own = [home.rsplit(".", n)[0] for n in range(home.count("."), -1, -1)]
    for name in [*own, *(x for x in list(sys.modules) if x not in own)]:
        if name != "__main__" and _registers(sys.modules.get(name), spec.id, name in own):
            return env_id if name.partition(".")[0] in _NEEDS_NO_IMPORT else f"{name}:{env_id}"
    return env_id


def _can_register(value: object) -> bool:
    return (
        value is gym
        or value is gym.register
        or (type(value) is ABCMeta and TensorEnv in value.__mro__)
    )


def _registers(module: ModuleType | None, env_id: str, may_compute: bool) -> bool:
    names = getattr(module, "__dict__", {})
    if not (may_compute or any(map(_can_register, list(names.values())))):
        return False
    try:
        source = inspect.getsource(module)  # type: ignore[arg-type]
    except (OSError, TypeError):
        return False
    if "register" not in source or not (may_compute or env_id in source):
        return False
    for call in _calls_on_import(ast.parse(source)):
        if "register" in ast.unparse(call.func):
            given = [*call.args[:1], *(x.value for x in call.keywords if x.arg == "id")]
            if not (given and isinstance(given[0], ast.Constant)) or given[0].value == env_id:
                return True
    return False


def _calls_on_import(tree: ast.Module) -> Iterator[ast.Call]:
    """Yield the calls that a module makes on import, including inside its own functions."""
    functions = {x.name: x for x in tree.body if isinstance(x, ast.FunctionDef)}
    pending = [x for x in tree.body if not isinstance(x, ast.FunctionDef | ast.ClassDef)]
    for statement in pending:
        if isinstance(statement, ast.If) and "__main__" in ast.unparse(statement.test):
            continue
        for call in (x for x in ast.walk(statement) if isinstance(x, ast.Call)):
            if function := functions.pop(ast.unparse(call.func), None):
                pending.append(function)
            else:
                yield call
