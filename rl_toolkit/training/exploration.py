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
from rl_toolkit.agents.base import BaseActorCritic, BaseAgent
from rl_toolkit.agents.recurrent import zero_rnn_state
from rl_toolkit.autodiff.indexing import take_rows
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
from rl_toolkit.program.ir import BOOL, FLOAT32, Array, Shape, Type
from rl_toolkit.recipes.config import TrainConfig
from rl_toolkit.replay.schema import RNN_STATE
from rl_toolkit.training.schedules import EpsilonSchedule, PlateauDetector
from rl_toolkit.training.step_state import PolicySpec, StepState

# From (Q-values, legal actions, step, generator) to action indices, one row per sub-environment.
ExplorationRule = Callable[[Array, Array, int, np.random.Generator], ArrayLike]
_BLOCK = 4096
_MIN_STEPS_AHEAD = 64


def policy_spec(agent: BaseAgent, config: TrainConfig) -> PolicySpec:
    """Declare the extra columns that replay needs from this agent's policy."""
    extras = {EXPLORED: Type((), BOOL)} if config.cut_traces else {}
    if (rnn_state := zero_rnn_state(agent.model, 1)) is not None:
        extras[RNN_STATE] = Type((rnn_state.size,), FLOAT32)
    return PolicySpec(agent.config.branching, extras)


def steps_drawn_ahead(n_envs: int) -> int:
    """Return how many steps of each sub-environment the loop can take between two pauses."""
    size = max(1, _BLOCK // n_envs)
    return math.ceil(_MIN_STEPS_AHEAD / size) * size


class ExplorationNoise(Stateful):
    """The random numbers of epsilon-greedy, which NumPy draws ahead while the loop is paused.

    They depend on the seed and the step alone, so a checkpoint need not store them.

    Args:
        shape: The shape of all sub-environments' encoded actions. Each component explores alone.
        max_hold: The most steps for which a random action is repeated.
        seed: The seed of all draws.
    """

    _unlisted = frozenset({"seed", "_window"})

    def __init__(self, shape: Shape, max_hold: int, seed: int) -> None:
        self.seed, self._shape, self._max_hold = seed, shape, max_hold
        self._n_envs, self._ahead, self._window = shape[0], steps_drawn_ahead(shape[0]), -1
        self._uniform = Variable(np.zeros((self._ahead, 2, *shape)))

    def at(self, step: Tensor) -> tuple[Tensor, Tensor]:
        """Return the numbers to compare with epsilon, and those that choose a random action."""
        for_epsilon, for_action = take_rows(self._uniform, step // self._n_envs % self._ahead)
        return for_epsilon, for_action

    def draw_from(self, step: int) -> int:
        """Draw for this step and the next ones. Return the first step that is not covered."""
        window, size = step // self._n_envs // self._ahead, max(1, _BLOCK // self._n_envs)
        if window != self._window:
            count = self._ahead // size
            blocks = [self._block(window * count + i, size) for i in range(count)]
            self._uniform.assign(np.concatenate(blocks).reshape(self._uniform.shape))
            self._window = window
        return (window + 1) * self._ahead * self._n_envs

    def _block(self, block: int, size: int) -> Array:
        generator = np.random.default_rng([self.seed, block])
        uniform = generator.random((2, size, math.prod(self._shape)))
        if self._max_hold > 1:
            # Long holds build up momentum, but in a maze they are wasted against walls.
            max_hold = math.ceil(self._max_hold / 8) if block % 2 else self._max_hold
            first = _hold_starts(generator, uniform.shape[1:], max_hold)
            uniform = np.take_along_axis(uniform, first[None], 1)
        return uniform.swapaxes(0, 1)


def _hold_starts(generator: np.random.Generator, shape: Shape, max_hold: int) -> Array:
    """Cut each column into runs, and return for each row the first row of its run.

    A run has length n with probability proportional to 1/n². This is εz-greedy: Dabney, Ostrovski
    and Barreto, "Temporally-extended ε-greedy exploration", 2021.
    """
    lengths = np.arange(1, max_hold + 1)
    odds = 1 / lengths**2
    ends = generator.choice(lengths, shape, p=odds / odds.sum()).cumsum(0)
    starts = np.zeros((shape[0] + 1, shape[1]), int)
    np.put_along_axis(starts, ends.clip(max=shape[0]), ends, 0)
    return np.maximum.accumulate(starts[:-1], 0)


class Explorer(Stateful):
    """Chooses random actions for `warm_up` steps, then epsilon-greedy ones or those of `rule`."""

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

    def build_act_steps(self) -> LoopSteps:
        """Return the loop steps that write the next actions into the step state."""
        current, schedule = self._current, None if self.rule else self.schedule
        arguments = self.noise, self._warm_up, schedule, self._exploration
        draw = PreparedCall(_draw, current, *arguments)
        act, recurrent = PreparedCall(Explorer._act, self), current.rnn_state is not None
        if self.rule:
            return [If(draw, [self._follow_rule]), *([act] if recurrent else [])]
        # A recurrent network must also see the steps whose action is random.
        return [draw, act] if recurrent else [If(draw, [act])]

    def build_episode_end_steps(self) -> LoopSteps:
        """Return the loop steps that show the schedule the returns of episodes that just ended."""
        report = PreparedCall(_report_returns, self._current, self.schedule.plateau)
        return [report] if self.schedule.waits else []

    def _policy_inputs(self) -> tuple[Tree, ...]:
        current, device = self._current, self._agent.device
        inputs = current.obs, current.legal_actions(), current.rnn_state, self._exploration
        return map_leaves(lambda x: x if x is None else x.detach().to(device), inputs)

    def _act(self) -> None:
        output = call(select_actions, self._agent, *self._policy_inputs(), Mode.NOISY)
        self._current.set_policy_output(output)

    def _follow_rule(self) -> None:
        assert self.rule
        current, (obs, mask, rnn_state, _) = self._current, self._policy_inputs()
        branches = cast(ActionIndexer, current.actions).branches
        best, _, extras = call(select_actions, self._agent, obs, mask, rnn_state, None, Mode.NOISY)
        q = extras[Q_VALUES].numpy()
        legal = np.ones(q.shape, bool) if mask is None else mask.numpy()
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
) -> Tensor:
    """Draw random actions and decide where they apply. Return whether the network must run."""
    (for_epsilon, for_action), warming_up = noise.at(current.count), current.count < warm_up
    epsilon = where(warming_up, 1, schedule.at(current.count) if schedule else 0.0)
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


def _report_returns(current: StepState, plateau: PlateauDetector) -> None:
    plateau.update(current.returns, current.ended(), current.count)
