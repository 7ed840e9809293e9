"""The auto recipe: settings for an environment of which only the spaces are known.

They were found on the tuning half of `benchmarks/suite`.
"""

import logging
import math

from rl_toolkit.agents.config import NETWORK_SETTINGS, DQNConfig
from rl_toolkit.agents.encoders import image_shapes, is_large
from rl_toolkit.datasets.episodes import EpisodeData
from rl_toolkit.envs.actions import needs_branching, sizes_of
from rl_toolkit.envs.spaces import Space, Spaces
from rl_toolkit.recipes.builtin import preset_settings
from rl_toolkit.recipes.config import RunConfig, TrainConfig
from rl_toolkit.recipes.coverage import coverage_of
from rl_toolkit.storage.archive import Document

_ALWAYS: Document = {
    "normalize_obs": True,
    "standardizer": "unit_free",
    "normalize_returns": True,
    "layer_norm": True,
    "dueling": True,
    "loss": "mse",  # Huber's would take a rare, large cost for an outlier.
    "cut_traces": True,
    "exploration_hold": 64,
    "exploration_waits": True,
}
_WITH_REPLAY = {
    "vectors": {"learning_rate": 2e-3, "exploration_fraction": 0.15, "target_update_interval": 100},
    "small images": {
        "learning_rate": 1e-3,
        "n_steps": 8,
        "batch_size": 32,
        "target_update_interval": 100,
    },
    "large images": {
        "learning_rate": 2.5e-4,
        "n_steps": 4,
        "batch_size": 32,
        "train_freq": 4,
        "target_update_interval": 1000,
    },
}
_WITH_MEMORY = {
    "sequence_length": 32,
    "burn_in": 4,
    "batch_size": 16,
    "train_freq": 16,
    "target_update_interval": 400,
    "n_steps": 5,
}
_OFFLINE: Document = {
    "conservative": 0.03,
    "learning_rate": 1e-3,
    "target_update_interval": 50,
}
_MOST_CONSERVATIVE = 0.3
_NARROW = 0.04  # Logs that explore everywhere stay far below this `narrowness`.
_WITH_DEMONSTRATIONS: Document = {
    "conservative": 0.03,
    "exploration_initial_eps": 0.1,
    "exploration_waits": False,
}
_FOR_GAMES: Document = {
    "munchausen": True,  # It widens the gap between the one move that holds and those that lose.
    "learning_rate": 1.5e-3,
    "n_steps": 1,
    "batch_size": 64,
    "train_freq": 4,
    "target_update_interval": 500,
    "exploration_hold": 1,
    "exploration_waits": False,
    "exploration_fraction": 0.05,
    "exploration_final_eps": 0.1,
}
_ON_A_BOARD: Document = {
    "image_layout": "channels_last",  # As in all of PettingZoo's.
    "conv_filters": 64,
    "conv_kernel": 4,
    "conv_norm": False,
    "net_arch": [256],
}
_OFF_A_BOARD: Document = {"image_layout": "flat", "net_arch": [256, 128]}
_WITH_ROLLOUTS = {"learning_rate": 2e-3}
_OVER_PRESETS: dict[str, Document] = {
    # Weight noise alone does not find a distant goal.
    "rainbow": {"exploration_initial_eps": 1.0, "exploration_final_eps": 0.02},
}
_REPLAY_BYTES = 2e9
_MANY_ACTIONS = 100


def auto_settings(spaces: Spaces | None, chosen: Document, game: bool = False) -> Document:
    """What to put under the chosen settings. Unknown spaces are taken for small vectors."""
    preset = preset_settings(chosen["algo"])
    given = preset | chosen
    steps, settings = given.get("steps", RunConfig.steps), dict(_ALWAYS)
    network = _game_network(spaces.observations) if spaces and game else {}
    kind = _kind(spaces.observations, network | given) if spaces else "vectors"
    settings |= {"conv_norm": kind != "vectors"} | network
    if given.get("q_lambda") is None:
        settings |= _WITH_REPLAY[kind]
        settings["buffer_size"] = _capacity(spaces, steps)
        if game:
            settings |= _FOR_GAMES
        if given.get("recurrent", "none") != "none":
            settings |= _WITH_MEMORY
        if given.get("offline"):
            settings |= _OFFLINE
    else:
        settings |= _WITH_ROLLOUTS
    if spaces and needs_branching(spaces.actions):
        settings["branching"] = True
    settings = {name: value for name, value in settings.items() if name not in preset}
    settings |= _OVER_PRESETS.get(chosen["algo"], {})
    if given.get("offline"):
        settings["n_steps"] = 1  # Longer returns would be those of whoever made the log.
    settings |= _evaluations(steps, chosen) | ({"eval_episodes": 200} if game else {})
    settings["final_learning_rate"] = (settings | chosen)["learning_rate"] / 100
    left_out = _in_conflict(given)
    return {name: value for name, value in settings.items() if name not in left_out}


