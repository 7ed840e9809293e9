"""`report`, which writes one HTML file about a run or a sweep."""

import os
from collections.abc import Sequence
from pathlib import Path

from rl_toolkit.agents.agent import Agent
from rl_toolkit.datasets.dataset import Dataset
from rl_toolkit.envs.types import EnvLike
from rl_toolkit.errors import InputError, expect_instance, import_optional, short_repr
from rl_toolkit.experiments.comparison import find_runs
from rl_toolkit.experiments.sweeps import SweepResult
from rl_toolkit.reports.page import as_html
from rl_toolkit.reports.run_page import run_page
from rl_toolkit.reports.subject import Given, open_subject
from rl_toolkit.reports.sweep_page import sweep_page
from rl_toolkit.runs.folder import METRICS_FILE
from rl_toolkit.storage.atomic import PathLike, write_text
from rl_toolkit.training.trainer import source_of
from rl_toolkit.workflows.run import RunResult


def report(
    run: PathLike | RunResult | SweepResult,
    out: PathLike = "report.html",
    *,
    env: EnvLike | Dataset | None = None,
    agent: Agent | None = None,
    names: Sequence[str] | None = None,
) -> None:
    """Write a report on a run or a sweep, as one HTML file that opens with no network.

    A folder alone never makes this import code of yours. Pass `env` and `agent` for that, or the
    result of `run`, which has both.

    Args:
        run: The folder of a run or a sweep, or the result of one that had a folder.
        out: The HTML file to write.
        env: The environment to play in, or the dataset of an offline run.
        agent: The run's agent, if its network is your own.
        names: A name for each input, as in `explain`.
    """
    folder = run.trainer.out if isinstance(run, RunResult) else run
    folder = folder.out if isinstance(folder, SweepResult) else folder
    if not isinstance(folder, str | os.PathLike):
        raise InputError(
            f"A report needs the folder of a run or a sweep, not {short_repr(folder)}. Train with "
            "`out`."
        )
    if agent is not None:
        expect_instance("agent", agent, Agent)
    if isinstance(run, RunResult):
        agent, env = agent or run.agent, source_of(run.trainer) if env is None else env
    write_report(Path(folder), out, Given(env=env, agent=agent), names)


def write_report(folder: Path, out: PathLike, given: Given, names: Sequence[str] | None) -> None:
    if Path(out).suffix.lower() not in (".html", ".htm"):
        raise InputError(f"A report's name must end in .html, but got '{out}'.")
    for module in "jinja2", "matplotlib", "sklearn":
        import_optional(module, "report", "A report")
    if (folder / METRICS_FILE).is_file():
        page = run_page(open_subject(folder, given), names)
    else:
        page = sweep_page(folder, find_runs((folder,)), given)
    write_text(out, as_html(page))
