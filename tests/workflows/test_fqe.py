import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from helpers import Fixed, Recalling, Walk, assert_same_state

import rl_toolkit as rl
from rl_toolkit.agents import DQNAgent, DQNConfig
from rl_toolkit.datasets.dataset import episodes_of
from rl_toolkit.workflows.fqe.discrete import q_values_along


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
    assert found.ci[0] < found.mean < found.ci[1]
    assert (found.uncovered, caplog.text, agent.spec.spaces) == (0, "", None)
    assert_same_state(agent, before)


def test_a_truncated_episode_is_taken_to_go_on():
    data = rl.record(lambda *_: 0, "rl_toolkit/TimeLimited-v0", 20)
    assert rl.estimate(always(0), data, updates=600).mean == pytest.approx(2, abs=0.03)


def test_it_warns_of_actions_that_the_data_does_not_cover(caplog):
    found = rl.estimate(always(1), rl.record(lambda *_: 0, Paid, 20), updates=300)
    assert found.uncovered == 1
    assert "100% of the dataset's steps" in caplog.text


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
