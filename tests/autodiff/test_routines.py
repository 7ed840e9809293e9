"""Loops and branches of calls do what the same Python would."""

import sys

import numpy as np
import pytest

import rl_toolkit as rl
from rl_toolkit import nn
from rl_toolkit.autodiff.indexing import ensure, put_rows
from rl_toolkit.autodiff.prepared import Execution, PreparedCall
from rl_toolkit.autodiff.routines import Routine
from rl_toolkit.devices import find_device
from rl_toolkit.devices.control_flow import If, While


class Collatz(nn.Module):
    """Notes each odd number on the way from `start` to 1."""

    def __init__(self, start, device="cpu", jit=True):
        self.n, self.count, self.odd = rl.Variable(start), rl.Variable(0), rl.Variable([0] * 50)
        self.weight = nn.Parameter([1.0])
        self.jit, self.limit = jit, 10**9
        self.to(device)

    def __execution__(self):
        return Execution(self.jit, 1, find_device(self.device))

    def routine(self, *more):
        def call(function):
            return PreparedCall(function, self)

        halving = While(call(is_even), [call(halve)])
        climbing = If(call(goes_on), [call(climb), *more])
        return Routine([While(call(goes_on), [halving, climbing])])

    def noted(self):
        return self.odd.tolist()[: int(self.count)]


def goes_on(x):
    return x.n > 1


def is_even(x):
    return x.n % 2 == 0


def halve(x):
    x.n.assign(x.n // 2)


def climb(x):
    x.odd.assign(put_rows(x.odd, x.count[None], x.n[None]))
    x.count.assign(x.count + 1)
    x.n.assign(3 * x.n + 1)
    x.weight.assign(x.weight * 2)
    ensure(x.n < x.limit, OverflowError, "Too high.")


def finish(routine):
    while not routine.run():
        pass


@pytest.mark.parametrize("jit", [True, False])
def test_nested_loops_and_branches(device, jit):
    finish((x := Collatz(14, device, jit)).routine())
    assert x.noted() == [7, 11, 17, 13, 5]


def test_a_failed_check_keeps_all_that_came_before_it(device):
    x = Collatz(14, device)
    x.limit, routine = 50, x.routine()
    with pytest.raises(OverflowError, match="Too high"):
        finish(routine)
    assert (x.noted(), int(x.n)) == ([7, 11], 17)
    x.limit = 60
    finish(routine)
    assert x.noted() == [7, 11, 17, 13, 5]


def test_python_steps_see_the_state_and_may_change_the_code_or_leave(device):
    x, seen = Collatz(14, device), []

    def look():
        seen.append(int(x.n))
        if len(seen) == 2:
            routine.leave()
        if len(seen) == 4:
            x.limit = 0

    routine = x.routine(look)
    assert (routine.run(), seen) == (False, [22, 34])
    with pytest.raises(OverflowError):
        finish(routine)
    assert seen == [22, 34, 52, 40]


def test_a_tape_from_before_is_refused_afterwards(device):
    x = Collatz(14, device)
    finish(routine := x.routine())
    x.n.assign(14)
    loss = (x.weight * x.weight).sum()
    finish(routine)
    with pytest.raises(rl.AutodiffError):
        loss.backward()


def count_up(x):
    x.n.assign(x.n + 1)


@pytest.mark.parametrize("device", ["llvm", "xla:cpu"], indirect=True)
def test_an_endless_loop_makes_many_passes_without_python_and_then_returns(device):
    x, calls = Collatz(2, device), []
    routine = Routine([While(PreparedCall(goes_on, x), [PreparedCall(count_up, x)])])
    assert not routine.run()
    before = int(x.n)
    sys.setprofile(lambda *_: calls.append(None))
    try:
        assert not routine.run()
    finally:
        sys.setprofile(None)
    assert len(calls) < 2000 < 10_000 < int(x.n) - before


def test_rows_that_are_put_twice_or_read_afterwards(device):
    a, b = (rl.Variable(np.arange(4), device=device) for _ in range(2))

    @rl.jit
    def put(rows):
        a.assign(put_rows(put_rows(a, rows, a[2:]), rows[1:], a[:1]))
        b.assign(put_rows(b, rows, rows * 10))
        return b.sum()

    assert int(put(np.array([1, 3]))) == 42
    assert (a.tolist(), b.tolist()) == ([0, 2, 2, 0], [0, 10, 2, 30])
