"""What a checkpoint cannot bring back, but can tell to have changed: code, and plain attributes."""

import zlib
from collections.abc import Iterator
from types import FunctionType

from rl_toolkit.agents.parts import AgentParts
from rl_toolkit.autodiff.stateful import members_in
from rl_toolkit.nn import Module
from rl_toolkit.optim.serialization import describe_optimizer, schedule_of


class OwnCode:
    def __init__(self, agent: AgentParts, exploration: object) -> None:
        self._agent, self._exploration = agent, exploration

    def state(self) -> dict[str, str]:
        agent, optimizer = self._agent, describe_optimizer(self._agent.optimizer)
        parts = {"loss_fn": agent.loss_fn, "exploration": self._exploration}
        parts |= {path: x for path, x in members_in(agent) if isinstance(x, Module)}
        if optimizer["schedule"] and not optimizer["schedule"]["kind"]:
            parts["optimizer.lr"] = schedule_of(agent.optimizer)
        if not optimizer["kind"]:
            parts["optimizer"] = agent.optimizer
        return dict(pair for path, part in parts.items() for pair in _described(path, part))

    def load(self, state: dict[str, str] | None) -> str | None:
        now = self.state()
        unlike = [
            f"`{path}` was {was}, now {now.get(path)}"
            for path, was in (state or {}).items()
            if was != now.get(path)
        ]
        if not unlike:
            return None
        return (
            "A checkpoint holds no code and no plain attributes, so the run goes on with those "
            f"that it was given now: {'; '.join(unlike[:5])}."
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
