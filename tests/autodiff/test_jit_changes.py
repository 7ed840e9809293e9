"""Compiled calls equal eager ones with aliased arguments, and after any change between calls."""

import dataclasses
import functools
import os
import pickle
import subprocess
import sys
import types

import numpy as np
import pytest
from helpers import random_batch
from hypothesis import given
from hypothesis import strategies as st

import rl_toolkit as rl
from rl_toolkit import nn, optim
from rl_toolkit.agents import DQNAgent, td_loss
from rl_toolkit.autodiff.calls import Call
from rl_toolkit.autodiff.context import scope

X = np.float32([1, 2])
GAIN = 1.0


def slope(a, b):
    return rl.grad((a * b).sum(), a)


def test_a_gradient_follows_every_path_through_the_arguments(caplog):
    x, y = (rl.tensor([3.0], requires_grad=True) for _ in range(2))
    compiled = rl.jit(slope)
    assert (compiled(x, y).item(), caplog.text) == (3, "")
    assert (compiled(x, x).item(), compiled(x, x * x).item()) == (6, 27)
    assert caplog.text.count("`slope` runs uncompiled") == 1
    assert rl.jit(lambda a: slope(a, x))(x).item() == 6
    square = x * x
    assert rl.jit(lambda a: slope(a, square))(x).item() == 27
    with pytest.raises(rl.AutodiffError, match="came out of a `jit`"):
        compiled(x, rl.jit(lambda a: a * a)(x))


def test_a_step_gets_the_part_of_its_gradient_that_was_computed_outside():
    def step(model, optimizer, features, scale):
        optimizer.step(model, (model(features) * scale.relu()).sum().backward())

    eager = nn.Linear(2, 2)
    compiled = eager.clone()
    step(eager, optim.SGD(0.1), eager(X), rl.tensor(2.0))
    rl.jit(step)(compiled, optim.SGD(0.1), compiled(X), 2.0)
    np.testing.assert_allclose(compiled.weight, eager.weight, rtol=1e-6)


def test_results_of_compiled_calls_may_go_in_where_their_past_does_not_matter(caplog):
    x, descend = rl.tensor([8.0], requires_grad=True), rl.jit(lambda x: x - slope(x, x) / 4)
    assert descend(descend(descend(x))).item() == 1
    model, teacher = nn.Linear(2, 1), nn.Linear(2, 1)
    error = rl.jit(lambda model, y: (model(X) - y).sum().backward()[model.bias])
    assert error(model, rl.jit(lambda net: net(X))(teacher)).item() == 1
    assert not caplog.text


class Scaled(nn.Module):
    offset = 0.0

    def __init__(self):
        self.table = np.float32([1, 1])

    def forward(self, x):
        return x * (self.table * 2) * GAIN + self.offset


class Slotted:
    __slots__ = ("k",)


@dataclasses.dataclass(frozen=True)
class Frozen:
    def __call__(self, x):
        return x * GAIN


class World:
    """Every way in which a function may come by a value, and a way to change each."""

    rate = 1.0

    def __init__(self):
        nest = types.SimpleNamespace
        self.deep = nest(a=nest(b=nest(c=nest(net=nn.Linear(2, 2)))))
        self.module, self.slotted, self.options = Scaled(), Slotted(), {"k": [1.0]}
        self.slotted.k, self.array, self.hidden = 1.0, np.float32([1, 1]), 1.0
        k = 1.0
        self.inner, self.frozen = rl.jit(lambda x: x * k), Frozen()
        self.own_derivative = rl.custom_vjp(lambda x: x, lambda g, *_: g * k)

        def rebind(value):
            nonlocal k
            k = value

        self.changes = [
            rebind,
            lambda v: globals().update(GAIN=v),
            lambda v: setattr(self.deep.a.b.c, "net", nn.Linear(2, 2)),
            lambda v: self.module.table.fill(v),
            lambda v: setattr(Scaled, "offset", v),
            lambda v: setattr(self.slotted, "k", v),
            lambda v: self.options["k"].__setitem__(0, v),
            lambda v: self.array.fill(v),
            lambda v: setattr(self, "rate", v),
            lambda v: setattr(self, "hidden", v),
        ]

    @property
    def shown(self):
        return self.hidden

    def eagerly(self, a, b):
        with scope(uncompiled=True):
            return self(a, b)

    def __call__(self, a, b):
        y = self.deep.a.b.c.net(self.module(a)) * self.inner(self.frozen(self.own_derivative(b)))
        y = y * self.slotted.k * self.options["k"][0] * self.array * self.rate * self.shown
        return rl.concatenate([y, *rl.grad((y * a).sum(), [a, b])])


ARGUMENTS = [
    lambda x, y: (x, y),
    lambda x, y: (x, x),
    lambda x, y: (x, x * y),
    lambda x, y: (y * 2, x),
]


@given(st.lists(st.tuples(st.integers(0, 9), st.sampled_from(ARGUMENTS)), min_size=1, max_size=3))
def test_random_changes_and_aliases(steps):
    world = World()
    compiled = rl.jit(world)
    x, y = (rl.tensor(X * k, requires_grad=True) for k in (1, -0.5))
    compiled(x, y)
    for i, (change, arguments) in enumerate(steps):
        world.changes[change](GAIN % 3 + 0.25 * (i + 1))
        np.testing.assert_allclose(
            compiled(*arguments(x, y)), world.eagerly(*arguments(x, y)), rtol=1e-4, atol=1e-4
        )


@pytest.mark.parametrize("change", range(10))
def test_each_change_is_seen(change):
    world, (x, y) = World(), (rl.tensor(X, requires_grad=True) for _ in range(2))
    compiled = rl.jit(world)
    before = compiled(x, y).numpy()
    world.changes[change](7.0 + change)
    assert not np.allclose(before, world.eagerly(x, y))
    np.testing.assert_allclose(compiled(x, y), world.eagerly(x, y), rtol=1e-4)


