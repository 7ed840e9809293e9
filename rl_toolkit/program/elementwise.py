"""Primitives that work element by element, on operands of one dtype, with broadcasting."""

from collections.abc import Callable
from typing import Any

import numpy as np

from rl_toolkit.program.ir import BOOL, DType, Primitive, Shape, Symbol, Type, each

# SplitMix64: Steele, Lea and Flood, "Fast splittable pseudorandom number generators", 2014.
MIX_STEP = 0x9E3779B97F4A7C15
MIX_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1))


def _common_shape(*operands: Type) -> Shape:
    try:
        return np.broadcast_shapes(*(x.shape for x in operands))
    except ValueError:
        shapes = " and ".join(str(x.shape) for x in operands)
        raise ValueError(f"Shapes {shapes} cannot be broadcast together.") from None


def _define(
    name: str, arity: int, kernel: Callable[..., Any], *rules: Callable[..., Symbol]
) -> Primitive:
    def infer(*operands: Type) -> Type:
        return Type(_common_shape(*operands), operands[-1].dtype)

    return Primitive(name, arity, infer, kernel, each(*rules) if rules else None, elementwise=True)


def _comparison(name: str, kernel: Callable[..., Any]) -> Primitive:
    return Primitive(name, 2, lambda *xs: Type(_common_shape(*xs), BOOL), kernel, elementwise=True)


def _quiet(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a kernel so that it returns inf and NaN without a warning, as compiled code does."""
    return np.errstate(all="ignore")(kernel)


def _share(g: Symbol, out: Symbol, mine: Symbol, other: Symbol) -> Symbol:
    """Send the cotangent to the operand that a maximum or minimum chose. A tie halves it."""
    return where(eq(mine, out), where(eq(mine, other), mul(g, 0.5), g), 0)


def _power_by_base(g: Symbol, out: Symbol, x: Symbol, y: Symbol) -> Symbol:
    return mul(g, mul(y, power(x, where(eq(y, 0), 1, sub(y, 1)))))


def _power_by_exponent(g: Symbol, out: Symbol, x: Symbol, y: Symbol) -> Symbol:
    return mul(g, mul(out, log(where(eq(x, 0), 1, x))))


def uniform_bits(key: Any, counter: Any, dtype: DType) -> Any:
    bits = key.astype(np.uint64) + counter.astype(np.uint64) * np.uint64(MIX_STEP)
    for shift, factor in MIX_ROUNDS:
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
    digits = np.finfo(dtype).nmant + 1
    return (bits >> np.uint64(64 - digits)).astype(dtype) * dtype.type(2.0**-digits)


add: Primitive = _define("add", 2, np.add, lambda g, *_: g, lambda g, *_: g)
sub: Primitive = _define("sub", 2, np.subtract, lambda g, *_: g, lambda g, *_: neg(g))
mul: Primitive = _define(
    "mul", 2, np.multiply, lambda g, out, x, y: mul(g, y), lambda g, out, x, y: mul(g, x)
)
div: Primitive = _define(
    "div",
    2,
    _quiet(np.divide),
    lambda g, out, x, y: div(g, y),
    lambda g, out, x, y: neg(mul(div(g, y), out)),
)
power: Primitive = _define("power", 2, _quiet(np.power), _power_by_base, _power_by_exponent)
# The exact remainder of x / y, with the sign of x.
fmod: Primitive = _define(
    "fmod",
    2,
    _quiet(np.fmod),
    lambda g, *_: g,
    lambda g, out, x, y: neg(mul(g, floor(add(div(sub(x, out), y), 0.5)))),
)
floor_divide: Primitive = _define("floor_divide", 2, _quiet(np.floor_divide))
maximum: Primitive = _define(
    "maximum", 2, np.maximum, _share, lambda g, o, x, y: _share(g, o, y, x)
)
minimum: Primitive = _define(
    "minimum", 2, np.minimum, _share, lambda g, o, x, y: _share(g, o, y, x)
)

lt: Primitive = _comparison("lt", np.less)
le: Primitive = _comparison("le", np.less_equal)
eq: Primitive = _comparison("eq", np.equal)
where: Primitive = _define(
    "where",
    3,
    np.where,
    lambda g, *_: g,  # Never used: a condition carries no gradient.
    lambda g, out, condition, x, y: where(condition, g, 0),
    lambda g, out, condition, x, y: where(condition, 0, g),
)

neg: Primitive = _define("neg", 1, np.negative, lambda g, *_: neg(g))
absolute: Primitive = _define(
    "absolute", 1, np.abs, lambda g, out, x: where(lt(x, 0), neg(g), where(lt(0, x), g, 0))
)
relu: Primitive = _define(
    "relu", 1, lambda x: np.maximum(x, 0), lambda g, out, x: mul(g, cast(lt(0, out), g.dtype))
)
floor: Primitive = _define("floor", 1, np.floor)
sqrt: Primitive = _define("sqrt", 1, _quiet(np.sqrt), lambda g, out, x: div(g, mul(out, 2)))
exp: Primitive = _define("exp", 1, _quiet(np.exp), lambda g, out, x: mul(g, out))
log: Primitive = _define("log", 1, _quiet(np.log), lambda g, out, x: div(g, x))
log1p: Primitive = _define("log1p", 1, _quiet(np.log1p), lambda g, out, x: div(g, add(x, 1)))
tanh: Primitive = _define("tanh", 1, np.tanh, lambda g, out, x: mul(g, sub(1, mul(out, out))))
sigmoid: Primitive = _define(
    "sigmoid",
    1,
    _quiet(lambda x: 1 / (1 + np.exp(-x))),
    lambda g, out, x: mul(g, mul(out, sub(1, out))),
)
sin: Primitive = _define("sin", 1, _quiet(np.sin), lambda g, out, x: mul(g, cos(x)))
cos: Primitive = _define("cos", 1, _quiet(np.cos), lambda g, out, x: neg(mul(g, sin(x))))

cast: Primitive = Primitive(
    "cast",
    1,
    infer=lambda x, dtype: Type(x.shape, dtype),
    kernel=lambda x, dtype: x.astype(dtype),
    derivative=each(lambda g, out, x, dtype: cast(g, x.dtype)),
    elementwise=True,
)

# A number in [0, 1) that depends on the key and the counter alone, so all devices agree.
uniform: Primitive = Primitive(
    "uniform",
    2,
    infer=lambda key, counter, dtype: Type(_common_shape(key, counter), dtype),
    kernel=_quiet(uniform_bits),
    elementwise=True,
)
