"""The policy during training: random at first, then epsilon-greedy or a rule of the user's.

An actor-critic also adds noise to the continuous components that epsilon-greedy leaves alone.
"""

import math
from collections.abc import Callable
from typing import cast

import numpy as np
from numpy.typing import ArrayLike

from rl_toolkit.agents.action_selection import (
    EXPLORED,
    Q_VALUES,
    Exploration,
    PolicyOutput,
    epsilon_greedy,
    select_actions,
)
from rl_toolkit.agents.base import BaseActorCritic, BaseAgent, sets_of
from rl_toolkit.agents.recurrent import zero_rnn_state
from rl_toolkit.autodiff.prepared import Execution, PreparedCall, call, execution_on
from rl_toolkit.autodiff.routines import LoopSteps
from rl_toolkit.autodiff.stateful import Stateful
from rl_toolkit.autodiff.tensor import Tensor, where
from rl_toolkit.autodiff.trees import Tree, map_leaves
from rl_toolkit.autodiff.variable import Variable
from rl_toolkit.devices.control_flow import If
from rl_toolkit.envs.codecs.continuous import ContinuousCodec
from rl_toolkit.envs.codecs.discrete import ActionIndexer
from rl_toolkit.errors import InputError, short_repr
from rl_toolkit.nn.module import Mode
from rl_toolkit.program.ir import BOOL, FLOAT32, Array, Type
from rl_toolkit.recipes.config import TrainConfig
from rl_toolkit.replay.schema import LIVES, PLAYER_REWARDS, PLAYER_STATUS, RNN_STATE
from rl_toolkit.training.noise import ExplorationNoise
from rl_toolkit.training.novelty import CELLS, CELLS_TYPE
from rl_toolkit.training.novelty_seeker import USUAL_EPSILON, NoveltySeeker
from rl_toolkit.training.schedules import EpsilonSchedule, PlateauDetector
from rl_toolkit.training.step_state import PolicySpec, StepState

# From (Q-values, legal actions, step, generator) to action indices, one row per sub-environment.
ExplorationRule = Callable[[Array, Array, int, np.random.Generator], ArrayLike]


def policy_spec(agent: BaseAgent, config: TrainConfig) -> PolicySpec:
    """Declare the extra columns that replay needs for this agent and these settings."""
    extras = {EXPLORED: Type((), BOOL)} if config.cut_traces else {}
    extras |= {CELLS: CELLS_TYPE} if config.explore or config.auto_explore else {}
    extras |= {LIVES: Type((), FLOAT32)} if config.terminal_on_life_loss else {}
    if (team := agent.spec.team) and not config.team_reward:
        each = (len(team.names),)
        extras |= {PLAYER_REWARDS: Type(each, FLOAT32), PLAYER_STATUS: Type(each, FLOAT32)}
    if (rnn_state := zero_rnn_state(agent.model, 1)) is not None:
        extras[RNN_STATE] = Type((rnn_state.size,), FLOAT32)
    return PolicySpec(agent.config.branching, extras, sets_of(agent.config))


