"""`Estimate`, the result of off-policy evaluation, and its wording."""

import math
from dataclasses import dataclass

from rl_toolkit.errors import format_number, pluralize

ANYTHING = -math.inf, math.inf  # The interval where the data cannot tell.


@dataclass(frozen=True)
class Estimate:
    """The result of off-policy evaluation with `estimate`.

    Attributes:
        mean: The estimated return from the states where the dataset's episodes begin.
        ci: Its 95% interval, which is infinite where the data cannot tell.
        gamma: The discount of the return.
        uncovered: The fraction of the policy's steps whose action the data does not cover.
        horizon: The number of steps that the return sums, or None for all of them.
        difference: The return minus that of the policy given as `against`, or None without one.
        difference_ci: The paired 95% interval of the difference, which may be infinite too.
        against: The words for that other policy.
        reason: Why an interval is infinite, or None if none is.
    """

    mean: float
    ci: tuple[float, float]
    gamma: float
    uncovered: float
    horizon: int | None = None
    difference: float | None = None
    difference_ci: tuple[float, float] | None = None
    against: str | None = None
    reason: str | None = None

    def __str__(self) -> str:
        mean, steps = format_number(self.mean), pluralize(self.horizon or 0, "step")
        what = "total" if self.horizon and self.gamma == 1 else "discounted return"
        text = f"estimated {what} of {mean} ({_interval(self.ci)})"
        text += f" over {steps}" if self.horizon else ""
        text += "" if what == "total" else f" with gamma {self.gamma:g}"
        if self.against:
            return f"{text}, from the data alone. {self.verdict}"
        return f"{text}, from the data alone" + (f": {self.reason}" if self.reason else "")

    @property
    def summary(self) -> str:
        """The estimate and any verdict, as whole sentences."""
        return f"The policy has an {self}" + ("" if self.against else ".")

    @property
    def verdict(self) -> str | None:
        """A sentence on whether the policy is better than the other, or None without one."""
        if self.difference is None or self.difference_ci is None:
            return None
        (low, high), size = self.difference_ci, format_number(abs(self.difference))
        if math.isinf(low):
            return f"Whether it is better than {self.against} cannot be said: {self.reason}."
        if low > 0:
            return f"It is better than {self.against} by {size} ({_interval((low, high))})."
        if high < 0:
            return f"It is worse than {self.against} by {size} ({_interval((-high, -low))})."
        return (
            f"Whether it is better than {self.against} cannot be said: the difference of "
            f"{format_number(self.difference)} ({_interval((low, high))}) may be chance."
        )


def _interval(bounds: tuple[float, float]) -> str:
    low, high = map(format_number, bounds)
    return "a guess, with no interval" if math.isinf(bounds[0]) else f"95% interval {low} to {high}"
