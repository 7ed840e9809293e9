"""Directed exploration finds what chance does not, and leaves the agent's values alone."""

import logging

import gymnasium as gym
import numpy as np
import pytest
from helpers import Sampled, assert_same_state

import rl_toolkit as rl

SMALL = {"steps": 300, "net_arch": [8], "batch_size": 8, "learning_starts": 40}
SMALL |= {"episodes": 1, "eval_every": 100, "eval_episodes": 1, "eval_max_steps": 20}


class Lock(gym.Env):
    """Only one of 4 ** 8 codes pays 10. A wrong digit ends the episode, and pays `consolation`."""

    observation_space, action_space = gym.spaces.Discrete(9), gym.spaces.Discrete(4)
    CODE = 2, 0, 3, 3, 1, 0, 2, 1

    def __init__(self, consolation=0.0):
        self.consolation = consolation

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = 0
        return 0, {}

    def step(self, action):
        if action != self.CODE[self.position]:
            return self.position, self.consolation * (8 - self.position), True, False, {}
        self.position += 1
        return self.position, 10.0 * (self.position == 8), self.position == 8, False, {}


class Masked(Lock):
    """Forbids one wrong digit at each position."""

    def reset(self, **arguments):
        return super().reset(**arguments)[0], self.info()

    def step(self, action):
        assert self.info()["action_mask"][action]
        return *super().step(action)[:4], self.info()

    def info(self):
        return {"action_mask": np.arange(4) != (self.CODE[self.position % 8] + 1) % 4}


class Pause(rl.Callback):
    def __init__(self, step):
        self.step = step

    def on_log(self, trainer, row):
        if row["step"] >= self.step:
            trainer.stop()


def exploring(result):
    return [row["exploring"] for row in result.trainer.history]


def test_it_passes_a_tempting_reward_and_the_values_are_the_environments():
    settings = {"steps": 12_000, "episodes": 1, "gamma": 0.9}
    assert rl.run(lambda: Lock(0.1), **settings).evaluation.mean == pytest.approx(0.8)
    result = rl.run(lambda: Lock(0.1), explore=True, **settings)
    assert result.evaluation.mean == 10
    expected = [0.8, 0.8, 10 * 0.9**7, 0.8]
    assert result.trainer.agent.q_values(0) == pytest.approx(expected, abs=0.15)


@pytest.mark.parametrize(
    ("size", "explore", "count"), [(12, True, 3), (13, True, 0), (2, False, 0)]
)
def test_auto_adds_fourier_features_for_exploring_with_few_inputs(size, explore, count):
    recipe = rl.Recipe.auto(lambda: Sampled(gym.spaces.Box(0, 1, (size,))), explore=explore)
    assert recipe.fourier_features == count


def test_auto_explores_until_returns_differ_and_resumes_at_any_stage(caplog):
    settings = {"steps": 12_000, "episodes": 1, "eval_every": 0}
    with caplog.at_level(logging.WARNING):
        whole = rl.run(Lock, **settings)
    assert whole.evaluation.mean == 10
    assert caplog.text.count("directed exploration begins") == 1
    stages = exploring(whole)
    assert (stages[0], max(stages), stages[-1]) == (0, 1, 0)

    for step in 1000, 2000, 11_000:
        rl.run(Lock, "run", resume=True, callbacks=[Pause(step)], **settings)
    resumed = rl.run(Lock, "run", resume=True, **settings)
    assert_same_state(resumed.trainer.agent, whole.trainer.agent)
    assert exploring(resumed) == stages


def test_auto_leaves_a_run_with_varied_returns_unchanged():
    settings = {"steps": 2500, "episodes": 1, "eval_every": 0, "net_arch": [8]}
    auto, plain = (
        rl.run(lambda: gym.make("CartPole-v1"), **settings | x) for x in ({}, {"explore": False})
    )
    assert exploring(auto) == [0, 0, 0]
    assert "exploring" not in plain.trainer.history[-1]
    assert_same_state(auto.agent, plain.agent)


