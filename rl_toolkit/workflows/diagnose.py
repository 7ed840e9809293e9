"""Diagnoses what can go wrong in a run without raising an error, with one function per finding."""

import math
import os
import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from rl_toolkit.agents.config import DQNConfig
from rl_toolkit.errors import InputError, format_number, logger, short_repr
from rl_toolkit.evaluation.evaluate import ReturnSample
from rl_toolkit.recipes.config import TrainConfig
from rl_toolkit.recipes.parsing import read_document
from rl_toolkit.recipes.recipe import Recipe, parse_settings
from rl_toolkit.runs import metrics
from rl_toolkit.runs.folder import METRICS_FILE, RECIPE_FILE, RunFolder, read_score
from rl_toolkit.runs.metrics import MetricsRow
from rl_toolkit.storage.archive import Document
from rl_toolkit.storage.atomic import PathLike
from rl_toolkit.training.gamma_tuner import GAMMA
from rl_toolkit.training.run_settings import REWARD_BONUS, passed_in_python
from rl_toolkit.training.trainer import Trainer

FEWEST_STEPS = 1000  # A shorter run is a trial of the setup, and is not expected to learn.
_LARGE, _SMALL = 100, 0.01


@dataclass(frozen=True)
class Finding:
    """A problem that `diagnose` found in a run.

    Attributes:
        name: A short identifier, such as "no_reward".
        message: A sentence that describes the problem.
        settings: The values of settings that are worth trying.
    """

    name: str
    message: str
    settings: Document

    def __str__(self) -> str:
        flags = (_flag(name, value) for name, value in self.settings.items())
        return f"{self.message} Try: {' '.join(flags)}"


def _flag(name: str, value: object) -> str:
    flag = "--" + name.replace("_", "-")
    return flag if value is True else f"{flag} {value}"


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """Everything that the findings are based on.

    Attributes:
        diagnostics: The statistics from `Diagnostics`, or {} for a run that kept none.
        score: The final agent's returns on fresh episodes.
        random_score: The returns of random play on such episodes.
    """

    agent: DQNConfig
    training: TrainConfig
    built_in_network: bool
    history: Sequence[MetricsRow]
    diagnostics: Document
    score: Sequence[float] = ()
    random_score: Sequence[float] = ()
    has_bonus: bool = False

    @property
    def steps(self) -> int:
        return int(self.history[-1]["step"]) if self.history else 0

    @property
    def gamma(self) -> float:
        """The latest discount. A run's recipe has only the first, which `auto_gamma` changes."""
        logged = self.column(GAMMA) if self.training.auto_gamma else []
        return logged[-1] if logged else self.agent.gamma

    @property
    def random(self) -> ReturnSample | None:
        returns = [*self.random_score, *self.diagnostics.get("first", ())]
        return ReturnSample.of(returns) if returns else None

    def column(self, name: str, start: float = 0, stop: float = 1) -> list[float]:
        """Return a metric's values between two fractions of the run's length."""
        rows = (x for x in self.history if start * self.steps < x["step"] <= stop * self.steps)
        return [row[name] for row in rows if name in row]


def _rounded(value: float, digits: int = 1) -> float:
    number = float(f"{value:.{digits}g}")
    return int(number) if number.is_integer() and abs(number) < 1e12 else number


def _steadier(run: Evidence) -> Document:
    return {"layer_norm": True} if run.built_in_network and not run.agent.layer_norm else {}


def _no_reward(run: Evidence) -> Finding | None:
    returns = run.column("episode_return") + run.column("eval_return")
    if not run.steps or any(run.diagnostics.get("rewards", ())) or any(returns) or any(run.score):
        return None
    if not (run.diagnostics or returns) or run.training.her:
        return None
    for_longer = {
        "exploration_initial_eps": 1,
        "exploration_fraction": max(0.5, run.training.exploration_fraction),
    }
    return Finding(
        "no_reward",
        f"No reward was ever seen in {run.steps:,} steps, so there was nothing to learn from. "
        "Explore for longer, or pay for progress towards the goal.",
        {"steps": 5 * run.steps} | ({"explore": True} if _could_explore(run) else for_longer),
    )


