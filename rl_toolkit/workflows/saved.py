"""Opens a saved agent with its environment, and runs only code that the user trusts."""

from typing import NamedTuple

from rl_toolkit import shell
from rl_toolkit.agents.agent import Agent
from rl_toolkit.agents.builder import CustomParts
from rl_toolkit.agents.loading import SavedAgent
from rl_toolkit.devices import find_device
from rl_toolkit.envs import registry
from rl_toolkit.envs.factory import EnvFactory
from rl_toolkit.errors import InputError, logger, short_repr
from rl_toolkit.names import import_function
from rl_toolkit.recipes.recipe import parse_settings
from rl_toolkit.runs.folder import RECIPE_FILE
from rl_toolkit.storage.archive import Document
from rl_toolkit.storage.atomic import PathLike
from rl_toolkit.training.environments import UNCONFIRMED
from rl_toolkit.workflows.request import as_trained

_REMEMBERED = ("env", "env_kwargs", "wrappers", "model", "features", "eval_epsilon", "info_keys")


class SavedSetup(NamedTuple):
    """A saved agent, its environment, and the user's settings over those that the file stores."""

    agent: Agent
    factory: EnvFactory
    settings: Document


def open_saved(path: PathLike, named: Document, device: str = "cpu") -> SavedSetup:
    """Open a saved agent and its environment. Third-party code runs only if `named` names it."""
    saved = SavedAgent(path)
    factory, settings = _environment_of(saved, named, _model_flags(saved, named))
    place = find_device(device)
    return SavedSetup(saved.restore(_named_parts(named)).to(place), factory, settings)


def open_environment(path: PathLike, named: Document) -> EnvFactory:
    """Return a saved agent's environment, under the same rule as `open_saved`."""
    return _environment_of(SavedAgent(path), named, [])[0]


def _environment_of(
    saved: SavedAgent, named: Document, model_flags: list[str]
) -> tuple[EnvFactory, Document]:
    stored = _stored_settings(saved)
    other = named.get("env")
    if other and ":" not in other and other != (stored.get("env") or "").rpartition(":")[2]:
        stored.pop("env_kwargs", None)
    settings = stored | named
    if not settings.get("env"):
        raise InputError(
            f"'{saved.file}' does not name its environment. Pass --env with an id or a "
            "module:factory that makes it, or call rl.evaluate."
        )
    kwargs = {k: v for k, v in settings.get("env_kwargs", {}).items() if k != "render_mode"}
    factory = EnvFactory(settings["env"], kwargs, settings.get("wrappers", []))
    _require_trust(saved, factory, named, model_flags)
    if any("Normalize" in name for wrapper in factory.wrappers for name in wrapper):
        logger.warning(
            "A normalising wrapper starts with new statistics here. Train with `normalize_obs` "
            "to keep them in the agent."
        )
    return as_trained(factory, saved.spec), settings


def open_agent(path: PathLike, named: Document) -> Agent:
    """Open a saved agent without its environment, under the same rule as `open_saved`."""
    saved = SavedAgent(path)
    if needed := _model_flags(saved, named):
        raise _untrusted(saved, needed)
    return saved.restore(_named_parts(named))


def _named_parts(named: Document) -> CustomParts:
    features = import_function("features", named["features"]) if named.get("features") else None
    return CustomParts(model_factory=named.get("model"), features=features)


def _stored_settings(saved: SavedAgent) -> Document:
    return parse_settings({k: v for k, v in saved.spec.origin.items() if k in _REMEMBERED})


def _require_trust(
    saved: SavedAgent, factory: EnvFactory, named: Document, needed: list[str]
) -> None:
    env, third_party_names = str(factory.env), factory.third_party_names()
    unconfirmed = "env" not in named and UNCONFIRMED in saved.spec.origin
    if "env" not in named and env in third_party_names:
        needed = ["--env", _with_module(saved, env), *needed]
    elif unconfirmed:
        needed = ["--env", env, *needed]
    if "wrappers" not in named and set(third_party_names) - {env}:
        recipe = saved.file.with_name(RECIPE_FILE)
        if recipe.is_file() and not (unconfirmed or "env" in named):
            needed = ["--recipe", str(recipe)]
        else:
            needed += ["--wrappers", shell.data_argument(factory.wrappers)]
    if unconfirmed:
        raise InputError(
            f"'{saved.file}' learned on an environment that was passed in Python, and may have "
            "been changed after it was made. If it was, pass --env with a module:factory that "
            f"makes it so. If it was not, add: {shell.command_line(needed)}"
        )
    if needed:
        raise _untrusted(saved, needed)


def _with_module(saved: SavedAgent, env: str) -> str:
    if ":" in env or registry.find(env):
        return env
    if module := registry.known_module(env):
        return f"{module}:{env}"
    raise InputError(
        f"'{saved.file}' learned on {short_repr(env)}, but names no module that registers it. Pass "
        "--env with its module:id, or with a module:factory that makes it."
    )


def _model_flags(saved: SavedAgent, named: Document) -> list[str]:
    setting = saved.spec.network  # Apart from "built-in", it is the setting that names the part.
    if setting == "built-in" or named.get("model") or named.get(setting):
        return []
    if not (factory := _stored_settings(saved).get(setting)):
        raise InputError(
            f"'{saved.file}' has your own network. Pass --{setting} module:factory, or use rl.load."
        )
    return [f"--{setting}", factory]


def _untrusted(saved: SavedAgent, needed: list[str]) -> InputError:
    return InputError(
        f"'{saved.file}' needs code that is not Gymnasium's or ours, and a file alone never makes "
        f"us import any. If you trust it, add: {shell.command_line(needed)}"
    )
