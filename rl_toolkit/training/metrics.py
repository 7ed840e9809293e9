"""Averages a run's metrics into rows, and warns about what they reveal."""

import json
import time
from collections.abc import Sequence

from rl_toolkit.envs import infos
from rl_toolkit.envs.types import Info
from rl_toolkit.errors import InputError, logger, short_repr
from rl_toolkit.evaluation.evaluate import Evaluation
from rl_toolkit.optim import Optimizer
from rl_toolkit.recipes.config import MAX_EPISODE_STEPS
from rl_toolkit.runs.metrics import COLUMNS, EVAL_INFO, INFO, MetricsRow
from rl_toolkit.training.collectors.base import Episode
from rl_toolkit.training.schedules import warn_if_lr_decayed


class MetricsLogger:
    def __init__(self, every: int, info_keys: Sequence[str] = ()) -> None:
        self._asked, self._keys = info_keys, tuple(dict.fromkeys([infos.SUCCESS, *info_keys]))
        self._reported_missing: set[str] = set()  # Keys that were asked for and never came.
        self._last_info: Info | None = None
        self.every = self.due = every
        self.history: list[MetricsRow] = []
        self._columns: set[str] = set()
        self.episodes = 0
        self._sums: dict[str, list[float]] = {}
        self._seconds, self._since = 0.0, time.perf_counter()
        self._warned = self._warned_of_decay = False

    def start_clock(self) -> None:
        self._since = time.perf_counter()

    def seconds(self) -> float:
        """Return the total time that the run has spent training."""
        now = time.perf_counter()
        self._seconds, self._since = self._seconds + now - self._since, now
        return self._seconds

    def _add(self, name: str, value: float) -> None:
        total = self._sums.setdefault(name, [0.0, 0])
        total[0] += value
        total[1] += 1

    def add_episode(self, episode: Episode) -> None:
        self.episodes += 1
        self._add("episode_return", episode.total_reward)
        self._add("episode_length", episode.length)
        self._last_info = episode.info
        for key in self._keys if episode.info else ():
            if (value := infos.number_in(episode.info, key)) is not None:
                self._add(INFO + key, value)

    def evaluation_metrics(self, evaluation: Evaluation) -> MetricsRow:
        means, self._last_info = infos.means(evaluation.infos, self._keys), evaluation.infos[-1]
        if self.has_seen(infos.SUCCESS):
            means.setdefault(infos.SUCCESS, 0.0)
        return {"eval_return": evaluation.mean} | {EVAL_INFO + k: x for k, x in means.items()}

    def has_seen(self, key: str) -> bool:
        """Return whether any episode's last `info` has had a number for `key`."""
        return any(x + key in self._columns or x + key in self._sums for x in (INFO, EVAL_INFO))

    def add_custom(self, name: str, value: float) -> None:
        if not isinstance(name, str) or not 0 < len(name) <= 200 or name in COLUMNS:
            raise InputError(
                f"{short_repr(name)} cannot name a metric: use up to 200 characters, and none of "
                f"{', '.join(COLUMNS)}."
            )
        try:
            self._add(name, float(value))
        except (TypeError, ValueError):
            raise InputError(
                f"The metric {short_repr(name)} must be one number, not {short_repr(value)}."
            ) from None

    def close_row(self, step: int, values: MetricsRow) -> MetricsRow:
        last = self.history[-1] if self.history else {"step": 0, "seconds": 0.0}
        seconds = self.seconds()
        rate = (step - last["step"]) / max(seconds - last["seconds"], 1e-9)
        row = {"step": step, "seconds": round(seconds, 3), "steps_per_second": round(rate, 1)}
        row["episodes"] = self.episodes
        self._count_failures()
        row |= values | {name: total / count for name, (total, count) in self._sums.items()}
        self._sums, self.due = {}, (step // self.every + 1) * self.every
        self.history.append(row)
        self._columns.update(row)
        self._warn_of_absent_keys()
        return row

    def _count_failures(self) -> None:
        if (episodes := self._sums.get("episode_return")) and self.has_seen(infos.SUCCESS):
            self._sums.setdefault(INFO + infos.SUCCESS, [0.0, 0])[1] = episodes[1]

    def _warn_of_absent_keys(self) -> None:
        for key in self._asked:
            if (
                self._last_info is not None
                and key not in self._reported_missing
                and not self.has_seen(key)
            ):
                self._reported_missing.add(key)
                logger.warning("%s", infos.missing_key_message(key, self._last_info))

    def warn_if_endless(self, longest: int, finished: bool) -> None:
        is_long = longest >= MAX_EPISODE_STEPS // 2 or (finished and longest > 1000)
        if is_long and not (self._warned or self.episodes):
            self._warned = True
            logger.warning(
                "No episode has ended after %s steps. If none ever will, give the environment a "
                "time limit, such as env_kwargs max_episode_steps.",
                f"{longest:,}",
            )

    def warn_if_decayed(self, optimizer: Optimizer) -> None:
        self._warned_of_decay = self._warned_of_decay or warn_if_lr_decayed(optimizer)

    def state_dict(self) -> str:
        """Return the state as JSON text, since users choose the names of their metrics."""
        state = [self.every, self.due, self.episodes, self._seconds, self._sums, self.history]
        return json.dumps(state)

    def load_state_dict(self, state: str) -> None:
        saved = json.loads(state)
        self.every, self.due, self.episodes, self._seconds, self._sums, self.history = saved
        self._columns = {name for row in self.history for name in row}
