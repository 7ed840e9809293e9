"""Tells the user about settings that they gave, but that have no effect on their run."""

import logging
from collections.abc import Iterable

from rl_toolkit.agents.agent import DQNAgent
from rl_toolkit.agents.base import indexer_of
from rl_toolkit.agents.encoders import image_shapes, is_large
from rl_toolkit.agents.recurrent import is_recurrent
from rl_toolkit.envs.types import AnyEnv
from rl_toolkit.envs.vectorize import game_envs_in
from rl_toolkit.recipes.config import TrainConfig

_EPSILON = "exploration_initial_eps exploration_final_eps exploration_hold exploration_waits"
_REPLAY = "buffer_size learning_starts gradient_steps"


def warn_of_unused_settings(
    chosen: Iterable[str],
    agent: DQNAgent,
    config: TrainConfig,
    env: AnyEnv | None,
    *,
    has_dataset: bool,
    has_rule: bool,
) -> None:
    """Log a notice for the `chosen` settings that do not apply, with the reason."""
    own, head, pqn = agent.config, agent.config.head, config.q_lambda is not None
    space = agent.spec.observations
    images = (
        image_shapes(space, own.image_layout) if space and agent.spec.network == "built-in" else []
    )
    demonstrations = has_dataset and not config.offline
    reasons = [
        (
            pqn,
            f"{_REPLAY} target_update_interval tau double",
            "PQN has no replay and no target network",
        ),
        (pqn and config.n_steps > 1, "n_steps", "PQN's Q(lambda) returns mix all lengths"),
        (not pqn, "n_epochs", "only PQN makes several passes over its data"),
        (
            config.offline,
            f"{_REPLAY} train_freq",
            "each step of an offline run is one update on the dataset",
        ),
        (
            config.offline,
            f"{_EPSILON} exploration_fraction cut_traces stacked_frames",
            "an offline run collects nothing",
        ),
        (not demonstrations, "pretrain_updates dataset_share", "the run has no demonstrations"),
        (
            has_rule,
            _EPSILON + " exploration_fraction" * (not demonstrations),
            "`exploration` replaces epsilon-greedy",
        ),
        (not config.prioritized, "priority_alpha priority_beta", "replay is not prioritized"),
        (not is_recurrent(agent.model), "sequence_length burn_in", "the agent is not recurrent"),
        (
            config.offline or env is None or not game_envs_in(env),
            "opponents",
            "the run is not self-play",
        ),
        (config.n_envs == 1, "vectorization", "the run makes no vector of environments"),
        (
            not config.eval_every,
            "eval_episodes eval_min_steps eval_paired",
            "evaluation is turned off",
        ),
        (head != "categorical", "n_atoms v_min v_max", "the head is not categorical"),
        (head not in ("quantile", "implicit"), "n_quantiles", "the head has no quantiles"),
        (head != "implicit", "n_cosines", "the head is not implicit"),
        (head != "scalar", "loss", "a distributional head has a loss of its own"),
        (head == "categorical" or own.loss == "mse", "huber_delta", "no Huber loss is used"),
        (
            not own.munchausen,
            "munchausen_alpha munchausen_temperature munchausen_clip",
            "Munchausen targets are off",
        ),
        (not own.noisy, "noisy_sigma", "the network has no noisy layers"),
        (not own.normalize_obs, "standardizer", "observations are not normalised"),
        (not images and own.conv_norm, "conv_norm", "the built-in network has no convolution"),
        (
            all(map(is_large, images)),
            "conv_filters conv_kernel",
            "the built-in network has no small image to convolve",
        ),
        (
            own.branching and len(indexer_of(agent).sizes) == 1,
            "branching",
            "an action has only one component",
        ),
    ]
    left = set(chosen)
    for applies, names, reason in reasons:
        if applies and (unused := [name for name in names.split() if name in left]):
            left -= set(unused)
            verb = "has" if len(unused) == 1 else "have"
            logging.getLogger("rl_toolkit").warning(
                "`%s` %s no effect, because %s.", "`, `".join(unused), verb, reason
            )
