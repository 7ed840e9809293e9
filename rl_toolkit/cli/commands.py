"""One function per command. Each returns its result as text, and as data for `--json`."""

import dataclasses
import re
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import rl_toolkit as rl
from rl_toolkit import shell
from rl_toolkit.agents.serialization import AGENT_FILE
from rl_toolkit.cli.output import say
from rl_toolkit.envs import infos
from rl_toolkit.envs.factory import EnvFactory
from rl_toolkit.errors import InputError, format_number, import_optional
from rl_toolkit.evaluation.evaluate import USER_SEEDS, Evaluation, derive_seeds
from rl_toolkit.evaluation.record import record_video
from rl_toolkit.recipes.builtin import builtin_recipe
from rl_toolkit.recipes.config import logged_info_keys
from rl_toolkit.recipes.recipe import Recipe, parse_settings, unfitted_auto
from rl_toolkit.reports.report import write_report
from rl_toolkit.reports.subject import Given
from rl_toolkit.runs.folder import RECIPE_FILE, new_folder
from rl_toolkit.settings import parse_number, refuse_zero_group
from rl_toolkit.storage.archive import Document
from rl_toolkit.training.run_settings import passed_in_python
from rl_toolkit.workflows.diagnose import Finding
from rl_toolkit.workflows.request import Request, make_request
from rl_toolkit.workflows.run import Options, RunResult, perform
from rl_toolkit.workflows.saved import SavedSetup, open_agent, open_saved

Result = tuple[str, Document]
_TABLE_ROLES = (
    "obs",
    "action",
    "reward",
    "episode",
    "time",
    "terminated",
    "truncated",
    "mask",
    "labels",
)


def _fitted_auto(env: str, settings: Document) -> Recipe:
    return Recipe.auto(env, **settings)


def _recipe(args: Namespace, auto: Callable[[str, Document], Recipe] = _fitted_auto) -> Recipe:
    settings = args.settings | ({"env": args.env} if args.env else {})
    if args.recipe and not _forces_auto(args):
        return Recipe.load(args.recipe, **settings)
    if not args.env and "dataset" in settings:
        if not parse_settings(settings).get("offline"):
            raise InputError(
                "Add --offline to learn from the dataset alone, or name an environment to take it "
                "as demonstrations."
            )
        return Recipe.auto(rl.Dataset.load(settings["dataset"]), **settings)
    if not args.env:
        raise InputError(
            f"Name an environment, as in `rl-toolkit {args.command} CartPole-v1`, or pass --recipe."
        )
    if args.recipe or not builtin_recipe(args.env.strip()):
        return auto(args.env, args.settings)
    return Recipe.find(**settings)


def _forces_auto(args: Namespace) -> bool:
    """Return whether `--recipe auto` means the auto recipe, and not a path of that name."""
    if str(args.recipe).strip().lower() != "auto":
        return False
    if taken := Path(args.recipe).is_file() or Path(args.recipe, RECIPE_FILE).is_file():
        say(f"--recipe {args.recipe} reads '{Path(args.recipe).absolute()}', since that exists.")
    return not taken


@contextmanager
def _folder(args: Namespace, recipe: Recipe, *resuming: str) -> Iterator[Path]:
    """Yield the output folder.

    If the work stops, add to its error the command that continues it.
    """
    out = new_folder(recipe) if args.out is None else Path(args.out)
    extra = [x for x in resuming if x not in args.typed]
    if args.out is None:
        extra += ["--out", str(out)]
    args.again = "To continue, run: " + shell.command_line(["rl-toolkit", *args.typed, *extra])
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


def _score(evaluation: Evaluation, keys: Sequence[str]) -> Result:
    """Describe an evaluation. The text has the `info` values in `keys`, and the data has all."""
    every = (key for info in evaluation.infos for key in infos.numeric_keys(info))
    means = infos.means(evaluation.infos, dict.fromkeys([*keys, *every]))
    for key in keys:
        if key not in means:
            say(infos.missing_key_message(key, evaluation.infos[-1]))
    shown = [x for x in keys if x in means and x != infos.SUCCESS]
    lines = [f"Score: {evaluation}", *(f"Mean {x}: {format_number(means[x])}" for x in shown)]
    data = {
        "mean_return": evaluation.mean,
        "ci": evaluation.ci,
        "episodes": len(evaluation.returns),
    }
    data |= {"mean_length": evaluation.lengths.mean(), "capped": evaluation.capped, "info": means}
    data |= {"outcomes": evaluation.outcomes} if evaluation.outcomes else {}
    return "\n".join(lines), data


