import gc
import weakref

import numpy as np
import pytest

import rl_toolkit as rl
from rl_toolkit import nn
from rl_toolkit.autodiff.prepared import Execution, PreparedCall


class Tally(nn.Module):
    def __init__(self, jit):
        self.jit, self.factor, self.total = jit, 1, rl.Variable(0.0)

    def __execution__(self):
        return Execution(self.jit)


def add(tally, first, second):
    tally.total.assign(tally.total + tally.factor * (first + second).sum())
    return tally.total + 0, None


def prepared(tally):
    return PreparedCall(add, tally, np.zeros(2, "float32"), np.ones(2, "float32"))


@pytest.mark.parametrize("jit", [True, False])
def test_values_stay_until_they_are_replaced(jit):
    call = prepared(tally := Tally(jit))
    seen = [call.run(values)[0].item() for values in ([], [[1, 2]], [0, 10], [], [1])]
    assert seen == [2, 7, 27, 47, 69]
    assert tally.total.item() == 69


@pytest.mark.parametrize("jit", [True, False])
def test_changes_to_the_owner_are_followed(jit):
    call = prepared(tally := Tally(jit))
    call.run([0, 5])
    tally.factor = 2
    assert call.run()[0] == 30
    tally.jit, tally.total = not jit, rl.Variable(100.0)
    assert call.run([1])[0] == 124


@pytest.mark.parametrize("jit", [True, False])
def test_the_owner_is_not_kept_alive(jit):
    call = prepared(tally := Tally(jit))
    call.run()
    watcher = weakref.ref(tally)
    gc.disable()
    del tally
    alive = watcher() is not None
    gc.enable()
    assert not alive
