"""Runs the rows of a routine natively, up to the first that needs Python.

It is compiled once, since a routine's tasks and jumps are only data to it.
"""

import ctypes
import functools

from rl_toolkit.devices.llvm.engine import load_module

# The layouts are those of `devices.itinerary`. A task that fails has changed nothing, so it is left
# to Python, which runs it again and raises.
_TEXT = """
%Head = type { i64, i64, i64 }
%Row = type { ptr, ptr, ptr, i64, i64, i64, i64, i64 }

define i64 @run(ptr %head) nounwind {
start:
  %fuel.place = getelementptr %Head, ptr %head, i64 0, i32 1
  %marks.place = getelementptr %Head, ptr %head, i64 0, i32 2
  %rows = getelementptr %Head, ptr %head, i64 1
  %first = load i64, ptr %head
  br label %look
look:
  %at = phi i64 [%first, %start], [%next, %go.on]
  %row.place = getelementptr %Row, ptr %rows, i64 %at
  %row = load %Row, ptr %row.place
  %function = extractvalue %Row %row, 0
  %least.fuel = extractvalue %Row %row, 5
  %fuel = load volatile i64, ptr %fuel.place
  %in.python = icmp eq ptr %function, null
  %empty = icmp slt i64 %fuel, %least.fuel
  %stops = or i1 %in.python, %empty
  br i1 %stops, label %end, label %call
call:
  %pointers = extractvalue %Row %row, 1
  %status = call i32 %function(ptr %pointers)
  %failed = icmp ne i32 %status, 0
  br i1 %failed, label %end, label %go.on
go.on:
  %cost = extractvalue %Row %row, 6
  %before = load volatile i64, ptr %fuel.place
  %left = sub i64 %before, %cost
  store volatile i64 %left, ptr %fuel.place
  %mark = extractvalue %Row %row, 7
  %marks = load i64, ptr %marks.place
  %marked = or i64 %marks, %mark
  store i64 %marked, ptr %marks.place
  %answer.place = extractvalue %Row %row, 2
  %answer = load i8, ptr %answer.place
  %holds = icmp ne i8 %answer, 0
  %yes = extractvalue %Row %row, 3
  %no = extractvalue %Row %row, 4
  %next = select i1 %holds, i64 %yes, i64 %no
  br label %look
end:
  ret i64 %at
}
"""


@functools.cache
def _loaded() -> tuple[object, int]:
    return load_module(_TEXT)


def driver_for(head: int, *, holds_lock: bool) -> "functools.partial[int]":
    """It gives the row at which it stopped. `holds_lock` keeps Python's other threads waiting."""
    _, address = _loaded()
    kind = ctypes.PYFUNCTYPE if holds_lock else ctypes.CFUNCTYPE
    return functools.partial(kind(ctypes.c_int64, ctypes.c_void_p)(address), ctypes.c_void_p(head))
