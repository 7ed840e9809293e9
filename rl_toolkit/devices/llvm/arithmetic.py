"""The elementwise primitives, emitted on vector registers.

LLVM turns exp, log and the like into one C library call per SIMD lane, so float32 gets vector
forms: a range reduction, then a Taylor series that is exact to rounding on the reduced range.
"""

import math
import operator
from collections.abc import Callable, Sequence

import numpy as np

from rl_toolkit.devices.llvm.emit import INT32, Reg
from rl_toolkit.program.elementwise import MIX_ROUNDS, MIX_STEP
from rl_toolkit.program.ir import BOOL, FLOAT32, FLOAT64, INT64, DType

_UINT64: DType = np.dtype(np.uint64)
_LN2_HIGH = 0.693359375  # Has few bits, so its product with an exponent is exact.
_LN2_LOW = math.log(2) - _LN2_HIGH
_PI_LOW = math.sin(math.pi)  # What the double nearest to pi lacks.


def _series(x: Reg, coefficients: Sequence[float]) -> Reg:
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def _power_of_two(exponent: Reg) -> Reg:
    return ((exponent + 127) << 23).convert("bitcast", FLOAT32)


def _exp(x: Reg) -> Reg:
    if x.dtype != FLOAT32:
        return x.call("exp")
    x = (x < -105).select(-105, (x > 89).select(89, x))
    twos = (x * (1 / math.log(2))).call("rint")
    rest = x - twos * _LN2_HIGH - twos * _LN2_LOW
    near_one = _series(rest, [1 / math.factorial(n) for n in range(8)])
    # Two factors, because the whole exponent may lie just outside float32's range.
    exponent = twos.cast(INT32)
    return near_one * _power_of_two(exponent >> 1) * _power_of_two(exponent - (exponent >> 1))


def _log(x: Reg) -> Reg:
    if x.dtype != FLOAT32:
        return x.call("log")
    bits = x.convert("bitcast", INT32)
    exponent = (bits - int(np.float32(math.sqrt(0.5)).view(np.int32))) >> 23
    near_one = (bits - (exponent << 23)).convert("bitcast", FLOAT32)
    ratio = (near_one - 1) / (near_one + 1)
    twos = exponent.cast(FLOAT32)
    atanh = ratio * _series(ratio * ratio, [2 / n for n in (1, 3, 5, 7, 9)])
    special = x.equals(0).select(-math.inf, (x < 0).select(math.nan, x))
    return ((x > 0) & (x < math.inf)).select(atanh + twos * _LN2_LOW + twos * _LN2_HIGH, special)


def _log1p(x: Reg) -> Reg:
    # Scaling by x over the rounded x cancels the rounding of 1 + x.
    rounded = (x + 1) - 1
    return (rounded.equals(0) | x.equals(math.inf)).select(x, _log(x + 1) * (x / rounded))


def _tanh(x: Reg) -> Reg:
    """Emit tanh. Float64 needs this too, since llvmlite 0.44's LLVM has no tanh intrinsic."""
    size, series_holds = x.call("fabs"), 0.35 if x.dtype == FLOAT32 else 0.07
    small = x * _series(x * x, [1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835, -1382 / 155925])
    large = x.like(1) - x.like(2) / (_exp(size * 2) + 1)
    return (size < series_holds).select(small, large.call("copysign", x))


def _sine(x: Reg, name: str) -> Reg:
    if x.dtype != FLOAT32:
        return x.call(name)
    shift = 0.5 if name == "cos" else 0.0
    wide = x.cast(FLOAT64)
    turns = (wide * (1 / math.pi) + shift).call("rint")
    back = wide.like(shift) - turns
    rest = back.call("fma", _PI_LOW, back.call("fma", math.pi, wide)).cast(FLOAT32)
    # Past 2**53 the reduction fails; the result then at least stays a sine.
    rest = (rest < -1.6).select(-1.6, (rest > 1.6).select(1.6, rest))
    value = rest * _series(rest * rest, [(-1) ** n / math.factorial(2 * n + 1) for n in range(7)])
    even = (turns * 0.5).call("floor").equals(turns * 0.5)
    return even.select(value, -value)


def _extreme(x: Reg, y: Reg, x_wins: Reg) -> Reg:
    if x.dtype.kind == "f":
        x_wins = x_wins | x.derive(f"fcmp uno {x}, {x.name}", BOOL)
    return x_wins.select(x, y)


def _floor_divide(x: Reg, y: Reg) -> Reg:
    # The processor traps on a zero divisor, and on the smallest integer over -1.
    if x.dtype.kind == "u":
        return y.equals(0).select(0, x.binary("udiv", y.equals(0).select(1, y)))
    traps = y.equals(0) | y.equals(-1)
    safe = traps.select(1, y)
    quotient = x.binary("sdiv", safe)
    rest = x - quotient * safe
    rounded_up = ((rest ^ safe) < 0) & (rest.equals(0) ^ True)
    return traps.select(x * y, quotient - rounded_up.cast(x.dtype))


def _uniform(key: Reg, counter: Reg, dtype: DType) -> Reg:
    bits = key.cast(_UINT64) + counter.cast(_UINT64) * MIX_STEP
    for shift, factor in MIX_ROUNDS:
        bits = (bits ^ (bits >> shift)) * factor
    digits = np.finfo(dtype).nmant + 1
    whole = (bits >> (64 - digits)).cast(INT32 if dtype == FLOAT32 else INT64)
    return whole.cast(dtype) * 2.0**-digits


RULES: dict[str, Callable[..., Reg]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "lt", "le")},
    "div": operator.truediv,
    "power": lambda x, y: x.call("pow", y),
    "fmod": lambda x, y: x.binary("frem", y),
    "floor_divide": _floor_divide,
    "maximum": lambda x, y: _extreme(x, y, x > y),
    "minimum": lambda x, y: _extreme(x, y, x < y),
    "eq": Reg.equals,
    "where": Reg.select,
    "absolute": lambda x: x.call("fabs") if x.dtype.kind == "f" else (x < 0).select(-x, x),
    "relu": lambda x: (x < 0).select(0, x),
    "floor": lambda x: x.call("floor"),
    "sqrt": lambda x: x.call("sqrt"),
    "exp": _exp,
    "log": _log,
    "log1p": _log1p,
    "tanh": _tanh,
    "sigmoid": lambda x: x.like(1) / (_exp(-x) + 1),
    "sin": lambda x: _sine(x, "sin"),
    "cos": lambda x: _sine(x, "cos"),
    "cast": Reg.cast,
    "uniform": _uniform,
}
