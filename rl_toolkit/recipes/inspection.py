"""What the auto recipe finds out from the environment itself, beyond its spaces."""

from gymnasium.vector import VectorEnv

from rl_toolkit.envs.actions import is_team, own_observation_space
from rl_toolkit.envs.goals import goals_of
from rl_toolkit.envs.probing import completed_sets, pays_all_alike
from rl_toolkit.envs.sets import SetSettings, sequences_in
from rl_toolkit.envs.spaces import Spaces
from rl_toolkit.envs.types import AnyEnv
from rl_toolkit.envs.vectorize import first_of, game_envs_in
from rl_toolkit.errors import UnsupportedEnvError, logger
from rl_toolkit.recipes.resolve import Sources


def sets_for(env: AnyEnv, sets: SetSettings, sources: Sources) -> SetSettings:
    """Complete the settings of sets. The auto recipe takes each Sequence that the run can use."""
    chosen = sources.chosen
    is_decided = "set_obs" in chosen or sets.item_actions
    expects_columns = any(map(chosen.get, ("model", "features", "dataset")))
    cannot_pad = isinstance(first_of(env), VectorEnv) or game_envs_in(env) or is_team(env)
    if sources.uses_auto and not (is_decided or expects_columns or cannot_pad):
        sets = sets._replace(set_obs=sequences_in(own_observation_space(env)))
    return completed_sets(env, sets)


def shares_reward(env: AnyEnv, steps: int) -> bool:
    """Return whether a team's players all get the same reward, and say what follows from that."""
    alike = pays_all_alike(env, steps)
    if alike:
        logger.warning("In random play all players got the same reward, so `team_reward` is on.")
    else:
        logger.warning(
            "In random play the players got %s, so each learns from its own. If they cooperate, "
            "set `team_reward` (--team-reward).",
            "no reward" if alike is None else "different rewards",
        )
    return bool(alike)


def can_relabel(env: AnyEnv, spaces: Spaces, has_dataset: bool) -> bool:
    """Return whether `her` suits the environment. If it has goals but does not suit, say why."""
    if spaces.observations.goal_space is None:
        return False
    try:
        needs_info = bool(goals_of(env).info_types)
    except UnsupportedEnvError as error:
        logger.warning("%s The auto recipe leaves it off.", error)
        return False
    return not (needs_info and has_dataset)
