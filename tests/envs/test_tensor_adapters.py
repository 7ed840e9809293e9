"""A tensor environment is an ordinary Gymnasium environment, and the built-in ones are theirs."""

import copy
import warnings

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from tensor_envs import Market, Steps

import rl_toolkit as rl
from rl_toolkit.nn import RandomStream

CLASSIC = ["CartPole-v1", "Acrobot-v1", "MountainCar-v0"]


@pytest.mark.parametrize("name", [f"rl_toolkit/{x}" for x in CLASSIC])
def test_gymnasiums_checker_passes(name):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        warnings.filterwarnings("ignore", ".*Box observation space m.*infinity")
        check_env(gym.make(name).unwrapped)


def towards_the_goal(name, obs):
    return {
        "CartPole-v1": 0,
        "Acrobot-v1": 2 * int(obs[-1] > 0),
        "MountainCar-v0": 2 * int(obs[-1] > 0),
    }[name]


@pytest.mark.parametrize("name", CLASSIC)
def test_each_step_is_gymnasiums(name, device):
    theirs, ours = gym.make(name), gym.make(f"rl_toolkit/{name}")
    assert (ours.observation_space, ours.action_space) == (
        theirs.observation_space,
        theirs.action_space,
    )
    for field in "max_episode_steps", "reward_threshold":
        assert getattr(ours.spec, field) == getattr(theirs.spec, field)
    generator, rows = np.random.default_rng(0), []
    obs, _ = theirs.reset(seed=0)
    for _ in range(3000):
        aimed = generator.random() < 0.8
        action = towards_the_goal(name, obs) if aimed else generator.integers(theirs.action_space.n)
        state = np.array(theirs.unwrapped.state, float)
        theirs.unwrapped.state = state
        obs, reward, terminated, truncated, _ = theirs.step(action)
        rows.append((state, action, obs, reward, terminated))
        if terminated or truncated:
            obs, _ = theirs.reset()
    states, actions, *expected = map(np.array, zip(*rows, strict=True))
    env = ours.unwrapped.tensor_env

    @rl.jit
    def step(states, actions):
        state, reward, terminated = env.step(tuple(states.T), actions, None)
        return env.observe(state), reward + actions * 0, terminated

    found = step(*(rl.tensor(x, device=device) for x in (states, actions)))
    assert expected[2].sum() > 5
    for mine, wanted in zip(found, expected, strict=True):
        np.testing.assert_allclose(mine.numpy(), wanted, rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("name", CLASSIC)
def test_episodes_start_from_gymnasiums_distribution(name):
    theirs, ours = gym.make(name), gym.make(f"rl_toolkit/{name}").unwrapped.tensor_env
    expected = [theirs.reset(seed=seed)[0] for seed in range(2000)]
    found = ours.observe(ours.start(2000, RandomStream(0))).numpy()
    quantiles = (np.quantile(x, [0, 0.25, 0.75, 1], axis=0) for x in (found, expected))
    np.testing.assert_allclose(*quantiles, atol=0.008)


def first_legal(info):
    return np.argmax(info["action_mask"], -1) - 1


def test_a_sub_env_of_the_vector_plays_the_episode_of_its_seed():
    vector_env, one = gym.make_vec("Market-v0", 3), gym.make("Market-v0")
    together, alone = vector_env.reset(seed=5), one.reset(seed=6)
    ended = False
    while not ended:
        assert together[0] in vector_env.observation_space
        assert alone[0] in one.observation_space
        np.testing.assert_allclose(together[0]["price"][1], alone[0]["price"], rtol=1e-5)
        assert together[-1]["_day"].all()
        together, alone = (
            vector_env.step(first_legal(together[-1])),
            one.step(first_legal(alone[-1])),
        )
        assert [x[1] for x in together[1:4]] == pytest.approx(alone[1:4], rel=1e-5)
        ended = any(alone[2:4])


def test_the_step_after_an_end_resets_the_sub_env():
    Steps.register("Steps-v0", max_episode_steps=2)
    vector_env = gym.make_vec("Steps-v0", 2)
    vector_env.reset()
    steps = [vector_env.step(action) for action in ([0, 0], [0, 0], [7, 7], [0, 0])]
    found = [(obs[0, 0], reward[0], truncated[0]) for obs, reward, _, truncated, _ in steps]
    assert found == [(1, 1, False), (2, 1, True), (0, 0, False), (1, 1, False)]
    obs, _ = vector_env.reset(options={"reset_mask": np.array([False, True])})
    assert obs.tolist() == [[1], [0]]


@pytest.mark.parametrize("action", [2, -1, 0.5, [0, 1]])
def test_an_action_outside_the_space_is_refused(action):
    env = gym.make("rl_toolkit/CartPole-v1").unwrapped
    with pytest.raises(gym.error.ResetNeeded):
        env.step(0)
    env.reset()
    with pytest.raises(rl.InputError, match=r"Discrete\(2\)"):
        env.step(action)


def test_a_copy_goes_on_alike_and_settings_reach_compiled_code():
    env = gym.make("rl_toolkit/CartPole-v1")
    env.reset(seed=0)
    env.step(1)
    twin, pushed = copy.deepcopy(env), copy.deepcopy(env)
    pushed.unwrapped.force_mag = 100.0
    same, other, far = (x.step(1)[0] for x in (env, twin, pushed))
    assert same.tolist() == other.tolist()
    assert far[1] > same[1] + 1


class Branching(Steps):
    def step(self, t, action, random):
        return t + 1, 5.0 if action[0] else 0.0, False


def test_code_that_cannot_be_traced_runs_eagerly_here_and_is_explained_in_training():
    assert rl.evaluate(lambda obs, mask: 1, Branching, 2, max_steps=3).mean == 15
    with pytest.raises(rl.TraceError, match="jit=False"):
        rl.run(Branching, steps=5)
    assert rl.run(Branching, steps=5, jit=False, eval_max_steps=2, episodes=1).trainer.step == 5


class Sized(Steps):
    length = 99

    def __init__(self, size: int = 4):
        self.max_episode_steps = size


class Both(Sized):
    max_episode_steps = 2


def test_time_limits():
    def length(env):
        return rl.evaluate(lambda obs, mask: 0, env, 1).lengths[0]

    Sized.register("Sized-v0", size=5)
    makers = [Sized, Sized(6), "Sized-v0", gym.make_vec("Sized-v0", 2, size=7)]
    assert list(map(length, makers)) == [4, 6, 5, 7]
    assert length(gym.make_vec("Sized-v0", 2, max_episode_steps=-1)) == 99
    Both.register("Both-v0")
    with pytest.raises(rl.InputError, match="only one"):
        gym.make("Both-v0")


def test_check_and_wrappers_work():
    report = rl.check(Market, 200)
    assert (report.masks, report.time_limit, report.info_keys) == (True, 6, ("day",))
    assert report.seeding_works
    assert report.resumes_exactly
    result = rl.run(Steps, steps=9, wrappers=[{"ClipReward": {"max_reward": 0.5}}], episodes=1)
    assert result.evaluation.mean == 1.5
