"""How names, numbers and elementwise primitives are written in C."""

import itertools
import json
import math
import re
from collections.abc import Collection, Sequence

from rl_toolkit.program.ir import BOOL, FLOAT32, INT64, Array, DType, Primitive, Shape

HELPERS = {
    "larger": "static int64_t larger(int64_t x, int64_t y) { return x > y ? x : y; }",
    "smaller": "static int64_t smaller(int64_t x, int64_t y) { return x < y ? x : y; }",
    "magnitude": "static int64_t magnitude(int64_t x) { return x < 0 ? -x : x; }",
    "rest": "static int64_t rest(int64_t x, int64_t y) { return y ? x % y : 0; }",
    "quotient": (
        "static int64_t quotient(int64_t x, int64_t y) {\n"
        "    return y ? x / y - (x % y != 0 && (x < 0) != (y < 0)) : 0;\n}"
    ),
    "row": "static int row(int64_t i, int n) { return i < 0 ? 0 : i < n ? (int)i : n - 1; }",
}
_OPERATORS = {
    "add": "({0} + {1})",
    "sub": "({0} - {1})",
    "mul": "({0} * {1})",
    "div": "({0} / {1})",
    "neg": "(-{0})",
    "lt": "({0} < {1})",
    "le": "({0} <= {1})",
    "eq": "({0} == {1})",
    "where": "({0} ? {1} : {2})",
}
# In these, {f} is the suffix that libm's functions have for floats.
_FOR_FLOATS = {
    **{x: x + "{f}({0})" for x in ("floor", "sqrt", "exp", "log", "log1p", "tanh", "sin", "cos")},
    "absolute": "fabs{f}({0})",
    "power": "pow{f}({0}, {1})",
    "fmod": "fmod{f}({0}, {1})",
    "floor_divide": "floor{f}({0} / {1})",
    "maximum": "fmax{f}({0}, {1})",
    "minimum": "fmin{f}({0}, {1})",
    "relu": "fmax{f}({0}, 0)",
    "sigmoid": "(1 / (1 + exp{f}(-{0})))",
}
_FOR_INTEGERS = {
    "absolute": "magnitude({0})",
    "power": "(int64_t)pow((double){0}, (double){1})",
    "fmod": "rest({0}, {1})",
    "floor_divide": "quotient({0}, {1})",
    "floor": "{0}",
    "maximum": "larger({0}, {1})",
    "minimum": "smaller({0}, {1})",
    "relu": "larger({0}, 0)",
}
_FOR_BOOLEANS = {
    **dict.fromkeys(("maximum", "add"), "({0} || {1})"),
    **dict.fromkeys(("minimum", "mul"), "({0} && {1})"),
    "lt": "(!{0} && {1})",
    "le": "(!{0} || {1})",
}


def type_name(dtype: DType) -> str:
    if dtype.kind == "f":
        return "float" if dtype == FLOAT32 else "double"
    return "unsigned char" if dtype == BOOL else "int64_t"


def literal(value: Array) -> str:
    """It reads back as the same number."""
    number = value.item()
    if value.dtype.kind != "f":
        return "INT64_MIN" if number == -(2**63) else str(int(number))
    if math.isnan(number):
        return "NAN"
    if math.isinf(number):
        return "INFINITY" if number > 0 else "-INFINITY"
    return str(value[()]) + ("f" if value.dtype == FLOAT32 else "")


def converted(x: str, source: DType, dtype: DType) -> str:
    if dtype == BOOL:
        return x if source == BOOL else f"({x} != 0)"
    if dtype.kind == "f" or dtype == INT64:
        return f"({type_name(dtype)}){x}"
    return f"(int64_t)({dtype.name}_t){x}"  # Narrow integers wrap.


def operation(op: Primitive, operands: Sequence[str], dtype: DType) -> str | None:
    """`dtype` is the operands'. None if C has no such operation."""
    forms = _OPERATORS | (_FOR_FLOATS if dtype.kind == "f" else _FOR_INTEGERS)
    forms |= _FOR_BOOLEANS if dtype == BOOL else {}
    if op.name not in forms:
        return None
    compares = op.name in ("lt", "le", "eq")
    if compares and dtype.kind != "f" and operands[0] == operands[1]:
        return str(int(op.name != "lt"))  # Compilers warn of it.
    text = forms[op.name].format(*operands, f="f" if dtype == FLOAT32 else "")
    narrow = dtype.kind in "iu" and dtype != INT64 and not compares
    return converted(text, INT64, dtype) if narrow else text


def linear_index(*terms: tuple[int, str]) -> str:
    """The sum of these factors times these indices."""
    offset = sum(factor * int(x) for factor, x in terms if x.isdecimal())
    parts = [
        x if factor == 1 else f"{factor} * {x if x.isidentifier() else f'({x})'}"
        for factor, x in terms
        if factor and not x.isdecimal()
    ]
    return " + ".join([*parts, str(offset)] if offset or not parts else parts)


def flat_index(shape: Shape, index: Sequence[str]) -> str:
    """Of an element in a contiguous array."""
    return linear_index(*((math.prod(shape[i + 1 :]), x) for i, x in enumerate(index)))


def without_brackets(expression: str) -> str:
    """Without brackets around the whole."""
    depth = 0
    for i, character in enumerate(expression, 1):
        depth += (character == "(") - (character == ")")
        if not depth:
            return expression[1:-1] if i == len(expression) > 1 else expression
    return expression


def identifier(text: str, taken: Collection[str] = ()) -> str:
    """Letters, digits and underscores, whatever the text has."""
    name = re.sub(r"[^A-Za-z0-9]+", "_", text)[:48].strip("_")
    numbered = (f"{name}_{i}" for i in itertools.count(2))
    return next(x for x in itertools.chain([name], numbered) if x not in taken)


def comment_text(value: object) -> str:
    """A user's name or label in a form that cannot end a comment, or make a trigraph."""
    return re.sub(r"[*?/]", lambda x: f"\\u{ord(x[0]):04x}", json.dumps(value))
