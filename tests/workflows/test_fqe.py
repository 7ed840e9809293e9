import json
import math
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from helpers import Fixed, Recalling, Walk, assert_same_state, call

import rl_toolkit as rl
from rl_toolkit.agents import DQNAgent, DQNConfig
from rl_toolkit.datasets.dataset import episodes_of
from rl_toolkit.workflows.fqe.discrete import q_values_along

ANYTHING = -math.inf, math.inf


class Paid(Walk):
    """Pays the action, for three steps."""

    length = 3

    def step(self, action):
        self.pay = float(action)
        return super().step(action)


def always(action):
    return DQNAgent(Fixed(np.eye(2)[action]), config=DQNConfig(gamma=0.5))


@pytest.mark.parametrize(("action", "exact"), [(0, 0), (1, 1.75)])
def test_it_values_the_agent_and_not_the_log(action, exact, caplog):
    agent, data = always(action), rl.record(lambda *_: 0, Paid, 100, epsilon=0.6)
    before = agent.clone()
    found = rl.estimate(agent, data, updates=600)
    assert found.mean == pytest.approx(exact, abs=0.03)
    assert found.ci[0] <= exact <= found.ci[1] < found.ci[0] + 0.3
    assert (found.uncovered, caplog.text, agent.spec.spaces) == (0, "", None)
    assert_same_state(agent, before)


def test_a_truncated_episode_is_taken_to_go_on():
    data = rl.record(lambda *_: 0, "rl_toolkit/TimeLimited-v0", 20)
    assert rl.estimate(always(0), data, updates=600).mean == pytest.approx(2, abs=0.03)


def test_it_warns_of_actions_that_the_data_does_not_cover(caplog):
    found = rl.estimate(always(1), rl.record(lambda *_: 0, Paid, 20), updates=300)
    assert (found.uncovered, found.ci) == (1, ANYTHING)
    assert "in 100.0% of its steps" in caplog.text


def test_a_recurrent_agent_follows_the_logged_episodes():
    data = rl.record(lambda *_: 0, "CartPole-v1", 3, epsilon=1)
    for own in {"config": DQNConfig(recurrent="lstm")}, {"model": Recalling(4, 2)}:
        agent, log = DQNAgent.for_env(data, **own), episodes_of(data)
        actor, expected = agent.actor(), []
        for obs, action, ended in zip(data.obs, data.action, data.terminated, strict=True):
            expected.append(actor.q_values(obs))
            actor.act(obs, mask=np.arange(2) == action)
            actor.reset([ended])
        np.testing.assert_allclose(q_values_along(agent, log)[log.before], expected, atol=1e-5)


def test_another_table_is_read_by_the_agents_labels():
    def read(moves, regions):
        table = {"region": regions, "move": moves, "paid": [float(x == "b") for x in moves]}
        roles = {"obs": "region", "action": "move", "reward": "paid", "truncated": None}
        return rl.Dataset.from_table(table | {"over": [1] * len(moves)}, **roles, terminated="over")

    agent = DQNAgent.for_env(read(list("abc"), list("xyz")), model=Fixed([0.0, 1.0, 0.0]))
    found = rl.estimate(agent, read(list("bcbc"), list("yyzz")), updates=400)
    assert found.mean == pytest.approx(1, abs=0.05)


def customers(count=400, months=6, obs=("happy",), seed=0, offers=("gift", "none"), **roles):
    """A month pays 3 from a happy customer. A gift costs 1, and makes them happy for the next."""
    random = np.random.default_rng(seed)
    gift = random.random((count, months)) < 0.3
    happy = np.column_stack([np.zeros(count, bool), gift[:, :-1]])
    table = {
        "id": np.repeat(np.arange(count), months),
        "month": np.tile(np.arange(months), count),
        "happy": np.where(happy, "yes", "no").ravel(),
        "offer": np.where(gift, *offers).ravel(),
        "margin": (3.0 * happy - gift + random.normal(0, 0.3, gift.shape)).ravel(),
    }
    return rl.Dataset.from_table(
        table, obs=obs, action="offer", reward="margin", episode="id", **roles
    )


def generous(row, mask):
    return "gift"


def on_demand(row, mask):
    return "none" if row["happy"] == "yes" else "gift"


