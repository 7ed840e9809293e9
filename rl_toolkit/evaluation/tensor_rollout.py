"""Plays an agent's episodes on a tensor environment, a batch at a time, in one compiled loop."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from rl_toolkit.agents.action_selection import select_actions
from rl_toolkit.agents.base import BaseAgent, codec_of
from rl_toolkit.agents.recurrent import zero_rnn_state
from rl_toolkit.autodiff import trees
from rl_toolkit.autodiff.indexing import take_rows
from rl_toolkit.autodiff.prepared import Execution, PreparedCall
from rl_toolkit.autodiff.routines import Routine
from rl_toolkit.autodiff.stateful import Stateful
from rl_toolkit.autodiff.tensor import Tensor, where
from rl_toolkit.autodiff.trees import Tree
from rl_toolkit.autodiff.variable import Variable
from rl_toolkit.devices.control_flow import While
from rl_toolkit.envs.tensor.adapters import TensorTask
from rl_toolkit.envs.tensor.simulation import Simulation, key_from, rows_of, where_rows
from rl_toolkit.envs.tensor.validation import checked_mask
from rl_toolkit.evaluation.policies import (
    EpisodeResult,
    episode_generator,
    explore_with,
    require_masks,
)
from rl_toolkit.program.ir import BOOL, FLOAT64, INT64

BATCH_EPISODES = 16
_AHEAD = 64  # Steps for which random actions are drawn at once.


class TensorRollouts(Stateful):
    """Plays the same episodes as the Gymnasium form of the environment would, for each seed."""

    def __init__(self, agent: BaseAgent, task: TensorTask, cap: int, epsilon: float) -> None:
        self._agent, self._cap, self._epsilon = agent, cap, epsilon
        self._simulation = simulation = Simulation(task.env, BATCH_EPISODES, task.limit)
        self._actions = actions = codec_of(agent)

        require_masks(agent, simulation.observe(simulation.state)[1] is not None)
        self._time, self._stop = Variable(0, INT64), Variable(0, INT64)
        self._playing, self._ended = (Variable(np.zeros(BATCH_EPISODES), BOOL) for _ in range(2))
        self._totals = Variable(np.zeros(BATCH_EPISODES), FLOAT64)
        self._lengths = Variable(np.zeros(BATCH_EPISODES), INT64)
        infos = simulation.info(simulation.state).items()
        self._infos = tuple((key, trees.map_leaves(Variable, value)) for key, value in infos)
        self._draws = Variable(np.zeros((_AHEAD, BATCH_EPISODES, 1 + math.prod(actions.shape))))
        rnn_state = zero_rnn_state(agent.model, BATCH_EPISODES)
        self._rnn_state = None if rnn_state is None else Variable(rnn_state)
        self.to(agent.device)

    def __execution__(self) -> Execution:
        return self._agent.__execution__()

    def play(self, seeds: Sequence[int], between: Callable[[], None] | None) -> list[EpisodeResult]:
        """Play up to `BATCH_EPISODES` episodes, calling `between` several times a second."""
        padded = [*seeds, *[seeds[0]] * (BATCH_EPISODES - len(seeds))]
        self._simulation.seed([key_from(np.random.default_rng(seed)) for seed in padded])
        generators = [episode_generator(seed) for seed in padded if self._epsilon]
        self._begin()
        steps = [PreparedCall(TensorRollouts._step, self)]
        routine = Routine([While(PreparedCall(TensorRollouts._continues, self), steps)])
        while self._playing.numpy().any():
            self._stop.assign(int(self._time) + (_AHEAD if generators else self._cap))
            if generators:
                draws = [x.random(self._draws.shape[::2]) for x in generators]
                self._draws.assign(np.stack(draws, 1))
            done = False
            while not done:
                if between:
                    between()
                done = routine.run()
        columns = (x.tolist() for x in (self._totals, self._lengths, ~self._ended))
        infos = rows_of(dict(self._infos), range(BATCH_EPISODES))
        return list(map(EpisodeResult, *columns, infos))[: len(seeds)]

    def _begin(self) -> None:
        self._simulation.restart()
        for variable in self._time, self._ended, self._totals, self._lengths, self._rnn_state:
            if variable is not None:
                variable.assign(np.zeros(variable.shape))
        self._playing.assign(np.ones(BATCH_EPISODES))

    def _continues(self) -> Tensor:
        return self._playing.any() & (self._time < self._stop)

    def _act(self) -> Tree:
        actions, (obs, given) = self._actions, self._simulation.observe(self._simulation.state)
        mask = None if given is None else checked_mask(given, actions, True)
        uniform = take_rows(self._draws, self._time % _AHEAD)
        exploration = explore_with(actions, mask, uniform, self._epsilon) if self._epsilon else None
        index, rnn_state, _ = select_actions(self._agent, obs, mask, self._rnn_state, exploration)
        if self._rnn_state is not None and rnn_state is not None:
            self._rnn_state.assign(rnn_state)
        return actions.decode(index)

    def _step(self) -> None:
        """Take a step.

        A finished episode stays in its last running state, where any step is safe.
        """
        simulation, playing = self._simulation, self._playing.detach()

        outcome = simulation.outcome(self._act(), playing)
        ended = outcome.terminated | outcome.truncated
        infos = simulation.info(outcome.state)
        for key, kept in self._infos:
            for variable, new in zip(*map(trees.leaves_of, (kept, infos[key])), strict=True):
                variable.assign(where_rows(playing, new, variable))
        self._totals.assign(self._totals + where(playing, outcome.reward, 0))
        self._lengths.assign(self._lengths + playing)
        self._ended.assign(self._ended | (playing & ended))
        self._playing.assign(playing & ~ended & (self._lengths < self._cap))
        self._time.assign(self._time + 1)
        simulation.enter(outcome.state, simulation.elapsed + 1, self._playing)
