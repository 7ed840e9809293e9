"""Describes the public interface as one flat table, which tests/data/interface.json pins.

To pin what a change adds: python tests/compatibility/interface.py
That never drops or rewrites an entry, since a released one holds for good.
"""

import argparse
import contextlib
import dataclasses
import importlib
import inspect
import io
import itertools
import json
import tempfile
import typing
from pathlib import Path

import gymnasium as gym

import rl_toolkit as rl
from rl_toolkit.cli import parser
from rl_toolkit.cli.main import main

FILE = Path(__file__).parents[1] / "data/interface.json"
MODULES = ["", ".agents", ".agents.losses", ".envs", ".nn", ".nn.init", ".optim"]
TINY = ["CartPole-v1", "--steps", "40", "--learning-starts", "8", "--net-arch", "4"]
TINY += ["--eval-every", "20", "--eval-episodes", "1", "--episodes", "2"]
COMMANDS = [
    ["train", *TINY, "--out", "run"],
    ["eval", "run", "--episodes", "2"],
    ["record", "run", "--episodes", "2", "--out", "log"],
    ["check", "CartPole-v1"],
    ["sweep", *TINY, "--seeds", "1", "--out", "sweep"],
    ["compare", "sweep"],
]
WITH_EXTRAS = {
    "optuna": ["tune", *TINY, "--trials", "1", "--seeds", "1", "--out", "tune"],
    "matplotlib": ["plot", "run"],
    "sklearn": ["report", "run"],
    "onnx": ["export", "run", "--out", "policy.onnx"],
}
# An id with a built-in recipe keeps its spaces and its time limit.
BUILT_IN = ["CartPole-v1", "CliffWalking-v1", "Pendulum-v1"]
SPACE_SETTINGS = {"env_kwargs": {}, "wrappers": []}
OFFLINE = ["train", "--dataset", "log", "--offline", "--steps", "4", "--out", "offline", "--json"]
# Python calls these by position, or reads them for itself.
PROTOCOLS = {"__init__", "__new__", "__post_init__", "__getattr__", "__setattr__", "__delattr__"}
PROTOCOLS |= {"__execution__"}  # Ours: how a prepared call asks its owner about compiling.
PROTOCOLS |= {"__getstate__", "__setstate__", "__reduce__", "__getnewargs__", "__repr__"}
PROTOCOLS |= {"__replace__", "__annotate_func__"}  # Python 3.13 and 3.14 add these.


def _parameters(name, function, bound=False):
    parameters = list(inspect.signature(function).parameters.values())[bound:]
    for position, x in enumerate(parameters):
        if x.kind in (x.VAR_POSITIONAL, x.VAR_KEYWORD):
            yield f"{name}({'*' if x.kind is x.VAR_POSITIONAL else '**'})", "any number"
            continue
        place = "keyword" if x.kind is x.KEYWORD_ONLY else f"position {position}"
        default = "optional" if type(x.default) is object else f"default {x.default!r}"
        yield f"{name}({x.name})", f"{place}, {'required' if x.default is x.empty else default}"


def _is_ours(value):
    return getattr(value, "__module__", "").startswith("rl_toolkit")


def _class(name, kind, public):
    """Members that a public base class brings are listed under that class."""
    bases = [x for x in kind.__mro__[1:-1] if x in public or not _is_ours(x)]
    for base in bases:
        if base.__module__ not in ("abc", "typing"):
            yield f"{name} < {base.__name__}", "base class"
    if _is_ours(kind.__init__):
        yield from _parameters(name, kind.__init__, bound=True)
    if hasattr(kind, "_fields"):
        yield f"{name} unpacks to", ", ".join(kind._fields)
    for field in dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ():
        yield f"{name}.{field.name}", "attribute"
        if typing.get_origin(field.type) is typing.Literal:
            yield from ((f"{name}({field.name}={x})", "choice") for x in field.type.__args__)
    inherited = {ancestor for base in bases for ancestor in base.__mro__}
    for owner in reversed([x for x in kind.__mro__[:-1] if x not in inherited]):
        for member, value in vars(owner).items():
            special = member.startswith("__") and inspect.isfunction(value)
            if special and member not in PROTOCOLS:
                yield f"{name}.{member}", "operator"
            elif not member.startswith("_") and not any(hasattr(x, member) for x in bases):
                yield from _member(f"{name}.{member}", value)


def _member(name, value):
    if isinstance(value, staticmethod):
        yield name, "method"
        yield from _parameters(name, value.__func__)
    elif isinstance(value, classmethod) or inspect.isfunction(value):
        yield name, "method"
        yield from _parameters(name, getattr(value, "__func__", value), bound=True)
    else:
        yield name, "attribute"
        if isinstance(value, property) and value.fset:
            yield f"{name} =", "can be set"


