import re

import numpy as np
import pytest

import rl_toolkit as rl
from rl_toolkit import nn, optim

X = rl.tensor([[1.0, 2.0], [3.0, 5.0]])
HABITS = {
    "x[:, None]": lambda: X.unsqueeze(1),
    "reshape": lambda: X.view(-1),
    "transpose": lambda: X.permute(1, 0),
    "take_along_axis": lambda: X.gather(1, X),
    "clip": lambda: X.clamp(0, 1),
    "`sum` takes `axis=`": lambda: X.sum(dim=1),
    "`stack` takes `axis=`": lambda: rl.stack([X], dim=1),
    "keepdims=": lambda: X.max(1, keepdim=True),
    "grads[parameter]": lambda: nn.Linear(1, 1).weight.grad,
    "new gradients": lambda: optim.Adam().zero_grad(),
    "loss.backward()": lambda: nn.Linear(1, 1).zero_grad(),
    "Adam(lr=...)": lambda: optim.Adam(nn.Linear(1, 1).parameters(), lr=0.1),
    "SGD(lr=...)": lambda: optim.SGD(params=nn.Linear(1, 1).parameters()),
    "astype": lambda: np.mean(X, dtype="float64"),
}


@pytest.mark.parametrize("ours", HABITS)
def test_the_error_names_our_call(ours):
    with pytest.raises((AttributeError, TypeError, rl.InputError), match=re.escape(ours)):
        HABITS[ours]()


@pytest.mark.parametrize("function", [np.mean, np.sum, np.max, np.var, np.argmax, np.cumsum])
@pytest.mark.parametrize("axis", [None, 0])
def test_numpys_functions_take_a_tensor(function, axis):
    np.testing.assert_allclose(function(X, axis=axis), function(X.numpy(), axis=axis))


def test_a_property_keeps_its_own_error():
    class Broken(nn.Module):
        @property
        def width(self):
            return self.absent

    with pytest.raises(AttributeError, match="absent"):
        Broken().width  # noqa: B018
