"""Notices when someone else steps or resets the environment that a trainer owns."""

from typing import Any


class UseDetector:
    """While it is armed, it shadows the environment's `step` and `reset` until one is called."""

    def __init__(self, env: Any) -> None:
        self._env = env.unwrapped
        self._shadowed: dict[str, Any] | None = None
        self._tripped = False

    def arm(self) -> None:
        if self._shadowed is None:
            own = vars(self._env)
            self._shadowed = {name: own[name] for name in ("step", "reset") if name in own}
            own.update(step=self.step, reset=self.reset)

    def disarm(self) -> bool:
        """Gives whether the environment was used since it was armed."""
        if self._shadowed is not None:
            own = vars(self._env)
            own.pop("step", None)
            own.pop("reset", None)
            own.update(self._shadowed)
            self._shadowed = None
        tripped, self._tripped = self._tripped, False
        return tripped

    def _trip(self) -> Any:
        self.disarm()
        self._tripped = True
        return self._env

    def step(self, *args: Any, **kwargs: Any) -> Any:
        return self._trip().step(*args, **kwargs)

    def reset(self, *args: Any, **kwargs: Any) -> Any:
        return self._trip().reset(*args, **kwargs)
