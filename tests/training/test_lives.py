"""`terminal_on_life_loss`: learning treats a lost life as an end, but the episode goes on."""

import gymnasium as gym
import numpy as np
import pytest
from helpers import assert_same_state, trained

import rl_toolkit as rl
from rl_toolkit.agents import DQNAgent, DQNConfig

# The lives at each time. One is lost at times 3 and 7, one is gained at 5, and the game ends at 9.
LIVES = 3, 3, 3, 2, 2, 3, 3, 2, 2, 2
NEXT_END = np.array([3, 3, 3, 7, 7, 7, 7, 9, 9])


class Arcade(gym.Env):
    observation_space, action_space = gym.spaces.Discrete(10), gym.spaces.Discrete(1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return 0, {"lives": LIVES[0]}

    def step(self, action):
        self.time += 1
        return self.time, 1.0, self.time == 9, False, {"lives": LIVES[self.time]}


def vector(mode):
    return lambda: gym.vector.SyncVectorEnv([Arcade, Arcade], autoreset_mode=mode)


@pytest.mark.parametrize("n_steps", [1, 3])
@pytest.mark.parametrize("make", [Arcade, *map(vector, gym.vector.AutoresetMode)])
def test_returns_end_where_a_life_is_lost(make, n_steps):
    trainer = trained(make(), steps=180, terminal_on_life_loss=True, n_steps=n_steps, log_every=180)
    batch = trainer.replay.sample(500)
    np.testing.assert_array_equal(
        batch.next_obs, np.minimum(batch.obs + n_steps, NEXT_END[batch.obs])
    )
    np.testing.assert_array_equal(batch.terminated, batch.next_obs == NEXT_END[batch.obs])
    assert trainer.history[-1]["episode_return"] == 9


def test_lives_are_ignored_by_default():
    batch = trained(Arcade(), steps=90, n_steps=1).replay.sample(200)
    np.testing.assert_array_equal(batch.terminated, batch.next_obs == 9)


@pytest.mark.parametrize(
    "settings", [{}, {"overlap": True}, {"q_lambda": 0.9, "train_freq": 18, "batch_size": 9}]
)
def test_values_count_only_the_present_life(settings):
    config = DQNConfig(gamma=1, net_arch=(), learning_rate=0.05)
    agent = DQNAgent.for_env(Arcade, config, seed=0)
    settings = settings | {"terminal_on_life_loss": True, "final_learning_rate": 0}
    trained(Arcade(), steps=3000, agent=agent, **settings)
    q = agent.q_values(np.arange(9))[:, 0]
    np.testing.assert_allclose(q, NEXT_END - np.arange(9), atol=0.1)


def test_a_resumed_run_equals_an_unbroken_one():
    settings = {"steps": 60, "terminal_on_life_loss": True, "learning_starts": 10, "episodes": 1}
    settings |= {"exploration_fraction": 0, "final_learning_rate": None, "net_arch": [4]}
    whole = rl.run(Arcade, **settings)
    rl.run(Arcade, "run", **settings | {"steps": 29})
    assert_same_state(
        rl.run(Arcade, "run", resume=True, **settings).trainer.agent, whole.trainer.agent
    )


@pytest.mark.parametrize("env", ["CartPole-v1", "rl_toolkit/CartPole-v1"])
def test_an_environment_without_lives_is_refused(env):
    with pytest.raises(rl.EnvError, match=r"`terminal_on_life_loss` needs `info\['lives'\]`"):
        trained(env, terminal_on_life_loss=True)
