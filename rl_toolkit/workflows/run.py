"""`run` and `train`, which train an agent in one call."""

import math
from collections.abc import Iterable
from contextlib import closing, nullcontext
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from rl_toolkit.agents.actor_critic.agent import ActorCriticAgent
from rl_toolkit.agents.agent import Agent
from rl_toolkit.agents.base import AgentSpec, LossFunction, sets_of
from rl_toolkit.agents.builder import bind_spaces, build_agent, completed, require_same_actions
from rl_toolkit.agents.config import ENCODER_SETTINGS, HEAD_SETTINGS, NETWORK_SETTINGS
from rl_toolkit.agents.dqn import DQNAgent
from rl_toolkit.agents.encoders import check_layouts
from rl_toolkit.agents.loading import SavedAgent
from rl_toolkit.agents.networks import Features
from rl_toolkit.datasets.dataset import Dataset, episodes_of
from rl_toolkit.envs import infos
from rl_toolkit.envs.factory import opened_env
from rl_toolkit.envs.inspection import sharing_statistics, warn_of_ignored_parts
from rl_toolkit.envs.types import AnyEnv, EnvLike
from rl_toolkit.errors import InputError, finite_or_none, logger, pluralize
from rl_toolkit.evaluation.evaluate import REPORT_SEEDS, Evaluation, derive_seeds, play
from rl_toolkit.evaluation.rollout import Rollouts
from rl_toolkit.progress import show_progress
from rl_toolkit.recipes.config import ACTOR_CRITICS, FUNCTIONS, TrainConfig, logged_info_keys
from rl_toolkit.recipes.recipe import Recipe, fitted, sources_of, training_spaces, with_implied
from rl_toolkit.recipes.resolve import deliberate, naming_what_was_given
from rl_toolkit.recipes.unused import warn_of_unused_settings
from rl_toolkit.replay.transforms import BonusFunction
from rl_toolkit.runs.folder import RunFolder, write_score
from rl_toolkit.settings import parse_number
from rl_toolkit.storage.archive import Document
from rl_toolkit.storage.atomic import PathLike
from rl_toolkit.training.builder import builder_for
from rl_toolkit.training.callbacks import Callback
from rl_toolkit.training.environments import Environments
from rl_toolkit.training.exploration import ExplorationRule
from rl_toolkit.training.schedules import Plan
from rl_toolkit.training.trainer import Trainer, save_now, tracked
from rl_toolkit.workflows.diagnose import (
    Finding,
    evidence_of,
    findings_in,
    log_findings,
    unscored_evidence,
    with_score,
)
from rl_toolkit.workflows.fqe.result import Estimate
from rl_toolkit.workflows.fqe.verdict import final_estimates
from rl_toolkit.workflows.request import Request, continuing_on_data, make_request

PAUSED_SCORING_SECONDS = 5.0
_RANDOM_EPISODES = 30
_VALUE_SETTINGS = ("v_min", "v_max", "normalize_returns", "return_normalizer", "branching")
_ARCHITECTURE = (
    *NETWORK_SETTINGS,
    *HEAD_SETTINGS,
    *ENCODER_SETTINGS,
    *_VALUE_SETTINGS,
    "recurrent",
    "max_entropy",
    "set_obs",
    "item_actions",
)


@dataclass(frozen=True)
class RunResult:
    """The result of `run`.

    Attributes:
        trainer: The trainer, which has the metrics in its `history`.
        agent: The best or the last agent, as the setting `keep` says.
        evaluation: That agent's results on episodes that played no part in training or choosing it.
        random: The results of random play on the first 30 of those episodes.
        findings: The problems that `diagnose` found.
        estimate: For a run without an environment, the agent's estimated discounted return.
        comparison: For such a run, its estimated total over an episode against the logged policy's.
    """

    trainer: Trainer
    agent: Agent
    evaluation: Evaluation | None
    random: Evaluation | None = None
    findings: list[Finding] = field(default_factory=list)
    estimate: Estimate | None = None
    comparison: Estimate | None = None


@dataclass(frozen=True, kw_only=True)
class Options:
    """The arguments of `run` that are not settings. An `interactive` run also logs notices."""

    out: PathLike | None = None
    resume: bool = False
    init_from: PathLike | None = None
    callbacks: Iterable[Callback] = ()
    episodes: int = 100
    eval_env: EnvLike | None = None
    progress: bool | None = False
    interactive: bool = False