def offline_settings(log: EpisodeData, config: DQNConfig, chosen: Document) -> Document:
    """Those that follow from the data. Many more updates would fit its noise."""
    settings: Document = {"steps": min(max(round(len(log), -4), 20_000), 500_000)}
    if "conservative" not in chosen:
        # The penalty also holds the agent to the log's habits, so it is raised only where values
        # must be guessed, and as far as a wrong guess is carried on from step to step.
        horizon = 1 / max(1 - config.gamma * (1 - log.terminated.sum() / len(log)), 1e-9)
        need = min(coverage_of(log, config).narrowness / _NARROW, 1) * min(horizon / 50, 1)
        settings["conservative"] = round(
            max(_OFFLINE["conservative"], need * _MOST_CONSERVATIVE), 2
        )
    return settings


def demonstration_settings(given: Document) -> Document:
    """What to put over a recipe's own settings."""
    return _WITH_DEMONSTRATIONS if given.get("dataset") and not given.get("offline") else {}


def _evaluations(steps: int, chosen: Document) -> Document:
    """Few and long, since among many short ones the luckiest would be kept."""
    often = TrainConfig.eval_every
    usual = often if chosen.get("target_return") is not None else steps // 5
    every = chosen.get("eval_every", min(max(usual, often), 50_000))
    return {
        "eval_every": every,
        "eval_episodes": min(max(every // 800, 10), 25),
        "eval_min_steps": 0 if "eval_episodes" in chosen else min(every // 5, 5000),
        "eval_paired": True,
    }


def _in_conflict(given: Document) -> set[str]:
    names = set(NETWORK_SETTINGS if given.get("model") else ())
    if given.get("head", "scalar") != "scalar" or "huber_delta" in given:
        names.add("loss")
    return names


def _kind(observations: Space, given: Document) -> str:
    images = image_shapes(observations, given.get("image_layout", DQNConfig.image_layout))
    if not images:
        return "vectors"
    return "large images" if any(map(is_large, images)) else "small images"


def _game_network(observations: Space) -> Document:
    """Filters pay on a board that is larger than they are. A screen keeps its usual network."""
    boards = image_shapes(observations, "channels_last")
    if any(map(is_large, boards)):
        return {}
    fits = boards and all(min(shape[1:]) > _ON_A_BOARD["conv_kernel"] for shape in boards)
    return _ON_A_BOARD if fits else _OFF_A_BOARD


def _capacity(spaces: Spaces | None, steps: int) -> int:
    """Half of a long run, so that early play is forgotten, within a laptop's memory."""
    capacity = min(max(steps // 2, 100_000), 1_000_000)
    if spaces is None:
        return capacity
    leaves = (leaf for _, leaf in spaces.observations.leaves())
    size = sum(math.prod(leaf.shape) * leaf.storage.itemsize for leaf in leaves)
    return min(capacity, max(1000, int(_REPLAY_BYTES / (2 * size + 1)) // 1000 * 1000))


def suggest_branching(actions: Space, given: Document) -> None:
    """Within the limit, a mask may be one of combinations, so the choice is the user's."""
    sizes = sizes_of(actions)
    if "branching" in given or len(sizes) == 1 or needs_branching(actions):
        return
    if math.prod(sizes) >= _MANY_ACTIONS:
        logging.getLogger("rl_toolkit").warning(
            "There are %s combinations of actions. Unless a mask or a large part of the reward "
            "ties their components together, `branching` (--branching) learns faster, with %d "
            "values.",
            f"{math.prod(sizes):,}",
            sum(sizes),
        )
