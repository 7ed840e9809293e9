"""Lowers a program to ONNX nodes.

A program has fixed shapes, so it is traced at two batch sizes. Every size that differs between the
two is a linear function of the batch, which the graph works out when it runs.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike
from onnx import helper, numpy_helper

from rl_toolkit.errors import InputError
from rl_toolkit.program.ir import BOOL, FLOAT32, INT64, DType, Instruction, Program, Type, constant

BATCH_SIZES = (101, 103)
# The primitives that are one ONNX operator each.
_CAPITALIZED = "add sub mul div where neg relu floor sqrt exp log tanh sigmoid sin cos"
_SAME = {name: name.capitalize() for name in _CAPITALIZED.split()}
_SAME |= {"power": "Pow", "maximum": "Max", "minimum": "Min", "absolute": "Abs"}
_SAME |= {"lt": "Less", "le": "LessOrEqual", "eq": "Equal"}
_SAME |= {"sum": "ReduceSum", "max": "ReduceMax", "min": "ReduceMin"}
FIXED_BATCH = "This model computes differently for different batch sizes, so it cannot be exported."


def element_type(dtype: DType) -> int:
    return int(helper.np_dtype_to_tensor_dtype(dtype))


class Graph:
    def __init__(self, first_input: str) -> None:
        self.nodes: list[object] = []
        self.initializers: list[object] = []
        self._batch = self.node("Shape", first_input, start=0, end=1)

    def node(self, kind: str, *inputs: str, name: str | None = None, **attributes: object) -> str:
        name = name or f"/v{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, inputs, [name], **attributes))
        return name

    def array(self, values: ArrayLike, dtype: DType | None = None) -> str:
        name = f"/c{len(self.initializers)}"
        self.initializers.append(numpy_helper.from_array(np.array(values, dtype), name))
        return name

    def cast(self, x: str, dtype: DType) -> str:
        return self.node("Cast", x, to=element_type(dtype))

    def _sizes(self, first: Sequence[int], second: Sequence[int]) -> str:
        slope, rest = np.divmod(np.subtract(second, first), BATCH_SIZES[1] - BATCH_SIZES[0])
        if rest.any():
            raise InputError(FIXED_BATCH)
        if not slope.any():
            return self.array(first, INT64)
        scaled = self.node("Mul", self._batch, self.array(slope, INT64))
        return self.node("Add", scaled, self.array(first - slope * BATCH_SIZES[0], INT64))

    def lower(self, program: Program, twin: Program, inputs: Sequence[str]) -> list[str]:
        """Add the program's nodes, and return the names of its outputs."""
        if [x[:2] for x in program.instructions] != [x[:2] for x in twin.instructions]:
            raise InputError(FIXED_BATCH)
        names, types = list(inputs), program.types
        for mine, other in zip(program.instructions, twin.instructions, strict=True):
            xs = [names[i] for i in mine.operands]
            names.append(self._instruction(mine, other, xs, [types[i] for i in mine.operands]))
        return [names[i] for i in program.outputs]

    def _instruction(
        self, mine: Instruction, other: Instruction, xs: list[str], types: list[Type]
    ) -> str:
        name, params, shapes = mine.op.name, mine.params, (mine.type.shape, other.type.shape)
        if name in _SAME:
            return self._same(mine, xs, types)
        match name:
            case "constant" if params == other.params:
                return self.array(constant.kernel(*params))
            case "constant" if mine.type.dtype == INT64:  # A stride or a bound of an index.
                values = ([constant.kernel(*x.params).item()] for x in (mine, other))
                return self.node("Squeeze", self._sizes(*values))
            case "assertion":
                return xs[0]
            case "cast":
                return self.cast(xs[0], params[0])
            case "log1p":
                return self.node("Log", self.node("Add", xs[0], self.array(1, mine.type.dtype)))
            case "fmod":
                return self.node("Mod", *xs, fmod=1)
            case "floor_divide":
                return self.node("Div", self.node("Sub", xs[0], self.node("Mod", *xs)), xs[1])
            case "iota":
                limit = self.node("Squeeze", self._sizes(*shapes))
                return self.node("Range", self.array(0, INT64), limit, self.array(1, INT64))
            case "reshape":
                return self.node("Reshape", xs[0], self._sizes(*shapes), allowzero=1)
            case "broadcast":
                return self.node("Expand", xs[0], self._sizes(*shapes))
            case "transpose":
                return self.node("Transpose", xs[0], perm=params[0]) if params[0] else xs[0]
            case "window":
                return self._window(xs[0], params[0], other.params[0])
            case "embed" if all(span.step == 1 for span in params[0]):
                margins = [
                    [s.start for s in x] + [n - s.stop for s, n in zip(x, shape, strict=True)]
                    for x, shape in (params, other.params)
                ]
                inner = self.cast(xs[0], FLOAT32) if mine.type.dtype == BOOL else xs[0]
                return self.cast(self.node("Pad", inner, self._sizes(*margins)), mine.type.dtype)
            case "concatenate":
                return self.node("Concat", *xs, axis=params[0])
            case "take":
                return self.node("Gather", *xs)
            case "cumsum":
                return self.node("CumSum", xs[0], self.array(params[0], INT64))
            case "argsort":
                count = self._sizes(*(shape[-1:] for shape in shapes))
                keys = xs[0] if types[0].dtype.kind == "f" else self.cast(xs[0], INT64)
                outputs = [f"/v{len(self.nodes)}{part}" for part in ("sorted", "")]
                self.nodes.append(helper.make_node("TopK", [keys, count], outputs, largest=0))
                return outputs[1]
            case "matmul":
                n = len(mine.type.shape)
                order = [*range(n - 2), n - 1, n - 2]
                for i in np.flatnonzero(params):
                    xs[i] = self.node("Transpose", xs[i], perm=order)
                return self.node("MatMul", *xs)
            case "conv":
                return self.node("Conv", *xs, strides=params[0])
        unsupported = f"The model uses `{name}`, which cannot be exported."
        raise InputError(FIXED_BATCH if name == "constant" else unsupported)

    def _same(self, mine: Instruction, xs: list[str], types: list[Type]) -> str:
        kind, narrow = _SAME[mine.op.name], types[-1].dtype.kind != "f" and types[-1].dtype != INT64
        if narrow:  # ONNX Runtime has few kernels for booleans and small integers.
            xs = [x if (kind, i) == ("Where", 0) else self.cast(x, INT64) for i, x in enumerate(xs)]
        if kind.startswith("Reduce"):
            axes = self.array(mine.params[0], INT64)
            result = self.node(kind, xs[0], axes, noop_with_empty_axes=1)
        else:
            result = self.node(kind, *xs)
        return self.cast(result, mine.type.dtype) if narrow else result

    def _window(self, x: str, spans: Sequence[range], others: Sequence[range]) -> str:
        starts = self._sizes(*([s.start for s in side] for side in (spans, others)))
        ends = ([s.stop if s.stop >= 0 else -(2**62) for s in side] for side in (spans, others))
        stops, axes = self._sizes(*ends), self.array(range(len(spans)), INT64)
        steps = self.array([s.step for s in spans], INT64)
        return self.node("Slice", x, starts, stops, axes, steps)