def run(
    recipe: Recipe | EnvLike | Dataset,
    out: PathLike | None = None,
    *,
    resume: bool = False,
    init_from: PathLike | None = None,
    callbacks: Iterable[Callback] = (),
    episodes: int = 100,
    eval_env: EnvLike | None = None,
    features: Features | str | None = None,
    loss_fn: LossFunction | str | None = None,
    exploration: ExplorationRule | str | None = None,
    progress: bool | None = None,
    reward_bonus: BonusFunction | str | None = None,
    **settings: Any,
) -> RunResult:
    """Train an agent, score it on fresh episodes, and return a `RunResult`.

    `features`, `loss_fn`, `exploration` and `reward_bonus` may also be given as "module:name".

    Args:
        recipe: A `Recipe`, or an id, class, factory, environment, game or dataset to find one for.
        out: The folder for checkpoints, metrics and the trained agent.
        resume: Whether to continue the run in `out`.
        init_from: A saved agent whose weights the run starts from.
        callbacks: The `Callback`s to call during training.
        episodes: The number of episodes for the final score.
        eval_env: The environment to evaluate on, by default another one of the same kind.
        features: A function that builds a feature extractor, as in `DQNAgent.for_env`.
        loss_fn: A function `(agent, batch, target)` that replaces `td_loss`.
        exploration: A function `(q, legal, step, generator)` that replaces epsilon-greedy.
        progress: Whether to show progress. By default it is shown on a terminal or in a notebook.
        reward_bonus: A tensor function of a `Batch`, whose result is added to the rewards that the
            agent learns from.
        settings: Any settings by name. `model`, `optimizer` and `dataset` may also be objects.
    """
    if isinstance(recipe, Dataset) and eval_env is not None and "dataset" not in settings:
        # The agent is made for the environment's spaces, and its file names the environment.
        settings = {"offline": True, "dataset": recipe} | settings
        recipe, eval_env = eval_env, None
    functions = zip(FUNCTIONS, (features, loss_fn, exploration, reward_bonus), strict=True)
    settings |= {name: function for name, function in functions if function is not None}
    request = make_request(recipe, settings, Path(out) if resume and out is not None else None)
    options = Options(
        out=out,
        resume=resume,
        init_from=init_from,
        callbacks=callbacks,
        episodes=episodes,
        eval_env=eval_env,
        progress=progress,
        interactive=True,
    )
    result = perform(request, options)
    log_findings(result.trainer, result.findings)
    if result.comparison:
        logger.warning("%s", result.comparison.summary)
    return result


def perform(request: Request, options: Options) -> RunResult:
    episodes = parse_number("episodes", options.episodes, int, 1, 10**7)
    if options.out is not None:
        RunFolder(options.out).claim(options.resume)  # Before any simulator starts.
    saved = None if options.init_from is None else SavedAgent(options.init_from)
    if saved:
        architecture = {name: getattr(saved.config, name) for name in _ARCHITECTURE}
        recipe = with_implied(request.recipe, architecture)
        request = replace(request, recipe=recipe, continues=True)
    config, resumed = request.recipe.train_config, options.out if options.resume else None
    request = continuing_on_data(request, saved, resumed)
    with (
        naming_what_was_given(sources_of(request.recipe)),
        closing(Environments(request.env, options.eval_env, config, resumed)) as envs,
    ):
        request = replace(request, recipe=fitted(request.recipe, envs.training, request.episodes))
        recipe, agent = request.recipe, _make_agent(request, envs.training)
        if saved:
            _start_from(saved, agent)
        trainer = Trainer(
            agent,
            envs,  # type: ignore[arg-type]
            recipe.steps,
            recipe.seed,
            recipe.train_config,
            callbacks=options.callbacks,
            out=options.out,
            resume=options.resume,
            exploration=request.exploration,
            progress=options.progress,
            dataset=request.data,
            reward_bonus=request.reward_bonus,
        )
        with closing(trainer), tracked(trainer) as final_results:
            if options.interactive and not trainer.step:
                _warn_of_unused(request, agent, envs.training)
            if saved and not trainer.step:
                save_now(trainer)  # No recipe names those weights, so a resumed run needs them.
            trainer.run()
            seeds = derive_seeds(episodes, recipe.seed, REPORT_SEEDS)
            if request.data is None or envs.playable:
                result = _score(trainer, envs, seeds, options)
            else:
                result = _estimate(trainer, request.data)
            if trainer.finished:
                final_results["score" if result.evaluation else "estimate"] = score_of(result)
    if not trainer.finished:
        return result
    score = _score_document(result)
    if trainer.out:
        digest = {"data": request.episodes.digest} if request.episodes else {}
        score |= digest | {"episodes": episodes, "recipe": recipe.to_dict()}
        write_score(trainer.out, score)
    return replace(result, findings=findings_in(with_score(unscored_evidence(trainer), score)))


def _score_document(result: RunResult) -> Document:
    """Return the results that score.json keeps."""
    if result.evaluation is None:
        assert result.estimate and result.comparison
        found = {"estimate": result.estimate.mean, "estimate_ci": list(result.estimate.ci)}
        return dict(finite_or_none(found | {"comparison": asdict(result.comparison)}))
    keys = [infos.SUCCESS, *logged_info_keys(result.trainer.config)]
    return {
        "mean_return": result.evaluation.mean,
        "info": infos.means(result.evaluation.infos, keys),
        "returns": result.evaluation.returns.tolist(),
        "random_returns": result.random.returns.tolist() if result.random else [],
    }


