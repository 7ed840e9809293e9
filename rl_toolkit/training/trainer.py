"""`Trainer` and `train`."""

import functools
import json
import math
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from gymnasium.vector import VectorEnv
from threadpoolctl import ThreadpoolController

from rl_toolkit.agents.agent import DQNAgent
from rl_toolkit.envs.inspection import blueprint_of
from rl_toolkit.envs.making import Blueprint, factory_of, open_env, vectorize
from rl_toolkit.envs.watching import UseDetector
from rl_toolkit.errors import DivergenceError, InputError, expect_instance
from rl_toolkit.optim import LinearSchedule
from rl_toolkit.replay.buffer import ReplayBuffer
from rl_toolkit.runs import metrics
from rl_toolkit.runs.config import TrainConfig, check_together
from rl_toolkit.settings import as_seed, number
from rl_toolkit.storage.atomic import PathLike
from rl_toolkit.training import interrupts
from rl_toolkit.training.callbacks import Callback, Episode
from rl_toolkit.training.checkpoints import Checkpointer
from rl_toolkit.training.collectors import collector_for
from rl_toolkit.training.exploration import Rule
from rl_toolkit.training.learners import ReplayLearner, RolloutLearner
from rl_toolkit.training.monitor import Monitor
from rl_toolkit.training.selection import Selector

_blas = functools.cache(ThreadpoolController)


class _Halted(Exception):  # noqa: N818
    """Abandons an evaluation. It is still due, so it is done when the run goes on."""


