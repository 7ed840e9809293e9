"""Divides large launches among a team of threads, which lasts for one call.

Starting a thread can take 100 microseconds, so helpers start once, and poll between launches. The
shares of all launches are numbered in order. The caller releases one launch's shares at a time,
and works on them too. Whoever is free claims the next, so none waits for a helper that starts late,
or not at all.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from rl_toolkit.devices.llvm.emit import Function
from rl_toolkit.devices.native.schedule import Launch
from rl_toolkit.program.ir import BOOL, INT64

_CYCLES_PER_SHARE = 150_000  # Less work than this does not repay handing it over.

# A team is four words: shares released (-1 dismisses the helpers), claimed and done; the table.
_RUNTIME = """
define internal void @work_or_yield(ptr %team) #0 {
  %claimed = getelementptr i64, ptr %team, i64 1
  %next = load atomic i64, ptr %claimed monotonic, align 8
  %released = load atomic i64, ptr %team acquire, align 8
  %any = icmp slt i64 %next, %released
  br i1 %any, label %claim, label %idle
claim:
  %after = add i64 %next, 1
  %attempt = cmpxchg ptr %claimed, i64 %next, i64 %after monotonic monotonic
  %won = extractvalue { i64, i1 } %attempt, 1
  br i1 %won, label %work, label %idle
work:
  %slot = getelementptr i64, ptr %team, i64 3
  %table = load ptr, ptr %slot
  call void @share(ptr %table, i64 %next)
  %done = getelementptr i64, ptr %team, i64 2
  atomicrmw add ptr %done, i64 1 release
  ret void
idle:
  call void @yield()
  ret void
}

define internal ptr @help(ptr %team) #0 {
  call i64 @flush_denormals()
  br label %again
again:
  call void @work_or_yield(ptr %team)
  %released = load atomic i64, ptr %team monotonic, align 8
  %dismissed = icmp slt i64 %released, 0
  br i1 %dismissed, label %end, label %again
end:
  ret ptr null
}

define internal void @finish_shares(ptr %team, i64 %total) #0 {
  store atomic i64 %total, ptr %team release, align 8
  %done = getelementptr i64, ptr %team, i64 2
  br label %again
again:
  call void @work_or_yield(ptr %team)
  %count = load atomic i64, ptr %done acquire, align 8
  %finished = icmp eq i64 %count, %total
  br i1 %finished, label %end, label %again
end:
  ret void
}
"""


def runtime(shares: Sequence[str]) -> str:
    """Return the thread pool's functions, given the names of those that run one share each."""
    cases = " ".join(f"i64 {i}, label %s{i}" for i in range(len(shares)))
    lines = [
        "define internal void @share(ptr %table, i64 %number) #0 {",
        f"switch i64 %number, label %s0 [{cases}]",
        *(f"s{i}:\ncall void {name}(ptr %table)\nret void" for i, name in enumerate(shares)),
        "}",
    ]
    return "\n".join([_RUNTIME, *lines])


@contextmanager
def running_pool(f: Function, helpers: int) -> Iterator[str]:
    """Run helper threads for the duration of the block, and yield the address of their team."""
    team, started = f.scratch(4, INT64), []
    for i in range(3):
        (team + i).store(f.literal(0, INT64))
    f.line(f"store ptr %table, ptr {(team + 3).name}")
    for _ in range(helpers):
        thread = f.scratch(1, INT64)
        start = f"call i1 @start_thread(ptr {thread.name}, ptr @help, ptr {team.name})"
        started.append((f.value(start, BOOL), thread))
    yield team.name
    f.line(f"store atomic i64 -1, ptr {team.name} monotonic, align 8")
    for running, thread in started:
        f.when(running, f"call void @join_thread({thread.load()})")


def divide(launch: Launch, threads: int) -> list[Launch]:
    """Split a launch into shares that write disjoint memory, so any count gives the same result."""
    if threads == 1 or not (found := launch.kernel.divisible()):
        return [launch]
    axis, cycles = found
    count = max(1, min(threads, axis.size, int(cycles / _CYCLES_PER_SHARE)))
    size = -(-axis.size // count)
    if axis.size >= 64 * count:
        size += -size % 64
    return [
        Launch(
            launch.kernel.shortened(min(size, axis.size - start)),
            [
                replace(view, offset=view.offset + start * stride)
                for view, stride in zip(launch.views, axis.strides, strict=True)
            ],
        )
        for start in range(0, axis.size, size)
    ]
