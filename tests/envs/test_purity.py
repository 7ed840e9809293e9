"""A tensor environment is refused if compiling it would freeze something that changes."""

import random
import time

import gymnasium as gym
import numpy as np
import pytest

import rl_toolkit as rl

GENERATOR = np.random.default_rng(0)


class Shop(rl.envs.TensorEnv):
    observation_space, action_space = gym.spaces.Box(0, 99, (1,)), gym.spaces.Discrete(2)
    max_episode_steps = 10

    def __init__(self, demand=lambda shop: 1.0, terminated=False):
        self.demand, self.terminated = demand, terminated
        self.generator, self.clock, self.calls = np.random.default_rng(0), {"t": 0}, 0

    def start(self, n, random):
        return rl.zeros(n)

    def step(self, stock, action, random):
        sold = rl.minimum(stock, float(self.demand(self)))  # 0 at first, whatever the demand.
        return stock - sold + action, sold, self.terminated

    def observe(self, stock):
        return stock[:, None]


def count(shop):
    shop.calls += 1
    return 1


def tick(shop):
    shop.clock["t"] += 1
    return shop.clock["t"] > 1000


def train(**arguments):
    return rl.run(Shop, steps=50, episodes=1, env_kwargs=arguments)


@pytest.mark.parametrize(
    ("demand", "cause"),
    [
        (lambda shop: np.random.rand() < 1e-9, "draws random numbers"),
        (lambda shop: random.random() < 1e-9, "draws random numbers"),
        (lambda shop: GENERATOR.random() < 1e-9, "draws random numbers"),
        (lambda shop: shop.generator.random() < 1e-9, "draws random numbers"),
        (lambda shop: time.perf_counter_ns() % 2**20 + 1, "something else each time"),
        (tick, "changes a Python value"),
    ],
)
def test_the_cause_is_found_although_the_first_step_hides_it(demand, cause):
    with pytest.raises(rl.EnvError, match=cause):
        rl.run(lambda: Shop(demand), steps=50, episodes=1)


def test_a_counter_without_effect_and_a_numeric_flag_are_accepted():
    assert rl.run(lambda: Shop(count, 1.0), steps=50, episodes=1).evaluation.lengths.tolist() == [1]


def test_a_flag_that_is_not_0_or_1_is_refused():
    with pytest.raises(rl.EnvError, match="`terminated` is not 0 or 1"):
        train(terminated=-1.0)
