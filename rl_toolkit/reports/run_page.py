"""The report on one run."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from rl_toolkit import shell
from rl_toolkit.errors import format_number, pluralize
from rl_toolkit.evaluation.evaluate import Evaluation
from rl_toolkit.experiments.comparison import find_runs
from rl_toolkit.experiments.plots import Curves
from rl_toolkit.reports import charts
from rl_toolkit.reports.behaviour import clip_section, explanation_sections
from rl_toolkit.reports.page import Block, Code, File, Page, Section, Table, drawn
from rl_toolkit.reports.subject import Subject
from rl_toolkit.runs.folder import RECIPE_FILE, read_score
from rl_toolkit.storage.archive import Document
from rl_toolkit.training.run_settings import passed_in_python
from rl_toolkit.workflows.diagnose import diagnose
from rl_toolkit.workflows.fqe.result import ANYTHING, Estimate

NO_FINDINGS = "No problem was found, such as a lack of rewards, divergence or a collapse."
_MAIN_SETTINGS = ("env", "dataset", "algo", "steps", "seed", "learning_rate", "batch_size")


def run_page(run: Subject, names: Sequence[str] | None) -> Page:
    (curves,) = Curves.by_environment(find_runs((run.folder,))).values()
    ((history,),), score = curves.variants.values(), read_score(run.folder) or {}
    result, outcome = _estimated(score) if "estimate" in score else _played(run, score)
    step, unit = int(history[-1]["step"]) if history else 0, curves.unit.lower()
    if not score and step < run.recipe.steps:
        result = f"The run has made {step:,} of {run.recipe.steps:,} {unit}. {result}"
    task = run.recipe.env or Path(run.recipe.dataset or "").name
    sections = [
        outcome,
        Section("Learning curves", drawn(charts.curve_panels(curves))),
        Section("Findings", list(map(str, diagnose(run.folder))) or [NO_FINDINGS]),
        *explanation_sections(run, names),
        clip_section(run),
        _settings(run, score),
    ]
    return Page(run.folder.resolve().name + (f": {task}" if task else ""), result, sections)


def _evaluation_of(returns: Sequence[float] | None) -> Evaluation | None:
    return Evaluation(np.array(returns), np.zeros(len(returns), int)) if returns else None


def _played(run: Subject, score: Document) -> tuple[str, Section]:
    """Return the result in a sentence, and the spread of the returns."""
    own = _evaluation_of(score.get("returns")) or (run.agent and run.play(run.agent))
    if not own:
        return "It has no final score.", Section("Returns", [])
    random = _evaluation_of(score.get("random_returns")) or run.play(None)
    count = len(own.returns)
    interval = " (95% interval {} to {})".format(*map(format_number, own.ci)) if count > 1 else ""
    against = f", against {format_number(random.mean)} for random play" if random else ""
    result = (
        f"The agent has a mean return of {format_number(own.mean)}{interval} over "
        f"{pluralize(count, 'episode')}{against}."
    )
    rows = [
        [name, len(x.returns), *map(format_number, np.percentile(x.returns, [0, 50, 100]))]
        for name, x in (("Agent", own), ("Random play", random))
        if x
    ]
    blocks: list[Block] = [Table(["", "Episodes", "Lowest", "Median", "Highest"], rows)]
    blocks += drawn([charts.histogram(own.returns, random.returns if random else None)])
    if means := [(key, format_number(mean)) for key, mean in score.get("info", {}).items()]:
        blocks.append(Table(["Key of info", "Mean at an episode's end"], means))
    return result, Section("Returns", blocks)


def _interval_of(stored: Sequence[float | None] | None) -> tuple[float, float]:
    """Undo JSON's lack of infinity."""
    low, high = stored or (None, None)
    return ANYTHING if low is None or high is None else (low, high)


def _estimated(score: Document) -> tuple[str, Section]:
    """Return the result of a run that had no environment, and its comparison with the log."""
    title = "Against the logged policy"
    if not (stored := score.get("comparison")):
        value = format_number(score["estimate"])
        return f"The agent has an estimated discounted return of {value}.", Section(title, [])
    intervals = {name: _interval_of(stored[name]) for name in ("ci", "difference_ci")}
    found = Estimate(**stored | intervals)
    assert found.difference is not None and found.difference_ci
    blocks: list[Block] = [
        "No episode was played. The estimate takes the logged decisions to have depended only on "
        "what the observations show, and on chance."
    ]
    if math.isfinite(found.difference_ci[0]):
        totals = [("Agent", found.mean), ("Logged policy", found.mean - found.difference)]
        blocks.append(Table(["", "Estimate"], [(name, format_number(x)) for name, x in totals]))
        gain = {"Agent": (found.difference, *found.difference_ci)}
        heading = "The difference, with its 95% interval"
        blocks += drawn([charts.intervals(heading, "Gain over the logged policy", gain, 0)])
    return found.summary, Section(title, blocks)


def recipe_file(run: Path) -> File:
    text = (run / RECIPE_FILE).read_text("utf-8-sig", errors="replace")
    return File("All settings", RECIPE_FILE, text)


def recipe_path(run: Path) -> str:
    file, here = (run / RECIPE_FILE).resolve(), Path.cwd().resolve()
    return str(file.relative_to(here) if file.is_relative_to(here) else file)


def episodes_flag(score: Document | None) -> list[str]:
    episodes = (score or {}).get("episodes", 100)
    return [] if episodes == 100 else ["--episodes", str(episodes)]


def _settings(run: Subject, score: Document) -> Section:
    values = [(name, getattr(run.recipe, name)) for name in _MAIN_SETTINGS]
    command = ["rl-toolkit", "train", "--recipe", recipe_path(run.folder)]
    how = "This command repeats the run."
    if custom := passed_in_python(run.folder):
        how = f"The run was also given {', '.join(custom)} in Python, which this command lacks."
    blocks: list[Block] = [
        Table(["Setting", "Value"], [(name, x) for name, x in values if x is not None]),
        how,
        Code(shell.command_line(command + episodes_flag(score)), wraps=True),
        recipe_file(run.folder),
    ]
    return Section("Settings", blocks)
