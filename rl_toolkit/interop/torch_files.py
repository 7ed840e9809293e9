"""Reads a state dict that PyTorch saved, without PyTorch and without unpickling.

The pickle's opcodes are only read, as a description of plain data: nothing it names is imported.
"""

import io
import math
import pickletools
import zipfile
from typing import Any

import numpy as np

from rl_toolkit.errors import short_repr
from rl_toolkit.program.ir import Array

MAX_BYTES = 1 << 30
_NAMES = ("collections OrderedDict", "torch FloatStorage", "torch._utils _rebuild_tensor_v2")
_LITERALS = ("BININT", "BININT1", "BININT2", "LONG1", "BINUNICODE", "SHORT_BINUNICODE", "NONE")
_TUPLES = {"EMPTY_TUPLE": 0, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}


def member(archive: zipfile.ZipFile, name: str, limit: int = MAX_BYTES) -> bytes:
    if archive.getinfo(name).file_size > limit:
        raise ValueError(f"its '{name}' is larger than the limit of {limit:,} bytes")
    with archive.open(name) as file:
        return file.read(limit)


def _describe(pickled: bytes) -> Any:
    """Return the pickled dict, with each tensor as the arguments that would rebuild it."""
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[Any, Any] = {}

    def take(start: int) -> tuple[Any, ...]:
        items, stack[start:] = tuple(stack[start:]), []
        return items

    for opcode, value, _ in pickletools.genops(pickled):
        name = opcode.name
        if name in _LITERALS or (name == "GLOBAL" and value in _NAMES):
            stack.append(value)
        elif name in ("NEWTRUE", "NEWFALSE", "EMPTY_DICT"):
            stack.append({} if name == "EMPTY_DICT" else name == "NEWTRUE")
        elif name == "MARK":
            marks.append(len(stack))
        elif name == "TUPLE" or name in _TUPLES:
            stack.append(take(marks.pop() if name == "TUPLE" else len(stack) - _TUPLES[name]))
        elif name in ("BINPUT", "LONG_BINPUT"):
            memo[value] = stack[-1]
        elif name in ("BINGET", "LONG_BINGET"):
            stack.append(memo[value])
        elif name == "REDUCE":
            function, arguments = take(len(stack) - 2)
            stack.append({} if function == _NAMES[0] else arguments)
        elif name in ("SETITEM", "SETITEMS"):
            items = take(len(stack) - 2 if name == "SETITEM" else marks.pop())
            if not all(isinstance(key, str) for key in items[::2]):
                raise ValueError("its weights have keys that are not text")
            stack[-1].update(zip(items[::2], items[1::2], strict=True))
        elif name == "BUILD":
            stack.pop()
        elif name not in ("PROTO", "BINPERSID", "STOP"):
            raise ValueError(
                f"its weights hold more than float32 tensors: {short_repr(value or name)}"
            )
    return stack[-1]


def read_state_dict(data: bytes, prefix: str) -> dict[str, Array]:
    """Return the tensors whose names start with `prefix`, keyed by the rest of their names."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        root = archive.namelist()[0].partition("/")[0]
        order = f"{root}/byteorder"
        dtype = (
            ">f4" if order in archive.namelist() and member(archive, order, 10) == b"big" else "<f4"
        )
        tensors, budget = {}, len(data)
        for name, described in _describe(member(archive, f"{root}/data.pkl", 1 << 20)).items():
            if not name.startswith(prefix):
                continue
            (_, _, key, *_), offset, shape, strides = described[:4]
            raw = member(archive, f"{root}/data/{key[:20]}", budget)
            budget -= len(raw)
            if 4 * math.prod(map(int, shape)) > len(raw):
                raise ValueError(f"its tensor {short_repr(name)} is larger than its data")
            # NumPy refuses an offset or strides that would leave the buffer.
            view: Array = np.ndarray(
                shape, dtype, raw, 4 * int(offset), [4 * int(s) for s in strides]
            )
            tensors[name.removeprefix(prefix)] = np.array(view, np.float32, order="C")
    return tensors
