"""Chooses a game's best agent by play, since the score against a random player soon saturates."""

import math
from dataclasses import replace

from rl_toolkit.agents.agent import DQNAgent
from rl_toolkit.envs.games import MARGIN_KEY
from rl_toolkit.runs.findings import Sample
from rl_toolkit.runs.metrics import Row
from rl_toolkit.storage.archive import Document
from rl_toolkit.training.evaluation import Evaluation
from rl_toolkit.training.playing import Match
from rl_toolkit.training.selection import Selector

_EPSILON = 0.1  # For both agents. Without it, all their games would be one of two.


class GameSelector(Selector):
    """The agent meets a random player, the anchor and the best so far, in that order.

    The anchor is the agent as it was at the first evaluation.
    """

    _anchor: DQNAgent | None = None

    def _is_the_best(self, result: Evaluation, match: Match) -> bool:
        def against(opponent: DQNAgent) -> Evaluation:
            fresh = replace(match, episodes=0, steps=0)
            return self._play(replace(fresh, opponent=opponent, epsilon=_EPSILON))

        anchor = self._anchor or self._agent.clone()
        figures = _rates("random", result) | _rates("anchor", against(anchor))
        holds = True
        if self.best:
            margins = Sample.of([x.get(MARGIN_KEY, 0.0) for x in against(self.best).infos])
            figures["vs_best/margin"] = margins.mean
            # It has learned for longer, so it needs only to be no worse, within the noise.
            holds = margins.mean >= -math.sqrt(margins.variance / margins.size)
        self._anchor, self.figures = anchor, figures
        return super()._is_the_best(result, match) if self._config.select_by else holds

    def state(self) -> Document:
        return super().state() | {"anchor": self._anchor and self._anchor.state_dict()}

    def load(self, state: Document) -> None:
        super().load(state)
        if state["anchor"]:
            self._anchor = self._agent.clone()
            self._anchor.load_state_dict(state["anchor"])


def _rates(opponent: str, result: Evaluation) -> Row:
    return {
        f"vs_{opponent}/{seat}/{outcome}": count / sum(counts.values())
        for seat, counts in result.outcomes.items()
        for outcome, count in counts.items()
    }
