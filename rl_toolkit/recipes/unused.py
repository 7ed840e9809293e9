"""Tells the user about settings that they gave, but that have no effect on their run."""

from collections.abc import Iterable

from rl_toolkit.agents.agent import Agent
from rl_toolkit.agents.base import BaseActorCritic, codec_of
from rl_toolkit.agents.config import DQNConfig
from rl_toolkit.agents.encoders import image_shapes, is_large
from rl_toolkit.agents.recurrent import is_recurrent
from rl_toolkit.envs.codecs.discrete import ActionIndexer
from rl_toolkit.envs.sets import has_sequences
from rl_toolkit.envs.types import AnyEnv
from rl_toolkit.envs.vectorize import game_envs_in
from rl_toolkit.errors import logger
from rl_toolkit.optim import AdamW
from rl_toolkit.recipes.config import TrainConfig

_EPSILON = "exploration_initial_eps exploration_final_eps exploration_hold exploration_waits"
_REPLAY = "buffer_size learning_starts gradient_steps"
_MUNCHAUSEN = "munchausen_alpha munchausen_temperature munchausen_clip"
_ACTOR_CRITIC = (
    "policy_arch embedding_size n_critics pessimism policy_delay saturation_penalty max_entropy "
    "target_entropy"
)
_ONE_COMPONENT = (
    "an action has only one component. DiscretizeAction keeps them apart with `multidiscrete: true`"
)

Rule = tuple[object, str, str]  # A condition, the settings that it makes unused, and the reason.


def warn_of_unused_settings(
    chosen: Iterable[str],
    agent: Agent,
    config: TrainConfig,
    env: AnyEnv | None,
    *,
    has_dataset: bool,
    has_rule: bool,
) -> None:
    """Log a notice for the `chosen` settings that do not apply, with the reason."""
    demos, left = has_dataset and not config.offline, set(chosen)
    self_play = not config.offline and env is not None and game_envs_in(env)
    epsilon = _EPSILON if demos else f"{_EPSILON} exploration_fraction"
    by_state = epsilon.replace("exploration_hold", "")
    rules: list[Rule] = [
        *_training_rules(config),
        (not demos, "pretrain_updates dataset_share", "the run has no demonstrations"),
        (has_rule, epsilon, "`exploration` replaces epsilon-greedy"),
        (has_rule, "auto_explore", "`exploration` chooses all actions"),
        (config.explore, by_state, "`explore` chooses epsilon by the state"),
        (is_recurrent(agent.model), "auto_explore", "the agent is recurrent"),
        (self_play, "auto_gamma auto_explore", "returns in self-play do not measure progress"),
        (agent.config.gamma != DQNConfig.gamma, "auto_gamma", "`gamma` is set"),
        (not self_play, "opponents", "the run is not self-play"),
        *_agent_rules(agent),
    ]
    for applies, names, reason in rules:
        if applies and (unused := [name for name in names.split() if name in left]):
            left -= set(unused)
            verb = "has" if len(unused) == 1 else "have"
            logger.warning("`%s` %s no effect, because %s.", "`, `".join(unused), verb, reason)


def _training_rules(config: TrainConfig) -> list[Rule]:
    pqn, offline = config.q_lambda is not None, config.offline
    collecting = f"{_EPSILON} exploration_fraction cut_traces stacked_frames auto_gamma"
    return [
        (
            pqn,
            f"{_REPLAY} target_update_interval tau double",
            "PQN has no replay or target network",
        ),
        (pqn and config.n_steps > 1, "n_steps", "PQN's Q(lambda) returns mix all lengths"),
        (not pqn, "n_epochs", "only PQN makes several passes over its data"),
        (offline, f"{_REPLAY} train_freq", "each step of an offline run is one update"),
        (offline, f"{collecting} explore auto_explore overlap", "an offline run collects nothing"),
        (offline, "terminal_on_life_loss", "a dataset holds no count of lives"),
        (config.explore, "auto_explore", "`explore` is set"),
        (not config.her, "absorbing_failures", "`her` is off"),
        (not config.prioritized, "priority_alpha priority_beta", "replay is not prioritized"),
        (config.n_envs == 1, "vectorization", "the run makes no vector of environments"),
        (not config.eval_every, "eval_episodes eval_min_steps eval_paired", "evaluation is off"),
    ]


def _agent_rules(agent: Agent) -> list[Rule]:
    config, head, space = agent.config, agent.config.head, agent.spec.observations
    built_in = agent.spec.network == "built-in"
    images = image_shapes(space, config.image_layout) if space and built_in else []
    actions, is_dqn = codec_of(agent), not isinstance(agent, BaseActorCritic)
    one_component = isinstance(actions, ActionIndexer) and len(actions.sizes) == 1
    noise = "action_noise final_action_noise target_policy_noise target_noise_clip"
    return [
        (is_dqn, f"{_ACTOR_CRITIC} {noise}", "the actions are discrete"),
        (not is_dqn, "dueling branching", "an actor-critic has no output for each action"),
        (config.max_entropy, noise, "a stochastic policy makes its own noise"),
        (not config.max_entropy, "target_entropy", "the policy is deterministic"),
        (config.n_critics == 1, "pessimism", "there is only one critic"),
        (not is_recurrent(agent.model), "sequence_length burn_in", "the agent is not recurrent"),
        (head != "categorical", "n_atoms v_min v_max", "the head is not categorical"),
        (head not in ("quantile", "implicit"), "n_quantiles", "the head has no quantiles"),
        (head != "implicit", "n_cosines", "the head is not implicit"),
        (head != "scalar", "loss", "a distributional head has a loss of its own"),
        (head == "categorical" or config.loss == "mse", "huber_delta", "no Huber loss is used"),
        (not isinstance(agent.optimizer, AdamW), "weight_decay", "`optimizer` is not adamw"),
        (not agent.spec.team, "team_reward", "the environment is not a team"),
        (not (space and has_sequences(space)), "max_items", "no Sequence is taken as a set"),
        (not config.munchausen, _MUNCHAUSEN, "Munchausen targets are off"),
        (not config.noisy, "noisy_sigma", "the network has no noisy layers"),
        (not config.normalize_obs, "standardizer", "observations are not normalised"),
        (not config.normalize_returns, "return_normalizer", "returns are not normalised"),
        (not images and config.conv_norm, "conv_norm", "the built-in network has no convolution"),
        (not any(map(is_large, images)), "cnn random_shift", "no large image is convolved"),
        (all(map(is_large, images)), "conv_filters conv_kernel", "no small image is convolved"),
        (config.branching and one_component, "branching", _ONE_COMPONENT),
    ]
