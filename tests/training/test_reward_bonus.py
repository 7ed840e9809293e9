"""`reward_bonus` changes what is learned, and nothing that is reported."""

import gymnasium as gym
import numpy as np
import pytest
from goal_envs import EndingTrack
from helpers import assert_same_state

import rl_toolkit as rl

SMALL = {"steps": 100, "net_arch": [8], "batch_size": 8, "episodes": 2, "eval_every": 0}
WITH_REPLAY = {"learning_starts": 20, "n_steps": 3}


def bonus(batch):
    return batch.next_obs[:, 0] / 4 + batch.reward / 2


class Paid(gym.Wrapper):
    """Pays the same bonus as part of its own rewards."""

    def step(self, action):
        obs, reward, *rest = self.env.step(action)
        return obs, reward + float(obs[0]) / 4 + reward / 2, *rest


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        ("CartPole-v1", WITH_REPLAY | {"cut_traces": True, "prioritized": True}),
        ("CartPole-v1", WITH_REPLAY | {"recurrent": "gru", "sequence_length": 4}),
        ("CartPole-v1", {"algo": "pqn", "n_envs": 2, "train_freq": 32}),
        ("Pendulum-v1", WITH_REPLAY | {"algo": "td3"}),
    ],
)
def test_it_learns_as_if_the_environment_paid_the_bonus(env, settings):
    settings = SMALL | settings | {"normalize_returns": False, "exploration_waits": False}
    given = rl.run(lambda: gym.make(env), reward_bonus=bonus, **settings)
    paid = rl.run(lambda: Paid(gym.make(env)), **settings)
    for ours, theirs in zip(*(x.agent.model.parameters() for x in (given, paid)), strict=True):
        np.testing.assert_allclose(ours.numpy(), theirs.numpy(), atol=1e-4)
    if env == "CartPole-v1":  # It pays 1 for each step.
        np.testing.assert_array_equal(given.evaluation.returns, given.evaluation.lengths)


def test_it_sees_the_goals_of_hindsight():
    def minus_the_reward(batch):
        return (batch.next_obs["achieved_goal"] != batch.next_obs["desired_goal"])[:, 0]

    result = rl.run(EndingTrack, reward_bonus=minus_the_reward, **SMALL | WITH_REPLAY)
    learner = result.trainer._components.learner
    batch = learner._sample(learner.sampler, 200)
    assert batch.terminated.any() and not batch.reward.numpy().any()


def test_it_follows_a_changed_weight_and_runs_eagerly_without_jit():
    class Weighted:
        weight = 1.0

        def __call__(self, batch):
            return 0 * batch.reward + self.weight

    function = Weighted()
    agent = rl.agents.DQNAgent.for_env("CartPole-v1", rl.agents.DQNConfig(gamma=0), seed=0)
    config = rl.TrainConfig(learning_starts=10, eval_every=0)
    trainer = rl.Trainer(agent, "CartPole-v1", 3000, config=config, reward_bonus=function)
    for function.weight in 1.0, -3.0:
        trainer.run(1500)
        assert agent.q_values(np.zeros(4)) == pytest.approx(1 + function.weight, abs=0.1)

    def in_numpy(batch):
        return rl.tensor(np.sin(batch.reward.numpy()))

    assert rl.run(
        "CartPole-v1", reward_bonus=in_numpy, jit=False, **SMALL | WITH_REPLAY
    ).trainer.step


def test_a_run_resumes_exactly_and_notices_a_missing_bonus(caplog):
    class Pause(rl.Callback):
        def on_step(self, trainer, step):
            if trainer.step == 60:
                trainer.stop()

    settings = SMALL | WITH_REPLAY | {"reward_bonus": bonus}
    whole = rl.run("CartPole-v1", **settings)
    rl.run("CartPole-v1", "run", callbacks=[Pause()], **settings)
    assert_same_state(rl.run("CartPole-v1", "run", resume=True, **settings).agent, whole.agent)
    assert "checkpoint" not in caplog.text
    rl.run("CartPole-v1", "run", resume=True, steps=110, episodes=1)
    assert "`reward_bonus` was bonus" in caplog.text


def test_its_large_q_values_are_not_called_impossible():
    settings = {"steps": 1500, "learning_starts": 100, "gamma": 0.5, "episodes": 1}
    result = rl.run("CartPole-v1", "run", reward_bonus=lambda batch: 100 * batch.reward, **settings)
    assert result.trainer.history[-1]["q"] > 20
    assert "impossible_q_values" not in [x.name for x in result.findings + rl.diagnose("run")]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (0.1, "must be a function"),
        (lambda batch: batch.obs[:, :1], r"of shape \(24,\), not \(24, 1\)"),
        (lambda batch: 1.0, "not float"),
        (lambda batch: (-batch.reward).log(), "not finite"),
    ],
)
def test_a_bad_bonus_is_refused(function, message):
    with pytest.raises(rl.InputError, match=message):
        rl.run("CartPole-v1", reward_bonus=function, **SMALL | WITH_REPLAY)
