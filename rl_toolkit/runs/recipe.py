"""`Recipe`: all that a run is made from, under one flat set of names."""

from __future__ import annotations

import json
import logging
import tomllib
from collections.abc import Mapping
from importlib import resources
from pathlib import Path
from typing import Any, TypeVar

import tomli_w

from rl_toolkit.agents.config import NETWORK_SETTINGS, DQNConfig
from rl_toolkit.envs.blueprints import arcade_of
from rl_toolkit.errors import InputError, brief
from rl_toolkit.runs import documents, zoo
from rl_toolkit.runs.config import TrainConfig, check_together
from rl_toolkit.runs.fields import FIELDS, NESTED, RunConfig
from rl_toolkit.settings import Settings, fields_of, normal_name, parse, refuse_unknown
from rl_toolkit.storage.archive import Document
from rl_toolkit.storage.atomic import PathLike, write_text

S = TypeVar("S", bound=Settings)


def _built_in(name: str) -> Document:
    files = {x.name: x for x in (resources.files("rl_toolkit.agents") / "recipes").iterdir()}
    found = files.get(f"{name}.toml")
    return tomllib.loads(found.read_text(encoding="utf-8")) if found else {}


def clean(given: Mapping[Any, object]) -> Document:
    """Settings under their proper names, with values of their proper types."""
    settings: Document = {}
    for key, value in given.items():
        name = normal_name(key)
        refuse_unknown([name], [*FIELDS, *NESTED])
        if name in settings:
            raise InputError(f"`{name}` is repeated, the second time as {brief(key)}.")
        settings[name] = parse(FIELDS[name], value) if name in FIELDS else _nested(name, value)
    return settings


def _nested(name: str, value: object) -> object:
    try:
        value = documents.parse(value[: documents.MAX_BYTES]) if isinstance(value, str) else value
        documents.check_plain(value)
    except ValueError as error:
        raise InputError(f"Cannot read `{name}`: {error}.") from error
    value = json.loads(json.dumps(value))
    if name == "wrappers":
        entries = value or []
        return [_wrapper(x) for x in (entries if isinstance(entries, list) else [entries])]
    if not isinstance(value or {}, dict):
        raise InputError(f"`env_kwargs` must be a table of names and values, not {brief(value)}.")
    return value or {}


def _wrapper(entry: object) -> Document:
    if isinstance(entry, str):
        return {entry: {}}
    if isinstance(entry, dict) and isinstance(entry.get("name"), str):
        rest = {key: value for key, value in entry.items() if key != "name"}
        entry = {entry["name"]: rest["kwargs"] if list(rest) == ["kwargs"] else rest}
    if isinstance(entry, dict) and len(entry) == 1:
        ((name, kwargs),) = entry.items()
        if isinstance(kwargs or {}, dict):
            return {name: kwargs or {}}
    raise InputError(
        "Each of `wrappers` is a name, or a table of one name and its arguments, not "
        f"{brief(entry)}."
    )


def as_toml(settings: Mapping[str, object]) -> str:
    """TOML has no null, so a setting's is "none", and a nested one is written as JSON text."""

    def spelled(name: str, value: object) -> object:
        if name in NESTED and "null" in (text := json.dumps(value)):
            return text
        return "none" if value is None else value

    return tomli_w.dumps({name: spelled(name, value) for name, value in settings.items()})


