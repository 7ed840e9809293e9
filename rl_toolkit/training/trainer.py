"""`Trainer`, the public class that trains an agent."""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

from threadpoolctl import ThreadpoolController

from rl_toolkit.agents.agent import Agent
from rl_toolkit.datasets.dataset import Dataset, episodes_of
from rl_toolkit.envs.types import EnvLike
from rl_toolkit.errors import InputError, expect_instance, short_repr
from rl_toolkit.optim.serialization import constant_rate, schedule_of
from rl_toolkit.progress import check_progress, show_progress
from rl_toolkit.recipes.config import TrainConfig, check_together
from rl_toolkit.recipes.resolve import deliberate
from rl_toolkit.recipes.unused import warn_of_unused_settings
from rl_toolkit.replay.buffer import ReplayBuffer
from rl_toolkit.replay.transforms import BonusFunction
from rl_toolkit.runs import metrics
from rl_toolkit.runs.folder import RunFolder
from rl_toolkit.runs.tracking import Tracking
from rl_toolkit.settings import as_seed, changed_settings, parse_number
from rl_toolkit.storage.atomic import PathLike
from rl_toolkit.training.builder import builder_for
from rl_toolkit.training.callbacks import Callback, overrides
from rl_toolkit.training.checkpointer import Checkpointer
from rl_toolkit.training.environments import Environments
from rl_toolkit.training.exploration import ExplorationRule
from rl_toolkit.training.replay_view import TrainerReplay
from rl_toolkit.training.schedules import Plan
from rl_toolkit.training.session import TrainingSession
from rl_toolkit.training.tracked import TrackedRun

_blas = functools.cache(ThreadpoolController)
_CHANGEABLE = ("time_budget", "keep", "tensorboard")


