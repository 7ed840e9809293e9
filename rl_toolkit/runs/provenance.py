"""The parts of a checkpoint that record what an exact resume depends on, and warn of changes."""

import platform
import zlib
from collections.abc import Iterator
from types import FunctionType

import gymnasium
import numpy as np

from rl_toolkit.agents.base import BaseAgent
from rl_toolkit.aliases import present_name
from rl_toolkit.autodiff.stateful import members_in
from rl_toolkit.nn import Module
from rl_toolkit.optim.serialization import describe_optimizer, schedule_of
from rl_toolkit.version import __version__


def _processor() -> str:
    try:
        import llvmlite

        from rl_toolkit.devices.llvm.engine import host

        return f"{host().cpu}, llvmlite {llvmlite.__version__}"
    except (ImportError, OSError, RuntimeError, AttributeError):
        return f"{platform.machine()}, without LLVM"


class PlatformInfo:
    def __init__(self, agent: BaseAgent) -> None:
        self._agent = agent
        self._fixed = {
            "rl-toolkit": __version__,
            "numpy": np.__version__,
            "gymnasium": gymnasium.__version__,
            "processor": _processor(),
        }

    def state_dict(self) -> dict[str, str]:
        device, threads = self._agent.device.describe(), str(self._agent.config.threads)
        return self._fixed | {"device": device, "threads": threads}

    def load_state_dict(self, state: dict[str, str]) -> str | None:
        now = self.state_dict()
        changes = [f"{k} was {v}, now {now.get(k)}" for k, v in state.items() if v != now.get(k)]
        if changes:
            return f"The run continues, but not bit for bit as it would have: {'; '.join(changes)}."
        return None


class CodeFingerprint:
    def __init__(self, agent: BaseAgent, **functions: object) -> None:
        self._agent, self._functions = agent, functions

    def state_dict(self) -> dict[str, str]:
        agent, optimizer = self._agent, describe_optimizer(self._agent.optimizer)
        parts = {"loss_fn": agent.loss_fn, **self._functions}
        parts |= {path: x for path, x in members_in(agent) if isinstance(x, Module)}
        if optimizer["schedule"] and not optimizer["schedule"]["kind"]:
            parts["optimizer.lr"] = schedule_of(agent.optimizer)
        if not optimizer["kind"]:
            parts["optimizer"] = agent.optimizer
        return dict(pair for path, part in parts.items() for pair in _described(path, part))

    def load_state_dict(self, state: dict[str, str] | None) -> str | None:
        current = self.state_dict()
        changes = [
            f"`{path}` was {was}, now {current.get(path)}"
            for path, was in (state or {}).items()
            if current.get(path) not in (was, present_name(was))
        ]
        if not changes:
            return None
        return (
            "A checkpoint holds no code and no plain attributes, so the run continues with those "
            f"that it was given now: {'; '.join(changes[:5])}."
        )


def _described(path: str, part: object) -> Iterator[tuple[str, str]]:
    if isinstance(part, FunctionType):
        numbers = [x for x in part.__code__.co_consts if isinstance(x, int | float)]
        mark = zlib.crc32(repr((part.__code__.co_names, numbers)).encode() + part.__code__.co_code)
        yield path, f"{part.__name__} (code {mark:08x})"
        return
    yield path, "none" if part is None else type(part).__name__
    for name, value in getattr(part, "__dict__", {}).items():
        if isinstance(value, int | float) and not name.startswith("_"):
            yield f"{path}.{name}", str(value)
