"""The command line's arguments. Nothing heavy is imported here, so `--help` is quick.

Values stay text until `parse_setting` reads them, so flags, files and Python share their rules.
"""

import argparse
import functools
import json
import typing
from collections.abc import Sequence
from typing import Any, NoReturn

from rl_toolkit.errors import InputError, did_you_mean
from rl_toolkit.recipes.config import FIELDS, NESTED
from rl_toolkit.settings import Field
from rl_toolkit.version import __version__

Commands = Any  # What `add_subparsers` returns.
_ENV = FIELDS["env"].metadata["help"]
_AGENT, _RUNS = "A run folder or an agent file", "Sweep, variant or run folders"
_TO_OPEN = ("env", "model", "features", *NESTED)  # The code that a saved agent may need.


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See `{self.prog} --help`.")

    def value(self, name: str, metavar: str, text: str, **options: Any) -> None:
        """Add an argument that takes a value. Its help line ends with any default."""
        default = f" (default {options['default']})" if "default" in options else ""
        self.add_argument(name, metavar=metavar, help=text + default, **options)

    def flag(self, name: str, text: str) -> None:
        self.add_argument(name, action="store_true", help=text)


class _Setting(argparse.Action):
    """Collects the settings that were given, as text, in `settings`."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: str | Sequence[str] | None,
        option: str | None = None,
    ) -> None:
        if (option or "").startswith("--no-"):
            value = "false"
        elif values is None:
            value = "true"
        else:
            value = values if isinstance(values, str) else ",".join(values)
        if self.dest in namespace.settings:
            raise InputError(f"`{self.dest}` is given twice.")
        namespace.settings = namespace.settings | {self.dest: value}


def _help(field: Field) -> str:
    text: str = field.metadata["help"]
    if typing.get_origin(field.type) is typing.Literal:
        text += f": {', '.join(typing.get_args(field.type))}"
    return text if field.default in (None, ()) else f"{text} (default {str(field.default).lower()})"


def _add_settings(parser: Parser, names: Sequence[str]) -> None:
    parser.set_defaults(settings={})
    group = parser.add_argument_group("settings")
    for name in names:
        flag, field = name.replace("_", "-"), FIELDS.get(name)
        text = _help(field) if field else NESTED[name]
        add = functools.partial(
            group.add_argument, dest=name, action=_Setting, default=argparse.SUPPRESS, metavar="X"
        )
        if field and field.type is bool:
            add(f"--{flag}", help=text, nargs="?")
            add(f"--no-{flag}", help=argparse.SUPPRESS, nargs=0)
        else:
            add(f"--{flag}", help=text, nargs="+" if name in ("net_arch", "info_keys") else None)


def _command(commands: Commands, name: str, text: str) -> Parser:
    parser: Parser = commands.add_parser(name, help=text, description=text)
    parser.flag("--json", "Print the result as one JSON object")
    return parser


def _training_command(commands: Commands, name: str, text: str) -> Parser:
    parser = _command(commands, name, text)
    parser.usage = f"rl-toolkit {name} ENV [options] [settings]"
    parser.value("env", "ENV", _ENV, nargs="?")
    parser.value("--recipe", "FILE", "Settings in TOML, YAML or JSON, or auto for the auto recipe")
    parser.value("--out", "DIR", "The folder to write; by default a new one under runs/")
    parser.value("--episodes", "N", "Fresh episodes that score the trained agent", default=100)
    fixed = ("env",) if name == "train" else ("env", "seed")
    _add_settings(parser, [x for x in (*FIELDS, *NESTED) if x not in fixed])
    return parser


def _playing_command(commands: Commands, name: str, text: str) -> Parser:
    parser = _command(commands, name, text)
    parser.value("path", "PATH", _AGENT)
    parser.value("--episodes", "N", "Episodes to play", default=100)
    parser.value("--max-steps", "N", "Cap on an episode; by default the time limit, or 10,000")
    parser.value("--recipe", "FILE", "Take the environment and model from this recipe")
    _add_settings(parser, [*_TO_OPEN, "seed", "device", "eval_epsilon", "info_keys"])
    return parser


def _add_table_arguments(parser: Parser) -> None:
    parser.value("path", "FILE", "A CSV, Excel or Parquet file with one row for each decision")
    parser.value("--out", "FILE", "The dataset file to write", required=True)
    columns = functools.partial(parser.value, metavar="COLUMN", nargs="+", action="extend")
    columns("--obs", text="What was known before the decision", required=True)
    columns("--action", text="The action that was taken", required=True)
    columns("--reward", text="The reward that followed", required=True)
    columns("--episode", text="What identifies an episode, such as a customer")
    columns("--time", text="The number or date that orders an episode's rows")
    columns("--terminated", text="Where an episode is over; with no column, at its end", nargs="*")
    columns("--truncated", text="Where an episode was cut off")
    columns("--mask", text="Which actions were legal, with a column for each")
    columns("--labels", text="The columns that are categories, whatever they look like")
    parser.value("--decimal", "MARK", "The decimal mark, a point or a comma")
    parser.value("--encoding", "NAME", "The encoding of a CSV file, if it is not UTF-8 or UTF-16")


def build_parser() -> Parser:
    parser = Parser(prog="rl-toolkit", description="Train, evaluate and explain RL agents.")
    parser.add_argument("--version", action="version", version=f"rl-toolkit {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    train = _training_command(commands, "train", "Train an agent, save it and score it")
    train.flag("--resume", "Continue the run in --out, with the settings that it has")
    train.value("--init-from", "PATH", "Start from a saved agent's weights")

    evaluate = _playing_command(commands, "eval", "Score a saved agent")
    evaluate.value("--video", "FILE", "Write the first episode as a GIF or MP4")
    evaluate.flag("--render", "Show the episodes in a window")
    evaluate.value("--opponent", "PATH", "In a game, a saved agent in place of a random player")

    record = _playing_command(commands, "record", "Save an agent's episodes as a dataset")
    record.value("--out", "FILE", "The dataset file to write", required=True)
    record.value("--epsilon", "X", "The probability of a random action; by default eval_epsilon")

    _add_table_arguments(_command(commands, "dataset", "Make a dataset from a table's file"))

    check = _command(commands, "check", "Play an environment at random and report on it")
    check.value("env", "ENV", _ENV)
    _add_settings(check, ["seed", *NESTED])

    diagnose = _command(commands, "diagnose", "Say what went wrong in a run, and what to try")
    diagnose.value("path", "RUN", "A run folder")

    sweep = _training_command(commands, "sweep", "Train seeds and variants in parallel")
    text = "How many seeds, or a list such as 3,4,5 (default 5)"
    sweep.add_argument("--seeds", metavar="N", help=text, nargs="+", default=["5"])
    text, parts = "A named set of changed settings; repeat for more", ("NAME", "SETTING=VALUE")
    sweep.add_argument(
        "--variant", metavar=parts, help=text, action="append", nargs="+", default=[]
    )
    sweep.value("--workers", "N", "Processes; by default one per core, as far as memory allows")
    sweep.value("--scheduler", "ADDRESS", "Run on the Dask cluster with this scheduler")

    tune = _training_command(commands, "tune", "Search for good settings with Optuna")
    tune.value("--trials", "N", "The total number of trials", default=30)
    tune.value("--seeds", "N", "Seeds per trial", default=3)
    tune.value("--space", "FILE", "Your own search space")

    compare = _command(commands, "compare", "Compare the variants of sweeps")
    compare.value("paths", "PATH", _RUNS, nargs="+")

    plot = _command(commands, "plot", "Draw learning curves")
    plot.value("paths", "PATH", _RUNS, nargs="+")
    plot.value("--out", "FILE", "The PNG or SVG file to write", default="curves.png")

    report = _command(commands, "report", "Write one HTML file about a run or a sweep")
    report.value("path", "RUN", "The folder of a run or a sweep")
    report.value("--out", "FILE", "The HTML file to write", default="report.html")
    report.value("--names", "NAME", "A name for each input of the agent", nargs="+")
    report.value("--recipe", "FILE", "Take the environment and model from this recipe")
    _add_settings(report, [*_TO_OPEN, "dataset"])

    convert = _command(commands, "import", "Convert a Stable-Baselines3 DQN or QR-DQN")
    convert.value("path", "MODEL.zip", "The model that Stable-Baselines3 saved")
    convert.value("--out", "FILE", "The agent file to write", required=True)
    convert.value("--env", "ENV", "The environment's id to record, so that `eval` needs none")
    for name in "mean", "var":
        text = f'VecNormalize\'s obs_rms.{name}, as a list: "[0.1, -2]"'
        convert.value(f"--obs-{name}", "LIST", text, type=json.loads)

    export = _command(commands, "export", "Write an agent's policy as ONNX or as C")
    export.value("path", "PATH", _AGENT)
    export.value("--out", "FILE", "The .onnx or .c file to write", required=True)
    _add_settings(export, ["model", "features"])
    return parser


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    if quoted := [x for x in arguments if x.startswith(("'[", "'{"))]:
        raise InputError(
            f"The shell has kept the single quote in {quoted[0][:80]}, as cmd.exe does. Put double "
            'quotes around the value, and none inside it: "{is_slippery: false}".'
        )
    parser = build_parser()
    found, rest = parser.parse_known_args(_normalised(arguments))
    if rest:
        known = *FIELDS, *NESTED, "resume", "recipe", "out", "episodes"
        names = [f"--{name.replace('_', '-')}" for name in known]
        given = rest[0].partition("=")[0]
        ending = did_you_mean(given, set(names) - {given}) if given.startswith("-") else "."
        raise InputError(f"`{given[:80]}` is not an argument of `{found.command}`{ending}")
    return found


def _normalised(arguments: Sequence[str]) -> list[str]:
    """Accept `--batch_size` for `--batch-size`, and read `-1e3` after a flag as its value."""
    result: list[str] = []
    for argument in arguments:
        flag, equals, value = argument.partition("=")
        is_negative = argument[:1] == "-" and argument[1:2].isdigit()
        if is_negative and result and result[-1].startswith("--"):
            result[-1] += "=" + argument
        elif flag.startswith("--"):
            result.append(flag.replace("_", "-") + equals + value)
        else:
            result.append(argument)
    return result