def _findings(findings: list[Finding]) -> Result:
    lines = [f"Finding: {finding}" for finding in findings]
    text = "\n".join([*lines, "See docs/troubleshooting.md for other causes."] if lines else [])
    return text, {"findings": [dataclasses.asdict(finding) for finding in findings]}


def _request(args: Namespace) -> Request:
    if args.resume and args.out is None:
        raise InputError("--resume needs --out, the folder of the run to continue.")
    folder = Path(args.out) if args.resume else None
    if folder and not args.recipe:
        _refuse_what_python_began(folder, bool(args.env), "dataset" in args.settings)
        if not args.env and (folder / RECIPE_FILE).is_file():
            # A time budget is one command's, not the run's.
            recipe = Recipe.load(folder, **{"time_budget": None} | args.settings)
            return make_request(recipe, {}, resumed=folder)
    if args.env and not args.recipe:
        return make_request(args.env, args.settings, resumed=folder)
    return make_request(_recipe(args, auto=unfitted_auto), {}, resumed=folder)


def _refuse_what_python_began(folder: Path, env_named: bool, data_named: bool) -> None:
    if not (folder / RECIPE_FILE).is_file():
        if env_named or data_named:
            return
        raise InputError(f"There is no run to resume in '{folder}'. Name an environment to start.")
    replaced = ["the environment", "the vector of environments"] if env_named else []
    replaced += ["the dataset"] if data_named else []
    if custom := [x for x in passed_in_python(folder) if x not in replaced]:
        raise InputError(
            f"The run in '{folder}' was given {', '.join(custom)} in Python. Resume it there, with "
            "the same call and resume=True."
        )


def _train(args: Namespace) -> Result:
    class Announcer(rl.Callback):
        def on_start(self, trainer: rl.Trainer) -> None:
            args.started()

    request = _request(args)
    recipe = request.recipe
    with _folder(args, recipe, "--resume") as out:
        options = Options(
            out=out,
            resume=args.resume,
            init_from=args.init_from,
            callbacks=[Announcer()],
            episodes=args.episodes,
            progress=True,
            interactive=True,
        )
        result = perform(request, options)
    trainer, file = result.trainer, out / AGENT_FILE
    kept = "last" if result.agent is trainer.agent else "best"
    if not trainer.finished:
        say(f"The time budget is used up. {args.again}")
    score, data = _outcome(result)
    findings, listed = _findings(result.findings)
    algo = trainer.agent.spec.origin.get("algo", recipe.algo)  # The action space may choose it.
    source, unit = (recipe.dataset, "updates") if recipe.offline else (recipe.env, "steps")
    gamma = result.agent.config.gamma
    text = (
        f"Trained {algo} on {source} for {trainer.step:,} {unit}. Its gamma is {gamma:g}.\n"
        f"Saved the {kept} agent to {file}\n{score}\n{findings}"
    )
    state = {"steps": trainer.step, "finished": trainer.finished, "out": out, "agent": file}
    return text.rstrip(), data | listed | state | {"gamma": gamma}


def _outcome(result: RunResult) -> Result:
    if result.estimate and result.comparison:
        found = {x: dataclasses.asdict(getattr(result, x)) for x in ("estimate", "comparison")}
        alone = dataclasses.replace(result.estimate, against=None, reason=None)
        return f"No environment, so no score: {alone}.\n{result.comparison.summary}", found
    assert result.evaluation and result.random
    score, data = _score(result.evaluation, logged_info_keys(result.trainer.config))
    return f"{score}\nRandom play: {result.random}", data | {"random_return": result.random.mean}


def _named_settings(args: Namespace) -> Document:
    named = parse_settings(args.settings)
    if args.recipe:
        recipe = Recipe.load(args.recipe, **named).to_dict()
        keys = "env", "env_kwargs", "wrappers", "model", "features"
        named = {k: recipe[k] for k in keys if recipe[k] is not None} | named
    return named


def _open_saved(args: Namespace) -> SavedSetup:
    named = _named_settings(args)
    return open_saved(args.path, named, named.get("device", "cpu"))


def _record(args: Namespace) -> Result:
    _refuse_overwrite(args.path, args.out)
    agent, make, settings = _open_saved(args)
    epsilon = settings.get("eval_epsilon", 0.0) if args.epsilon is None else args.epsilon
    seed = settings.get("seed", 0)
    data = rl.record(
        agent, make, args.episodes, seed, args.max_steps, epsilon=epsilon, progress=True
    )
    data.save(args.out)
    mean, episodes = float(data.returns.mean()), len(data.returns)
    text = f"Wrote {len(data):,} steps to {args.out}, with a mean return of {format_number(mean)}."
    return text, {"out": args.out, "steps": len(data), "episodes": episodes, "mean_return": mean}


