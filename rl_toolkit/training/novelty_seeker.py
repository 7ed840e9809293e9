"""The acting side of directed exploration: who acts, how randomly, and counting where it led."""

import numpy as np

from rl_toolkit.agents.action_selection import EXPLORED, PolicyOutput, select_actions
from rl_toolkit.agents.agent import Agent
from rl_toolkit.autodiff.functions import maximum
from rl_toolkit.autodiff.prepared import call
from rl_toolkit.autodiff.stateful import Stateful
from rl_toolkit.autodiff.tensor import Tensor, arange, where
from rl_toolkit.autodiff.trees import Tree
from rl_toolkit.autodiff.variable import Variable
from rl_toolkit.nn.module import Mode
from rl_toolkit.program.ir import BOOL, FLOAT64
from rl_toolkit.training.noise import ExplorationNoise
from rl_toolkit.training.novelty import CELLS, VisitCounts, is_repeat
from rl_toolkit.training.schedules import ScheduleLength
from rl_toolkit.training.step_state import StepState

_FIRST_SHARE = 0.9  # The exploration agent's share of the turns, which falls to 0 over the run.
# At step t of an episode, a turn ends with probability 0.5 / (t + 10), until t is 1,000.
_TURN_RATE, _EARLY, _LATE = 0.5, 10, 1000
_EPSILON_IN_A_LOOP = 0.5
_EPSILON_AT_SECOND_VISIT = 0.75  # The exploration agent's. It falls as 1 / visits.
USUAL_EPSILON = 0.02  # That of the run's own agent.


class NoveltySeeker(Stateful):
    """Lets the exploration `agent` take turns with the run's own one, also within an episode.

    The run's agent thus gets to carry on from wherever the other has found its way. Epsilon follows
    the state and not a schedule, since a long way is only ever reached with few random actions.
    """

    def __init__(
        self, agent: Agent, counts: VisitCounts, length: ScheduleLength, n_envs: int, seed: int
    ) -> None:
        self.agent, self.counts, self._length = agent, counts, length
        self.noise = ExplorationNoise((n_envs,), 1, seed)
        self._has_turn = Variable(np.zeros(n_envs), BOOL)
        self._in_a_loop = Variable(np.zeros(n_envs), BOOL)
        self._rarity = Variable(np.zeros(n_envs), FLOAT64)

    def take_turns(self, current: StepState) -> Tensor:
        """Decide which agent acts in each sub-environment, and return its epsilon."""
        for_change, for_turn = self.noise.at(current.count)
        remaining = self._length.remaining(current.count)
        starts = current.lengths == 0
        changes = for_change < _TURN_RATE / (current.lengths.clip(max=_LATE) + _EARLY)
        self._has_turn.assign(
            where(starts | changes, for_turn < _FIRST_SHARE * remaining**2, self._has_turn)
        )

        to_try_actions = where(starts, 0, 2 * _EPSILON_AT_SECOND_VISIT * self._rarity)
        epsilon = where(self._has_turn, to_try_actions, USUAL_EPSILON)
        to_break_out = where(self._in_a_loop & ~starts, _EPSILON_IN_A_LOOP, 0.0)
        # The run's agent unlearns a loop only by staying in it, so it is helped less and less.
        epsilon = maximum(epsilon, to_break_out * where(self._has_turn, 1, remaining))
        return _per_component(epsilon, current.action)

    def override(self, output: PolicyOutput, inputs: tuple[Tree, ...]) -> PolicyOutput:
        """Replace the actions of the run's agent with its own, where it has the turn."""
        own = call(select_actions, self.agent, *inputs, Mode.NOISY).action
        has_turn = self._has_turn.detach().to(own.device)
        action = where(_per_component(has_turn, own), own, output.action)
        differs = (action != output.action).reshape(len(action), -1).any(1)
        return PolicyOutput(action, None, {EXPLORED: output.extras[EXPLORED] | differs})

    def observe(self, current: StepState) -> None:
        """Count the step's `next_obs`, and write its cells for replay."""
        first_step = current.count - current.lengths * current.n_envs
        episode = first_step + arange(current.n_envs, current.device)
        cells = self.counts.visit(current.next_obs, episode, current.valid.detach())
        dict(current.extras)[CELLS].assign(cells)
        self._in_a_loop.assign(is_repeat(cells))
        self._rarity.assign(self.counts.rarity(cells))


def _per_component(each: Tensor, action: Tensor) -> Tensor:
    """Reshape one value for each sub-environment, so that it broadcasts over their actions."""
    return each.reshape(-1, *[1] * (action.ndim - 1))
