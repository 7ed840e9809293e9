"""The presets, and the recipes that were tuned on particular environments.

An environment's file has settings for all presets at its top level, and a table for each preset
that was tuned on it. A table with `auto = true` builds on the auto recipe.
"""

import functools
import tomllib
from importlib import resources

from rl_toolkit.envs.factory import arcade_family
from rl_toolkit.errors import short_repr
from rl_toolkit.recipes.config import ACTOR_CRITICS, FIELDS, NESTED, RunConfig
from rl_toolkit.storage.archive import Document


@functools.cache
def _text(name: str) -> str:
    found = {x.name: x for x in resources.files(__name__).iterdir()}.get(f"{name}.toml")
    return found.read_text(encoding="utf-8") if found else ""


def preset_settings(algo: str) -> Document:
    return dict(tomllib.loads(_text("presets"))[algo])


def builtin_recipe(env: str) -> Document:
    """Return the contents of the environment's recipe file, which are empty if it has none."""
    own = tomllib.loads(_text(env.removeprefix("rl_toolkit/")))
    if env.startswith("rl_toolkit/") and "wrappers" in own:
        return {}  # A tensor environment keeps its own spaces, so that recipe does not suit it.
    return own or tomllib.loads(_text(arcade_family(env) or ""))


def builtin_settings(recipe: Document, chosen: Document) -> tuple[Document, str | None]:
    """Return what a recipe file sets for the chosen preset, and a notice if it falls back."""
    algo, fallback = chosen["algo"], None
    if algo in ACTOR_CRITICS and recipe:  # The files are for discrete or discretised actions.
        return {"auto": True, "env_kwargs": recipe.get("env_kwargs", {})}, None
    if "nature_cnn" in recipe and chosen.get("cnn") == "nature":
        recipe = recipe | {"dqn": recipe["nature_cnn"]}
    if algo in recipe:
        table = recipe[algo]
    elif algo == "pqn" and recipe.get("dqn", {}).get("auto"):
        table, fallback = {"auto": True}, "the auto recipe"
    elif algo != "pqn" and "dqn" in recipe:
        own = {"loss", "munchausen", "munchausen_alpha", "double", *preset_settings(algo)}
        table = {name: value for name, value in recipe["dqn"].items() if name not in own}
        fallback = "the settings for dqn, where they apply"
    else:
        table, fallback = {}, "the default settings"

    # The tables were tuned for online, feedforward agents.
    if recipe and chosen.get("offline"):
        table = {"auto": True}
    elif "recurrent_agent" in recipe and chosen.get("recurrent", "none") != "none":
        table = table if algo == "pqn" else table | recipe["recurrent_agent"]
    elif recipe and chosen.get("recurrent", "none") != "none":
        table = {"auto": True, "steps": max(table.get("steps", 0), RunConfig.steps)}
    shared = {name: value for name, value in recipe.items() if name in FIELDS or name in NESTED}
    env = short_repr(chosen["env"] or "")
    notice = f"There is no built-in {algo} recipe for {env}; using {fallback}."
    return shared | table, notice if fallback else None
