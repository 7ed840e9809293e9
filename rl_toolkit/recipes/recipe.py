"""`Recipe`: all that a run is made from, under one flat set of names."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar, cast

import tomli_w

from rl_toolkit.agents.config import DQNConfig
from rl_toolkit.datasets.dataset import Dataset, episodes_of
from rl_toolkit.datasets.episodes import EpisodeData, convert_to_spaces
from rl_toolkit.envs.actions import spaces_of
from rl_toolkit.envs.factory import factory_of, opened_env
from rl_toolkit.envs.spaces import Space, Spaces
from rl_toolkit.envs.types import AnyEnv, EnvLike
from rl_toolkit.envs.vectorize import game_envs_in
from rl_toolkit.errors import InputError, short_repr
from rl_toolkit.recipes import zoo
from rl_toolkit.recipes.auto import (
    auto_settings,
    demonstration_settings,
    offline_settings,
    suggest_branching,
)
from rl_toolkit.recipes.builtin import look_up, preset_settings
from rl_toolkit.recipes.config import (
    FIELDS,
    MAY_CHANGE,
    NESTED,
    RunConfig,
    TrainConfig,
    check_together,
)
from rl_toolkit.recipes.parsing import MAX_BYTES, parse_document, read_document
from rl_toolkit.settings import (
    Settings,
    check_plain,
    fields_of,
    normalize_name,
    parse_setting,
    refuse_unknown,
)
from rl_toolkit.storage.archive import Document
from rl_toolkit.storage.atomic import PathLike, write_text

S = TypeVar("S", bound=Settings)
_SUPPLIED = {"steps", *fields_of(DQNConfig), *fields_of(TrainConfig)} - MAY_CHANGE


def parse_settings(given: Mapping[Any, object]) -> Document:
    """Settings under their proper names, with values of their proper types."""
    settings: Document = {}
    for key, value in given.items():
        name = normalize_name(key)
        refuse_unknown([name], [*FIELDS, *NESTED])
        if name in settings:
            raise InputError(f"`{name}` is repeated, the second time as {short_repr(key)}.")
        settings[name] = (
            parse_setting(FIELDS[name], value) if name in FIELDS else _nested(name, value)
        )
    return settings


def _nested(name: str, value: object) -> object:
    try:
        value = parse_document(value[:MAX_BYTES]) if isinstance(value, str) else value
        check_plain(value)
    except ValueError as error:
        raise InputError(f"Cannot read `{name}`: {str(error).rstrip('.')}.") from error
    value = json.loads(json.dumps(value))
    if name == "wrappers":
        entries = value or []
        return [_wrapper(x) for x in (entries if isinstance(entries, list) else [entries])]
    if not isinstance(value or {}, dict):
        raise InputError(
            f"`env_kwargs` must be a table of names and values, not {short_repr(value)}."
        )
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
        f"{short_repr(entry)}."
    )


def as_toml(settings: Mapping[str, object]) -> str:
    """TOML has no null, so a setting's is "none", and a nested one is written as JSON text."""

    def spelled(name: str, value: object) -> object:
        if name in NESTED and "null" in (text := json.dumps(value)):
            return text
        return "none" if value is None else value

    return tomli_w.dumps({name: spelled(name, value) for name, value in settings.items()})


@dataclass(frozen=True)
class _Basis:
    """What a built-in or auto recipe is worked out from, each layer over the one before."""

    on_auto: bool
    book: Document | None
    """None for the auto recipe itself."""
    chosen: Document
    spaces: Spaces | None = None
    source: EnvLike | None = None
    """An environment or a factory, which `chosen` may have no name for."""
    game: bool = False
    measured: Document = field(default_factory=dict)
    """What auto has found for the data of an offline run."""

    def recipe(self) -> Recipe:
        given = (
            (self.book or {}) | self.measured | demonstration_settings(self.chosen) | self.chosen
        )
        recipe = Recipe(
            **(auto_settings(self.spaces, given, self.game) if self.on_auto else {}) | given
        )
        vars(recipe)["_basis"] = self
        return recipe