def score_of(result: RunResult) -> float:
    """Return what sweeps and searches compare: the mean return, or else its FQE estimate."""
    found = result.evaluation or result.estimate
    assert found
    return found.mean


def dry_run(recipe: Recipe, warn: bool = True) -> float:
    """Raise whatever would keep every run of this recipe from starting. Return one run's bytes."""
    request = make_request(recipe, {})
    opened = nullcontext() if request.env is None else opened_env(request.env)
    with naming_what_was_given(sources_of(recipe)), opened as env:
        recipe = fitted(recipe, env, request.episodes)
        agent = _make_agent(replace(request, recipe=recipe), env)
        plan = Plan(recipe.steps, recipe.seed, recipe.train_config)
        needed = builder_for(agent, plan, request.episodes).dry_run(env)
        if warn:
            _warn_of_unused(request, agent, env)
    return needed


def _warn_of_unused(request: Request, agent: Agent, env: AnyEnv | None) -> None:
    sources, config = sources_of(request.recipe), request.recipe.train_config
    chosen = deliberate(sources.file) | deliberate(sources.given)
    uses = {"has_dataset": bool(request.data), "has_rule": bool(request.exploration)}
    warn_of_unused_settings(chosen, agent, config, env, **uses)


def _make_agent(request: Request, env: AnyEnv | None) -> Agent:
    recipe, custom = request.recipe, request.custom
    config = recipe.agent_config if env is None else completed(recipe.agent_config, env)
    spaces = training_spaces(env, request.episodes, sets_of(config))
    if env is not None:
        warn_of_ignored_parts(env, spaces.observations)
    if not request.continues:
        check_layouts(spaces.observations, config)
    origin = {"algo": recipe.algo, "model": recipe.model}
    origin |= {name: value for name in FUNCTIONS if (value := getattr(recipe, name))}
    spec = replace(request.data_spec or AgentSpec(), spaces=spaces)
    spec = replace(spec, network=custom.network, origin=origin)
    kind: type[Agent] = ActorCriticAgent if recipe.algo in ACTOR_CRITICS else DQNAgent
    return build_agent(kind, spec, config, custom, device=recipe.device, seed=recipe.seed)


def _start_from(saved: SavedAgent, agent: Agent) -> None:
    """Load a saved agent's weights and statistics, but not its optimizer or random state."""
    learned = ("model.", "encoder.", "units.")
    state = {k: v for k, v in agent.state_dict().items() if not k.startswith(learned)}
    state |= {k: v for k, v in saved.state.items() if k.startswith(learned)}
    try:
        if saved.spec.spaces:
            bind_spaces(agent, saved.spec.spaces)
        if saved.spec.spaces and not saved.spec.chooses_items:
            require_same_actions(agent, saved.spec.spaces.actions)
        agent.load_state_dict(state)
    except InputError as error:
        raise InputError(
            f"Cannot start from '{saved.file}': its spaces and network must be this run's. {error}"
        ) from error


def _estimate(trainer: Trainer, data: Dataset) -> RunResult:
    agent, holdout = trainer.agent, trainer.config.holdout
    found = final_estimates(agent, episodes_of(data), holdout, trainer.step, trainer.seed)
    return RunResult(trainer, agent, None, estimate=found[0], comparison=found[1])


def _score(trainer: Trainer, envs: Environments, seeds: list[int], options: Options) -> RunResult:
    config, env = trainer.config, envs.for_scoring()
    kept = trainer.best if config.keep == "best" else trainer.agent
    paused = config.time_budget and not trainer.finished

    def score(policy: Agent | None, seeds: list[int], verb: str) -> Evaluation:
        rollouts = Rollouts(
            seeds=seeds, max_steps=config.eval_max_steps, epsilon=config.eval_epsilon, like=kept
        )
        rollouts.seconds = PAUSED_SCORING_SECONDS if paused else math.inf
        progress = show_progress(lambda: rollouts.status(verb), options.progress)
        with sharing_statistics(envs.training, env), progress:
            return play(policy, env, rollouts)

    evaluation = score(kept, seeds, "scoring")
    if (played := len(evaluation.returns)) < len(seeds):
        logger.warning(
            "The run is paused and its environment is slow, so scoring stopped early, after %s.",
            pluralize(played, "episode"),
        )
    first = seeds[: min(played, _RANDOM_EPISODES)]
    random = score(None, first, "scoring random play") if options.interactive else None
    return RunResult(trainer, kept, evaluation, random)


def train(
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
) -> Trainer:
    """Train an agent to the end, log what `diagnose` finds, and return the `Trainer`.

    Args:
        agent: The agent to train in place.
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
    trainer = Trainer(
        agent,
        env,
        steps,
        seed,
        config,
        eval_env=eval_env,
        callbacks=callbacks,
        out=out,
        resume=resume,
        exploration=exploration,
        progress=progress,
        dataset=dataset,
        reward_bonus=reward_bonus,
    )
    trainer.run()
    if trainer.finished:
        log_findings(trainer, findings_in(evidence_of(trainer)))
    return trainer