class Trainer:
    """Trains `agent` in place on an id, an environment, a factory or a vector environment.

    With `out`, it keeps a run folder there, which `resume` continues from.
    """

    def __init__(
        self,
        agent: DQNAgent,
        env: Any,
        steps: int = 100_000,
        seed: int = 0,
        config: TrainConfig | None = None,
        *,
        eval_env: Any = None,
        callbacks: Iterable[Callback] = (),
        out: PathLike | None = None,
        resume: bool = False,
        exploration: Rule | None = None,
    ) -> None:
        config = TrainConfig() if config is None else config
        self._callbacks = [callbacks] if isinstance(callbacks, Callback) else list(callbacks)
        _check_arguments(agent, config, self._callbacks, out, resume)
        self.agent, self.config = agent, config
        self.steps: int = number("steps", steps, int, 1)
        self.seed = as_seed(seed)
        self._owned = ExitStack()
        self._signals: list[int] = []
        self._deadline = math.inf
        try:
            self._assemble(env, eval_env, exploration, recorded=out is not None)
            self._checkpointer = None if out is None else Checkpointer(self, out, resume)
        except BaseException:
            self._owned.close()
            raise
        self._detector.arm()

    def _assemble(self, source: Any, eval_env: Any, rule: Rule | None, recorded: bool) -> None:
        agent, config, factory = self.agent, self.config, factory_of(source)
        if config.n_envs > 1 and factory:
            env = vectorize(factory, config.n_envs, config.vectorization)
        else:
            env = open_env(source)
        if factory:
            self._owned.callback(env.close)
        if config.n_envs not in (1, env.num_envs if isinstance(env, VectorEnv) else 1):
            raise InputError(
                f"`n_envs` is {config.n_envs}, so pass an id, a factory, or a vector environment "
                "of that size."
            )
        self._collector = collector_for(env, recorded, agent, config, self.seed, rule)
        agent.spec = replace(agent.spec, origin=_origin(agent, factory, env))
        kind = ReplayLearner if config.q_lambda is None else RolloutLearner
        self._learner = learner = kind(agent, self._collector.replay, config)
        learner.horizon = self._collector.explorer.horizon = self.steps
        self._selector = Selector(
            agent, env, factory if eval_env is None else eval_env, config, self.seed
        )
        if self._selector.env and self._selector.owns_env:
            self._owned.callback(self._selector.env.close)
        self._monitor = Monitor(config.log_every or max(1000, self.steps // 1000))
        self._detector = UseDetector(env)
        if (final := config.final_learning_rate) is not None:
            done = agent.optimizer._count.item()
            agent.optimizer.lr = LinearSchedule(
                agent.optimizer.lr, final, max(1, learner.updates_in(self.steps)), done
            )

    @property
    def step(self) -> int:
        """Steps taken, summed over the environments."""
        return int(self._collector.stepper.count)

    @property
    def finished(self) -> bool:
        """Whether all steps are taken, or `target_return` is reached."""
        return self.step >= self.steps or self._selector.solved

    @property
    def epsilon(self) -> float:
        return float(self._collector.explorer.epsilon(self.step))

    @property
    def target(self) -> DQNAgent | None:
        return self._learner.target

    @property
    def replay(self) -> ReplayBuffer | None:
        return self._collector.replay if self.target else None

    @property
    def best(self) -> DQNAgent:
        """A clone from the best evaluation, or the agent itself if there was none."""
        return self._selector.best or self.agent

    @property
    def history(self) -> list[dict[str, float]]:
        """The rows of metrics.csv."""
        return self._monitor.history

    @property
    def out(self) -> Path | None:
        return self._checkpointer.folder.path if self._checkpointer else None

    def log(self, name: str, value: float) -> None:
        """Add a metric of your own. The next row has the mean of its values."""
        self._monitor.add_own(name, value)

    def stop(self) -> None:
        """End this `run` at the present step. Another `run` goes on from there."""
        self._collector.halted = True

    def extend(self, steps: int) -> None:
        """Add steps to the run. Schedules keep the horizon that they started with."""
        self.steps += number("steps", steps, int, 1)

    def close(self) -> None:
        """Close the environments that the trainer made itself."""
        self._detector.disarm()
        with suppress(EOFError, ConnectionError):  # A signal may have ended their workers.
            self._owned.close()

    def __reduce__(self) -> Any:
        raise TypeError("A trainer cannot be copied. Clone its agent, or use `out` and `resume`.")

    def run(self, steps: int | None = None) -> None:
        """Advance that many steps, or to the end."""
        stop = self.steps
        if steps is not None:
            stop = min(stop, self.step + number("steps", steps, int, 0))
        self._collector.halted = False
        with ExitStack() as stack:
            stack.enter_context(_blas().limit(limits=self.agent.config.threads, user_api="blas"))
            if self._checkpointer:
                stack.enter_context(self._checkpointer.folder.locked())
                self._checkpointer.folder.check_unchanged()
            self._signals = stack.enter_context(interrupts.deferred(self.stop))
            stack.enter_context(self._hooked())
            self._advance_safely(stop)
        if self._signals:
            raise KeyboardInterrupt

    def _advance(self, stop: int) -> None:
        """The training loop."""
        collector, learner, stepper = self._collector, self._learner, self._collector.stepper
        learner.learn(stepper.count)  # What an error or an interrupt left undone.
        self._observe()
        while stepper.count < stop and not (collector.halted or self._selector.solved):
            pause = self._next_pause(stop)
            while stepper.count < pause and not collector.halted:
                collector.collect(pause if pause < learner.due else learner.due)
                learner.learn(stepper.count)
            self._observe()
            if time.monotonic() > self._deadline:
                self.stop()
            if self._checkpointer and stepper.count < stop and self._checkpointer.is_due(self.step):
                self._checkpointer.save(self)

    def _next_pause(self, stop: int) -> int:
        """The next step at which more than collecting and learning may be due."""
        steps = [stop, self._monitor.due, self._selector.due]
        if self._checkpointer:
            steps += [self._checkpointer.due, self.step + 100 * self._collector.stepper.lanes]
        if self.config.time_budget:
            steps.append(self.step + 10)
        return int(min(steps))

    def _advance_safely(self, stop: int) -> None:
        """Whatever ends the loop, save the run as it stood after its last whole step."""
        before = self.step, len(self.history)
        try:
            self._advance(stop)
        except (Exception, KeyboardInterrupt) as error:
            # A second Ctrl-C may come in the middle of a step, where nothing can be trusted.
            if self.step > before[0] and not (
                self._signals and isinstance(error, KeyboardInterrupt)
            ):
                self._save_after(error)
            if self._signals and isinstance(error, Exception):
                return  # The signal also reached the environment's workers, and ended them.
            if isinstance(error, DivergenceError):
                error.args = (
                    f"At step {self.step}: {error} The agent keeps its last good weights.",
                )
            raise
        if self._checkpointer and (before != (self.step, len(self.history)) or not self.step):
            self._checkpointer.save(self)
        elif self._checkpointer:
            self._checkpointer.repair(self)

    def _save_after(self, error: BaseException) -> None:
        try:
            if self._checkpointer:
                self._checkpointer.save(self)
        except OSError as second:
            error.add_note(f"The run could not be saved; its last checkpoint stands: {second}")

    def _observe(self) -> None:
        """Evaluate and log, if either is due."""
        step, selector, figures = self.step, self._selector, {}
        ending = step >= self.steps and (not self.history or self.history[-1]["step"] < step)
        if step >= selector.due or (ending and selector.best):
            try:
                evaluation = selector.evaluate(step, self._check_halt)
            except _Halted:
                return
            figures["eval_return"] = evaluation.mean
            self._notify("on_evaluation", evaluation)
        if figures or ending or step >= self._monitor.due:
            figures |= {
                "updates": self._learner.updates,
                "epsilon": self.epsilon,
                "learning_rate": self.agent.optimizer.lr,
            }
            self._monitor.warn_if_endless(int(self._collector.lengths.max()), ending)
            self._notify(
                "on_log", self._monitor.close_row(step, figures | self._learner.averages())
            )

    def _check_halt(self) -> None:
        if self._signals or time.monotonic() > self._deadline:
            self.stop()
            raise _Halted

    def _on_episode(self, episode: Episode) -> None:
        self._monitor.add_episode(episode)
        if self._callbacks:
            self._notify("on_episode_end", episode)

    def _notify(self, hook: str, *arguments: Any) -> None:
        for callback in self._callbacks:
            if not _overrides(callback, hook):
                continue
            self._detector.arm()
            try:
                getattr(callback, hook)(self, *arguments)
            finally:
                self._collector.disturbed |= self._detector.disarm()

    @contextmanager
    def _hooked(self) -> Iterator[None]:
        """Link the parts to the trainer for one `run` only, so that it is freed without a cycle."""
        self._collector.disturbed |= self._detector.disarm()
        self._deadline = time.monotonic() + (self.config.time_budget or math.inf)
        self._learner.follow_agent()
        if not self.finished:
            self._monitor.warn_if_decayed(self.agent.optimizer)
        self._collector.on_episode = self._on_episode
        if any(_overrides(callback, "on_update") for callback in self._callbacks):
            self._learner.on_update = functools.partial(self._notify, "on_update")
        self._monitor.start_clock()
        try:
            self._notify("on_start")
            yield
        finally:
            self._monitor.seconds()
            self._notify("on_end")
            self._collector.on_episode, self._learner.on_update = lambda episode: None, None
            self._detector.arm()


def _overrides(callback: Callback, hook: str) -> bool:
    return hook in vars(callback) or getattr(type(callback), hook) is not getattr(Callback, hook)


def _check_arguments(agent: Any, config: Any, callbacks: list[Any], out: Any, resume: bool) -> None:
    expect_instance("agent", agent, DQNAgent)
    expect_instance("config", config, TrainConfig)
    for callback in callbacks:
        expect_instance("callbacks", callback, Callback)
    check_together(agent.config, config)
    if out is None and (resume or config.tensorboard):
        raise InputError(
            f"`{'resume' if resume else 'tensorboard'}` needs a run folder: pass `out`."
        )
    if config.tensorboard:
        metrics.require_tensorboard()


def _origin(agent: DQNAgent, factory: Any, env: Any) -> dict[str, Any]:
    """The recipe's names for the environment, if plain data can give them."""
    own: dict[str, Any] = {
        name: agent.spec.origin[name] for name in ("algo", "model") if name in agent.spec.origin
    }
    blueprint = factory if isinstance(factory, Blueprint) else blueprint_of(env)
    try:
        return own | json.loads(json.dumps(vars(blueprint))) if blueprint else own
    except (TypeError, ValueError):
        return own


def train(
    agent: DQNAgent,
    env: Any,
    steps: int = 100_000,
    seed: int = 0,
    config: TrainConfig | None = None,
    **options: Any,
) -> Trainer:
    """Make a `Trainer`, which takes the same arguments, run it to the end and return it."""
    trainer = Trainer(agent, env, steps, seed, config, **options)
    trainer.run()
    return trainer