class Recipe:
    """`settings` for `env`, over the defaults and the preset that `algo` names.

    Each is also an attribute, as are `agent_config` and `train_config`. A recipe never changes.
    """

    def __init__(self, env: str | None = None, **settings: object) -> None:
        given = parse_settings({"env": env, **settings})
        preset = preset_settings(given.get("algo", "dqn"))
        merged: Document = {"env_kwargs": {}, "wrappers": [], **preset, **given}

        def part(kind: type[S]) -> S:
            return kind(**{name: merged[name] for name in fields_of(kind) if name in merged})

        run, agent, training = part(RunConfig), part(DQNConfig), part(TrainConfig)
        check_together(agent, training)
        nested = {name: merged[name] for name in NESTED}
        vars(self).update(_given=given, _all=vars(run) | nested | vars(agent) | vars(training))
        vars(self).update(_basis=None, agent_config=agent, train_config=training)

    @classmethod
    def find(cls, env: str, algo: str = "dqn", **changes: Any) -> Recipe:
        """The built-in recipe for the id `env` and the preset `algo`, with your `changes`.

        Where there is none, it gives the preset's defaults, and says so.
        """
        changes = parse_settings({"env": env, "algo": algo, **changes})
        book, on_auto = look_up(changes)
        if "env_kwargs" in changes:
            changes["env_kwargs"] = book.get("env_kwargs", {}) | changes["env_kwargs"]
        return _Basis(on_auto, book, changes).recipe()

    @classmethod
    def auto(cls, env: EnvLike | Dataset, algo: str = "dqn", **settings: Any) -> Recipe:
        """A recipe that needs no tuning, for `env`: an id, factory, environment, game or dataset.

        The `settings` that you give win, then the preset `algo`, and the rest are chosen to suit
        them.
        """
        log = episodes_of(env) if isinstance(env, Dataset) else None
        if log:
            recipe = unfitted_auto(
                None, {"algo": algo, "offline": True, "dataset": log.file} | settings
            )
            return fitted(recipe, None, log)
        recipe = unfitted_auto(cast(EnvLike, env), {"algo": algo, **settings})
        with opened_env(environment_of(recipe)) as made:
            return fitted(recipe, made, episodes_of(recipe.dataset) if recipe.dataset else None)

    @classmethod
    def load(cls, path: PathLike, **changes: Any) -> Recipe:
        """The recipe in `path`, with your `changes`: TOML, YAML, JSON or a run folder.

        One of RL Zoo's files also needs `env`.
        """
        file = Path(path, "recipe.toml") if Path(path).is_dir() else Path(path)
        data, changes = read_document(file), parse_settings(changes)
        try:
            if zoo.recognises(data):
                data = zoo.translate(data, file, changes)
            return cls(**parse_settings(data) | changes)
        except InputError as error:
            raise InputError(f"In '{file}': {error}") from error

    def replace(self, **changes: Any) -> Recipe:
        """A recipe with these `changes`. What a built-in or auto one supplied follows them."""
        changes, basis = parse_settings(changes), self._basis
        if basis is None:
            return Recipe(**self._given | changes)
        chosen = basis.chosen | changes
        changed = {name for name, value in changes.items() if value != self._all[name]}
        if basis.book is not None and changed & {
            "env",
            "algo",
            "head",
            "model",
            "recurrent",
            "offline",
        }:
            return Recipe.find(**chosen)
        if basis.book is None and changed & {"env", *NESTED}:
            name = chosen.pop("env")
            return Recipe.auto(name if "env" in changed else basis.source or name, **chosen)
        recipe: Recipe = replace(basis, chosen=chosen).recipe()
        return recipe

    def to_dict(self) -> Document:
        """Every setting, as resolved, by name."""
        return dict(json.loads(json.dumps(self._all)))

    def save(self, path: PathLike) -> None:
        """Write every setting to `path`, as TOML."""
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


def _basis_of(recipe: Recipe) -> _Basis | None:
    basis: _Basis | None = vars(recipe)["_basis"]
    return basis


def is_supplied(recipe: Recipe) -> bool:
    """Whether it is built in or auto, and so may differ in another release."""
    return _basis_of(recipe) is not None


def is_on_auto(recipe: Recipe) -> bool:
    return bool((basis := _basis_of(recipe)) and basis.on_auto)


def under_choices(recipe: Recipe, settings: Document) -> Recipe:
    """The recipe with these settings, but for those that the user chose."""
    chosen = basis.chosen if (basis := _basis_of(recipe)) else vars(recipe)["_given"]
    return recipe.replace(**{name: x for name, x in settings.items() if name not in chosen})


def as_before(recipe: Recipe, stored: Document) -> Recipe:
    """A supplied recipe with what it supplied to earlier work, which may lack newer settings."""
    earlier = Recipe(**stored).to_dict()
    if not is_supplied(recipe) or earlier == recipe.to_dict():
        return recipe
    return under_choices(recipe, {name: earlier[name] for name in _SUPPLIED})


def unfitted_auto(env: EnvLike | None, settings: Document) -> Recipe:
    """The auto recipe before any environment is made. `fitted` completes it."""
    factory = None if env is None else factory_of(env)
    named = env if isinstance(env, str) else factory and factory.to_document().get("env")
    chosen = {"algo": "dqn"} | parse_settings({**settings, "env": named})
    return _Basis(True, None, chosen, source=None if isinstance(env, str) else env).recipe()


def fitted(recipe: Recipe, env: AnyEnv | None, log: EpisodeData | None) -> Recipe:
    """Any recipe but an unfitted auto recipe stays as it is."""
    basis = _basis_of(recipe)
    if basis is None or not basis.on_auto or basis.spaces:
        return recipe
    basis = replace(
        basis,
        spaces=(spaces := training_spaces(env, log)),
        game=env is not None and bool(game_envs_in(env)),
    )
    suggest_branching(spaces.actions, basis.chosen)
    if log and recipe.offline:
        log, config = convert_to_spaces(log, spaces, None), basis.recipe().agent_config
        basis = replace(basis, measured=offline_settings(log, config, basis.chosen))
    return basis.recipe()


def training_spaces(env: AnyEnv | None, episodes: EpisodeData | None) -> Spaces:
    """Return the environment's spaces, or else the dataset's as Gymnasium would describe them."""
    if env is not None:
        return spaces_of(env)
    return Spaces(*(Space.of(x.unbounded()) for x in cast(EpisodeData, episodes).spaces))


def has_environment(recipe: Recipe) -> bool:
    basis = _basis_of(recipe)
    return recipe.env is not None or bool(basis and basis.source is not None)


def environment_of(recipe: Recipe) -> EnvLike:
    """What makes its environment, or the one that an auto recipe was given."""
    if not isinstance(recipe, Recipe):
        raise InputError(
            f"Expected an rl.Recipe, such as Recipe.find('CartPole-v1'), not {short_repr(recipe)}."
        )
    basis = _basis_of(recipe)
    source = basis.source if basis and basis.source is not None else recipe.env
    if source is None:
        raise InputError("No environment is named. Give its id, or set `env` in the recipe.")
    if factory := factory_of(source):
        return replace(factory, env_kwargs=recipe.env_kwargs, wrappers=recipe.wrappers)
    if recipe.env_kwargs or recipe.wrappers:
        raise InputError(
            "`env_kwargs` and `wrappers` cannot apply to an environment that is made already. "
            "Pass its class or id."
        )
    return source
