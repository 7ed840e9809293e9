"""Notices when someone else steps or resets the environment that a trainer owns."""

from rl_toolkit.envs.kinds import Raw, SomeEnv


class _Shadow:
    """Stands in for an environment's `step` and `reset` until one is called, or nobody watches."""

    def __init__(self, env: SomeEnv) -> None:
        self.watchers, self.used = 0, False
        self._env, own = env, vars(env)
        self._hidden = {name: own[name] for name in ("step", "reset") if name in own}
        own.update(step=self.step, reset=self.reset)

    def remove(self) -> None:
        own = vars(self._env)
        for name in "step", "reset":
            if own.get(name) == getattr(self, name):  # The user may have put their own there.
                del own[name]
                if name in self._hidden:
                    own[name] = self._hidden[name]

    def step(self, *args: Raw, **kwargs: Raw) -> Raw:
        return self._pass_on("step", args, kwargs)

    def reset(self, *args: Raw, **kwargs: Raw) -> Raw:
        return self._pass_on("reset", args, kwargs)

    def _pass_on(self, name: str, args: tuple[Raw, ...], kwargs: dict[str, Raw]) -> Raw:
        self.used = True
        self.remove()
        if name in self._hidden:
            return self._hidden[name](*args, **kwargs)
        return getattr(type(self._env), name)(self._env, *args, **kwargs)


class UseDetector:
    """It leaves the environment as it was once it is disarmed or dropped."""

    def __init__(self, env: SomeEnv) -> None:
        self._env = env.unwrapped
        self._shadow: _Shadow | None = None

    def arm(self) -> None:
        if self._shadow is None:
            # Detectors on one environment share a shadow, so they can leave in any order.
            present = getattr(vars(self._env).get("step"), "__self__", None)
            self._shadow = present if isinstance(present, _Shadow) else _Shadow(self._env)
            self._shadow.watchers += 1

    def disarm(self) -> bool:
        """Gives whether the environment was used since it was armed."""
        shadow, self._shadow = self._shadow, None
        if shadow is None:
            return False
        shadow.watchers -= 1
        if not shadow.watchers:
            shadow.remove()
        return shadow.used

    __del__ = disarm
