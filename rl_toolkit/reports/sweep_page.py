"""The report on a sweep, or on any folder of several runs."""

import itertools
from collections import defaultdict
from pathlib import Path

from rl_toolkit import shell
from rl_toolkit.errors import InputError, format_number, pluralize
from rl_toolkit.experiments.comparison import Comparison, Groups, compare
from rl_toolkit.experiments.plots import Curves
from rl_toolkit.recipes.recipe import Recipe
from rl_toolkit.reports import charts
from rl_toolkit.reports.page import Block, Code, Page, Section, Table, drawn
from rl_toolkit.reports.run_page import NO_FINDINGS, episodes_flag, recipe_file, recipe_path
from rl_toolkit.reports.subject import Given, open_subject
from rl_toolkit.runs.folder import read_score, score_in
from rl_toolkit.workflows.diagnose import diagnose

Variants = dict[str, list[Path]]  # The run folders of each variant, on one task.


def sweep_page(folder: Path, groups: Groups, given: Given) -> Page:
    curves = Curves.by_environment(groups)
    tasks = {env: {k: x[env] for k, x in groups.items() if env in x} for env in curves}
    try:
        comparison = compare(folder)
    except InputError as error:  # Some variant has no finished run.
        result, sections = str(error), []
    else:
        result, sections = _result(comparison, tasks, given), [_comparison(comparison)]
    for env, variants in tasks.items():
        on = f" on {env}" if len(tasks) > 1 else ""
        band = ["A curve is the median across seeds, and its band the interquartile range."]
        blocks = band * curves[env].has_several_seeds + drawn(charts.curve_panels(curves[env]))
        sections += [
            Section(f"Scores{on}", _scores(variants)),
            Section(f"Learning curves{on}", blocks),
        ]
    sections.append(Section("Findings", _findings(groups)))
    sections.append(Section("Settings", [x for each in tasks.values() for x in _settings(each)]))
    named = ", ".join(env for env in tasks if env not in ("?", "none"))
    return Page(folder.resolve().name + (f": {named}" if named else ""), result, sections)


def _result(comparison: Comparison, tasks: dict[str, Variants], given: Given) -> str:
    best, *others = sorted(comparison.iqm, key=lambda name: -comparison.iqm[name].value)
    value, low, high = map(format_number, comparison.iqm[best])
    text = (
        f"The variant {best} has {'the highest' if others else 'an'} interquartile mean (IQM) "
        f"score{',' if others else ' of'} {value} (95% interval {low} to {high}) over "
        f"{pluralize(comparison.runs[best], 'run')}"
    )
    if len(tasks) == 1:
        (variants,) = tasks.values()
        random = open_subject(variants[best][0], given).play(None)
        text += f", against {format_number(random.mean)} for random play" if random else ""
    if others and comparison.improvement[best][others[0]].low <= 0.5:
        text += f". Its lead over {others[0]} may be chance"
    return text + "."


def _comparison(found: Comparison) -> Section:
    rows = [(x, n, format_number(found.mean[x]), found.iqm[x]) for x, n in found.runs.items()]
    blocks: list[Block] = [Table(["Variant", "Runs", "Mean", "IQM [95% interval]"], rows)]
    blocks += drawn([charts.intervals("IQM, with its 95% interval", "Final score", found.iqm)])
    if pairs := [(a, b, found.improvement[a][b]) for a, b in itertools.combinations(found.runs, 2)]:
        blocks.append(
            Table(["A run of", "beats a run of", "with probability [95% interval]"], pairs)
        )
    return Section("Comparison", blocks + found.notes)


def _scores(variants: Variants) -> list[Block]:
    scores = {k: [score_in(x) for x in map(read_score, runs) if x] for k, runs in variants.items()}
    panel = charts.dots("The final score of each run", "Final score", scores)
    return drawn([panel] if any(scores.values()) else [])


def _findings(groups: Groups) -> list[Block]:
    """Return each kind of finding once for each variant, in the words of its first run."""
    found = defaultdict(list)
    for variant, group in groups.items():
        for run in itertools.chain(*group.values()):
            for finding in diagnose(run):
                found[variant, finding.name].append(finding)
    lines = [f"{name}, in {pluralize(len(x), 'run')}: {x[0]}" for (name, _), x in found.items()]
    return [*lines] or [NO_FINDINGS]


def _as_typed(value: object) -> str:
    if isinstance(value, list | dict):
        return shell.data_argument(value)
    return value if isinstance(value, str) else str(value).lower()


def _as_shown(value: object) -> str:
    return f"{value:g}" if isinstance(value, float) else _as_typed(value)


def _settings(variants: Variants) -> list[Block]:
    """Return the settings in which the variants differ, and the command that trains them all."""
    first = next(iter(variants.values()))[0]
    base = Recipe.load(first).to_dict()
    recipes = {name: Recipe.load(runs[0]).to_dict() for name, runs in variants.items()}
    varied = [k for k in base if k != "seed" and any(x[k] != base[k] for x in recipes.values())]
    seeds = sorted({Recipe.load(run).seed for runs in variants.values() for run in runs})
    listed = str(len(seeds)) if seeds[-1] < len(seeds) else ",".join(map(str, seeds)) + ","
    command = ["rl-toolkit", "sweep", "--recipe", recipe_path(first), "--seeds", listed]
    command += ["--keep", "best"] * (base["keep"] == "best") + episodes_flag(read_score(first))
    for name, recipe in recipes.items():
        command += ["--variant", name, *(f"{k}={_as_typed(recipe[k])}" for k in varied)]
    rows = [[k, *(_as_shown(x[k]) for x in recipes.values())] for k in varied]
    table: list[Block] = [Table(["Setting", *recipes], rows)] if rows else []
    code = Code(shell.command_line(command), wraps=True)
    return [*table, "This command repeats the runs.", code, recipe_file(first)]
