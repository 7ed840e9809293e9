"""A run's dataset, and the sampler that reads it."""

from dataclasses import dataclass, replace

from rl_toolkit.agents.parts import AgentParts
from rl_toolkit.autodiff.random import RandomStream
from rl_toolkit.data import masks
from rl_toolkit.data.fitting import fitted_to, refuse_labels
from rl_toolkit.data.log import Log
from rl_toolkit.data.replaying import table_of
from rl_toolkit.errors import InputError
from rl_toolkit.replay.priorities import Priorities
from rl_toolkit.replay.samplers import Sampler, sampler_for
from rl_toolkit.replay.writers import RewardRule
from rl_toolkit.runs.config import NO_LOGS_IN_PQN, TrainConfig
from rl_toolkit.storage.archive import Document
from rl_toolkit.training.present import Present


@dataclass(frozen=True)
class Logged:
    """As a part of a checkpoint, it refuses to resume a run on other data."""

    sampler: Sampler | None = None
    """None in a run without a dataset."""
    digest: str | None = None
    file: str | None = None

    def state(self) -> Document | None:
        return self.sampler.state() | {"digest": self.digest} if self.sampler else None

    def load(self, state: Document | None) -> None:
        if state and not self.sampler:
            raise InputError("The run began with a dataset. Pass it again as `dataset`.")
        if (state and state["digest"]) != self.digest:
            where = f" in '{self.file}'" if self.file else ""
            raise InputError(
                f"The data{where} is not what the run began with: it has changed. To go on from "
                "the agent with this data, start a new run with --init-from."
            )
        if state and self.sampler:
            self.sampler.load(state)


def require_use_for(log: Log | None, config: TrainConfig) -> None:
    if config.offline and not log:
        raise InputError("`offline` needs logged steps to learn from. Give them as `dataset`.")
    if log and config.q_lambda is not None:
        raise InputError(NO_LOGS_IN_PQN)
    if log and not config.offline and config.batch_size < 2:
        raise InputError("A batch has demonstrations and other steps, so `batch_size` cannot be 1.")


def take_on(agent: AgentParts, log: Log, playable: bool) -> Log:
    """The log in the agent's spaces. An agent for a table comes to know its columns and labels."""
    assert agent.spec.spaces
    if playable:
        refuse_labels(log.legend)
    log = fitted_to(log, agent.spec.spaces, agent.spec.legend)
    agent.spec = replace(agent.spec, legend=agent.spec.legend or log.legend)
    return log


def opened(
    log: Log, now: Present, replay: Sampler, rewards: RewardRule, config: TrainConfig, seed: int
) -> Logged:
    """Its batches are of the kind that replay gives."""
    if (log.masks is None) != (now.mask is None):
        has, lacks = ("environment", "data") if log.masks is None else ("data", "environment")
        raise InputError(f"The {has} has action masks, but the {lacks} has none.")
    legal = None if log.masks is None else masks.over(now.actions, log.masks)
    memory = 0 if config.offline else replay.table.form.memory
    table = table_of(log, now.actions, legal, rewards, memory)
    priorities = Priorities(config.priority_alpha) if config.prioritized else None
    sampler = sampler_for(table, RandomStream(seed), priorities, replay.sequencing)
    return Logged(sampler, log.digest, log.file)