class Recipe:
    """Settings over the defaults and the preset that `algo` names. Each is also an attribute."""

    def __init__(self, env: str | None = None, **settings: object) -> None:
        given = clean({"env": env, **settings})
        preset = _built_in("presets")[given.get("algo", "dqn")]
        merged: Document = {"env_kwargs": {}, "wrappers": [], **preset, **given}

        def part(kind: type[S]) -> S:
            return kind(**{name: merged[name] for name in fields_of(kind) if name in merged})

        run, agent, training = part(RunConfig), part(DQNConfig), part(TrainConfig)
        check_together(agent, training)
        nested = {name: merged[name] for name in NESTED}
        vars(self).update(_given=given, _all=vars(run) | nested | vars(agent) | vars(training))
        vars(self).update(_found_with=None, agent_config=agent, train_config=training)

    @classmethod
    def find(cls, env: str, algo: str = "dqn", **changes: Any) -> Recipe:
        """The built-in recipe, or the preset's defaults and a line that says so."""
        changes = clean({"env": env, "algo": algo, **changes})
        env, algo = changes["env"] or "", changes["algo"]
        book = _built_in(env.replace("rl_toolkit/", "")) or _built_in(arcade_of(env) or "")
        shared = {name: value for name, value in book.items() if name in FIELDS or name in NESTED}
        tuned = book.get(algo)
        if tuned is None:
            borrows = algo != "pqn" and "dqn" in book
            source = "the settings for dqn, where they apply" if borrows else "the default settings"
            logging.getLogger("rl_toolkit").warning(
                "There is no built-in %s recipe for %s; using %s.", algo, brief(env), source
            )
            fixed = {"loss", "munchausen", "double", *_built_in("presets")[algo]}
            tuned = {k: v for k, v in book["dqn"].items() if k not in fixed} if borrows else {}
        # What was tuned for the built-in network and head yields to a model or head of one's own.
        moot = set(NETWORK_SETTINGS if changes.get("model") else ())
        if "head" in changes:
            moot.add("loss")
        if "env_kwargs" in changes:
            changes["env_kwargs"] = shared.get("env_kwargs", {}) | changes["env_kwargs"]
        recipe = cls(**{k: v for k, v in (shared | tuned).items() if k not in moot} | changes)
        vars(recipe)["_found_with"] = changes
        return recipe

    @classmethod
    def load(cls, path: PathLike, **changes: Any) -> Recipe:
        """A TOML, YAML or JSON file, or a run folder's. One of RL Zoo's also needs `env`."""
        file = Path(path, "recipe.toml") if Path(path).is_dir() else Path(path)
        data, changes = documents.read(file), clean(changes)
        try:
            if zoo.recognises(data):
                data = zoo.translate(data, file.stem, changes)
            return cls(**clean(data) | changes)
        except InputError as error:
            raise InputError(f"In '{file}': {error}") from error

    def replace(self, **changes: Any) -> Recipe:
        """A built-in recipe with another `env`, `algo`, `head` or `model` is found anew."""
        changes = clean(changes)
        found_with = self._found_with and self._found_with | changes
        if found_with and any(
            changes.get(x, self._all[x]) != self._all[x] for x in ("env", "algo", "head", "model")
        ):
            return Recipe.find(**found_with)
        recipe = Recipe(**self._given | changes)
        vars(recipe)["_found_with"] = found_with
        return recipe

    def to_dict(self) -> Document:
        """Every setting, as resolved."""
        return dict(json.loads(json.dumps(self._all)))

    def save(self, path: PathLike) -> None:
        """Write every setting as TOML."""
        if Path(path).suffix.lower() != ".toml":
            raise InputError(f"A recipe is written as TOML, so '{path}' must end in .toml.")
        write_text(path, as_toml(self._all))

    def __getattr__(self, name: str) -> Any:
        if name in vars(self).get("_all", ()):
            return self._all[name]
        raise AttributeError(f"A recipe has no setting `{name}`.")

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"A recipe does not change. Use `recipe.replace({name}=...)`.")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Recipe) and self._all == other._all

    def __hash__(self) -> int:
        return hash(json.dumps(self._all, sort_keys=True))

    def __repr__(self) -> str:
        return f"Recipe({', '.join(f'{name}={value!r}' for name, value in self._given.items())})"


def is_built_in(recipe: Recipe) -> bool:
    return recipe._found_with is not None  # noqa: SLF001


def under_choices(recipe: Recipe, settings: Document) -> Recipe:
    """The recipe with these settings, but for those that the user chose."""
    chosen = recipe._found_with or recipe._given  # noqa: SLF001
    return recipe.replace(**{name: x for name, x in settings.items() if name not in chosen})
