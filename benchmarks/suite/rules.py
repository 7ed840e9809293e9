"""Rules such as run these tasks before anyone trains an agent, as functions of (obs, mask)."""

import numpy as np

from suite import HELD_OUT, TUNED


def _towards(obs, _):
    (row, column), (goal_row, goal_column) = divmod(obs[0], 5), divmod(obs[1], 5)
    if column != goal_column:
        return 2 + (goal_column > column)
    return int(goal_row > row)


def _night_and_day(obs, mask):
    wanted = 1 if obs["hour"][0] >= 12 else 2
    return wanted if mask[wanted] else 0


RULES = {
    "inventory": lambda obs, _: 7 * (obs.sum() < 50),
    "admission": lambda obs, _: int(obs["customer"] == 3),
    "pricing": lambda obs, _: 2,
    "deliveries": lambda obs, mask: mask.argmax(),
    "maintenance": lambda obs, _: 3 * (obs.max() >= 4000),
    "queues": lambda obs, _: obs.argmax(),
    "knapsack": lambda obs, mask: int(mask[1] and obs[3] >= 30_000),
    "battery": _night_and_day,
    "roads": _towards,
}
TASKS = {name: (TUNED | HELD_OUT)[name] for name in RULES}


def swinging(obs, _):
    """MountainCar: push the way that the car is going, for a return of about -119."""
    return 2 * int(obs[1] >= 0)


def balancing(obs, _):
    """CartPole: 500 in every episode."""
    return int(np.dot(obs, [0.1, 0.3, 3, 1]) > 0)