class Trainer:
    """Trains an agent in place. Call `run` to train to the end, or for some steps at a time.

    Args:
        agent: The agent to train.
        env: An id, environment, vector environment, game or factory, or a `Dataset` for offline RL.
        steps: The total number of environment steps, or of updates in offline RL.
        seed: The seed of the environment, exploration and replay.
        config: The settings of training, as a `TrainConfig`.
        eval_env: The environment to evaluate on, by default another one of the same kind.
        callbacks: The `Callback`s to call during training.
        out: The folder for checkpoints, metrics and the trained agent.
        resume: Whether to continue the run in `out`.
        exploration: A function `(q, legal, step, generator)` that replaces epsilon-greedy.
        progress: Whether to show progress. By default it is shown on a terminal or in a notebook.
        dataset: Demonstrations to learn from as well, as a `Dataset` or its file.
        reward_bonus: A tensor function of a `Batch`, whose result is added to the rewards that the
            agent learns from.
    """

    def __init__(
        self,
        agent: Agent,
        env: EnvLike | Dataset,
        steps: int = 100_000,
        seed: int = 0,
        config: TrainConfig | None = None,
        *,
        eval_env: EnvLike | None = None,
        callbacks: Iterable[Callback] = (),
        out: PathLike | None = None,
        resume: bool = False,
        exploration: ExplorationRule | None = None,
        progress: bool | None = None,
        dataset: Dataset | PathLike | None = None,
        reward_bonus: BonusFunction | None = None,
    ) -> None:
        check_progress(progress)
        config = TrainConfig() if config is None else config
        self._callbacks: list[Callback] = (
            [callbacks] if isinstance(callbacks, Callback) else list(callbacks)
        )
        for callback in self._callbacks:
            expect_instance("callbacks", callback, Callback)
        expect_instance("agent", agent, Agent)
        if not (reward_bonus is None or callable(reward_bonus)):
            raise InputError(
                f"`reward_bonus` must be a function of a batch, not {short_repr(reward_bonus)}."
            )
        _check_config(config, agent, has_folder=out is not None)
        source = None if isinstance(env, Dataset) else env
        if isinstance(env, Dataset):
            if dataset is not None:
                raise InputError("The dataset is given twice: first, and as `dataset`.")
            dataset, config = env, replace(config, offline=True)
        self._dataset = dataset if isinstance(dataset, Dataset | None) else Dataset.load(dataset)
        if resume and out is None:
            raise InputError("`resume` needs a run folder: pass `out`.")
        plan = Plan(parse_number("steps", steps, int, 1), as_seed(seed), config)
        episodes = episodes_of(self._dataset) if self._dataset else None
        builder = builder_for(agent, plan, episodes, reward_bonus)
        folder = None if out is None else RunFolder(out)
        if folder:
            folder.claim(resume)
        path = folder.path if folder else None
        tracking = Tracking(config.track, path) if config.track else None

        # `rl.run` opens the environments itself, to see their spaces, and gives its own notices.
        opened = env if isinstance(env, Environments) else None
        envs = opened or Environments(source, eval_env, config, out if resume else None)
        with ExitStack() as on_failure, _restored_on_failure(agent):
            on_failure.callback(envs.close)
            self._components = components = builder.build(envs, exploration, bool(folder))
            self._checkpointer = Checkpointer(folder, components) if folder else None
            if self._checkpointer:
                self._checkpointer.open(resume)
            on_failure.pop_all()
        if not (opened or components.step):
            uses = {"has_dataset": dataset is not None, "has_rule": bool(exploration)}
            warn_of_unused_settings(deliberate(vars(config)), agent, config, envs.training, **uses)
        self._replay: ReplayBuffer | None = None
        if components.learner.target and (collection := components.collection):
            spaces, sampler = collection.collector.spaces, components.learner.sampler
            self._replay = TrainerReplay(agent, spaces, sampler, collection.user_writer, config)
        self._tracked = tracking and TrackedRun(tracking, components, path)
        self._callbacks += [self._tracked] if self._tracked else []
        self._progress, self._closed = progress, False
        self._session: TrainingSession | None = None
        if components.collector:
            components.collector.release_env()

    @property
    def agent(self) -> Agent:
        """The agent that is being trained."""
        return self._components.agent

    @agent.setter
    def agent(self, agent: Agent) -> None:
        if agent is not self.agent:
            _refuse("agent", "To load other weights, use `trainer.agent.load_state_dict`.")

    @property
    def seed(self) -> int:
        """The seed of the environment, exploration and replay."""
        return self._components.plan.seed

    @seed.setter
    def seed(self, seed: int) -> None:
        if seed != self.seed:
            _refuse("seed", "Make a new trainer.")

    @property
    def config(self) -> TrainConfig:
        """The `TrainConfig`. A replacement may differ in `time_budget`, `keep` or `tensorboard`."""
        return self._components.plan.config

    @config.setter
    def config(self, config: TrainConfig) -> None:
        _check_config(config, self.agent, has_folder=self._checkpointer is not None)
        if fixed := [x for x in changed_settings(self.config, config) if x not in _CHANGEABLE]:
            _refuse("`, `".join(fixed), "Make a new trainer, with the same agent if you like.")
        self._components.plan.config = config

    @property
    def steps(self) -> int:
        """The step at which the run is finished."""
        return self._components.plan.steps

    @steps.setter
    def steps(self, steps: int) -> None:
        self._components.plan.steps = parse_number("steps", steps, int, 0)

    @property
    def env(self) -> Any:
        """The training environment, or the dataset in an offline run that has no environment."""
        env = self._components.envs.training
        return self._dataset if env is None else env

    @property
    def step(self) -> int:
        """The number of steps taken so far, summed over the sub-environments."""
        return self._components.step

    @property
    def finished(self) -> bool:
        """Whether all steps are taken, or `target_return` is reached."""
        return self._components.finished

    @property
    def epsilon(self) -> float:
        """The current probability of a random action."""
        return self._components.epsilon

    @property
    def target(self) -> Agent | None:
        """The target network, which is a clone of the agent, or None with PQN."""
        return self._components.learner.target

    @property
    def replay(self) -> ReplayBuffer | None:
        """The replay buffer, to sample from or add to. It is None with PQN and in offline RL."""
        return self._replay

    @property
    def best(self) -> Agent:
        """A clone of the agent from its best evaluation, or the agent itself before any."""
        return self._components.selector.best or self.agent

    @property
    def history(self) -> list[dict[str, float]]:
        """The rows of metrics so far, as in metrics.csv."""
        return self._components.metrics_logger.history

    @property
    def out(self) -> Path | None:
        """The run folder, if there is one."""
        return self._checkpointer.folder.path if self._checkpointer else None

    def log(self, name: str, value: float) -> None:
        """Record a `value` of your own metric `name`. The next row of metrics gets the mean."""
        self._components.metrics_logger.add_custom(name, value)

    def stop(self) -> None:
        """End the current call of `run` at this step. Another call continues from here."""
        if self._session:
            self._session.halt()

    def extend(self, steps: int) -> None:
        """Add `steps` more steps to the run. Schedules keep the length that they started with."""
        self._components.plan.steps += parse_number("steps", steps, int, 1)

    def close(self) -> None:
        """Close the environments that the trainer created, and stop watching yours."""
        self._closed = True
        if self._components.collector:
            self._components.collector.reclaim_env()
        self._components.envs.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError("A trainer cannot be copied. Clone its agent, or use `out` and `resume`.")

    def run(self, steps: int | None = None) -> None:
        """Train for `steps` more steps, or by default to the end of the run."""
        stop, collector = self.steps, self._components.collector
        if steps is not None:
            stop = min(stop, self.step + parse_number("steps", steps, int, 0))
        with ExitStack() as stack:
            stack.enter_context(tracked(self))
            stack.enter_context(_blas().limit(limits=self.agent.config.threads, user_api="blas"))
            if self._checkpointer:
                stack.enter_context(self._checkpointer.folder.locked())
                self._checkpointer.folder.check_unchanged()
            if collector:
                collector.reclaim_env()
                # After `close`, nothing has watched what became of the user's environment.
                collector.needs_reset |= self._closed and self._components.envs.borrowed
            self._closed = False
            session = TrainingSession(self._components, self._checkpointer, self._hooks)
            self._session = session
            if not self.finished:
                stack.enter_context(show_progress(session.status, self._progress))
            try:
                session.run(stop)
            finally:
                self._session = None  # It refers to the trainer, which should be freed at once.
                if collector and not self._closed:
                    collector.release_env()

    def _hooks(self, name: str) -> list[Callable[..., None]]:
        methods = (getattr(x, name) for x in self._callbacks if overrides(x, name))
        return [functools.partial(method, self) for method in methods]


