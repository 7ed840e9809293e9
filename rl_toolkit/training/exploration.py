"""Chooses the actions of training."""

from collections.abc import Callable
from typing import Any

import numpy as np

from rl_toolkit.agents import acting, policy
from rl_toolkit.agents.agent import DQNAgent
from rl_toolkit.autodiff.prepared import call
from rl_toolkit.envs.stepping import Stepper
from rl_toolkit.errors import InputError, brief
from rl_toolkit.nn import NoisyLinear
from rl_toolkit.nn.modes import Mode
from rl_toolkit.program.ir import Array
from rl_toolkit.runs.config import TrainConfig

Rule = Callable[[Array, Array, int, np.random.Generator], Any]
"""(Q-values, legal actions, step, generator) to action numbers, with one row per environment."""

_BLOCK = 4096


class Explorer:
    """Random during warm-up, then epsilon-greedy or by the user's rule.

    Draws come in blocks that depend on the seed and the step alone, so there is no state to save.
    """

    def __init__(
        self, agent: DQNAgent, stepper: Stepper, config: TrainConfig, seed: int, rule: Rule | None
    ) -> None:
        self.horizon = 1
        self._agent, self._stepper, self._config, self._seed, self._rule = (
            agent,
            stepper,
            config,
            seed,
            rule,
        )
        self._warm_up = config.learning_starts if config.q_lambda is None else 0
        self._greedy = acting.greedy_call(
            agent, stepper.lanes, stepper.mask is not None, Mode.NOISY
        )
        self._block, self._draws = -1, np.zeros(0)
        self._listed: list[float] = []

    def epsilon(self, step: Any) -> Any:
        config = self._config
        decay = config.exploration_fraction * self.horizon
        progress = np.minimum(step / decay, 1) if decay else np.ones_like(step)
        return (
            config.exploration_initial_eps * (1 - progress)
            + config.exploration_final_eps * progress
        )

    def is_noisy(self) -> bool:
        """Whether choosing draws weight noise, so that a step cannot be chosen twice alike."""
        return any(isinstance(part, NoisyLinear) for _, part in self._agent.model._walk())

    def _load(self, block: int) -> None:
        """For each step and lane: below 1, where among the legal actions to act at random."""
        lanes = self._stepper.lanes
        size = max(1, _BLOCK // lanes)
        steps = (block * size + np.arange(size))[:, None] * lanes
        chance, place = np.random.default_rng([self._seed, block]).random((2, size, lanes))
        explores = (steps < self._warm_up) | ((chance < self.epsilon(steps)) & (self._rule is None))
        self._block, self._draws = block, np.where(explores, place, 1)
        self._listed = self._draws[:, 0].tolist()

    def one(self) -> int:
        stepper = self._stepper
        if stepper.count // _BLOCK != self._block:
            self._load(stepper.count // _BLOCK)
        place, mask = self._listed[stepper.count % _BLOCK], stepper.mask
        if place < 1:
            if mask is None:
                return int(place * stepper.actions.n)
            legal = np.flatnonzero(mask)
            return int(legal[int(place * len(legal))])
        if self._rule:
            return int(
                self._by_rule(
                    [part[None] for part in stepper.obs], None if mask is None else mask[None]
                )[0]
            )
        return self._greedy.run(stepper.obs if mask is None else [*stepper.obs, mask])[0].item()  # type: ignore[no-any-return]

    def many(self) -> Array:
        stepper = self._stepper
        block, at = divmod(stepper.count // stepper.lanes, max(1, _BLOCK // stepper.lanes))
        if block != self._block:
            self._load(block)
        place, mask = self._draws[at], stepper.mask
        if mask is None:
            numbers = (place * stepper.actions.n).astype(int)
        else:
            mask = mask | ~mask.any(1, keepdims=True)  # Such a lane only waits for its reset.
            numbers = (mask.cumsum(1) <= (place * mask.sum(1))[:, None]).sum(1)
        if stepper.count < self._warm_up:
            return np.asarray(numbers)
        if self._rule:
            return self._by_rule(stepper.obs, mask)
        best: Array = self._greedy.run(stepper.obs if mask is None else [*stepper.obs, mask])[0]
        return np.asarray(np.where(place < 1, numbers, best))

    def _by_rule(self, parts: list[Array], mask: Array | None) -> Array:
        assert self._rule
        q = call(policy.q_values, self._agent, parts, Mode.NOISY).numpy()
        legal, step = np.ones(q.shape, bool) if mask is None else mask, self._stepper.count
        chosen = np.asarray(
            self._rule(q, legal.copy(), step, np.random.default_rng([self._seed, step, 1]))
        )
        valid = chosen.shape == q.shape[:1] and chosen.dtype.kind in "iu"
        if not (
            valid
            and ((chosen >= 0) & (chosen < q.shape[1])).all()
            and legal[np.arange(len(q)), chosen].all()
        ):
            raise InputError(
                f"`exploration` must give one legal action number for each of {len(q)} rows, but "
                f"at step {step} it gave {brief(chosen)}."
            )
        return chosen