class Explorer(Stateful):
    """Chooses random actions for `warm_up` steps, then epsilon-greedy ones or those of `rule`.

    Attributes:
        seeker: Takes some of the turns while directed exploration is on.
    """

    seeker: NoveltySeeker | None = None

    _unlisted = frozenset({"rule"})

    def __init__(
        self,
        agent: BaseAgent,
        current: StepState,
        schedule: EpsilonSchedule,
        noise: ExplorationNoise,
        *,
        warm_up: int,
        rule: ExplorationRule | None,
    ) -> None:
        if rule and isinstance(agent, BaseActorCritic):
            raise InputError(
                "`exploration` chooses among listed Q-values, which continuous actions lack. Set "
                "`action_noise` and `exploration_hold` instead."
            )
        self.schedule, self.noise, self.rule = schedule, noise, rule
        self._agent, self._current, self._warm_up = agent, current, warm_up
        applies = Variable(np.zeros(current.action.shape), BOOL)
        explored = Variable(np.zeros(current.n_envs), BOOL)
        added = None
        if isinstance(current.actions, ContinuousCodec):
            added = Variable(np.zeros((current.n_envs, current.actions.size)), FLOAT32)
        self._exploration = Exploration(current.action, applies, explored, added)

    def __execution__(self) -> Execution:
        return execution_on(self._agent, self._current.device)

    @property
    def epsilon(self) -> float:
        """The probability of a random action when the run's own agent acts."""
        return USUAL_EPSILON if self.seeker else float(self.schedule.at(self._current.count))

    def build_act_steps(self) -> LoopSteps:
        """Return the loop steps that write the next actions into the step state."""
        current, schedule = self._current, None if self.rule else self.schedule
        arguments = self.noise, self._warm_up, schedule, self._exploration, self.seeker
        draw = PreparedCall(_draw, current, *arguments)
        act, recurrent = PreparedCall(Explorer._act, self), current.rnn_state is not None
        if self.rule:
            return [If(draw, [self._follow_rule]), *([act] if recurrent else [])]
        # A recurrent network must also see the steps whose action is random.
        return [draw, act] if recurrent else [If(draw, [act])]

    def build_observe_steps(self) -> LoopSteps:
        """Return the loop steps that look at what the actions led to, before it is stored."""
        return [PreparedCall(_observe, self._current, self.seeker)] if self.seeker else []

    def draw_from(self, step: int) -> int:
        """Draw the random numbers of the next steps. Return the first step that has none."""
        if self.seeker:
            self.seeker.noise.draw_from(step)
        return self.noise.draw_from(step)

    def build_episode_end_steps(self) -> LoopSteps:
        """Return the loop steps that show the schedule the returns of episodes that just ended."""
        report = PreparedCall(_report_returns, self._current, self.schedule.plateau)
        return [report] if self.schedule.waits else []

    def _policy_inputs(self) -> tuple[Tree, ...]:
        current, device = self._current, self._agent.device
        inputs = current.obs, current.legal_actions(), current.rnn_state, self._exploration
        return map_leaves(lambda x: x if x is None else x.detach().to(device), inputs)

    def _act(self) -> None:
        inputs = self._policy_inputs()
        output = call(select_actions, self._agent, *inputs, Mode.NOISY)
        self._current.set_policy_output(
            self.seeker.override(output, inputs) if self.seeker else output
        )

    def _follow_rule(self) -> None:
        assert self.rule
        current, (obs, mask, rnn_state, _) = self._current, self._policy_inputs()
        branches = cast(ActionIndexer, current.actions).branches
        best, _, extras = call(select_actions, self._agent, obs, mask, rnn_state, None, Mode.NOISY)
        q = extras[Q_VALUES].numpy()
        legal = np.ones(q.shape, bool) if mask is None else mask.numpy()
        q = np.pad(q, [(0, 0), (0, legal.shape[1] - q.shape[1])])  # A set may have fewer rows.
        generator = np.random.default_rng([self.noise.seed, current.step, 1])
        chosen = np.asarray(self.rule(q, legal.copy(), current.step, generator))
        ends = np.cumsum(branches)
        if not (
            chosen.shape == best.shape
            and chosen.dtype.kind in "iu"
            and ((chosen >= ends - branches) & (chosen < ends)).all()
            and np.take_along_axis(legal, chosen.reshape(len(q), -1), 1).all()
        ):
            each = "per component " if current.actions.shape else ""
            raise InputError(
                f"`exploration` must return one legal action index {each}for each of {len(q)} "
                f"rows, but at step {current.step} it returned {short_repr(chosen)}."
            )
        explored = (chosen != best.numpy()).reshape(len(q), -1).any(1)
        _stage(current, self._exploration, Exploration(chosen, np.ones(chosen.shape), explored))


def _stage(current: StepState, staged: Exploration, exploration: Exploration) -> None:
    """Keep the exploratory actions for `_act`. Until that runs, they are the policy's output."""
    for variable, value in zip(staged, exploration, strict=True):
        if variable is not None:
            variable.assign(value)
    current.set_policy_output(PolicyOutput(staged.action, None, {EXPLORED: staged.explored}))


def _draw(
    current: StepState,
    noise: ExplorationNoise,
    warm_up: int,
    schedule: EpsilonSchedule | None,
    staged: Exploration,
    seeker: NoveltySeeker | None,
) -> Tensor:
    """Draw random actions and decide where they apply. Return whether the network must run."""
    (for_epsilon, for_action), warming_up = noise.at(current.count), current.count < warm_up
    scheduled = schedule.at(current.count) if schedule else 0.0
    epsilon = where(warming_up, 1, seeker.take_turns(current) if seeker else scheduled)
    random_action = current.actions.sample(for_action, current.legal_actions())
    exploration = epsilon_greedy(random_action, for_epsilon, epsilon)
    if staged.noise is not None and schedule:
        # Where epsilon-greedy does not apply, the draw is uniform from epsilon to 1.
        unused = ((for_epsilon - epsilon) / (1 - epsilon).clip(min=1e-9)).clip(min=0)
        normal = (-2 * (1 - unused).log()).sqrt() * (math.tau * for_action).cos()  # Box-Muller.
        scaled = schedule.noise_at(current.count) * normal[:, : staged.noise.shape[1]]
        exploration = exploration._replace(noise=scaled)
    _stage(current, staged, exploration)
    return ~staged.applies[0] if staged.applies.shape == (1,) else ~warming_up


def _observe(current: StepState, seeker: NoveltySeeker) -> None:
    seeker.observe(current)


def _report_returns(current: StepState, plateau: PlateauDetector) -> None:
    plateau.update(current.returns, current.ended(), current.count)
