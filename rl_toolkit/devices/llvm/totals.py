"""Running totals of a reduction. Their registers are a list, so that loops can carry them."""

import math
from typing import Any

import numpy as np

from rl_toolkit.devices.llvm.arithmetic import RULES
from rl_toolkit.devices.llvm.emit import Function, Reg
from rl_toolkit.program.ir import BOOL, FLOAT32, FLOAT64, DType

_SHORT = 256  # Up to this many additions in a row, rounding errors stay near NumPy's.


def _identity(combine: str, dtype: DType) -> Any:
    if combine == "add":
        return 0
    if dtype == BOOL:
        return combine == "minimum"
    if dtype.kind == "f":
        return math.inf if combine == "minimum" else -math.inf
    return np.iinfo(dtype).max if combine == "minimum" else np.iinfo(dtype).min


class Total:
    def __init__(self, combine: str, dtype: DType) -> None:
        self.rule, self.identity, self.dtype = RULES[combine], _identity(combine, dtype), dtype

    def start(self, f: Function, lanes: int) -> list[Reg]:
        return [f.literal(self.identity, self.dtype, lanes)]

    def take(self, registers: list[Reg], x: Reg) -> list[Reg]:
        return [self.rule(registers[0], x)]

    def result(self, registers: list[Reg]) -> Reg:
        return registers[0]


class _Widened(Total):
    def start(self, f: Function, lanes: int) -> list[Reg]:
        return [f.literal(0, FLOAT64, lanes)]

    def take(self, registers: list[Reg], x: Reg) -> list[Reg]:
        return [registers[0] + x.cast(FLOAT64)]

    def result(self, registers: list[Reg]) -> Reg:
        return registers[0].cast(self.dtype)


class _Compensated(Total):
    """Also sums what each addition rounds off, which Knuth's TwoSum gives exactly."""

    def start(self, f: Function, lanes: int) -> list[Reg]:
        return 2 * super().start(f, lanes)

    def take(self, registers: list[Reg], x: Reg) -> list[Reg]:
        total, lost = registers
        new = total + x
        taken = new - total
        return [new, lost + ((total - (new - taken)) + (x - taken))]

    def result(self, registers: list[Reg]) -> Reg:
        total, lost = registers
        return lost.equals(lost).select(total + lost, total)  # An infinite total loses NaN.


def total_for(combine: str, dtype: DType, length: int) -> Total:
    """`length` elements are combined one after another."""
    if combine != "add" or dtype.kind != "f" or length <= _SHORT:
        return Total(combine, dtype)
    return _Widened(combine, dtype) if dtype == FLOAT32 else _Compensated(combine, dtype)