def _instances():
    """One of each class whose attributes, or whose very name, only a call shows."""
    episodes, steps, callback = [], [], rl.Callback()
    callback.on_step = lambda trainer, step: steps.append(step)
    callback.on_episode_end = lambda trainer, episode: episodes.append(episode)
    recipe = rl.Recipe("CartPole-v1", steps=99, eval_every=0)
    result = rl.run(recipe, callbacks=[callback], episodes=1)
    return {
        "Episode": episodes[0],
        "Step": steps[0],
        "DQNAgent": result.agent,
        "Actor": result.agent.actor(),
        "Estimate": rl.estimate(result.agent, rl.record(result.agent, recipe.env, 1), updates=1),
        "Trainer": result.trainer,
        "ReplayBuffer": rl.ReplayBuffer(1),
        "RunResult": result,
        "Report": rl.check("CartPole-v1", 10),
    }


def python():
    found, names = {}, {}
    for suffix in MODULES:
        module = importlib.import_module("rl_toolkit" + suffix)
        names |= {f"rl{suffix}.{name}": getattr(module, name) for name in module.__all__}
    public = [value for value in names.values() if inspect.isclass(value)]
    for name, value in names.items():
        if inspect.isclass(value):
            found |= {name: "class", **dict(_class(name, value, public))}
        elif callable(value):
            found |= {name: "function", **dict(_parameters(name, value))}
        else:
            found[name] = "module"
    for name, instance in _instances().items():
        members = [x for x in dir(instance) if not x.startswith("_")]
        found |= {f"{name} has {member}": "member" for member in members}
        if hasattr(instance, "_fields"):
            found[f"{name} unpacks to"] = ", ".join(instance._fields)
    found |= {f"recipe {k}": f"default {v!r}" for k, v in rl.Recipe().to_dict().items()}
    for env, (name, default) in itertools.product(BUILT_IN, SPACE_SETTINGS.items()):
        value = getattr(rl.Recipe.find(env), name)
        found |= {f"built-in {env} {name}": repr(value)} if value != default else {}
    return found | {f"environment {x}": "id" for x in gym.registry if x.startswith("rl_toolkit/")}


def flags():
    top = parser.build_parser()
    commands = next(x for x in top._actions if isinstance(x, argparse._SubParsersAction))
    found = {}
    for name, command in {"rl-toolkit": top, **commands.choices}.items():
        for action in command._actions:
            default = "" if action.default == argparse.SUPPRESS else f", default {action.default}"
            values = 1 if action.nargs is None else action.nargs
            for flag in action.option_strings or [action.dest.upper()]:
                found[f"{name} {flag}"] = f"takes {values}{default}"
    return found


def _offline_keys():
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert main(OFFLINE) == 0
    result = json.loads(printed.getvalue())
    keys = {
        "offline train prints": result,
        "offline train prints estimate": result["estimate"],
        "offline score.json": json.loads(Path("offline/score.json").read_text()),
    }
    return {f"{at} {k}": type(v).__name__ for at, table in keys.items() for k, v in table.items()}


def _comparison_members():
    comparison = rl.compare("sweep")
    found = {f"Comparison has {name}": "member" for name in vars(comparison)}
    return found | {"Comparison.iqm unpacks to": ", ".join(comparison.iqm["dqn"]._fields)}


def outputs():
    """The keys that commands print and write. Each extra that is installed adds its command."""
    extras = [x for module, x in WITH_EXTRAS.items() if importlib.util.find_spec(module)]
    found = {}
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        for arguments in COMMANDS + extras:
            with contextlib.redirect_stdout(io.StringIO()) as printed:
                assert main([*arguments, "--json"]) == 0
            for key, value in json.loads(printed.getvalue()).items():
                found[f"{arguments[0]} prints {key}"] = type(value).__name__
        found |= _offline_keys() | _comparison_members()
        columns = Path("run/metrics.csv").read_text().splitlines()[0].split(",")
        found |= {f"metrics.csv {name}": f"column {i}" for i, name in enumerate(columns)}
        score = json.loads(Path("run/score.json").read_text())
        found |= {f"score.json {key}": type(value).__name__ for key, value in score.items()}
        return found | {f"run folder {x.name}": "entry" for x in Path("run").glob("[!.]*")}


PARTS = {part.__name__: part for part in (python, flags, outputs)}

if __name__ == "__main__":
    pinned = json.loads(FILE.read_text()) if FILE.exists() else {}
    grown = {name: part() | pinned.get(name, {}) for name, part in PARTS.items()}
    FILE.write_text(json.dumps(grown, indent=0, sort_keys=True) + "\n")
