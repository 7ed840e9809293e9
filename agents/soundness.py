"""A change to an agent applies whole and finite, or not at all."""

from collections.abc import Iterator
from contextlib import contextmanager

from rl_toolkit.agents.parts import AgentParts
from rl_toolkit.autodiff.context import context
from rl_toolkit.autodiff.indexing import ensure
from rl_toolkit.autodiff.stateful import variables_in
from rl_toolkit.autodiff.tensor import Tensor
from rl_toolkit.autodiff.variable import Variable, version_of
from rl_toolkit.errors import DivergenceError
from rl_toolkit.nn import Parameter
from rl_toolkit.program.ir import Shape

_NOT_FINITE = (
    "This update would have left a weight, a statistic or the optimizer's state not finite, so it "
    "was not applied. Lower `learning_rate`, and check the optimizer's `eps` and any schedule."
)


@contextmanager
def all_or_nothing(agent: AgentParts) -> Iterator[None]:
    """Compiled code leaves all state as it was when a check fails. Eager code is undone here."""
    variables = variables_in(agent)
    before = {x: (version_of(x), x.detach()) for x in variables.values()}

    def changed(x: Variable) -> bool:
        return version_of(x) != before[x][0]

    try:
        yield
        # One check for a weight and the optimizer's state for it lets all of them share a loop.
        checks: dict[tuple[str, Shape], Tensor] = {}
        for path, x in variables.items():
            if changed(x) and x.dtype.kind == "f":
                learned = isinstance(x, Parameter) or path.startswith("optimizer.")
                # A buffer may hold infinities on purpose, as a running minimum does at first.
                sound = x.isfinite() if learned else x.isfinite() | (x == before[x][1])
                key = _weight_of(path), x.shape
                checks[key] = checks[key] & sound if key in checks else sound
        for sound in checks.values():
            ensure(sound, DivergenceError, _NOT_FINITE)
    except Exception:
        for x in () if context.trace else filter(changed, before):
            x.assign(before[x][1])
        raise


def _weight_of(path: str) -> str:
    if path.startswith("optimizer.state."):
        return "model." + path.removeprefix("optimizer.state.").rpartition(".")[0]
    return path
