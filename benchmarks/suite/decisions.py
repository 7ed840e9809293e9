"""Business decisions that are logged as tables, with much noise beside what a policy can gain.

A state is a tuple of cells under `columns`, and an action is an index into `choices`. `rule` is
today's practice.
"""

import itertools
import math

import numpy as np
from gymnasium import spaces

from suite.model import Model, poisson
from suite.scoring import Solved


def chance(x):
    return 1 / (1 + math.exp(-x))


class Tabled(Model):
    observation_space = spaces.Discrete(1)  # Policies read rows, and not observations.

    def __init__(self):
        self.action_space = spaces.Discrete(len(self.choices))
        super().__init__()

    def observe(self, state):
        return dict(zip(self.columns, state, strict=True))

    def table(self, rows, epsilon, seed):
        """Whole episodes of the rule, with a random action at a rate of `epsilon`."""
        random, log = np.random.default_rng(seed), []
        row, _ = self.reset(seed=seed)
        for episode in itertools.takewhile(lambda _: len(log) < rows, itertools.count()):
            over = cut = False
            while not (over or cut):
                explores = random.random() < epsilon
                choice = self.choices.index(self.rule(row, None))
                action = random.integers(len(self.choices)) if explores else choice
                step, (following, reward, over, cut, _) = self.time, self.step(action)
                outcome = {"choice": self.choices[action], "reward": reward, "over": over}
                log.append(row | outcome | {"id": episode, "step": step})
                row = following
            row, _ = self.reset()
        return {name: [x[name] for x in log] for name in log[0]}


class Retention(Tabled):
    """A discount costs margin and raises a subscriber's mood. Unhappy ones leave."""

    horizon, columns, choices = 12, ("month", "plan", "mood"), ("none", "call", "discount")

    def starts(self):
        return list(itertools.product([0], ("basic", "plus", "family"), range(1, 6)))

    def outcomes(self, state, action):
        month, plan, mood = state
        fee = {"basic": 12, "plus": 30, "family": 55}[plan]
        margin, rises = fee * (1, 1, 0.7)[action] - (0, 6, 0)[action], (0.05, 0.45, 0.7)[action]
        leaves = chance(0.3 - 1.1 * mood)
        yield leaves, None, margin
        for p, change in (rises, 1), (0.6 * (1 - rises), 0), (0.4 * (1 - rises), -1):
            yield (
                (1 - leaves) * p,
                (min(month + 1, 11), plan, min(max(mood + change, 0), 5)),
                margin,
            )

    def rule(self, row, _):
        return "discount" if row["mood"] <= 1 else "none"


class Markdown(Tabled):
    """Sell a season's stock in ten weeks, at one of four prices."""

    horizon, columns, choices = 10, ("weeks_left", "stock", "trend"), (20, 35, 50, 80)

    def starts(self):
        return list(itertools.product([10], (8, 14, 20), ("cold", "hot")))

    def outcomes(self, state, action):
        (weeks, stock, trend), price = state, self.choices[action]
        mean = (7 if trend == "hot" else 4) * math.exp(-price / 35)
        for demand, p in poisson(mean, 8):
            left = max(stock - demand, 0)
            following = (weeks - 1, left, trend) if left and weeks > 1 else None
            yield p, following, price * (stock - left)

    def rule(self, row, _):
        return 35 if row["weeks_left"] > 4 else 20


class Fishery(Tabled):
    """Set a yearly quota. A small stock grows back slowly."""

    horizon, columns, choices = 30, ("tonnes", "price"), (0, 1, 2, 3, 4)

    def starts(self):
        return list(itertools.product((4000, 8000, 12_000), (1.5, 2.5)))

    def outcomes(self, state, action):
        stock, price = state[0] // 1000, state[1]
        caught = min(action, stock - 1)
        left = stock - caught
        for (born, p), (following, q) in itertools.product(
            poisson(0.45 * left * (1 - left / 21), 6), ((price, 0.7), (4 - price, 0.3))
        ):
            yield p * q, (1000 * min(left + born, 20), following), caught * price - 0.4 * action

    def rule(self, row, _):
        return 3 if row["tonnes"] > 5000 else 1


class Tutoring(Tabled):
    """Choose exercises for a pupil, who learns most from those near their level, but tires."""

    horizon, columns = 20, ("level", "tired")
    choices = "break", "easy", "medium", "hard"

    def starts(self):
        return [(level, "no") for level in range(4)]

    def outcomes(self, state, action):
        level, tired = state
        if not action:
            yield 1, (level, "no"), level / 10
            return
        learns = (
            0.7 * math.exp(-((level - 4 * (action - 1)) ** 2) / 10) * (1 - 0.8 * (tired == "yes"))
        )
        for (gain, p), (now, q) in itertools.product(
            ((1, learns), (0, 1 - learns)), (("yes", 0.12 * action), (tired, 1 - 0.12 * action))
        ):
            yield p * q, (min(level + gain, 10), now), level / 10

    def rule(self, row, _):
        return "easy" if row["level"] < 5 else "medium"


class Reservoir(Tabled):
    """Release water for power through the seasons, and keep room for floods."""

    horizon, columns, choices = 48, ("season", "level"), (0, 2, 4, 6)
    SEASONS = "spring", "summer", "autumn", "winter"

    def starts(self):
        return [("spring", level) for level in (4, 8, 12)]

    def outcomes(self, state, action):
        season, level = self.SEASONS.index(state[0]), state[1]
        released = min(self.choices[action], level)
        for rain, p in poisson((5, 1, 3, 2)[season], 9):
            water = level - released + rain
            power = released * (1, 1.5, 1.2, 2.5)[season] * (0.5 + level / 30)
            following = self.SEASONS[(season + 1) % 4], min(water, 15)
            yield p, following, power - 3 * max(water - 15, 0)

    def rule(self, row, _):
        return 4 if row["level"] > 5 else 2


class Collections(Tabled):
    """Remind a debtor until they pay. Pressure works, and wears out their goodwill."""

    horizon, columns = 8, ("owed", "goodwill", "business")
    choices = "wait", "letter", "call", "settle"

    def starts(self):
        return list(itertools.product((150, 400, 900, 2000), range(2, 5), (False, True)))

    def outcomes(self, state, action):
        owed, goodwill, business = state
        pull = (0, 0.8, 0.6 if business else 1.8, 2.8)[action]
        pays, cost = chance(pull + 0.6 * goodwill - 4.2), (0, 4, 35, 10)[action]
        yield pays, None, owed * (0.6 if action == 3 else 1) - cost
        annoys = (0, 0.2, 0.6, 0)[action]
        for p, change in (annoys, -1), (1 - annoys, 0):
            yield (1 - pays) * p, (owed, max(goodwill + change, 0), business), -cost

    def rule(self, row, _):
        return "call" if row["goodwill"] > 2 else "settle"


TASKS = {
    x.__name__.lower(): Solved(x)
    for x in (Retention, Markdown, Fishery, Tutoring, Reservoir, Collections)
}


def actions(task, policy):
    model = task.make()
    return [model.choices.index(policy(model.observe(x), None)) for x in task.solution.states]


def logged_score(task, epsilon):
    solution = task.solution
    value = solution.value_of(actions(task, task.make().rule), epsilon)
    return (value - solution.random) / (solution.best - solution.random)
