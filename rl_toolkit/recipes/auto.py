"""The auto recipe: settings for a task of which only the spaces are known.

The values were found on the tuning half of `benchmarks/suite`. Outside games it has no Munchausen
targets, since they lower the Q-values of all but the best action, and users read those.
"""

import math
from typing import NamedTuple

from rl_toolkit.agents.config import DQNConfig
from rl_toolkit.agents.encoders import image_shapes, is_large
from rl_toolkit.envs.actions import is_continuous
from rl_toolkit.envs.codecs.discrete import needs_branching, sizes_of
from rl_toolkit.envs.sets import NO_SETS, SetSettings
from rl_toolkit.envs.spaces import MASK_KEY, Space, Spaces
from rl_toolkit.errors import logger
from rl_toolkit.recipes.config import RunConfig, TrainConfig
from rl_toolkit.storage.archive import Document

NORMALIZATION: Document = {
    "normalize_obs": True,
    "standardizer": "unit_free",
    "normalize_returns": True,
    "return_normalizer": "bounded",
    "layer_norm": True,
}
_ALWAYS: Document = {
    **NORMALIZATION,
    "dueling": True,
    "loss": "mse",  # The Huber loss would treat a rare, large cost as an outlier.
    "cut_traces": True,
    "exploration_hold": 64,
    "exploration_waits": True,
}
_WITH_REPLAY: dict[str, Document] = {
    "vectors": {"learning_rate": 2e-3, "exploration_fraction": 0.15},
    "small images": {"learning_rate": 1e-3, "n_steps": 8, "batch_size": 32},
    "large images": {"learning_rate": 2.5e-4, "n_steps": 8, "batch_size": 32, "train_freq": 4},
}
# These are from the Atari recipe. They do not suit the Nature CNN, which the user may choose.
COMPACT_CNN: Document = {
    "cnn": "compact",
    "random_shift": 1,
    "conv_norm": False,
    "optimizer": "adamw",
    "weight_decay": 0.1,
    "learning_rate": 7e-4,
}
_RECURRENT = {
    "sequence_length": 32,
    "burn_in": 4,
    "batch_size": 16,
    "train_freq": 16,
    "target_update_interval": 400,
    "n_steps": 5,
    "random_shift": 0,  # Each frame would get its own shift, which looks like movement.
}
_OFFLINE: Document = {"conservative": 0.03, "learning_rate": 1e-3, "target_update_interval": 50}
_MOST_CONSERVATIVE = 0.3
_NARROW = 0.04  # Datasets that explore everywhere stay far below this `narrowness`.
WITH_DEMONSTRATIONS: Document = {
    "conservative": 0.03,
    "exploration_initial_eps": 0.1,
    "exploration_waits": False,
}
_WITH_HER: Document = {
    "net_arch": [128, 128],
    "n_steps": 1,  # Later actions were chosen for another goal.
    "exploration_hold": 1,
    "exploration_waits": False,  # Relabelled goals teach even while no real one is reached.
}
# Two agents take turns, which cuts long returns, and a held action would undo their way.
_WITH_EXPLORE: Document = {"n_steps": 3, "exploration_hold": 1}
_HOW_TO_EXPLORE = (
    "explore",
    "exploration_initial_eps",
    "exploration_final_eps",
    "exploration_fraction",
)
_EXPLORING_SMALL_IMAGES: Document = {"conv_filters": 32, "learning_rate": 2e-3}
# With a longer horizon, overestimated actions that change nothing hide the way to a rare reward.
_SHORT_HORIZON: Document = {"gamma": 0.97, "auto_gamma": False}
_FOR_GAMES: Document = {
    "munchausen": True,  # It widens the gap between the one safe move and the losing ones.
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
_FOR_TEAMS: Document = {
    "net_arch": [128, 128],
    "prioritized": True,  # Rewards that need several players to act together are rare at first.
    "cut_traces": False,  # In most steps, some player explores.
    "exploration_hold": 1,
    "exploration_final_eps": 0.1,
}
# Slower learning averages out the other players' exploration, but a short run has no time for it.
_LONG_RUN = 100_000
_FOR_LONG_TEAM_RUNS = {"learning_rate": 5e-4, "train_freq": 4, "target_update_interval": 1000}
_ON_A_BOARD: Document = {
    "image_layout": "channels_last",  # All of PettingZoo's boards have this layout.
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
_FEW_NUMBERS = 12


class DatasetInfo(NamedTuple):
    """What the auto recipe needs to know of an offline run's data. See `narrowness_of`."""

    size: int
    termination_rate: float
    narrowness: float
    gamma: float = DQNConfig.gamma
    holdout: float = 0.0


class TaskInfo(NamedTuple):
    """What the auto recipe knows of a task. It `can_relabel` if it suits `her`."""

    spaces: Spaces
    is_game: bool
    dataset: DatasetInfo | None = None
    can_relabel: bool = False
    sets: SetSettings = NO_SETS
    shares_reward: bool = False


def auto_settings(task: TaskInfo | None, preset: Document, chosen: Document) -> Document:
    """Return settings that suit the chosen ones. An unknown task is taken to have small vectors."""
    given, game = preset | chosen, bool(task and task.is_game)
    team = task and task.spaces.actions.players
    offline, pqn = given.get("offline"), given.get("q_lambda") is not None
    from_data = _offline_settings(task.dataset, given) if task and task.dataset else {}
    steps = (from_data | given).get("steps", RunConfig.steps)
    network = _game_network(task.spaces.observations) if task and game else {}
    kind = observation_kind(task.spaces.observations, network | given) if task else "vectors"
    explores_images = given.get("explore") and not offline and kind == "small images"

    settings = _ALWAYS | {"conv_norm": kind != "vectors"} | network
    tables: list[tuple[object, Document]] = [  # A later row wins.
        (task and needs_branching(task.spaces.actions), {"branching": True}),
        (team, {"branching": True}),
        (task and task.shares_reward, {"team_reward": True}),
        (pqn, _WITH_ROLLOUTS),
        (
            not pqn,
            _WITH_REPLAY[kind] | {"buffer_size": replay_capacity(task and task.spaces, steps)},
        ),
        (not pqn, {"target_update_interval": 1000 if kind == "large images" else 100}),
        (uses_compact_cnn(task, given), COMPACT_CNN),
        (not pqn and game, _FOR_GAMES),
        (not pqn and team, _FOR_TEAMS),
        (not pqn and team and steps >= _LONG_RUN, _FOR_LONG_TEAM_RUNS),
        (not pqn and given.get("recurrent", "none") != "none", _RECURRENT),
        (offline, _OFFLINE | from_data),
        (not (pqn or game), horizon_settings(task, given)),
        (not (pqn or game) and kind != "large images", exploration_settings(task, chosen)),
        (given.get("explore") and not offline, _WITH_EXPLORE),
        (explores_images, _EXPLORING_SMALL_IMAGES),
        (explores_images and not given.get("auto_gamma"), _SHORT_HORIZON),
        (uses_her(task, given), hindsight_settings(task, given) | _WITH_HER),
        (not (pqn or game or _needs_standard_returns(given)), {"return_normalizer": "reward"}),
    ]
    for applies, table in tables:
        settings |= table if applies else {}

    # The preset keeps its own settings, except for those that follow.
    settings = {name: value for name, value in settings.items() if name not in preset}
    settings |= _OVER_PRESETS.get(chosen["algo"], {})
    if offline:
        settings["n_steps"] = 1  # Longer returns would be those of the behaviour policy.
    settings |= evaluation_settings(steps, chosen) | ({"eval_episodes": 200} if game else {})
    return settings | {"final_learning_rate": (settings | chosen)["learning_rate"] / 100}


def uses_compact_cnn(task: TaskInfo | None, given: Document) -> bool:
    """Return whether the task has large images, and the user has chosen no network for them."""
    if task is None or given.get("model") or given.get("cnn") == "nature":
        return False
    return observation_kind(task.spaces.observations, given) == "large images"


def horizon_settings(task: TaskInfo | None, given: Document) -> Document:
    if given.get("offline"):
        return {"gamma": task.dataset.gamma} if task and task.dataset else {}
    return {"auto_gamma": "gamma" not in given}


def exploration_settings(task: TaskInfo | None, given: Document) -> Document:
    """Choose `auto_explore`, and add Fourier features if the user has set `explore`."""
    ruled_out = given.keys() & _HOW_TO_EXPLORE or given.get("recurrent", "none") != "none"
    has_rewards = given.get("dataset") or given.get("offline") or uses_her(task, given)
    settings: Document = {"auto_explore": not (ruled_out or has_rewards)}
    if task and given.get("explore") and _has_few_numbers(task.spaces.observations):
        # Without them, a network treats the few states at the frontier like their neighbours.
        settings["fourier_features"] = 3
    return settings


def _has_few_numbers(observations: Space) -> bool:
    boxes = (x for path, x in observations.leaves() if x.kind == "box" and MASK_KEY not in path[:1])
    return 0 < sum(math.prod(x.shape) for x in boxes) <= _FEW_NUMBERS


def uses_her(task: TaskInfo | None, given: Document) -> bool:
    """Return what the user set `her` to, or else whether the task and the settings allow it."""
    ruled_out = given.get("offline") or given.get("q_lambda") is not None
    ruled_out = ruled_out or given.get("recurrent", "none") != "none"
    return bool(given.get("her", task and task.can_relabel and not ruled_out))


def hindsight_settings(task: TaskInfo | None, given: Document) -> Document:
    goal = task and task.spaces.observations.goal_space
    return {
        "her": True,
        "goal_difference": bool(goal and observation_kind(goal, given) == "vectors"),
    }


def _needs_standard_returns(given: Document) -> bool:
    """Return whether some setting is measured in standard deviations of the returns."""
    uses = "dataset", "offline", "conservative", "munchausen", "huber_delta"
    return any(map(given.get, uses)) or given.get("head", "scalar") != "scalar"


def holdout_for(steps: int, episodes: int) -> float:
    """Return the share to hold out of a dataset. Of a tiny one, no share could show anything."""
    return 0.2 if steps >= 1000 and episodes >= 8 else 0.0


def offline_steps(data: DatasetInfo) -> int:
    return min(max(round(data.size, -4), 20_000), 500_000)  # More would fit the noise.


def _offline_settings(data: DatasetInfo, given: Document) -> Document:
    # The CQL penalty also holds the agent to the behaviour policy. So it is raised only where
    # values must be guessed, and as far as a wrong guess is carried on from step to step.
    horizon = 1 / max(1 - given.get("gamma", data.gamma) * (1 - data.termination_rate), 1e-9)
    need = min(data.narrowness / _NARROW, 1) * min(horizon / 50, 1)
    return {
        "steps": offline_steps(data),
        "holdout": data.holdout,
        "conservative": round(max(_OFFLINE["conservative"], need * _MOST_CONSERVATIVE), 2),
    }


def evaluation_settings(steps: int, chosen: Document) -> Document:
    """Choose few, long evaluations. Among many short ones, the luckiest agent would be kept."""
    often = TrainConfig.eval_every
    usual = often if chosen.get("target_return") is not None else steps // 5
    every = chosen.get("eval_every", min(max(usual, often), 50_000))
    return {
        "eval_every": every,
        "eval_episodes": min(max(every // 800, 10), 25),
        "eval_min_steps": 0 if "eval_episodes" in chosen else min(every // 5, 5000),
        "eval_paired": True,
    }


def observation_kind(observations: Space, given: Document) -> str:
    images = image_shapes(observations, given.get("image_layout", DQNConfig.image_layout))
    if not images:
        return "vectors"
    return "large images" if any(map(is_large, images)) else "small images"


def _game_network(observations: Space) -> Document:
    """Choose a convolution for a board that is larger than its kernel, but not for a screen."""
    boards = image_shapes(observations, "channels_last")
    if any(map(is_large, boards)):
        return {}
    fits = boards and all(min(shape[1:]) > _ON_A_BOARD["conv_kernel"] for shape in boards)
    return _ON_A_BOARD if fits else _OFF_A_BOARD


def replay_capacity(spaces: Spaces | None, steps: int) -> int:
    """Size replay for half of a long run, to forget early play, within a laptop's memory."""
    capacity = min(max(steps // 2, 100_000), 1_000_000)
    if spaces is None:
        return capacity
    leaves = (leaf for _, leaf in spaces.observations.leaves())
    size = sum(math.prod(leaf.shape) * leaf.storage.itemsize for leaf in leaves)
    return min(capacity, max(1000, int(_REPLAY_BYTES / (2 * size + 1)) // 1000 * 1000))


def suggest_branching(actions: Space, given: Document) -> None:
    """Suggest `branching` for many actions. The user decides, since masks may rule it out."""
    sizes = (0,) if is_continuous(actions) else sizes_of(actions)
    if "branching" in given or actions.players or len(sizes) == 1 or needs_branching(actions):
        return
    if math.prod(sizes) >= _MANY_ACTIONS:
        logger.warning(
            "There are %s combinations of actions. Unless a mask or a large part of the reward "
            "ties their components together, `branching` (--branching) learns faster, with %d "
            "values.",
            f"{math.prod(sizes):,}",
            sum(sizes),
        )
