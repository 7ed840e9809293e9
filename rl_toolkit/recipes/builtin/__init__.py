"""The built-in recipes. An environment's book has a table for each preset that was tuned on it."""

import logging
import tomllib
from importlib import resources

from rl_toolkit.agents.config import NETWORK_SETTINGS
from rl_toolkit.envs.factory import arcade_family
from rl_toolkit.errors import short_repr
from rl_toolkit.recipes.config import FIELDS, NESTED, RunConfig
from rl_toolkit.storage.archive import Document


def _read(name: str) -> Document:
    files = {x.name: x for x in resources.files(__name__).iterdir()}
    found = files.get(f"{name}.toml")
    return tomllib.loads(found.read_text(encoding="utf-8")) if found else {}


def preset_settings(algo: str) -> Document:
    return dict(_read("presets")[algo])


def builtin_recipe(env: str) -> Document:
    return _read(env.replace("rl_toolkit/", "")) or _read(arcade_family(env) or "")


def look_up(chosen: Document) -> tuple[Document, bool]:
    """The settings for the chosen `env` and `algo`, and whether they lie over the auto recipe's."""
    env, algo = chosen["env"] or "", chosen["algo"]
    book = builtin_recipe(env)
    shared = {name: value for name, value in book.items() if name in FIELDS or name in NESTED}
    table = book[algo] if algo in book else _borrowed(book, env, algo)
    if book and chosen.get("offline"):
        table = {"auto": True}
    elif book and chosen.get("recurrent", "none") != "none":
        table = _with_memory(book, table, algo)
    settings = shared | table
    on_auto = settings.pop("auto", False)
    # What was tuned for the built-in network and head yields to other choices of those.
    moot = set(NETWORK_SETTINGS if chosen.get("model") else ())
    if "head" in chosen:
        moot.add("loss")
    if chosen.get("q_lambda") is not None:
        moot.add("n_steps")
    return {name: value for name, value in settings.items() if name not in moot}, on_auto


def _with_memory(book: Document, table: Document, algo: str) -> Document:
    """What was tuned without one yields to the book's table for a memory, or else to auto."""
    if "memory" in book:
        return table if algo == "pqn" else table | book["memory"]
    return {"auto": True, "steps": max(table.get("steps", 0), RunConfig.steps)}


def _borrowed(book: Document, env: str, algo: str) -> Document:
    source, settings = "the default settings", {}
    if algo == "pqn" and book.get("dqn", {}).get("auto"):
        source, settings = "the auto recipe", {"auto": True}
    elif algo != "pqn" and "dqn" in book:
        fixed = {"loss", "munchausen", "double", *preset_settings(algo)}
        source = "the settings for dqn, where they apply"
        settings = {name: value for name, value in book["dqn"].items() if name not in fixed}
    logging.getLogger("rl_toolkit").warning(
        "There is no built-in %s recipe for %s; using %s.", algo, short_repr(env), source
    )
    return settings
