"""The statements of one C function, and the arrays that they use."""

import re
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from rl_toolkit.interop.c import syntax
from rl_toolkit.program.ir import Array, Shape, Type

_TEMPORARY = re.compile(r"@\d+")
INDENT = "    "


class Code:
    def __init__(self) -> None:
        self._blocks: list[list[str]] = []
        self._depth = self._counters = 0
        self._temporaries: dict[str, Type] = {}
        self._constants: dict[str, Array] = {}

    def block(self, remark: str = "") -> None:
        """A temporary array lives from the first block that names it to the last."""
        self._blocks.append([f"/* {remark} */"] if remark else [])

    def line(self, text: str) -> None:
        self._blocks[-1].append(INDENT * self._depth + text)

    @contextmanager
    def loops(self, shape: Shape, scoped: bool = False) -> Iterator[list[str]]:
        """Gives an index for each axis. If `scoped`, what is declared inside stays there."""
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
        name = syntax.identifier(hint, self._constants)
        self._constants[name] = values
        return name

    def statements(self) -> str:
        """With the declarations. Temporaries whose lives do not overlap share an array."""
        texts = ["\n".join(block) for block in self._blocks]
        last = {name: i for i, text in enumerate(texts) for name in _TEMPORARY.findall(text)}
        arrays: list[tuple[str, int, int]] = []  # Each one's C type, size and last block.
        names: dict[str, str] = {}
        for i, text in enumerate(texts):
            for name in dict.fromkeys(x for x in _TEMPORARY.findall(text) if x not in names):
                type_ = self._temporaries[name]
                kind, size = syntax.type_name(type_.dtype), max(type_.size, 1)
                free = [k for k, x in enumerate(arrays) if x[0] == kind and x[2] < i]
                k = min(free, key=lambda k: abs(arrays[k][1] - size), default=len(arrays))
                arrays[k : k + 1] = [(kind, max(size, arrays[k][1] if free else 1), last[name])]
                names[name] = f"t{k}"
        declared = "\n".join(f"{kind} t{k}[{size}];" for k, (kind, size, _) in enumerate(arrays))
        whole = "\n\n".join(filter(None, [declared, *texts]))
        return textwrap.indent(_TEMPORARY.sub(lambda x: names[x[0]], whole), INDENT)

    def definitions(self) -> list[str]:
        """The constants and helpers that the statements use."""
        used = set(re.findall(r"\w+", "\n".join(x for block in self._blocks for x in block)))
        helpers = [text for name, text in syntax.HELPERS.items() if name in used]
        return [*(_defined(k, x) for k, x in self._constants.items() if k in used), *helpers]


def _defined(name: str, values: Array) -> str:
    numbers: Sequence[str] = [syntax.literal(np.asarray(x)) for x in values.flat]
    rows = (", ".join(numbers[i : i + 6]) for i in range(0, len(numbers), 6))
    head = f"static const {syntax.type_name(values.dtype)} {name}[{values.size}]"
    shape = f" /* {' x '.join(map(str, values.shape))} */" if values.ndim > 1 else ""
    return f"{head} = {{{shape}\n" + "".join(f"{INDENT}{row},\n" for row in rows) + "};"
