"""The running statistics of Gymnasium's normalising wrappers, around an evaluation."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from gymnasium.vector import SyncVectorEnv
from gymnasium.wrappers.utils import RunningMeanStd

from rl_toolkit.envs.attributes import attributes, set_attributes
from rl_toolkit.envs.kinds import SomeEnv, layers


def _stacks(env: SomeEnv) -> list[list[SomeEnv]]:
    """The layers of each lane that this process can reach, under those that all lanes share."""
    members = env.unwrapped.envs if isinstance(env.unwrapped, SyncVectorEnv) else []
    return [layers(env) + layers(member) for member in members] or [layers(env)]


def _normalizers(stack: list[SomeEnv]) -> list[SomeEnv]:
    return [layer for layer in stack if hasattr(layer, "obs_rms")]


@contextmanager
def statistics_kept(env: SomeEnv) -> Iterator[None]:
    """Whatever is played inside, the statistics are as before when it ends."""
    # Not through `vars`, after which Python is slower to read an object's attributes.
    found = (layer for stack in _stacks(env) for layer in stack)
    values = (getattr(layer, name, None) for layer in found for name in ("obs_rms", "return_rms"))
    before = {x: attributes(x) for x in values if isinstance(x, RunningMeanStd)}
    try:
        yield
    finally:
        for statistics, saved in before.items():
            set_attributes(statistics, saved)


@contextmanager
def statistics_of(training: SomeEnv, env: SomeEnv) -> Iterator[None]:
    """Lend `env` the training environment's observation statistics, frozen."""
    lenders = _normalizers(_stacks(training)[0])
    with ExitStack() as undo:
        for stack in _stacks(env):
            for lender, layer in zip(lenders, _normalizers(stack), strict=False):
                lent = {"obs_rms": lender.obs_rms, "update_running_mean": False}  # type: ignore[union-attr]
                for name, value in lent.items():
                    undo.callback(setattr, layer, name, getattr(layer, name, True))
                    setattr(layer, name, value)
        yield
