"""Finds the runs under some folders, and groups those that differ only in their seed."""

import json
import tomllib
from dataclasses import asdict
from pathlib import Path

from rl_toolkit.agents.config import DQNConfig
from rl_toolkit.envs.registry import is_versioned
from rl_toolkit.errors import InputError
from rl_toolkit.runs import documents
from rl_toolkit.runs.config import TrainConfig
from rl_toolkit.runs.folder import METRICS_FILE, RECIPE_FILE
from rl_toolkit.runs.recipe import as_toml
from rl_toolkit.storage.atomic import PathLike

Groups = dict[str, dict[str, list[Path]]]
"""Run folders by variant, then by environment."""


def find_runs(paths: tuple[PathLike, ...]) -> Groups:
    """A sweep's variant keeps its name across environments. Other groups take their first run's."""
    if not paths:
        raise InputError("Name at least one sweep, variant or run folder.")
    defaults = tomllib.loads(as_toml(asdict(DQNConfig()) | asdict(TrainConfig())))
    found: dict[tuple[str, str], list[Path]] = {}
    for path in map(Path, paths):
        files = [x for depth in range(4) for x in sorted(path.glob("*/" * depth + METRICS_FILE))]
        if not files:
            raise InputError(f"There is no run in '{path}'.")
        for run in (file.parent.resolve() for file in files):
            # The defaults stand in for settings that are newer than a run.
            settings = defaults | documents.read(run / RECIPE_FILE)
            variant = run.parent.name if run.name.startswith("seed-") else ""
            members = found.setdefault(
                (variant, json.dumps(settings | {"seed": 0}, sort_keys=True)), []
            )
            if run not in members:
                members.append(run)
    groups: Groups = {}
    for (variant, settings_text), members in found.items():
        env = json.loads(settings_text).get("env", "?")
        env = env.rpartition(":")[2] if is_versioned(env) else env  # With or without its module.
        home = members[0].parent if variant else members[0]
        names = (home.name, f"{home.parent.name}/{home.name}", str(home))
        groups.setdefault(next(x for x in names if env not in groups.get(x, ())), {})[env] = members
    return groups