@pytest.mark.parametrize("name", ["numpy_tricks", "rl_toolkit_extras", "helper"])
def test_a_users_module_is_followed_whatever_its_name(name, monkeypatch):
    monkeypatch.setitem(sys.modules, name, module := types.ModuleType(name))
    exec("K = 1\nL = 1\ndef scaled(x): return x * K", vars(module))
    scaled = module.scaled
    compiled = rl.jit(lambda x: scaled(x) + module.L)
    compiled(X)
    module.K = 2
    assert compiled(X).tolist() == [3, 5]
    module.L = 0
    assert compiled(X).tolist() == [2, 4]


class Penalised:
    weight, calls = 0.0, 0

    def __call__(self, agent, batch, target):
        self.calls += 1
        return td_loss(agent, batch, target).value + self.weight


def test_an_agent_and_its_clone_learn_alike_after_their_loss_has_changed():
    agent, batch = DQNAgent.for_env("CartPole-v1", loss_fn=Penalised()), random_batch()
    target = agent.clone()
    agent.update(batch, target)
    agent.loss_fn.weight = 100.0
    twin = agent.clone()
    assert agent.update(batch, target).loss == twin.update(batch, target).loss > 100
    traced = agent.loss_fn.calls
    agent.update(batch, target)
    assert agent.loss_fn.calls == traced


def test_a_loss_may_read_the_trainers_step():
    def loss_fn(agent, batch, target):
        return 0 * td_loss(agent, batch, target).value + trainer.step

    config = rl.TrainConfig(learning_starts=0, train_freq=10, log_every=10, eval_every=0)
    trainer = rl.Trainer(
        DQNAgent.for_env("CartPole-v1", loss_fn=loss_fn), "CartPole-v1", 30, config=config
    )
    trainer.run()
    assert [row["loss"] for row in trainer.history] == [10, 20, 30]


def test_a_function_may_change_what_it_reads_once_but_not_always():
    box = types.SimpleNamespace(cache=None, k=1.0)

    def lazily(x):
        box.cache = 3.0 if box.cache is None else box.cache
        return x * box.cache

    def decaying(x):
        box.k *= 0.5
        return x * box.k

    lazily, decaying = rl.jit(lazily), rl.jit(decaying)
    assert [lazily(X)[0].item() for _ in range(5)] == [3] * 5
    assert [decaying(X)[0].item() for _ in range(2)] == [0.5, 0.25]
    with pytest.raises(rl.TraceError, match="changes a Python value that it also reads"):
        decaying(X)


@rl.jit
def doubled(x):
    return 2 * x


class Tripler:
    @rl.jit
    def apply(self, x):
        return 3 * x


def test_decorated_functions_and_methods_pickle():
    for function, k in (doubled, 2), (Tripler().apply, 3), (rl.jit(functools.partial(doubled)), 2):
        assert pickle.loads(pickle.dumps(function))(X).tolist() == [k, 2 * k]


def test_hundreds_of_clones_keep_their_calls(monkeypatch):
    forward, models = rl.jit(lambda model: model(X)), [nn.Linear(2, 1) for _ in range(200)]
    expected = [forward(model).item() for model in models]
    monkeypatch.delattr(Call, "__init__")
    assert [forward(model).item() for model in models] == expected


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_fork_while_another_thread_compiles():
    script = """
import itertools, os, signal, threading
import numpy as np, rl_toolkit as rl
def compile(n): return rl.jit(lambda x: (x @ x).tanh().sum())(np.ones((n, n), "f"))
compile(1)
stop = threading.Event()
def work():
    for n in itertools.takewhile(lambda _: not stop.is_set(), itertools.count(3)): compile(n)
(thread := threading.Thread(target=work)).start()
for _ in range(8):
    if not (child := os.fork()):
        signal.alarm(30), compile(2), os._exit(0)
    print(os.waitpid(child, 0)[1], end="")
stop.set(), thread.join()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "0" * 8


def test_attributes_that_only_share_a_name_with_what_is_read_cause_no_trace():
    class Learner:
        def __init__(self):
            self.model, self.optimizer, self.traces = nn.Linear(4, 1), optim.SGD(0.1), np.zeros(1)

        @rl.jit
        def learn(self, batch):
            self.traces[0] += 1
            self.optimizer.step(self.model, self.model(batch.obs).sum().backward())

    (learner := Learner()).learn(random_batch())
    for step in range(6):
        if step == 1:  # One more trace has shown that the new attributes have no effect.
            traced = learner.traces.copy()
        learner.step, learner.obs = step, np.full(4, step)
        learner.learn(random_batch())
    assert learner.traces == traced


def test_a_value_that_is_read_once_and_then_replaced_is_not_taken_for_a_counter():
    box = types.SimpleNamespace(k=1.0)

    @rl.jit
    def decaying(x):
        k = box.k
        box.k = k / 2
        return x * k

    assert [decaying(X)[0].item() for _ in range(2)] == [1, 0.5]


def test_operators_and_constructors_are_followed():
    first = second = 1.0

    class Gain:
        def __init__(self):
            self.k = first

        def __mul__(self, x):
            return x * self.k * second

    compiled = rl.jit(lambda x: Gain() * x)
    compiled(X)
    first = 2.0
    assert compiled(X).tolist() == [2, 4]
    second = 3.0
    assert compiled(X).tolist() == [6, 12]


def test_traces_for_objects_that_have_died_leave_the_cache_in_turn():
    class Settings:
        factor = 2

    scaled = rl.jit(lambda x, settings: x * settings.factor)
    assert {scaled(np.ones(()), Settings()).item() for _ in range(200)} == {2}