def _late_returns(run: Evidence, random: ReturnSample) -> list[ReturnSample]:
    """Return the returns of the late evaluations, and those of the last training episodes."""
    samples = []
    if means := run.column("eval_return", 0.5):
        size = len(means) * run.training.eval_episodes
        samples.append(ReturnSample(statistics.fmean(means), random.variance, size))
    if latest := run.diagnostics.get("latest"):
        samples.append(ReturnSample.of(latest[len(latest) // 2 :]))
    return samples


def _could_explore(run: Evidence) -> bool:
    training = run.training
    return training.q_lambda is None and not training.offline and run.agent.recurrent == "none"


def _no_better_than_random(run: Evidence) -> Finding | None:
    if not (random := run.random) or run.steps < FEWEST_STEPS:
        return None
    if _no_reward(run):
        return None
    chance = statistics.fmean(run.random_score) if run.random_score else random.mean
    samples = _late_returns(run, random)
    if len(run.score):
        score = ReturnSample.of(run.score)
        # A good score from few episodes proves little alone, so late returns like it may back it.
        backing = [x for x in samples if score.mean > chance and not x.beats(score)]
        samples = [score, *backing]
    elif _collapse(run):
        return None
    if not samples or any(x.beats(random) for x in samples):
        return None
    settings = {"steps": 5 * run.steps} | _steadier(run)
    if random.variance == 0 and _could_explore(run):
        settings["explore"] = True
    if run.diagnostics.get("unscaled_inputs", not run.agent.normalize_obs):
        settings["normalize_obs"] = True
    if not 1e-5 <= run.agent.learning_rate <= 1e-2:
        settings["learning_rate"] = 1e-3
    return Finding(
        "no_better_than_random",
        "The agent is no better than random play, beyond chance: it gets "
        f"{format_number(samples[0].mean)}, and random play {format_number(chance)}.",
        settings,
    )


def _collapse(run: Evidence) -> Finding | None:
    """Report if training and evaluation returns have both lost over half of their gain."""
    if not (early := run.column("episode_return")):
        return None
    start = run.random.mean if run.random else early[0]
    falls = []
    for name in "episode_return", "eval_return":
        tenths = [run.column(name, i / 10, (i + 1) / 10) for i in range(10)]
        means = [statistics.fmean(x) for x in tenths if x]
        late = run.column(name, 0.9 if name == "episode_return" else 0.8)
        if len(means) >= 3 and late:
            falls.append((max(means), statistics.fmean(late)))
    noise = math.sqrt(run.random.variance) if run.random else 0
    if not falls or not all(top - end > max((top - start) / 2, noise) for top, end in falls):
        return None
    if falls[-1][0] <= start + noise:
        return None
    rate, (top, end) = run.agent.learning_rate, falls[-1]
    slower = "final_learning_rate" if run.training.final_learning_rate is None else "learning_rate"
    return Finding(
        "collapse",
        f"The return collapsed late in the run, from {format_number(top)} to {format_number(end)}.",
        {slower: _rounded(rate / (3 if slower == "learning_rate" else 50))} | _steadier(run),
    )


def _outside_the_atoms(run: Evidence) -> Finding | None:
    agent = run.agent
    if agent.head != "categorical" or "returns" not in run.diagnostics:
        return None
    if agent.v_min is None or agent.v_max is None:
        return None
    (low, high), slack = run.diagnostics["returns"], (agent.v_max - agent.v_min) / 10
    if agent.v_min - slack <= low and high <= agent.v_max + slack:
        return None
    # A better agent may survive for the whole horizon.
    endless = run.diagnostics["mean_reward"] / max(1 - run.gamma, 1e-3)
    least, most = min(low, endless, 0), max(high, endless, 0)
    return Finding(
        "returns_outside_range",
        f"Discounted returns run from {format_number(low)} to {format_number(high)}, but the "
        f"categorical head holds only {format_number(agent.v_min)} to "
        f"{format_number(agent.v_max)}, so Q-values stick at its edge.",
        {"v_min": _rounded(1.2 * least, 2), "v_max": _rounded(1.2 * most, 2)},
    )


def _possible_returns(run: Evidence) -> tuple[float, float]:
    agent, diagnostics = run.agent, run.diagnostics
    gamma = max([run.gamma, *run.column(GAMMA)]) if run.training.auto_gamma else run.gamma
    horizon = 1 / (1 - gamma) if gamma < 1 else math.inf
    if gamma == 1 or (diagnostics.get("always_terminates") and run.training.q_lambda is None):
        # A better agent may have longer episodes.
        horizon = min(horizon, 3 * (diagnostics["longest"] or run.steps))
    low, high = (diagnostics["rewards"][i] + diagnostics["midway"][i] * horizon for i in (0, 1))
    if agent.munchausen:
        unit = (high - low) / 2 if agent.normalize_returns else 1
        low += agent.munchausen_alpha * agent.munchausen_clip * horizon * unit
        high += 3 * agent.munchausen_temperature * horizon * unit  # The bonus for entropy.
    # PQN may have collected and dropped a rare reward between two scans of its storage.
    seen = [x * run.training.reward_scale for x in run.column("episode_return")]
    if run.training.q_lambda is not None:
        return min([low, *seen]), max([high, *seen])
    return low, high


def _impossible_values(run: Evidence) -> Finding | None:
    rows = [row for row in run.history if "q" in row]
    if not (run.diagnostics and rows) or run.steps < FEWEST_STEPS:
        return None
    if run.agent.max_entropy or run.training.her or run.has_bonus:  # They learn from other rewards.
        return None
    low, high = _possible_returns(run)
    worst = max(rows, key=lambda row: max(row["q"] - high, low - row["q"]))
    q = worst["q"]
    untrained = 0 if run.agent.normalize_returns and high > low else 1  # The size of its values.
    slack = max((high - low) / 4, untrained)
    if low - slack <= q <= high + slack:
        return None
    rate = min(run.agent.learning_rate / 3, 1e-3) or 1e-3
    settings: Document = {"learning_rate": _rounded(rate)}
    if run.training.tau < 1:
        settings["tau"] = _rounded(run.training.tau / 4)
    elif run.training.q_lambda is None:
        settings["target_update_interval"] = max(4 * run.training.target_update_interval, 250)
    if run.agent.gamma == 1:
        settings["gamma"] = 0.99
    if run.agent.normalize_returns and run.agent.return_normalizer == "classic":
        settings["return_normalizer"] = "bounded"
    return Finding(
        "impossible_q_values",
        f"Q-values average {format_number(q)} at step {int(worst['step']):,}, but the rewards seen "
        f"allow returns only from {format_number(low)} to {format_number(high)}.",
        settings | _steadier(run),
    )


def _always_clipped(run: Evidence) -> Finding | None:
    limit, norms = run.agent.max_grad_norm, sorted(run.column("grad_norm", 0.5))
    # Clipping hardly affects Adam. Healthy runs exceed the limit threefold, and with a loss that
    # is squared or summed over quantiles, up to 40-fold.
    steep = run.agent.loss == "mse" or run.agent.head in ("quantile", "implicit")
    if not (limit and norms) or norms[len(norms) // 10] < (100 if steep else 10) * limit:
        return None
    typical = statistics.median(norms)
    return Finding(
        "gradients_clipped",
        f"Gradients are nearly always clipped: their norm is about {format_number(typical)}, and "
        f"the limit is {format_number(limit)}. Large errors then count no more than small ones.",
        {"max_grad_norm": _rounded(min(3 * typical, 1e12))},
    )


def _extreme_inputs(run: Evidence) -> Finding | None:
    size = run.diagnostics.get("input_size")
    if not size or _SMALL <= size <= _LARGE:
        return None
    return Finding(
        "extreme_inputs",
        f"The largest input is {format_number(size)}, and a network learns best from sizes near 1.",
        {"normalize_obs": True},
    )


def _extreme_rewards(run: Evidence) -> Finding | None:
    size = run.diagnostics.get("reward_size")
    largest = max(map(abs, run.diagnostics.get("rewards", [0])))
    if run.agent.normalize_returns or not size or (largest >= _SMALL and size <= _LARGE):
        return None
    return Finding(
        "extreme_rewards",
        f"Rewards have a size of about {format_number(size)}, and a network learns best from "
        "sizes near 1.",
        {"reward_scale": _rounded(min(run.training.reward_scale / size, 1e12))},
    )


# Causes come before what follows from them.
_RULES: tuple[Callable[[Evidence], Finding | None], ...] = (
    _no_reward,
    _extreme_inputs,
    _extreme_rewards,
    _outside_the_atoms,
    _always_clipped,
    _impossible_values,
    _collapse,
    _no_better_than_random,
)


def findings_in(run: Evidence) -> list[Finding]:
    return [finding for rule in _RULES if (finding := rule(run))]


def diagnose(run: Trainer | PathLike) -> list[Finding]:
    """Return the problems of `run`, a trainer or a run folder, as a list of `Finding`s.

    A healthy run has none. This plays no episode, and runs no code that the folder names.
    """
    if isinstance(run, Trainer):
        return findings_in(evidence_of(run))
    if not isinstance(run, str | os.PathLike):
        raise InputError(f"Expected a run folder or a trainer, not {short_repr(run)}.")
    folder = Path(run)
    if not (folder / METRICS_FILE).is_file():
        raise InputError(f"'{folder}' is not a run's folder: it has no {METRICS_FILE}.")
    recipe = Recipe(**parse_settings(read_document(folder / RECIPE_FILE)))
    evidence = Evidence(
        agent=recipe.agent_config,
        training=recipe.train_config,
        built_in_network=not (recipe.model or "the model" in passed_in_python(folder)),
        has_bonus=bool(recipe.reward_bonus) or REWARD_BONUS in passed_in_python(folder),
        history=metrics.read_csv(folder / METRICS_FILE),
        diagnostics=(RunFolder(folder).peek() or {}).get("vitals", {}),
    )
    return findings_in(with_score(evidence, read_score(folder)))


def unscored_evidence(trainer: Trainer) -> Evidence:
    components = trainer._components  # noqa: SLF001
    return Evidence(
        agent=trainer.agent.config,
        training=trainer.config,
        built_in_network=trainer.agent.spec.network != "model",
        has_bonus=components.learner.bonus is not None,
        history=trainer.history,
        diagnostics=components.diagnostics.state_dict(),
    )


def evidence_of(trainer: Trainer) -> Evidence:
    return with_score(unscored_evidence(trainer), read_score(trainer.out) if trainer.out else None)


def log_findings(trainer: Trainer, findings: Iterable[Finding]) -> None:
    """Log the findings as warnings, unless the run was too short to be expected to learn."""
    if trainer.step < FEWEST_STEPS or all(row["updates"] < 100 for row in trainer.history):
        return
    for finding in findings:
        settings = ", ".join(f"{name}={value!r}" for name, value in finding.settings.items())
        logger.warning("%s Try: %s", finding.message, settings)


def with_score(evidence: Evidence, score: Document | None) -> Evidence:
    score = score or {}
    returns, random = score.get("returns", ()), score.get("random_returns", ())
    return replace(evidence, score=returns, random_score=random)