def assert_holds(found, value, difference, within):
    assert found.mean == pytest.approx(value, abs=within)
    assert found.ci[0] <= value <= found.ci[1] < math.inf
    assert found.difference_ci[0] <= difference <= found.difference_ci[1] < math.inf


@pytest.mark.parametrize("roles", [{}, {"terminated": True}, {"obs": ["happy", "month"]}])
def test_a_rules_total_is_compared_with_the_logged_returns(roles):
    data = customers(**roles)
    found = rl.estimate(generous, data, horizon=6, against="logged", updates=400)
    assert_holds(found, 5 * 3 - 6, 9 - 0.3 * 9, within=0.4)
    assert found.difference == pytest.approx(found.mean - data.returns.mean())
    assert found.verdict.startswith("It is better than the logged policy by 6.")


@pytest.mark.parametrize(
    ("options", "value", "other"),
    [
        ({"horizon": 1}, -1, -1),
        ({"horizon": 2}, 2, 1),
        ({"horizon": 40}, 40, 77),
        ({"gamma": 0.5}, 0.5 / 0.75, 1),
        ({"gamma": 0.5, "horizon": 2}, 0.5, 0),
        ({"gamma": 0.999}, (3 * 0.999 - 1) / (1 - 0.999**2), 2 * 0.999 / 0.001 - 1),
    ],
)
@pytest.mark.slow
def test_two_rules_over_any_horizon(options, value, other):
    found = rl.estimate(on_demand, customers(), against=generous, updates=300, **options)
    assert_holds(found, value, value - other, within=0.1 + 0.03 * value)


def test_one_long_episode_has_an_interval_too():
    found = rl.estimate(generous, customers(1, 2000), horizon=10, against="logged", updates=300)
    assert_holds(found, 17, 17 - 0.3 * 17, within=0.6)


def test_a_policy_does_not_differ_from_itself():
    found = rl.estimate(generous, customers(), horizon=3, against=generous, updates=50)
    assert (found.difference, found.difference_ci) == (0, (0, 0))
    assert "may be chance" in found.verdict


def test_the_one_action_that_decides_an_episode_must_be_in_the_data():
    class Fork(Paid):
        length = 50

    random = np.random.default_rng(0)

    def logged(obs, mask):
        return int(obs[0] > 0 and random.random() < 0.5)

    found = rl.estimate(always(1), rl.record(logged, Fork, 60), horizon=50, updates=100)
    assert (found.ci, found.uncovered) == (ANYTHING, pytest.approx(1 / 50, rel=0.5))


