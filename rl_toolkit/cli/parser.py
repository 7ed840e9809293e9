"""The command line's arguments. Nothing heavy is imported here, so `--help` is quick."""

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


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See `{self.prog} --help`.")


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


def build_parser() -> Parser:
    parser = Parser(prog="rl-toolkit", description="Train and evaluate DQN agents, fast.")
    parser.add_argument("--version", action="version", version=f"rl-toolkit {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, text: str) -> Parser:
        added = commands.add_parser(name, help=text, description=text)
        added.add_argument(
            "--json", action="store_true", help="Print the result as one JSON object"
        )
        return added

    def training(name: str, text: str) -> Parser:
        added = command(name, text)
        added.usage = f"rl-toolkit {name} ENV [options] [settings]"
        added.add_argument("env", nargs="?", metavar="ENV", help=FIELDS["env"].metadata["help"])
        added.add_argument(
            "--recipe",
            metavar="FILE",
            help="Settings in TOML, YAML or JSON, or auto, in place of the built-in recipe",
        )
        added.add_argument(
            "--out", metavar="DIR", help="The folder to write; by default a new one under runs/"
        )
        added.add_argument(
            "--episodes",
            default=100,
            metavar="N",
            help="Fresh episodes that score a trained agent (default 100)",
        )
        _add_settings(
            added,
            [x for x in (*FIELDS, *NESTED) if x != "env" and (name == "train" or x != "seed")],
        )
        return added

    train = training("train", "Train an agent, save it and score it")
    train.add_argument(
        "--resume", action="store_true", help="Continue the run in --out; it needs no other flag"
    )
    train.add_argument("--init-from", metavar="PATH", help="Start from a saved agent's weights")

    def playing(name: str, text: str) -> Parser:
        added = command(name, text)
        added.add_argument("path", metavar="PATH", help="A run folder or an agent file")
        added.add_argument(
            "--episodes", default=100, metavar="N", help="Episodes to play (default 100)"
        )
        added.add_argument(
            "--max-steps",
            metavar="N",
            help="Cap on an episode; by default the time limit, or 10,000",
        )
        added.add_argument(
            "--recipe", metavar="FILE", help="Take the environment and model from this recipe"
        )
        _add_settings(
            added, ["env", "seed", "device", "model", "eval_epsilon", "info_keys", *NESTED]
        )
        return added

    evaluate = playing("eval", "Score a saved agent")
    evaluate.add_argument("--video", metavar="FILE", help="Write the first episode as a GIF or MP4")
    evaluate.add_argument("--render", action="store_true", help="Show the episodes in a window")

    evaluate.add_argument(
        "--opponent", metavar="PATH", help="In a game, a saved agent in place of a random player"
    )

    record = playing("record", "Save an agent's episodes as a dataset")
    record.add_argument("--out", required=True, metavar="FILE", help="The dataset file to write")
    record.add_argument(
        "--epsilon", metavar="X", help="The chance of a random action; by default eval_epsilon"
    )

    check = command("check", "Report on an environment")
    check.add_argument("env", metavar="ENV", help=FIELDS["env"].metadata["help"])
    _add_settings(check, ["seed", *NESTED])

    diagnose = command("diagnose", "Say what went wrong in a run, and what to try")
    diagnose.add_argument("path", metavar="RUN", help="A run folder")

    sweep = training("sweep", "Train seeds and variants in parallel")
    sweep.add_argument(
        "--seeds",
        nargs="+",
        default=["5"],
        metavar="N",
        help="How many seeds, or a list such as 3,4,5 (default 5)",
    )
    sweep.add_argument(
        "--variant",
        action="append",
        nargs="+",
        default=[],
        metavar=("NAME", "SETTING=VALUE"),
        help="A named set of changes; repeat for more",
    )
    sweep.add_argument(
        "--workers", metavar="N", help="Processes; by default one per core, within quota and memory"
    )
    sweep.add_argument("--scheduler", metavar="ADDRESS", help="Run on this Dask cluster")

    tune = training("tune", "Search for good settings with Optuna")
    tune.add_argument("--trials", default=30, metavar="N", help="Trials in all (default 30)")
    tune.add_argument("--seeds", default=3, metavar="N", help="Seeds per trial (default 3)")
    tune.add_argument("--space", metavar="FILE", help="Your own search space")

    compare = command("compare", "Compare the variants of sweeps")
    compare.add_argument("paths", nargs="+", metavar="PATH", help="Sweep, variant or run folders")

    plot = command("plot", "Draw learning curves")
    plot.add_argument("paths", nargs="+", metavar="PATH", help="Sweep, variant or run folders")
    plot.add_argument(
        "--out", default="curves.png", metavar="FILE", help="A PNG or SVG (default curves.png)"
    )

    convert = command("import", "Convert a Stable-Baselines3 DQN or QR-DQN")
    convert.add_argument("path", metavar="MODEL.zip")
    convert.add_argument("--out", required=True, metavar="FILE", help="The agent file to write")
    convert.add_argument("--env", help="The id to record, so that `eval` needs none")
    for name in "mean", "var":
        text = f'VecNormalize\'s obs_rms.{name}, as a list: "[0.1, -2]"'
        convert.add_argument(f"--obs-{name}", type=json.loads, metavar="LIST", help=text)

    export = command("export", "Write an agent's policy as ONNX or as C")
    export.add_argument("path", metavar="PATH", help="A run folder or an agent file")
    export.add_argument(
        "--out", required=True, metavar="FILE", help="The .onnx or .c file to write"
    )
    _add_settings(export, ["model"])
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
        names = [
            f"--{name.replace('_', '-')}"
            for name in (*FIELDS, *NESTED, "resume", "recipe", "out", "episodes")
        ]
        given = rest[0].partition("=")[0]
        ending = did_you_mean(given, set(names) - {given}) if given.startswith("-") else "."
        raise InputError(f"`{given[:80]}` is not an argument of `{found.command}`{ending}")
    return found


def _normalised(arguments: Sequence[str]) -> list[str]:
    """`--batch_size` is `--batch-size`, and `-1e3` after a flag is its value."""
    result: list[str] = []
    for argument in arguments:
        flag, equals, value = argument.partition("=")
        if (
            argument[:1] == "-"
            and argument[1:2].isdigit()
            and result
            and result[-1].startswith("--")
        ):
            result[-1] += "=" + argument
        else:
            result.append(
                flag.replace("_", "-") + equals + value if flag.startswith("--") else argument
            )
    return result
