"""`diagnose`."""

import os
from pathlib import Path

from rl_toolkit.errors import InputError, short_repr
from rl_toolkit.runs import documents, metrics
from rl_toolkit.runs.findings import Evidence, Finding, findings_in
from rl_toolkit.runs.folder import METRICS_FILE, RECIPE_FILE, RunFolder
from rl_toolkit.runs.recipe import Recipe, clean
from rl_toolkit.runs.scores import with_score
from rl_toolkit.storage.atomic import PathLike
from rl_toolkit.training.provenance import passed_in_python
from rl_toolkit.training.trainer import Trainer, evidence_of


def diagnose(run: Trainer | PathLike) -> list[Finding]:
    """A list of what went wrong in `run`, a trainer or a folder. A healthy one has no `Finding`.

    It plays no episode, and runs no code that the folder names.
    """
    if isinstance(run, Trainer):
        return findings_in(evidence_of(run))
    if not isinstance(run, str | os.PathLike):
        raise InputError(f"Expected a run folder or a trainer, not {short_repr(run)}.")
    folder = Path(run)
    if not (folder / METRICS_FILE).is_file():
        raise InputError(f"'{folder}' is not a run's folder: it has no {METRICS_FILE}.")
    recipe = Recipe(**clean(documents.read(folder / RECIPE_FILE)))
    evidence = Evidence(
        agent=recipe.agent_config,
        training=recipe.train_config,
        built_in_network=not (recipe.model or "the model" in passed_in_python(folder)),
        history=metrics.read_csv(folder / METRICS_FILE),
        vitals=(RunFolder(folder).peek() or {}).get("vitals", {}),
    )
    return findings_in(with_score(evidence, folder))
