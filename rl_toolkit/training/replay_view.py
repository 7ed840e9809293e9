"""`trainer.replay`: a trainer's replay storage, for the user to sample from and add to."""

import numpy as np

from rl_toolkit.agents.base import BaseAgent
from rl_toolkit.devices.cpu import CPU
from rl_toolkit.envs.actions import action_codec
from rl_toolkit.envs.spaces import MASK_KEY, Spaces
from rl_toolkit.envs.stepping import as_reward, observation_reader
from rl_toolkit.envs.types import Raw
from rl_toolkit.errors import EnvError, InputError, short_repr
from rl_toolkit.program.ir import Array
from rl_toolkit.recipes.config import TrainConfig
from rl_toolkit.replay.buffer import ReplayBuffer
from rl_toolkit.replay.samplers import Sampler
from rl_toolkit.replay.schema import MASK
from rl_toolkit.replay.writer import SingleWriter
from rl_toolkit.settings import parse_number
from rl_toolkit.training.learners.base import sequences_for, trace_cutter


class TrainerReplay(ReplayBuffer):
    """Checks and scales added transitions like collected ones, but keeps their episodes apart."""

    def __init__(
        self,
        agent: BaseAgent,
        spaces: Spaces,
        sampler: Sampler,
        writer: SingleWriter,
        config: TrainConfig,
    ) -> None:
        kept = {x: getattr(config, x) for x in ("n_steps", "prioritized", "priority_alpha")}
        super().__init__(sampler.storage.capacity, 0, **kept)
        self._attach(sampler, writer)
        self._sequences, self._stop_at = sequences_for(agent, config), trace_cutter(config)
        self._agent: BaseAgent | None = agent
        self._actions = action_codec(spaces.actions, agent.config.branching)
        self._spaces, self._masked = spaces, sampler.storage.schema.extra(MASK) is not None

    @property
    def gamma(self) -> float:
        return self._agent.config.gamma if self._agent else self._gamma

    @gamma.setter
    def gamma(self, gamma: float) -> None:
        if self._agent:
            raise InputError("A trainer's replay uses its agent's `gamma`. Replace `agent.config`.")
        self._gamma = parse_number("gamma", gamma, float, 0, 1)

    def __getstate__(self) -> dict[str, object]:
        # A copy belongs to no trainer, so it keeps the discount as a number.
        return super().__getstate__() | {"_agent": None, "_gamma": self.gamma}

    def add(
        self,
        obs: Raw,
        action: Raw,
        reward: float,
        next_obs: Raw,
        terminated: bool,
        truncated: bool = False,
        *,
        mask: Raw = None,
        next_mask: Raw = None,
    ) -> None:
        space, ended = self._spaces.observations, terminated or truncated
        try:
            before, after = (space.join(observation_reader(space)(x)) for x in (obs, next_obs))
            mask, next_mask = self._mask(mask, obs), self._mask(next_mask, next_obs)
            reward = as_reward(reward)
            if not self._actions.contains(action):
                raise InputError(
                    f"the action {short_repr(action)} is not in {self._spaces.actions}"
                )
            if self._masked and next_mask is None and ended:
                next_mask = np.ones(self._actions.n, bool)
            if next_mask is not None and not (ended or next_mask.any()):
                raise InputError("`next_mask` allows no action, but the episode has not ended")
        except (EnvError, InputError) as error:
            raise InputError(f"This transition was not added: {error}.") from None
        assert self._writer
        storage, device = self._writer.storage, self._writer.storage.device
        try:
            if device is not CPU:  # Single transitions are written in main memory.
                storage.to(CPU)
            super().add(
                before, action, reward, after, terminated, truncated, mask=mask, next_mask=next_mask
            )
        finally:
            if device is not CPU:
                storage.to(device)

    def _mask(self, given: Raw, obs: Raw) -> Array | None:
        if given is None and self._spaces.observations.mask_space:
            given = obs[MASK_KEY]
        return None if given is None else self._actions.mask(given)
