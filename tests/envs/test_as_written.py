"""Environments as people write them train alone or in a vector, with a run folder or none."""

import decimal
import random
import sys
import threading

import cloudpickle
import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec
from helpers import Walk, assert_same_state, quick_trainer, trained

import rl_toolkit as rl
from rl_toolkit.agents import DQNAgent


class NoOptions(Walk):
    def reset(self, seed=None):
        return super().reset(seed=seed)


class NoSeed(Walk):
    def look(self):
        return self.np_random.random(3, "float32")

    def reset(self):
        return super().reset()


class PassesOn(gym.Wrapper):
    def __init__(self):
        super().__init__(NoOptions())

    def reset(self, **arguments):
        return self.env.reset(**arguments)


class OlderGenerators(Walk):
    def look(self):
        return np.array([self.np_random.randint(9), self.own.random(), 0], "float32")

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.np_random, self.own = np.random.RandomState(seed), random.Random(seed)
        return super().reset()


class Chatty(Walk):
    def notes(self):
        n = int(self.np_random.integers(1, 5))
        either = [1, None, {"deep": [n]}, "text"][n - 1]
        return {"moves": np.arange(n), "either": either, 7: threading.Lock(), "final_obs": n}


class Silent(Walk):
    def notes(self):
        return None


class InArrays(Walk):
    def step(self, action):
        obs, reward, *flags, info = super().step(action.item())
        return obs, np.array([[reward]]), *(np.array([x]) for x in flags), info


class InObjects(Walk):
    pay = np.array([decimal.Decimal(1)])

    def look(self):
        return np.array([self.t + 0.5, decimal.Decimal(2), True], object)


class LooseTypes(Walk):
    observation_space = spaces.Dict(
        count=spaces.Box(0, 9, (2,), "int32"), day=spaces.Discrete(9), note=spaces.Text(9)
    )

    def look(self):
        return {"count": [1.0, 2.0], "day": float(self.t), "note": "x" * self.t, "extra": object()}

    def notes(self):
        return {"action_mask": None}


class OwnBounds(Walk):
    def __init__(self):
        self.observation_space = spaces.Box(0, 9 + random.random(), (3,))
        self.wide = np.ones(2, np.longdouble)


def limited():
    return gym.wrappers.TimeLimit(NoSeed(), 99)


KINDS = [NoOptions, NoSeed, PassesOn, limited, OlderGenerators, Chatty, Silent, InArrays]
KINDS += [InObjects, LooseTypes, OwnBounds]


@pytest.mark.parametrize("n_envs", [1, 2])
@pytest.mark.parametrize("kind", KINDS)
def test_it_trains_and_resumes_exactly(kind, n_envs, caplog):
    whole = trained(kind, 90, n_envs=n_envs)
    assert whole.history[-1]["episode_return"] == 5
    quick_trainer(kind, 90, n_envs=n_envs, options={"out": "run"}).run(66)
    resumed = trained(kind, 90, n_envs=n_envs, options={"out": "run", "resume": True})
    assert_same_state(resumed.agent, whole.agent)
    assert "cannot be restored" not in caplog.text


@pytest.mark.parametrize("kind", [Chatty, LooseTypes])
def test_it_trains_in_other_processes(kind, monkeypatch):
    cloudpickle.register_pickle_by_value(sys.modules[__name__])  # Workers cannot import a test.
    spec = EnvSpec("KnownOnlyHere-v0", kind, disable_env_checker=True)
    monkeypatch.setitem(gym.registry, spec.id, spec)
    trainer = trained("KnownOnlyHere-v0", 20, n_envs=2, vectorization="async")
    trainer.close()
    assert trainer.history[-1]["episode_return"] == 5


def test_an_agent_and_a_replay_take_what_the_environment_gives():
    for env in InObjects(), LooseTypes():
        obs, _ = env.reset(seed=0)
        assert DQNAgent.for_env(env).act(obs) in (0, 1)
    replay, obs = rl.ReplayBuffer(4), {"x": InObjects.look(env), "mission": "go"}
    replay.add(obs, 0, 1.0, obs, False)
    assert {k: x.tolist() for k, x in replay.sample(1).obs.items()} == {"x": [[0.5, 2, 1]]}


def walk_with(**members):
    return type("Odd", (Walk,), members)


OldBox = type("Box", (), {"__module__": "gym.spaces.box"})
OldEnv = type("Env", (), {"__module__": "gym.core"})
UNFIT = [
    (walk_with(reset=lambda self, **_: np.zeros(3)), r"must return \(observation, info\)"),
    (walk_with(step=lambda self, action: None), "step"),
    (walk_with(step=lambda self, action: (self.look(), 1, False, {})), "four values"),
    (walk_with(step=lambda self, action: (self.look(), 1, np.ones(2), 0, {})), "terminated"),
    (walk_with(pay=np.ones(2)), "not one number"),
    (walk_with(pay="1"), "not one number"),
    (walk_with(look=lambda self: np.array([1, "2", 3], object)), "not in Box"),
    (walk_with(look=lambda self: np.array([1, None, 3])), "not in Box"),
    (walk_with(look=lambda self: self.np_random.rand(3)), "`rand`, as in the old Gym"),
    (walk_with(observation_space=OldBox()), "old `gym` package"),
    (walk_with(observation_space=spaces.Dict(note=spaces.Text(3))), "not supported"),
    (walk_with(action_space=OldBox()), "old `gym` package"),
    (walk_with(__init__=lambda self: spaces.Dict(x=OldBox())), "not an instance of Space"),
    (type("Mine", (OldEnv,), {}), "old `gym` package"),
]


@pytest.mark.parametrize("settings", [{}, {"options": {"out": "run"}}, {"n_envs": 2}])
@pytest.mark.parametrize(("kind", "message"), UNFIT)
def test_what_cannot_work_is_named(kind, message, settings):
    with pytest.raises(rl.EnvError, match=message):
        trained(kind, 20, **settings)


def test_what_gymnasium_itself_trips_over_is_named():
    with pytest.raises(rl.EnvError, match="def reset"):
        trained(gym.wrappers.TimeLimit(NoOptions(), 9), 20)
    with pytest.raises(rl.EnvError, match="n_envs"):
        trained(gym.vector.SyncVectorEnv([Chatty] * 2), 20)


@pytest.mark.parametrize("n_envs", [1, 2])
def test_a_bug_of_the_users_own_keeps_its_traceback(n_envs):
    with pytest.raises(ZeroDivisionError):
        trained(walk_with(notes=lambda self: 1 / 0), 20, n_envs=n_envs)


@pytest.mark.parametrize("arguments", [{"max_episode_steps": -1}, {"disable_env_checker": True}])
def test_arguments_mean_the_same_in_several_sub_envs(arguments):
    recipe = rl.Recipe("CartPole-v1", steps=400, n_envs=4, env_kwargs=arguments)
    assert rl.run(recipe, episodes=1).trainer.history[-1]["episode_length"] > 8