def test_states_that_the_policy_never_reaches_need_no_coverage():
    x = np.random.default_rng(0).integers(2, size=2000)
    act = np.maximum.accumulate(x.reshape(-1, 10), 1).ravel()  # After a 1, the data never tries 0.
    was = np.roll(act, 1) * (np.arange(2000) % 10 > 0)
    table = {"was": was, "act": act, "gain": 1.0 - act, "id": np.arange(2000) // 10}
    data = rl.Dataset.from_table(table, obs="was", action="act", reward="gain", episode="id")
    found = rl.estimate(lambda row, _: 0, data, horizon=10, updates=300)
    assert found.uncovered == 0
    assert found.ci[0] <= 10 <= found.ci[1] < 12


@pytest.mark.parametrize(
    ("policy", "data", "options", "reason"),
    [
        (generous, {"obs": ["happy", "month"]}, {"horizon": 7}, "'month' moves on at every step"),
        (generous, {}, {"gamma": 1}, "needs a `horizon`"),
        (generous, {"count": 3}, {"horizon": 3}, "too few steps"),
        (lambda *_: 15, {"offers": (10, 20)}, {"horizon": 3}, "does not cover"),
    ],
)
@pytest.mark.slow
def test_where_the_data_cannot_tell_it_says_so(policy, data, options, reason, caplog):
    found = rl.estimate(policy, customers(**data), against="logged", updates=50, **options)
    assert (found.ci, found.difference_ci) == (ANYTHING, ANYTHING)
    assert reason in found.reason and found.reason in caplog.text and found.reason in str(found)


@pytest.mark.parametrize(
    ("policy", "options", "message"),
    [
        (generous, {}, "Give `horizon`"),
        (generous, {"horizon": 0}, "`horizon`"),
        (generous, {"horizon": 3, "against": "loged"}, '`against` must be "logged"'),
        ("agent.safetensors", {}, "`agent` must be an Agent or a function"),
        (lambda *_: 1, {"horizon": 3}, "the table's own actions"),
        (lambda *_: None, {"horizon": 3}, "one of the table's actions"),
    ],
)
def test_bad_arguments(policy, options, message):
    with pytest.raises(rl.InputError, match=message):
        rl.estimate(policy, customers(10), **options)


def test_many_actions_are_told_apart_from_the_policys_own():
    random = np.random.default_rng(0)
    x = random.integers(50, size=3000)
    act = np.where(random.random(3000) < 0.3, x, random.integers(200, size=3000))
    table = {"x": x, "act": act, "gain": x * (act == x), "id": np.arange(3000)}
    roles = {"obs": "x", "action": "act", "reward": "gain", "episode": "id", "terminated": True}
    data = rl.Dataset.from_table(table, **roles)
    found = rl.estimate(lambda row, _: row["x"], data, horizon=1, against="logged", updates=300)
    assert_holds(found, 24.5, 24.5 * 0.6965, within=1)


@pytest.mark.slow
def test_an_offline_run_ends_with_a_verdict_on_episodes_that_it_held_out(capsys, caplog):
    data = customers(obs=["happy", "month"])
    data.save("log")
    result = call(capsys, "train", "--dataset=log", "--offline", "--steps=600", "--out=run")
    comparison = result["comparison"]
    assert 0 < comparison["difference_ci"][0] < comparison["difference"]
    assert (comparison["horizon"], result["estimate"]["ci"]) == (6, [None, None])
    assert json.loads(Path("run/score.json").read_text("utf-8"))["comparison"] == comparison

    rl.run(data, steps=1)
    assert caplog.messages[-1].startswith("The policy has an estimated total")
    assert "no episodes were held out" in rl.run(data, steps=9, holdout=0).comparison.verdict

    rl.estimate(rl.load("run"), data, horizon=6, updates=10)
    assert "has learned from this very data" in caplog.messages[-1]


def test_nothing_is_learned_from_the_episodes_that_are_held_out():
    def trained(change):
        gain = np.arange(20.0) + change * np.repeat(held, 2)
        table = {"x": np.arange(20), "a": [0, 1] * 10, "r": gain, "id": np.arange(20) // 2}
        data = rl.Dataset.from_table(table, obs="x", action="a", reward="r", episode="id")
        config = rl.TrainConfig(holdout=0.3, offline=True)
        return rl.train(DQNAgent.for_env(data, seed=0), data, 30, config=config).agent

    held = episodes_of(customers(10)).held_out(0.3)
    assert np.flatnonzero(held).tolist() == [0, 4, 8]  # Stored runs depend on this choice.
    assert_same_state(trained(0), trained(100))


class Servers(gym.Env):
    """Accepting pays while one of ten servers is free. Busy ones finish slowly."""

    observation_space, action_space = spaces.Box(0, 10, (1,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.free, self.t = 10, 0
        return np.float32([10]), {}

    def step(self, action):
        accepted = bool(action and self.free)
        self.free += self.np_random.binomial(10 - self.free + accepted, 0.06) - accepted
        self.t += 1
        return np.float32([self.free]), float(accepted), False, self.t == 200, {}


@pytest.mark.slow
def test_an_agent_that_often_goes_where_the_log_seldom_does():
    data = rl.record(lambda *_: 0, Servers, 100, epsilon=0.7)
    rows = data.action == 1
    here, there = (x[rows, 0].astype(int) for x in (data.obs, data.next_obs))
    moves = np.zeros((11, 11))
    np.add.at(moves, (here, there), 1)
    moves /= moves.sum(1, keepdims=True)
    by_counting = np.linalg.solve(np.eye(11) - 0.99 * moves, np.arange(11) > 0)[10]
    assert (here == 0).mean() < 0.02
    agent = DQNAgent(Fixed([0.0, 1.0]))
    assert rl.estimate(agent, data).mean == pytest.approx(by_counting, rel=0.08)
