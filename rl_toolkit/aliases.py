"""The names that earlier releases used, so that their pickles and imports still work.

A pickle names each class by its module. When a class that users can pickle moves, or one of its
attributes is renamed, add a row here.
"""

import importlib
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType

# For each released module, where its names are now. "*" is a module that has all its other names.
_MOVED: dict[str, dict[str, str]] = {
    "agents.agent": {"DQNAgent": "agents.dqn.DQNAgent"},
    "agents.cores": {"Core": "agents.recurrent.RecurrentCore"},
    "agents.encoding": {
        "Encoder": "agents.encoders.Encoder",
        "Standardizer": "agents.normalizers.Standardizer",
        "_Treatment": "agents.encoders.LeafEncoding",
    },
    "agents.learning": {"*": "agents.update"},
    "agents.networks": {
        "Branches": "agents.networks.DictFeatures",
        "ChannelNorm": "agents.convolutions.ChannelNorm",
    },
    "agents.spec": {"Spec": "agents.base.AgentSpec"},
    "agents.standardizing": {"*": "agents.normalizers"},
    "agents.units": {
        "FollowingUnits": "agents.normalizers.ReturnNormalizer",
        "Units": "agents.normalizers.IdentityNormalizer",
    },
    "autodiff.variable": {"RandomStream": "autodiff.random.RandomStream"},
    "data": {},
    "data.dataset": {"Dataset": "datasets.dataset.Dataset"},
    "data.legend": {
        "Heading": "datasets.schema.ColumnSpec",
        "Legend": "datasets.schema.TableSchema",
    },
    "data.log": {"Frames": "datasets.episodes.Frames", "Log": "datasets.episodes.EpisodeData"},
    "envs.actions": {
        "Branched": "envs.codecs.discrete.BranchedIndexer",
        "Joint": "envs.codecs.discrete.JointIndexer",
    },
    "envs.blueprints": {"Blueprint": "envs.factory.EnvFactory"},
    "envs.catch": {"*": "envs.builtin.catch"},
    "envs.gridworld": {"*": "envs.builtin.tabular"},
    "envs.probes": {"*": "envs.builtin.tabular"},
    "envs.tensors": {},
    "envs.tensors.base": {"*": "envs.tensor.base"},
    "envs.tensors.classic": {"*": "envs.builtin.classic"},
    "experiments.comparison": {"Estimate": "experiments.comparison.Interval"},
    "replay.batch": {"Steps": "replay.batch.SequenceSteps"},
    "replay.intake": dict.fromkeys(("Intake", "VectorIntake"), "aliases.Removed"),
    "replay.observations": dict.fromkeys(("FrameStore", "WholeStore"), "aliases.Removed"),
    "replay.priorities": {"*": "replay.sum_tree"},
    "replay.samplers": dict.fromkeys(("Prioritized", "Uniform"), "aliases.Removed"),
    "replay.sequences": {"Sequencing": "replay.transforms.Sequences"},
    "replay.table": dict.fromkeys(("RowFormat", "Table"), "aliases.Removed"),
    "replay.writers": dict.fromkeys(("LaneWriter", "RewardRule", "Writer"), "aliases.Removed"),
    "runs.config": {"*": "recipes.config"},
    "runs.findings": {"*": "workflows.diagnose"},
    "runs.recipe": {"*": "recipes.recipe", "_Basis": "aliases.Removed"},
    "training.adding": {"*": "training.replay_view"},
    "training.checking": {"*": "workflows.check"},
    "training.estimation": {"*": "workflows.fqe.estimate"},
    "training.evaluation": {"*": "evaluation.evaluate"},
    "training.running": {"*": "workflows.run"},
    "training.sources": {},
    "training.sources.base": {"*": "training.collectors.base"},
    "training.steps": {"*": "evaluation.rollout"},
}
_RENAMED_ATTRIBUTES = {"legend": "table_schema", "headings": "columns", "_log": "_data"}
_RENAMED_ATTRIBUTES |= {"_lanes": "_n_envs", "_memory": "_rnn_state"}
_RENAMED_FIELDS = {"real": "valid", "before": "burn_in", "memory": "rnn_state"}
_RENAMED_FIELDS |= {"place": "position", "next_place": "next_position"}


def released_names(module: str) -> Callable[[str], object]:
    """Return a module-level `__getattr__` that finds what a release had in `module`."""
    moved = _MOVED[module.removeprefix("rl_toolkit.")]

    def look_up(name: str) -> object:
        if name.startswith("__") or not (name in moved or "*" in moved):
            raise AttributeError(f"module '{module}' has no attribute '{name}'")
        home, _, name = (moved.get(name) or f"{moved['*']}.{name}").rpartition(".")
        return getattr(importlib.import_module(f"rl_toolkit.{home}"), name)

    return look_up


def present_name(name: str) -> str:
    """Return the name of the class that a release called `name`."""
    names = (moved[name].rpartition(".")[2] for moved in _MOVED.values() if name in moved)
    return next(names, name)


def released_field(record: object, name: str) -> object:
    """Return the field of a batch's history that a release called `name`."""
    if name not in _RENAMED_FIELDS:
        raise AttributeError(f"'{type(record).__name__}' object has no attribute '{name}'")
    return getattr(record, _RENAMED_FIELDS[name])


class RenamedAttributes:
    """A base class that gives the attributes in a released pickle their present names."""

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update({_RENAMED_ATTRIBUTES.get(name, name): x for name, x in state.items()})


class Removed:
    """Keeps the contents of a pickled object whose class is gone, for its owner to convert."""

    def __init__(self, *arguments: object) -> None:
        self.arguments = arguments


class _RemovedModules:
    """An import hook that Python asks last, and that stands in for modules that are gone."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        removed = name.startswith("rl_toolkit.") and name.removeprefix("rl_toolkit.") in _MOVED
        return ModuleSpec(name, self, is_package=True) if removed else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """Let Python create an empty module."""

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = released_names(module.__name__)


def install_import_hook() -> None:
    sys.meta_path.append(_RemovedModules())