def _dataset(args: Namespace) -> Result:
    _refuse_overwrite(args.path, args.out)
    roles: Document = {x: _column_names(getattr(args, x)) for x in _TABLE_ROLES}
    if args.terminated in ([], ["true"], ["True"]):
        roles["terminated"] = True
    data = rl.Dataset.from_table(args.path, **roles, decimal=args.decimal, encoding=args.encoding)
    data.save(args.out)
    summary, returns = data.summary(), data.returns
    found = {"steps": len(data), "episodes": len(returns), "mean_return": float(returns.mean())}
    return f"Wrote {args.out}: {summary}", {"out": args.out, **found, "summary": summary}


def _column_names(given: list[str] | None) -> list[str] | None:
    """Accept `a,b` for `a b`. A comma that a space follows is part of a name."""
    return [name for x in given for name in re.split(",(?! )", x) if name] if given else None


def _eval(args: Namespace) -> Result:
    agent, make, settings = _open_saved(args)
    seed, epsilon = settings.get("seed", 0), settings.get("eval_epsilon", 0.0)
    cap = args.max_steps and parse_number("max_steps", args.max_steps, int, 1)
    opponent = args.opponent and open_agent(args.opponent, parse_settings(args.settings))
    if args.video:
        (first_seed,) = derive_seeds(1, seed, USER_SEEDS)
        record_video(agent, make, args.video, first_seed, cap, epsilon, opponent)
    if args.render:
        import_optional("pygame", "video", "Rendering")
    with closing(make(render_mode="human") if args.render else make()) as env:
        result = rl.evaluate(
            agent, env, args.episodes, seed, cap, epsilon=epsilon, progress=True, opponent=opponent
        )
    if opponent and not epsilon and len(result.returns) > 4 and _repeats(result):
        say("In each seat, all games were the same. Add --eval-epsilon 0.1 to vary them.")
    return _score(result, settings.get("info_keys", ()))


def _repeats(games: Evaluation) -> bool:
    return all((x[2:] == x[:-2]).all() for x in (games.returns, games.lengths))


def _check(args: Namespace) -> Result:
    settings = parse_settings(args.settings | {"env": args.env})
    seed = settings.pop("seed", 0)
    report = rl.check(EnvFactory(**settings), seed=seed, progress=True)
    return str(report), dataclasses.asdict(report)


def _diagnose(args: Namespace) -> Result:
    text, data = _findings(rl.diagnose(args.path))
    return text or "No findings. If it still does not learn, see docs/troubleshooting.md.", data


def _sweep(args: Namespace) -> Result:
    recipe, variants = _recipe(args), {}
    for name, *pairs in args.variant:
        if name in variants or not all("=" in pair for pair in pairs):
            raise InputError("Write --variant NAME SETTING=VALUE ..., with a new name each time.")
        variants[name] = dict(pair.split("=", 1) for pair in pairs)
    refuse_zero_group("--seeds", " ".join(args.seeds))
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
            keep=parse_settings(args.settings).get("keep", "last"),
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


def _report(args: Namespace) -> Result:
    named = _named_settings(args)
    data = rl.Dataset.load(named["dataset"]) if named.get("dataset") else None
    write_report(Path(args.path), args.out, Given(env=data, named=named), _column_names(args.names))
    return f"Wrote {args.out}", {"out": args.out}


def _import(args: Namespace) -> Result:
    _refuse_overwrite(args.path, args.out)
    rl.import_sb3(args.path, args.env, obs_mean=args.obs_mean, obs_var=args.obs_var).save(args.out)
    return f"Wrote {args.out}", {"out": args.out}


def _export(args: Namespace) -> Result:
    _refuse_overwrite(args.path, args.out)
    agent, out = open_agent(args.path, parse_settings(args.settings)), Path(args.out)
    if out.suffix.lower() not in (".c", ".h"):
        rl.export_onnx(agent, out)
        return f"Wrote {args.out}", {"out": args.out}
    rl.export_c(agent, out)
    return f"Wrote {out} and {out.with_suffix('.h')}", {"out": args.out}


def _refuse_overwrite(source: str, out: str) -> None:
    if Path(source).resolve() == Path(out).resolve():
        raise InputError(f"--out would overwrite '{source}' itself. Choose another name.")


COMMANDS: dict[str, Callable[[Namespace], Result]] = {
    "train": _train,
    "eval": _eval,
    "record": _record,
    "dataset": _dataset,
    "check": _check,
    "diagnose": _diagnose,
    "sweep": _sweep,
    "tune": _tune,
    "compare": _compare,
    "plot": _plot,
    "report": _report,
    "import": _import,
    "export": _export,
}
