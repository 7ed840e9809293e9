"""`Components`, the parts that a builder makes and that a training session runs."""

from dataclasses import dataclass

from rl_toolkit.agents.agent import Agent
from rl_toolkit.errors import InputError
from rl_toolkit.replay.samplers import Sampler
from rl_toolkit.storage.archive import Document
from rl_toolkit.training.collectors.base import Collector
from rl_toolkit.training.diagnostics import Diagnostics
from rl_toolkit.training.directed_exploration import DirectedExploration
from rl_toolkit.training.environments import Environments
from rl_toolkit.training.gamma_tuner import GammaTuner
from rl_toolkit.training.learners.base import Learner
from rl_toolkit.training.loop import DataCollection
from rl_toolkit.training.metrics import MetricsLogger
from rl_toolkit.training.overlap import Overlap
from rl_toolkit.training.schedules import Plan, ScheduleLength
from rl_toolkit.training.selection import Selector
from rl_toolkit.training.step_state import StepCounter
from rl_toolkit.training.tuners import Tuner


@dataclass(frozen=True)
class DatasetCheckpoint:
    """The part of a checkpoint for a run's dataset, if any. It refuses to resume on other data."""

    sampler: Sampler | None = None
    digest: str | None = None
    file: str | None = None

    def state_dict(self) -> Document | None:
        return self.sampler.state_dict() | {"digest": self.digest} if self.sampler else None

    def load_state_dict(self, state: Document | None) -> None:
        if state and not self.sampler:
            raise InputError("The run began with a dataset. Pass it again as `dataset`.")
        if (state and state["digest"]) != self.digest:
            place = f" in '{self.file}'" if self.file else ""
            raise InputError(
                f"The data{place} is not what the run began with: it has changed. To continue from "
                "the agent with this data, start a new run with --init-from."
            )
        if state and self.sampler:
            self.sampler.load_state_dict(state)


@dataclass(frozen=True, kw_only=True)
class Components:
    """Everything that a trainer is made of. `collection` is None in an offline run."""

    agent: Agent
    plan: Plan
    origin: Document  # The names of the preset, the model and the environment, where known.
    envs: Environments
    length: ScheduleLength
    counter: StepCounter
    collection: DataCollection | None
    dataset: DatasetCheckpoint
    learner: Learner
    overlap: Overlap | None
    gamma_tuner: GammaTuner | None
    directed: DirectedExploration | None
    selector: Selector
    metrics_logger: MetricsLogger
    diagnostics: Diagnostics

    @property
    def collector(self) -> Collector | None:
        return self.collection.collector if self.collection else None

    @property
    def tuners(self) -> dict[str, Tuner]:
        """The run's tuners, by their keys in a checkpoint."""
        tuners: dict[str, Tuner | None] = {"gamma": self.gamma_tuner, "explore": self.directed}
        return {name: tuner for name, tuner in tuners.items() if tuner}

    @property
    def step(self) -> int:
        return self.counter.step

    @property
    def kept_agent(self) -> Agent:
        """The best or the last agent, as the setting `keep` says."""
        return (self.plan.config.keep == "best" and self.selector.best) or self.agent

    @property
    def epsilon(self) -> float:
        return self.collection.explorer.epsilon if self.collection else 0.0

    @property
    def finished(self) -> bool:
        return self.step >= self.plan.steps or self.selector.solved

    @property
    def is_compiled(self) -> bool:
        """Whether no environment needs Python, so that the whole loop can run on one device."""
        return self.collector is None or self.collector.is_compiled

    def follow_agent(self) -> None:
        """Move to the agent's current device whatever can run there."""
        self.learner.follow_agent()
        if self.is_compiled:
            collecting = self.collection[:3] if self.collection else ()
            for part in *collecting, self.learner, self.counter:
                part.to(self.agent.device)
        for follower in filter(None, [self.directed, self.overlap]):
            follower.follow_agent()
