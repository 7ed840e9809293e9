"""Divides the states of a dataset into strata: groups of similar states that each have data."""

import math

import numpy as np

from rl_toolkit.datasets.episodes import EpisodeData
from rl_toolkit.program.ir import Array

_MOST_NUMBERS = 200  # Larger parts of an observation, such as images, count only by their value.
_MOST_STRATA, _LEAST_EXAMPLES = 600, 10
_VALUE_WEIGHT = 2


def state_features(episodes: EpisodeData) -> Array:
    """Return the small parts of each state's observation as numbers, shape (states, features)."""
    states = np.arange(len(episodes.episode_of_state))
    leaves = zip(episodes.frames, episodes.spaces.observations.parts, strict=True)
    small = [x for x in leaves if math.prod(x[1].shape) <= _MOST_NUMBERS]
    parts = (episodes.leaf_of(*x, states).reshape(len(states), -1) for x in small)
    return np.concatenate([np.zeros((len(states), 0)), *parts], 1)


def stratify(features: Array, value: Array, examples: Array) -> Array:
    """Return each state's stratum, as its leaf in a k-d tree over the features and the value.

    `examples` lists the states with usable decisions, and every stratum has several of them. If
    each state has enough, each is a stratum by itself.
    """
    points = np.column_stack([value, features])
    spread = points[examples].std(0)
    points = (points - points[examples].mean(0)) / np.where(spread > 0, spread, 1)
    points[:, 0] *= _VALUE_WEIGHT
    least = max(_LEAST_EXAMPLES, len(examples) // _MOST_STRATA)
    strata, pending, count = np.zeros(len(points), int), [(np.arange(len(points)), examples)], 0
    while pending:
        states, inside = pending.pop()
        if (split := _split(points[inside], least)) is None:
            strata[states], count = count, count + 1
            continue
        axis, threshold = split
        low_states, low = (points[x, axis] <= threshold for x in (states, inside))
        pending += [(states[low_states], inside[low]), (states[~low_states], inside[~low])]
    return strata


def _split(points: Array, least: int) -> tuple[int, float] | None:
    """Return the axis that varies most, and a threshold near its median that leaves two halves."""
    if len(points) < 2 * least:
        return None
    for axis in np.argsort(-points.std(0)):
        ordered = np.sort(points[:, axis])
        cuts = np.flatnonzero(np.diff(ordered) > 1e-6) + 1
        if (cuts := cuts[(cuts >= least) & (cuts <= len(points) - least)]).size:
            cut = cuts[np.abs(cuts - len(points) / 2).argmin()]
            return int(axis), float(ordered[cut - 1] + ordered[cut]) / 2
    return None