def test_the_users_choice_wins_over_a_saved_recipe():
    rl.Recipe.auto(Lock).save("recipe.toml")
    assert rl.Recipe.load("recipe.toml").auto_explore
    assert not rl.Recipe.load("recipe.toml", explore=False).auto_explore
    assert not rl.Recipe.auto(Lock, explore=False).auto_explore
    assert not rl.Recipe.auto(Lock, exploration_final_eps=0.1).auto_explore
    assert not rl.Recipe.auto(Lock, "pqn").auto_explore
    assert not rl.Recipe.auto(Lock, recurrent="gru").auto_explore


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (Masked, {"prioritized": True, "head": "categorical"}),
        (Masked, {"n_envs": 3, "algo": "rainbow"}),
        ("CartPole-v1", {"n_envs": 2, "head": "implicit", "buffer_size": 70}),
        ("rl_toolkit/CartPole-v1", {"n_envs": 4, "cut_traces": False}),
        ("rl_toolkit/Pendulum-v1", {}),
        ("continuous_envs:MixedActions", {"algo": "sac"}),
        ("goal_envs:EndingTrack", {}),
    ],
)
@pytest.mark.slow
def test_it_resumes_exactly_with_other_features(env, settings):
    settings = SMALL | settings | {"explore": True}
    whole = rl.run(env, **settings)
    paused = rl.run(env, "run", callbacks=[Pause(100)], **settings)
    assert paused.trainer.step < 200
    resumed = rl.run(env, "run", resume=True, **settings)
    assert_same_state(resumed.trainer.agent, whole.trainer.agent)
    explorers = (x.trainer._components.directed.learner.agent for x in (resumed, whole))
    assert_same_state(*explorers)


def test_it_works_with_demonstrations_and_a_bonus():
    data = rl.record(lambda obs, _: Lock.CODE[obs], Lock, episodes=3)
    settings = {"dataset": data, "steps": 1500, "episodes": 1}
    result = rl.run(Lock, explore=True, reward_bonus=lambda batch: batch.reward, **settings)
    assert result.evaluation.mean == 10


def test_the_compiled_loop_takes_the_actions_of_eager_agents():
    settings = SMALL | {"explore": True, "steps": 100, "n_envs": 2}
    runs = (rl.run("rl_toolkit/CartPole-v1", jit=jit, **settings) for jit in (True, False))
    first, second = (x.trainer._components for x in runs)
    assert first.is_compiled
    for name in "action", "novelty_cells":
        np.testing.assert_array_equal(
            *(x.learner.sampler.storage.array(name) for x in (first, second))
        )


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"algo": "pqn"}, "PQN has none"),
        ({"recurrent": "gru"}, "recurrent states of one agent"),
        ({"exploration": lambda q, *_: q.argmax(1)}, "chooses all actions"),
    ],
)
def test_it_is_refused_with_the_reason(settings, reason):
    with pytest.raises(rl.InputError, match=reason):
        rl.run(Lock, explore=True, **settings)


def test_diagnose_suggests_it_where_it_can_be_used():
    settings = {"steps": 1200, "episodes": 1, "net_arch": [8]}
    (finding,) = rl.run(Lock, explore=False, **settings).findings
    assert finding.settings == {"steps": 6000, "explore": True}
    assert "explore" not in rl.run(Lock, algo="pqn", **settings).findings[0].settings


class Corridor(gym.Env):
    """Steps have random lengths, so no state recurs. Wrong turns slide back towards the start."""

    observation_space, action_space = gym.spaces.Box(0, 40, (1,)), gym.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.at, self.time = self.np_random.uniform(0, 0.01), 0
        return np.float32([self.at]), {}

    def step(self, action):
        move = self.np_random.uniform(0.8, 1) * (1 if action == int(self.at / 4) % 3 else -1.5)
        self.at, self.time = abs(self.at + move), self.time + 1
        arrives = self.at > 20
        return np.float32([self.at]), arrives - 0.001 * action, arrives, self.time == 60, {}


@pytest.mark.slow
def test_it_finds_a_distant_reward_among_continuous_states():
    assert rl.run(Corridor, steps=30_000, explore=True, episodes=20).evaluation.mean > 0.9


@pytest.mark.parametrize(
    ("given", "expected"),
    [({}, (0.97, False)), ({"auto_gamma": True}, (0.99, True)), ({"gamma": 0.9}, (0.9, False))],
)
def test_small_images_get_a_short_horizon_unless_the_user_chooses(given, expected):
    env = Sampled(gym.spaces.Box(0, 9, (5, 5, 2)))
    recipe = rl.Recipe.auto(env, explore=True, **given)
    assert (recipe.gamma, recipe.auto_gamma) == expected
