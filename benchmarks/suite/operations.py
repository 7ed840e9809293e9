"""More tasks that are logged as tables, in the form of `decisions`. Nothing was tuned on them."""

import itertools

from suite.decisions import Tabled, chance
from suite.model import poisson
from suite.scoring import Solved


class Irrigation(Tabled):
    """Water a field each day. Crops grow best in soil that is neither dry nor soaked."""

    horizon, columns, choices = 30, ("moisture", "forecast"), (0, 10, 20, 40)
    RAIN = (("dry", 0.05), ("mixed", 0.4), ("wet", 0.85))

    def starts(self):
        return list(itertools.product((20, 50, 80), dict(self.RAIN)))

    def outcomes(self, state, action):
        (moisture, forecast), water = state, self.choices[action]
        rains = dict(self.RAIN)[forecast]
        for (rain, p), (following, _) in itertools.product(
            ((30, rains), (0, 1 - rains)), self.RAIN
        ):
            level = min(max(moisture + water + rain - 20, 0), 100)
            yield p / 3, (level, following), 5 - abs(level - 60) / 8 - water / 20

    def rule(self, row, _):
        return 20 if row["moisture"] < 40 else 0


class Staffing(Tabled):
    """Staff a help desk for each shift. Open tickets cost money, and carry over."""

    horizon, columns, choices = 21, ("shift", "backlog"), (1, 2, 3, 4, 5)
    SHIFTS = ("morning", "evening", "night")

    def starts(self):
        return [("morning", backlog) for backlog in (0, 4, 8)]

    def outcomes(self, state, action):
        shift, staff = self.SHIFTS.index(state[0]), self.choices[action]
        for new, p in poisson((8, 5, 1)[shift], 14):
            backlog = min(max(state[1] + new - 2 * staff, 0), 15)
            yield (
                p,
                (self.SHIFTS[(shift + 1) % 3], backlog),
                -staff * (3, 4, 7)[shift] - 2 * backlog,
            )

    def rule(self, row, _):
        return 3


class Mailing(Tabled):
    """Write to a customer each week. Offers sell, but too many of them go unread."""

    horizon, columns = 16, ("segment", "fatigue")
    choices = "nothing", "news", "books", "games"

    def starts(self):
        return list(itertools.product(("reader", "player", "both"), (0, 2)))

    def outcomes(self, state, action):
        segment, fatigue = state
        if action < 2:
            yield 1, (segment, max(fatigue - (2, 1)[action], 0)), (0, 1.5)[action]
            return
        likes = {"reader": (2, -2), "player": (-2, 2), "both": (0.5, 1)}[segment][action - 2]
        buys = chance(likes - 0.8 * fatigue)
        for gain, p in (12, buys), (0, 1 - buys):
            yield p, (segment, min(fatigue + 1, 6)), gain - 0.5

    def rule(self, row, _):
        return "games" if row["segment"] == "player" else "books"


class Cooling(Tabled):
    """Cool a store room while power is cheap, and keep it below eight degrees."""

    horizon, columns, choices = 36, ("degrees", "peak_price"), ("off", "low", "high")

    def starts(self):
        return list(itertools.product((3, 6, 9), (False, True)))

    def outcomes(self, state, action):
        degrees, peak = state
        prices = (peak, 0.7), (not peak, 0.3)
        for (warming, p), (following, q) in itertools.product(((1, 0.6), (2, 0.4)), prices):
            level = min(max(degrees + warming - 2 * action, 0), 12)
            cost = (0, 1, 2.4)[action] * (4 if peak else 1) + 4 * max(level - 7, 0)
            yield p * q, (level, following), -cost

    def rule(self, row, _):
        return "high" if row["degrees"] > 6 else "off"


class Bidding(Tabled):
    """Bid for advertisements from a budget. The episode ends when that is spent."""

    horizon, columns, choices = 20, ("left", "budget", "quality"), (0, 1, 2, 4)

    def starts(self):
        return list(itertools.product([20], (12, 18, 24), (1, 3, 9)))

    def outcomes(self, state, action):
        (left, budget, quality), bid = state, min(self.choices[action], state[1])
        wins = 1 - 0.55**bid
        for (won, p), following in itertools.product(((1, wins), (0, 1 - wins)), (1, 3, 9)):
            rest = budget - won * bid
            yield p / 3, (left - 1, rest, following) if rest and left > 1 else None, won * quality

    def rule(self, row, _):
        return 2


class Grazing(Tabled):
    """Move a herd between two pastures, or feed it hay, while the grass grows back."""

    horizon, columns, choices = 40, ("north", "south"), ("north", "south", "hay")

    def starts(self):
        return list(itertools.product((1, 4), (2, 5)))

    def outcomes(self, state, action):
        milk = 1.5 if action == 2 else state[action]
        for growth in itertools.product((0, 1), repeat=2):
            p = (0.3, 0.7)[growth[0]] * (0.6, 0.4)[growth[1]]
            after = (x - 2 if i == action else x + growth[i] for i, x in enumerate(state))
            yield p, tuple(min(max(x, 0), 7) for x in after), milk

    def rule(self, row, _):
        return "north" if row["north"] >= row["south"] else "south"


TASKS = {
    x.__name__.lower(): Solved(x)
    for x in (Irrigation, Staffing, Mailing, Cooling, Bidding, Grazing)
}
