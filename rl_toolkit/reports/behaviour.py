"""The sections of a report that show the agent itself: its explanation, and a clip."""

import itertools
import tempfile
from collections.abc import Sequence
from pathlib import Path

from rl_toolkit.envs.factory import factory_of, opened_env
from rl_toolkit.errors import InputError, logger
from rl_toolkit.evaluation.evaluate import REPORT_SEEDS, derive_seeds
from rl_toolkit.evaluation.record import record_video, require_fixed_columns
from rl_toolkit.reports.page import Block, Clip, Code, Section, drawn
from rl_toolkit.reports.subject import Subject
from rl_toolkit.workflows.explanation.explain import explain, explain_states
from rl_toolkit.workflows.explanation.inputs import inputs_of
from rl_toolkit.workflows.explanation.result import Explanation, fidelity_of, panels_of

_CLIP_STEPS, _NAMED = 400, 5


def _explanation(run: Subject, names: Sequence[str] | None) -> Explanation | None:
    source = run.data if run.env is None else run.env
    if run.agent and source is not None:
        steps = {} if run.env is None else {"steps": run.steps}
        return explain(run.agent, source, names=names, seed=run.recipe.seed, **steps)
    if run.agent and (states := run.replayed_states()):
        return explain_states(run.agent, states, inputs_of(run.agent, names))
    return None


def explanation_sections(run: Subject, names: Sequence[str] | None) -> list[Section]:
    if run.agent:
        try:
            require_fixed_columns(run.agent, None, "An explanation")
        except InputError as error:
            return [Section("What the choices rest on", [str(error)])]
    found = _explanation(run, names)
    if run.obstacle:
        lacks = "no clip, and no score for its rules" if found else "no explanation and no clip"
        logger.warning("The report has %s. %s", lacks, run.obstacle)
    if found is None:
        return []
    blocks: list[Block] = []
    if len(found.importance) > 1:
        first = itertools.islice(found.importance.items(), _NAMED)
        blocks.append(
            "An input is important if the agent chooses worse once its values are shuffled. The "
            f"largest shares are: {', '.join(f'{name} {share:.0%}' for name, share in first)}."
        )
    if found.rules:
        blocks.append("A map of the actions is blank where the agent was never seen.")
    if found.saliency:
        blocks.append(
            "A saliency map is bright at the pixels that the choice is most sensitive to."
        )
    rules: list[Block] = [fidelity_of(found), Code(str(found.rules))] if found.rules else []
    return [
        Section("What the choices rest on", blocks + drawn(panels_of(found))),
        Section("The agent as a few rules", rules),
    ]


def clip_section(run: Subject) -> Section:
    make = None if run.env is None else factory_of(run.env)
    if not (run.agent and make):
        return Section("Clip", [])
    with opened_env(make) as env:
        if "rgb_array" not in env.metadata.get("render_modes", ()):
            return Section("Clip", [])
    (seed,), steps = derive_seeds(1, run.recipe.seed, REPORT_SEEDS), min(run.steps, _CLIP_STEPS)
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "clip.mp4")
        try:
            record_video(run.agent, make, file, seed, steps, run.recipe.eval_epsilon, None)
        except Exception as error:  # Renderers fail in many ways, as on a machine with no screen.
            logger.warning("The report has no clip, since rendering failed: %s", error)
            return Section("Clip", [])
        text = f"The agent plays one episode, for at most {steps:,} steps."
        return Section("Clip", [text, Clip(file.read_bytes())])
