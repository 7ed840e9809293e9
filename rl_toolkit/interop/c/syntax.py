"""Writes C: names, numbers, elementwise primitives, and the statements of a function."""

import itertools
import json
import math
import re
import textwrap
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from rl_toolkit.program.ir import BOOL, FLOAT32, INT64, Array, DType, Primitive, Shape, Type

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
    """Return a C literal that reads back as exactly this number."""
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
    """Return the C expression of a primitive on operands of `dtype`, or None if C has none."""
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
    """Return the C expression for a sum of (factor, index) terms."""
    offset = sum(factor * int(x) for factor, x in terms if x.isdecimal())
    parts = [
        x if factor == 1 else f"{factor} * {x if x.isidentifier() else f'({x})'}"
        for factor, x in terms
        if factor and not x.isdecimal()
    ]
    return " + ".join([*parts, str(offset)] if offset or not parts else parts)


def flat_index(shape: Shape, index: Sequence[str]) -> str:
    """Return the C expression for an element's position in a contiguous array."""
    return linear_index(*((math.prod(shape[i + 1 :]), x) for i, x in enumerate(index)))


def without_brackets(expression: str) -> str:
    """Remove the parentheses around a whole expression."""
    depth = 0
    for i, character in enumerate(expression, 1):
        depth += (character == "(") - (character == ")")
        if not depth:
            return expression[1:-1] if i == len(expression) > 1 else expression
    return expression


def identifier(text: str, taken: Collection[str] = ()) -> str:
    """Turn any text into a C identifier that is not among `taken`, even in capitals."""
    name = re.sub(r"[^A-Za-z0-9]+", "_", text)[:48].strip("_")
    numbered = (f"{name}_{i}" for i in itertools.count(2))
    capitals = {x.upper() for x in taken}
    return next(x for x in itertools.chain([name], numbered) if x.upper() not in capitals)


def comment_text(value: object) -> str:
    """Escape a user's name or label, so that it cannot end a comment or form a trigraph."""
    return re.sub(r"[*?/]", lambda x: f"\\u{ord(x[0]):04x}", json.dumps(value))


_TEMPORARY = re.compile(r"@\d+")
INDENT = "    "


class Code:
    def __init__(self) -> None:
        self._blocks: list[list[str]] = []
        self._depth = self._counters = 0
        self._temporaries: dict[str, Type] = {}
        self._constants: dict[str, Array] = {}

    def block(self, remark: str = "") -> None:
        """Start a block. A temporary array lives from the first block that names it to the last."""
        self._blocks.append([f"/* {remark} */"] if remark else [])

    def line(self, text: str) -> None:
        self._blocks[-1].append(INDENT * self._depth + text)

    @contextmanager
    def loops(self, shape: Shape, scoped: bool = False) -> Iterator[list[str]]:
        """Open a loop per axis, and yield their indices. If `scoped`, declarations stay inside."""
        index, before = [], (self._depth, self._counters)
        for size in shape:
            if size == 1:
                index.append("0")
                continue
            i = "ijklmnop"[self._counters] if self._counters < 8 else f"i{self._counters}"
            self.line(f"for (int {i} = 0; {i} < {size}; {i}++) {{")
            index.append(i)
            self._depth, self._counters = self._depth + 1, self._counters + 1
        if scoped and self._depth == before[0]:
            self.line("{")
            self._depth += 1
        yield index
        while self._depth > before[0]:
            self._depth -= 1
            self.line("}")
        self._counters = before[1]

    def temporary(self, type_: Type) -> str:
        self._temporaries[name := f"@{len(self._temporaries)}"] = type_
        return name

    def constant(self, hint: str, values: Array) -> str:
        name = identifier(hint, self._constants)
        self._constants[name] = values
        return name

    def statements(self) -> str:
        """Return the function's body. Temporaries whose lives do not overlap share an array."""
        texts = ["\n".join(block) for block in self._blocks]
        last = {name: i for i, text in enumerate(texts) for name in _TEMPORARY.findall(text)}
        arrays: list[tuple[str, int, int]] = []  # Each one's C type, size and last block.
        names: dict[str, str] = {}
        for i, text in enumerate(texts):
            for name in dict.fromkeys(x for x in _TEMPORARY.findall(text) if x not in names):
                type_ = self._temporaries[name]
                kind, size = type_name(type_.dtype), max(type_.size, 1)
                free = [k for k, x in enumerate(arrays) if x[0] == kind and x[2] < i]
                k = min(free, key=lambda k: abs(arrays[k][1] - size), default=len(arrays))
                arrays[k : k + 1] = [(kind, max(size, arrays[k][1] if free else 1), last[name])]
                names[name] = f"t{k}"
        declared = "\n".join(f"{kind} t{k}[{size}];" for k, (kind, size, _) in enumerate(arrays))
        whole = "\n\n".join(filter(None, [declared, *texts]))
        return textwrap.indent(_TEMPORARY.sub(lambda x: names[x[0]], whole), INDENT)

    def definitions(self) -> list[str]:
        """Return the definitions of the constants and helpers that the statements use."""
        used = set(re.findall(r"\w+", "\n".join(x for block in self._blocks for x in block)))
        helpers = [text for name, text in HELPERS.items() if name in used]
        return [*(_defined(k, x) for k, x in self._constants.items() if k in used), *helpers]


def _defined(name: str, values: Array) -> str:
    numbers: Sequence[str] = [literal(np.asarray(x)) for x in values.flat]
    rows = (", ".join(numbers[i : i + 6]) for i in range(0, len(numbers), 6))
    head = f"static const {type_name(values.dtype)} {name}[{values.size}]"
    shape = f" /* {' x '.join(map(str, values.shape))} */" if values.ndim > 1 else ""
    return f"{head} = {{{shape}\n" + "".join(f"{INDENT}{row},\n" for row in rows) + "};"
