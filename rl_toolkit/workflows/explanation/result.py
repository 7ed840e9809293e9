"""`Explanation`, the result of `explain`, and its wording."""

import itertools
from dataclasses import dataclass, field
from pathlib import Path

from rl_toolkit.datasets.in_memory import Name
from rl_toolkit.errors import InputError, format_number, import_optional, pluralize
from rl_toolkit.evaluation.evaluate import Evaluation
from rl_toolkit.storage.atomic import PathLike, atomic_path
from rl_toolkit.workflows.explanation import figures
from rl_toolkit.workflows.explanation.rules import Rules
from rl_toolkit.workflows.explanation.saliency import Saliency

_LISTED = 10


@dataclass(frozen=True, eq=False, kw_only=True)
class Explanation:
    """The result of `explain`. Print it for a summary.

    Attributes:
        importance: Each input's share in the agent's choices, by name, from the largest down.
        rules: A small decision tree, as `Rules`, or None if the only inputs are images.
        agreement: The fraction of states in which the rules choose as the agent does.
        score: The rules' results in the environment, or None without one.
        agent_score: The agent's results on the same episodes.
        random_score: The results of random play on the same episodes.
        saliency: For each image in the observation, by name, a `Saliency`.
    """

    importance: dict[Name, float]
    rules: Rules | None = None
    agreement: float | None = None
    score: Evaluation | None = None
    agent_score: Evaluation | None = None
    random_score: Evaluation | None = None
    saliency: dict[str, Saliency] = field(default_factory=dict)
    _panels: list[figures.Panel] = field(default_factory=list, repr=False)

    def __str__(self) -> str:
        first = itertools.islice(self.importance.items(), _LISTED)
        listed = ", ".join(f"{name} {share:.0%}" for name, share in first)
        lines = [f"Importance: {listed}" + (", ..." if len(self.importance) > _LISTED else "")]
        return "\n".join(lines + ([str(self.rules), fidelity_of(self)] if self.rules else []))

    def plot(self, out: PathLike) -> None:
        """Draw the importance, the actions over the two top inputs, and any saliency maps.

        `out` is the PNG or SVG file to write.
        """
        if Path(out).suffix.lower() not in (".png", ".svg"):
            raise InputError(f"A plot's name must end in .png or .svg, but got '{out}'.")
        module, panels = import_optional("matplotlib.figure", "report", "Plotting"), self._panels
        figure = module.Figure(figsize=(7, 3.5 * len(panels)), layout="constrained")
        for part, panel in zip(
            figure.subfigures(len(panels), squeeze=False).flat, panels, strict=True
        ):
            part.suptitle(panel.title, parse_math=False)
            panel.draw(part)
        with atomic_path(out) as partial:
            figure.savefig(partial, dpi=100)


def panels_of(explanation: Explanation) -> list[figures.Panel]:
    return explanation._panels  # noqa: SLF001


def fidelity_of(found: Explanation) -> str:
    """Say how far the rules can be trusted."""
    text = f"These rules choose as the agent does in {found.agreement:.0%} of the states."
    if not (found.score and found.agent_score and found.random_score):
        return f"{text} They have not been scored, since that takes an environment."
    own, agent, random = (x.mean for x in (found.score, found.agent_score, found.random_score))
    episodes = pluralize(len(found.score.returns), "episode")
    text += f" Over {episodes}"
    if found.agent_score.capped:
        text += f" of at most {found.agent_score.lengths.max():,} steps"
    text += (
        f" they score {format_number(own)}, against {format_number(agent)} for the agent and "
        f"{format_number(random)} for random play."
    )
    if agent > random:
        text += f" That is {max(own - random, 0) / (agent - random):.0%} of the agent's gain."
    return text
