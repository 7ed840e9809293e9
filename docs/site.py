"""MkDocs hooks, which add the README, the examples and a reference for every public name."""

import importlib
import json
import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[1]
MODULES = {
    "rl": "rl_toolkit",
    "agents": "rl_toolkit.agents",
    "losses": "rl_toolkit.agents.losses",
    "envs": "rl_toolkit.envs",
    "nn": "rl_toolkit.nn",
    "init": "rl_toolkit.nn.init",
    "optim": "rl_toolkit.optim",
}
WITH_MIXINS = "Tensor", "DQNAgent", "ActorCriticAgent", "Module", "Optimizer"
# Calls give these, and nobody imports them.
RESULTS = [
    "agents.actor.Actor",
    "experiments.comparison.Comparison",
    "experiments.sweeps.SweepResult",
    "experiments.tuning.TuneResult",
    "workflows.diagnose.Finding",
    "workflows.check.Report",
    "workflows.fqe.estimate.Estimate",
    "workflows.explanation.result.Explanation",
    "workflows.explanation.rules.Rules",
    "workflows.explanation.saliency.Saliency",
    "workflows.run.RunResult",
    "training.collectors.base.Episode",
    "evaluation.rollout.Step",
]


def entry(value):
    name = value.__name__
    if name in ("DQNConfig", "TrainConfig"):  # Their lists of settings are made on import.
        return f"## {name}\n\n{value.__doc__}"
    options = {"inherited_members": name in WITH_MIXINS}
    return f"::: {value.__module__}.{name}\n    options: {json.dumps(options)}"


def reference():
    for page, name in MODULES.items():
        module = importlib.import_module(name)
        values = (getattr(module, x) for x in sorted(module.__all__, key=str.lower))
        yield page, name, filter(callable, values)
    places = (f"rl_toolkit.{x}".rpartition(".") for x in RESULTS)
    yield "results", "Results", [getattr(importlib.import_module(x), name) for x, _, name in places]


def on_files(files, config):
    pages = {
        "index.md": (ROOT / "README.md").read_text("utf-8"),
        "contributing.md": (ROOT / "CONTRIBUTING.md").read_text("utf-8"),
    }
    for path in (ROOT / "examples").glob("*.py"):
        pages[f"examples/{path.stem}.md"] = f"# {path.name}\n\n```\n{path.read_text('utf-8')}```\n"
    for page, title, values in reference():
        pages[f"reference/{page}.md"] = "\n\n".join([f"# {title}", *map(entry, values)])
    for name, text in pages.items():
        files.append(File.generated(config, name, content=text))


def on_page_markdown(markdown, **_):
    """Links are written for the checkout. One to a file that the site lacks becomes its text."""
    for old, new in (
        (r"\]\(docs/", "]("),
        (r"\]\((\.\./)?examples/(\w+)\.py", r"](examples/\2.md"),
        (r"\]\(\.\./README\.md", "](index.md"),
        (r"\]\((\.\./)?CONTRIBUTING\.md", "](contributing.md"),
        (r"\[([^]]+)\]\((\.\./(rl_toolkit|benchmarks)[^)]*|LICENSE)\)", r"\1"),
    ):
        markdown = re.sub(old, new, markdown)
    return markdown
