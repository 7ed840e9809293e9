"""A trace takes each argument for a leaf of its own. This tells when that changes a derivative."""

from collections.abc import Sequence
from typing import NamedTuple

from rl_toolkit.autodiff import tape
from rl_toolkit.autodiff.tensor import Tensor
from rl_toolkit.autodiff.tracing import Trace
from rl_toolkit.program.ir import Symbol


class Reach(NamedTuple):
    """How far back the derivatives in a trace go."""

    arguments: tuple[int, ...]
    """The positions of those that they reach, among all leaves of the call."""
    constants: tuple[Tensor, ...]
    """Tracked tensors that the function names, other than variables."""
    whole: bool
    outside: bool

    @staticmethod
    def of(trace: Trace, stand_ins: Sequence[object]) -> "Reach":
        ids = {id(x) for x in trace.reached}
        arguments = tuple(i for i, x in enumerate(stand_ins) if id(x) in ids)
        named = (x for x in trace.reached if not x._mutable and not isinstance(x._data, Symbol))
        return Reach(arguments, tuple(named), trace.whole, trace.outside)

    def is_cut_short(self, leaves: Sequence[object], variables: Sequence[Tensor]) -> bool:
        """Whether eager code would follow a path that the trace lacks."""
        if not self.arguments:
            return self.outside
        taken: set[object] = {*self.constants, *variables}
        for x in (leaves[i] for i in self.arguments):
            assert isinstance(x, Tensor)
            behind = tape.sources(x._node or x)
            if not taken.isdisjoint(behind) or (self.whole and type(x._node) is tape.Node):
                return True
            taken |= behind
        return self.outside
