"""Steps that are added to a trainer's replay by hand."""

import copy
import pickle
from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from helpers import Counting, Masked, Sampled, assert_same_state, quick_trainer

import rl_toolkit as rl


@pytest.mark.parametrize("n_envs", [1, 2])
def test_they_stay_apart_from_the_live_episodes(n_envs):
    trainer = quick_trainer(lambda: Counting(99), n_envs=n_envs, n_steps=3)
    for i in range(3):
        trainer.run(n_envs)
        trainer.replay.add([70 + i], 0, 1, [71 + i], False)
    trainer.replay.add([3], 0, 1, [50], False)  # It starts where the live episode stands.
    trainer.run(2 * n_envs)
    batch = trainer.replay.sample(500)
    windows = set(zip(batch.obs[:, 0], batch.next_obs[:, 0], strict=True))
    live = {(0, 3), (1, 4), (2, 5), (3, 5), (4, 5)}
    assert windows == live | {(70, 73), (71, 73), (72, 73), (3, 50)}


def test_they_keep_their_own_frames():
    def screens(obs):
        return np.full((16, 16), obs[0], "uint8")

    space = spaces.Box(0, 255, (16, 16), "uint8")
    env = gym.wrappers.TransformObservation(Counting(99), screens, space)
    trainer = quick_trainer(gym.wrappers.FrameStackObservation(env, 2), n_steps=1)
    for i in range(5):
        trainer.run(1)
        before, after = (np.stack([screens([x]), screens([x + 1])]) for x in (100 + i, 101 + i))
        trainer.replay.add(before, 0, 0, after, False)
    batch = trainer.replay.sample(300)
    newest = set(zip(batch.obs[:, 1, 0, 0], batch.next_obs[:, 1, 0, 0], strict=True))
    assert newest == {(x, x + 1) for x in (*range(5), *range(101, 106))}


def test_their_rewards_are_scaled_and_clipped():
    replay = quick_trainer(Counting(), n_steps=1, reward_scale=0.5, reward_clip=2).replay
    for reward in 1, -100, np.array([3.0]):
        replay.add([0], 0, reward, [1], True)
    assert set(replay.sample(99).reward) == {0.5, -2, 1.5}


class Several(Sampled):
    def __init__(self):
        super().__init__(spaces.Discrete(2), spaces.MultiDiscrete([2, 3]))

    def action_masks(self):
        return np.ones(5, bool)


@pytest.mark.parametrize("mask", [[0, 1, 0, 0, 1], ([0, 1], [0, 0, 1]), [0, 0, 0, 0, 0, 1]])
def test_masks_come_in_every_form_that_an_environment_may_give(mask):
    replay = quick_trainer(Several()).replay
    replay.add(0, [1, 2], 0, 1, False, mask=mask, next_mask=mask)
    batch = replay.sample(1)
    assert batch.mask.tolist() == batch.next_mask.tolist() == [[0, 0, 0, 0, 0, 1]]


def test_masks_come_from_the_observation_and_an_ending_needs_none():
    replay = quick_trainer(Masked("obs")).replay
    obs, after = ({"state": 0, "action_mask": mask} for mask in ([0, 1, 1], [1, 0, 1]))
    replay.add(obs, 1, 0, after, False)
    assert replay.sample(1).next_mask.tolist() == [[1, 0, 1]]
    replay = quick_trainer(Masked()).replay
    replay.add(0, 1, 0, 1, True, mask=[0, 1, 1])
    assert replay.sample(1).next_mask.all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"obs": 9}, "outside"),
        ({"action": 3}, "action 3"),
        ({"action": 0.5}, "action 0.5"),
        ({"reward": np.nan}, "finite"),
        ({"next_mask": [0, 0, 0]}, "allows no action"),
        ({"next_mask": [1, 2, 1]}, "only 0 and 1"),
        ({"mask": [1, 1]}, "shape"),
        ({"next_mask": None}, "mask"),
    ],
)
def test_a_bad_one_is_refused_whole(change, message):
    replay = quick_trainer(Masked()).replay
    good = {"obs": 0, "action": 1, "reward": 0, "next_obs": 1, "next_mask": [1, 0, 1]}
    with pytest.raises(rl.InputError, match=message):
        replay.add(**good | change, terminated=False)
    assert len(replay) == 0


def test_they_resume_exactly():
    def trainer(out):
        options = {"out": out, "resume": True}
        return quick_trainer("CartPole-v1", options=options, prioritized=True)

    def go(trainer, first):
        trainer.replay.add([first] * 4, 1, 9, [first + 1] * 4, False)
        trainer.run(100)
        return trainer

    go(trainer("run"), 0)
    assert_same_state(go(trainer("run"), 1).agent, go(go(trainer("whole"), 0), 1).agent)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_gamma_is_the_agents_until_the_replay_is_copied(duplicate):
    trainer = quick_trainer(Counting(99), n_steps=2, prioritized=True)
    trainer.run(60)
    replay, agent = trainer.replay, trainer.agent
    twin = duplicate(replay)
    agent.config = replace(agent.config, gamma=0.5)
    twin.add([0], 0, 1, [1], True)
    assert (replay.sample(99).reward.max(), twin.sample(99).reward.max()) == (1.5, np.float32(1.99))
    assert (len(replay), len(twin)) == (60, 61)
    with pytest.raises(rl.InputError, match=r"agent\.config"):
        replay.gamma = 0.9