def _refuse(name: str, advice: str) -> NoReturn:
    raise InputError(f"`{name}` cannot change once a trainer is made. {advice}")


@contextmanager
def _restored_on_failure(agent: Agent) -> Iterator[None]:
    """Restore the agent's spec, encoder and learning rate if the trainer cannot be built."""
    spec, encoder, optimizer = agent.spec, agent.encoder, agent.optimizer
    rate, schedule = constant_rate(optimizer), schedule_of(optimizer)
    try:
        yield
    except BaseException:
        agent.spec, agent.encoder, optimizer.lr = spec, encoder, rate
        if schedule:
            optimizer.lr = schedule
        raise


def _check_config(config: TrainConfig, agent: Agent, has_folder: bool) -> None:
    expect_instance("config", config, TrainConfig)
    check_together(agent.config, config)
    if config.tensorboard:
        if not has_folder:
            raise InputError("`tensorboard` needs a run folder: pass `out`.")
        metrics.require_tensorboard()


def tracked(trainer: Trainer) -> AbstractContextManager[metrics.MetricsRow]:
    """Keep any tracker's run open during the block. Final results go into the dict it yields."""
    run = trainer._tracked  # noqa: SLF001
    return run.span() if run else nullcontext({})


def source_of(trainer: Trainer) -> EnvLike | Dataset:
    """Return the factory of the trainer's environment, or else the user's instance or dataset."""
    return trainer._components.envs.factory or trainer.env  # noqa: SLF001


def save_now(trainer: Trainer) -> None:
    """Write a checkpoint, if there is a folder, without running."""
    if checkpointer := trainer._checkpointer:  # noqa: SLF001
        with checkpointer.folder.locked():
            checkpointer.save()
