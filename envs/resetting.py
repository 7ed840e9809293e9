"""Lets an environment whose `reset` has an older signature be called like any other."""

import inspect

import gymnasium as gym

from rl_toolkit.envs.kinds import Env, Info, Raw, SomeEnv, Wrapper, layers


def _takes(env: Env, name: str) -> bool:
    parameters = inspect.signature(env.reset).parameters
    return name in parameters or any(x.kind is x.VAR_KEYWORD for x in parameters.values())


class _OlderReset(Wrapper):
    def __init__(self, env: Env) -> None:
        super().__init__(env)
        self._takes_seed = _takes(env, "seed")

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Raw, Info]:
        if self._takes_seed:
            return self.env.reset(seed=seed)
        if seed is not None:
            gym.Env.reset(self.unwrapped, seed=seed)
            if callable(old_way := getattr(self.unwrapped, "seed", None)):
                old_way(seed)
        return self.env.reset()


def with_full_reset(env: Env) -> Env:
    return env if _takes(env, "seed") and _takes(env, "options") else _OlderReset(env)


def mend_resets(env: SomeEnv) -> None:
    """Gymnasium's wrappers pass both arguments, whatever they wrap. This changes `env`."""
    for layer in layers(env):
        if isinstance(layer, gym.Wrapper) and not isinstance(layer, _OlderReset):
            layer.env = with_full_reset(layer.env)
