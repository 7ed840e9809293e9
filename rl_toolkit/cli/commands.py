"""One function per command. Each gives its result as text and as data."""

import dataclasses
import shlex
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import rl_toolkit as rl
from rl_toolkit.agents.building import OwnParts
from rl_toolkit.agents.files import AGENT_FILE
from rl_toolkit.agents.loading import SavedAgent
from rl_toolkit.cli.output import say
from rl_toolkit.cli.progress import Progress
from rl_toolkit.envs.blueprints import Blueprint
from rl_toolkit.errors import InputError, require
from rl_toolkit.runs.folder import new_folder
from rl_toolkit.runs.recipe import Recipe, clean
from rl_toolkit.settings import number
from rl_toolkit.storage.archive import Document
from rl_toolkit.training import running, saved, video
from rl_toolkit.training.evaluation import Evaluation
from rl_toolkit.training.seeds import USER, derive_seeds

Result = tuple[str, Document]


def _recipe(args: Namespace) -> Recipe:
    settings = args.settings | ({"env": args.env} if args.env else {})
    if args.recipe:
        return Recipe.load(args.recipe, **settings)
    if not args.env:
        raise InputError(
            f"Name an environment, as in `rl-toolkit {args.command} CartPole-v1`, or pass --recipe."
        )
    return Recipe.find(**settings)


@contextmanager
def _folder(args: Namespace, recipe: Recipe, *resuming: str) -> Iterator[Path]:
    """The folder to write. If the work stops, its error says how to go on."""
    out = new_folder(recipe) if args.out is None else Path(args.out)
    extra = [x for x in resuming if x not in args.typed]
    if args.out is None:
        extra += ["--out", str(out)]
    args.again = "To go on, run: " + shlex.join(["rl-toolkit", *args.typed, *extra])
    try:
        yield out
    except BaseException as error:
        if any(out.glob("[!.]*")) and not isinstance(error, InputError):
            error.add_note(args.again)
        elif args.out is None:
            with suppress(OSError):
                out.rmdir()
                out.parent.rmdir()
        raise


def _score(evaluation: Evaluation) -> Document:
    return {
        "mean_return": evaluation.mean,
        "ci": evaluation.ci,
        "episodes": len(evaluation.returns),
        "mean_length": float(evaluation.lengths.mean()),
        "capped": evaluation.capped,
    }


def _train(args: Namespace) -> Result:
    class Announcer(rl.Callback):
        def on_start(self, trainer: rl.Trainer) -> None:
            args.started()

        def on_end(self, trainer: rl.Trainer) -> None:
            if trainer.finished:
                say("Scoring on fresh episodes...")

    recipe = _recipe(args)
    if args.resume and args.out is None:
        raise InputError("--resume needs --out, the folder of the run to continue.")
    with _folder(args, recipe, "--resume") as out:
        options = {"resume": args.resume, "init_from": args.init_from, "episodes": args.episodes}
        result = running.run(recipe, out, callbacks=[Progress(), Announcer()], **options)
    trainer, file = result.trainer, out / AGENT_FILE
    kept = "last" if result.agent is trainer.agent else "best"
    if not trainer.finished:
        say(f"The time budget is used up. {args.again}")
    text = (
        f"Trained {recipe.algo} on {recipe.env} for {trainer.step:,} steps.\n"
        f"Saved the {kept} agent to {file}\nScore: {result.evaluation}"
    )
    return text, _score(result.evaluation) | {
        "steps": trainer.step,
        "finished": trainer.finished,
        "out": out,
        "agent": file,
    }


def _eval(args: Namespace) -> Result:
    named = clean(args.settings)
    if args.recipe:
        recipe = Recipe.load(args.recipe, **named).to_dict()
        named = {
            k: recipe[k]
            for k in ("env", "env_kwargs", "wrappers", "model")
            if recipe[k] is not None
        } | named
    agent, plan = saved.open_saved(args.path, named, named.get("device", "cpu"))
    seed, cap = named.get("seed", 0), args.max_steps and number("max_steps", args.max_steps, int, 1)
    if args.video:
        video.film(agent, plan, args.video, derive_seeds(1, seed, USER)[0], cap)
    if args.render:
        require("pygame", "video", "Rendering")
    with closing(plan(render_mode="human") if args.render else plan()) as env:
        evaluation = rl.evaluate(agent, env, args.episodes, seed, cap)
    return f"Score: {evaluation}", _score(evaluation)


def _check(args: Namespace) -> Result:
    settings = clean(args.settings | {"env": args.env})
    seed = settings.pop("seed", 0)
    report = rl.check(Blueprint(**settings), seed=seed)
    return str(report), dataclasses.asdict(report)


def _sweep(args: Namespace) -> Result:
    recipe, variants = _recipe(args), {}
    for name, *pairs in args.variant:
        if name in variants or not all("=" in pair for pair in pairs):
            raise InputError("Write --variant NAME SETTING=VALUE ..., with a new name each time.")
        variants[name] = dict(pair.split("=", 1) for pair in pairs)
    listed = ",".join(args.seeds)
    seeds: Any = [x for x in listed.split(",") if x] if "," in listed else listed

    def announce(line: str) -> None:
        args.started()
        say(line)

    with _folder(args, recipe) as out:
        result = rl.sweep(
            recipe,
            variants or None,
            seeds,
            out=out,
            workers=args.workers,
            scheduler=args.scheduler,
            episodes=args.episodes,
            keep=clean(args.settings).get("keep", "last"),
            on_progress=announce,
        )
    return f"{result}\nSaved to {out}", dataclasses.asdict(result)


def _tune(args: Namespace) -> Result:
    recipe = _recipe(args)
    with _folder(args, recipe) as out:
        result = rl.tune(
            recipe,
            args.space,
            trials=args.trials,
            seeds=args.seeds,
            out=out,
            episodes=args.episodes,
            on_progress=say,
        )
    return str(result), vars(result) | {"recipe": result.recipe.to_dict()}


def _compare(args: Namespace) -> Result:
    comparison = rl.compare(*args.paths)
    return str(comparison), dataclasses.asdict(comparison)


def _plot(args: Namespace) -> Result:
    rl.plot(*args.paths, out=args.out)
    return f"Wrote {args.out}", {"out": args.out}


def _import(args: Namespace) -> Result:
    _refuse_overwrite(args.path, args.out)
    rl.import_sb3(args.path, env=args.env).save(args.out)
    return f"Wrote {args.out}", {"out": args.out}


def _export(args: Namespace) -> Result:
    _refuse_overwrite(args.path, args.out)
    own = OwnParts(model_factory=clean(args.settings).get("model"))
    rl.export_onnx(SavedAgent(args.path).restore(own).to("cpu"), args.out)
    return f"Wrote {args.out}", {"out": args.out}


def _refuse_overwrite(source: str, out: str) -> None:
    if Path(source).resolve() == Path(out).resolve():
        raise InputError(f"--out would overwrite '{source}' itself. Choose another name.")


COMMANDS: dict[str, Callable[[Namespace], Result]] = {
    "train": _train,
    "eval": _eval,
    "check": _check,
    "sweep": _sweep,
    "tune": _tune,
    "compare": _compare,
    "plot": _plot,
    "import": _import,
    "export": _export,
}
