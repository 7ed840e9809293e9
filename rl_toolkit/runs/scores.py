"""The final score of a run, as its folder keeps it."""

import json
from dataclasses import replace
from pathlib import Path

from rl_toolkit.runs import documents
from rl_toolkit.runs.findings import Evidence
from rl_toolkit.runs.folder import RECIPE_FILE
from rl_toolkit.storage.archive import Document
from rl_toolkit.storage.atomic import write_text

SCORE_FILE = "score.json"


def read_score(folder: Path) -> Document | None:
    """What `run` found for a finished run. None if it is unfinished, or has been extended since."""
    try:
        score = dict(json.loads((folder / SCORE_FILE).read_bytes()))
        current = score["recipe"]["steps"] == documents.read(folder / RECIPE_FILE)["steps"]
    except (OSError, ValueError, LookupError, TypeError):
        return None
    return score if current else None


def merit_in(score: Document) -> float:
    """The mean return, or for a run that had no environment its estimate."""
    return float(score["estimate" if "estimate" in score else "mean_return"])


def write_score(folder: Path, score: Document) -> None:
    if score != read_score(folder):
        write_text(folder / SCORE_FILE, json.dumps(score, indent=1))


def with_score(evidence: Evidence, folder: Path) -> Evidence:
    score = read_score(folder) or {}
    returns, random = score.get("returns", ()), score.get("random_returns", ())
    return replace(evidence, score=returns, random_score=random)
