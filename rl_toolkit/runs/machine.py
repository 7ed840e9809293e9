"""What bit-for-bit results depend on, as a part of a checkpoint."""

import platform

import gymnasium
import numpy as np

from rl_toolkit.agents.parts import AgentParts
from rl_toolkit.version import __version__


def _processor() -> str:
    try:
        import llvmlite

        from rl_toolkit.devices.llvm.engine import host

        return f"{host().cpu}, llvmlite {llvmlite.__version__}"
    except (ImportError, OSError, RuntimeError, AttributeError):
        return f"{platform.machine()}, without LLVM"


class Machine:
    def __init__(self, agent: AgentParts) -> None:
        self._agent = agent
        self._fixed = {
            "rl-toolkit": __version__,
            "numpy": np.__version__,
            "gymnasium": gymnasium.__version__,
            "processor": _processor(),
        }

    def state(self) -> dict[str, str]:
        agent = self._agent
        return self._fixed | {
            "device": agent.device.describe(),
            "threads": str(agent.config.threads),
        }

    def load(self, state: dict[str, str]) -> str | None:
        now = self.state()
        unlike = [f"{k} was {v}, now {now.get(k)}" for k, v in state.items() if v != now.get(k)]
        if unlike:
            return f"The run goes on, but not bit for bit as it would have: {'; '.join(unlike)}."
        return None
