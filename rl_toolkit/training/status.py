"""What a trainer's progress line says."""

import datetime
import time

from rl_toolkit.progress import Status
from rl_toolkit.training.assemble import Parts


class TrainingStatus:
    def __init__(self, parts: Parts) -> None:
        self._parts, self._first, self._began = parts, parts.step, time.monotonic()

    def __call__(self) -> Status:
        parts = self._parts
        step, steps, history = parts.step, parts.plan.steps, parts.monitor.history
        done, place = min(step / max(steps, 1), 1), f"{step:,}/{steps:,}"
        if match := parts.selector.match:
            return Status(done, f"{place}  {match.status('evaluating').text}")
        rate = (step - self._first) / max(time.monotonic() - self._began, 1e-9)
        returns = (row["episode_return"] for row in reversed(history) if "episode_return" in row)
        recent = next((f"{x:.4g}" for x in returns), "-")
        left = datetime.timedelta(seconds=round(max(steps - step, 0) / rate)) if rate else "?"
        return Status(done, f"{place}  {rate:,.0f} steps/s  return {recent}  {left} left")
