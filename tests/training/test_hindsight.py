"""Hindsight experience replay: the relabelled batches, and whole runs with goals."""

import gymnasium as gym
import numpy as np
import pytest
from goal_envs import BitFlip, EndingTrack, Reach, TensorTrack, TollTrack, Track, goal_spaces
from gymnasium import spaces
from helpers import assert_same_state

import rl_toolkit as rl
from rl_toolkit.agents import DQNAgent, DQNConfig
from rl_toolkit.autodiff.trees import map_leaves

GAMMA = 0.5
SMALL = {"steps": 120, "net_arch": [8], "batch_size": 8, "learning_starts": 20, "episodes": 1}


def trainer_for(env, config=None, **settings):
    agent = DQNAgent.for_env(env, DQNConfig(gamma=GAMMA, net_arch=(4,), **config or {}), seed=0)
    settings = {"her": True, "learning_starts": 1000, "buffer_size": 37, "eval_every": 0} | settings
    return rl.Trainer(agent, env, 100, config=rl.TrainConfig(**settings))


def sampled(env, **settings):
    """Return a batch as an update would get it, after the ring has wrapped around twice."""
    trainer = trainer_for(env, **settings)
    trainer.run()
    learner = trainer._components.learner
    learner.sampler.refresh()
    batch = map_leaves(
        lambda x: x if x is None else x.numpy(), learner._sample(learner.sampler, 3000)
    )
    trainer.close()
    place, goal = (batch.obs[key][:, 0].astype(int) for key in ("achieved_goal", "desired_goal"))
    return batch, place, goal


def plain_reward(place, goal):
    return -(place != goal)


def toll_reward(place, goal):
    return (place % 100 if place == goal else -1) - 0.25 * (place % 2 == 0)


@pytest.mark.parametrize(
    ("env", "reward_at", "ends", "settings"),
    [
        (Track, plain_reward, False, {"n_steps": 1}),
        (Track, plain_reward, False, {"n_steps": 3, "n_envs": 3, "prioritized": True}),
        (EndingTrack, plain_reward, True, {"n_steps": 3}),
        (TollTrack, toll_reward, True, {"n_steps": 2, "n_envs": 2}),
        (TensorTrack, toll_reward, True, {"n_steps": 3, "n_envs": 2}),
        (lambda: gym.vector.SyncVectorEnv([TollTrack] * 3), toll_reward, True, {"n_steps": 3}),
        pytest.param(
            TollTrack,
            toll_reward,
            True,
            {"n_envs": 2, "vectorization": "async"},
            marks=pytest.mark.slow,
        ),
    ],
)
def test_returns_are_those_of_a_goal_that_the_episode_went_on_to_reach(
    env, reward_at, ends, settings
):
    batch, place, goal = sampled(env, **settings)
    n, length = settings.get("n_steps", 3), 5 if env is TensorTrack else Track.length(place)
    steps = np.ones(len(place), int) if n == 1 else batch.steps
    relabelled = goal % 100 != Track.distance

    assert relabelled.mean() == pytest.approx(0.8, abs=0.03)
    assert (goal // 100 == place // 100).all()
    assert ((goal > place) & (goal % 100 <= length))[relabelled].all()
    assert (batch.next_obs["desired_goal"][:, 0] == goal).all()
    assert (batch.next_obs["observation"][:, 0] == place + steps).all()
    assert (batch.terminated == (ends & (place + steps == goal))).all()
    longest = np.minimum(n, np.minimum(length - place % 100, goal - place if ends else n))
    assert (steps <= longest).all() and (steps == longest).mean() > 0.8  # Or the data ends.
    expected = [
        sum(GAMMA**k * reward_at(int(p) + k + 1, int(g)) for k in range(count))
        for p, g, count in zip(place, goal, steps, strict=True)
    ]
    np.testing.assert_allclose(batch.reward, expected)


def test_every_later_step_is_equally_likely_to_give_the_goal():
    _, place, goal = sampled(TensorTrack, n_steps=1, buffer_size=100)
    counts = np.bincount(goal[place % 100 == 0] % 100)[1:6]
    np.testing.assert_allclose(counts / counts.sum(), 0.2, atol=0.06)


def test_relabelled_rewards_are_scaled_and_clipped_like_real_ones():
    batch, place, goal = sampled(TollTrack, n_steps=1, reward_scale=2, reward_clip=2.25)
    real = np.array([toll_reward(p + 1, g) for p, g in zip(place, goal, strict=True)])
    np.testing.assert_allclose(batch.reward, (2 * real).clip(-2.25, 2.25))


class Crashing(EndingTrack):
    """Ends in a crash that neither of its two methods knows of."""

    def step(self, action):
        obs, reward, _, crashed, info = super().step(action)
        return obs, reward - 5 * crashed, crashed, False, info


def test_what_the_goal_does_not_explain_is_kept():
    batch, place, goal = sampled(Crashing, n_steps=1)
    crashed, reached = (place + 1) % 100 == Track.length(place), place + 1 == goal
    np.testing.assert_array_equal(batch.reward, -1 + reached - 5 * crashed)
    np.testing.assert_array_equal(batch.terminated, crashed | reached)


def test_by_the_end_of_a_run_an_absorbing_failure_pays_the_goals_cost_for_ever():
    batch, place, goal = sampled(Crashing, n_steps=1, absorbing_failures=True)
    crashed, reached = (place + 1) % 100 == Track.length(place), place + 1 == goal
    assert (crashed & reached).any() and (crashed & ~reached).any()
    later = (crashed & ~reached) * GAMMA / (1 - GAMMA)
    np.testing.assert_array_equal(batch.reward, -1 + reached - 5 * crashed - later)


def test_the_cost_of_an_absorbing_failure_rises_over_the_run():
    trainer = trainer_for(Crashing, absorbing_failures=True)
    trainer.run(25)
    assert trainer._components.learner._failure_weight().item() == 0.25 * GAMMA / (1 - GAMMA)


def test_without_compute_terminated_real_successes_show_that_goals_end_episodes():
    class Near(Track):
        distance = 3

        def terminated(self, achieved, desired, info):
            return bool(achieved == desired)

    batch, place, goal = sampled(Near, n_steps=1)
    np.testing.assert_array_equal(batch.terminated, place + 1 == goal)


def test_a_batched_answer_that_differs_from_its_rows_is_not_used():
    class Careless(Track):
        def compute_reward(self, achieved, desired, info):
            return np.full(len(achieved), -float((achieved != desired).any())).squeeze()

    batch, place, goal = sampled(Careless, n_steps=1)
    np.testing.assert_array_equal(batch.reward, -1.0 * (place + 1 != goal))


def test_a_tensor_environment_keeps_the_update_compiled():
    assert trainer_for(TensorTrack)._components.learner.__execution__().jit


class Named(TollTrack):
    def compute_reward(self, achieved, desired, info):
        return float(len(info["name"]))


class NoMethod(gym.Env):
    observation_space, action_space = Track.observation_space, Track.action_space

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 0.0, True, False, {}


UNSUITED = [
    (NoMethod, "no method `compute_reward`"),
    (Named, r"`info\['name'\]` is needed"),
    (lambda: gym.wrappers.ClipReward(Track(), -0.5, 0), "ClipReward changes the rewards"),
    (lambda: gym.wrappers.FrameStackObservation(Track(), 2), "a wrapper changes the goals"),
]


@pytest.mark.parametrize(("env", "reason"), [*UNSUITED, ("CartPole-v1", "must be a Dict")])
def test_an_unsuited_environment_is_refused_with_the_reason(env, reason):
    with pytest.raises(rl.InputError, match=reason):
        trainer_for(env)


@pytest.mark.parametrize(("env", "reason"), UNSUITED)
def test_auto_says_why_it_leaves_her_off(env, reason, caplog):
    assert not rl.Recipe.auto(env).her
    assert "The auto recipe leaves it off" in caplog.text


@pytest.mark.parametrize("settings", [{"recurrent": "gru"}, {"algo": "pqn"}])
def test_settings_that_rule_it_out_are_refused_but_not_by_auto(settings):
    assert not rl.Recipe.auto(Track, **settings).her
    with pytest.raises(rl.InputError, match="`her`"):
        rl.run(Track, her=True, **settings)


def test_an_entry_of_info_that_was_not_stored_is_an_error():
    class Surprising(Track):
        def compute_reward(self, achieved, desired, info):
            return info.get("bonus", 0) if abs(achieved - desired).sum() == 1 else -1

    with pytest.raises(rl.EnvError, match=r"read `info\['bonus'\]`, which was not stored"):
        sampled(Surprising)


@pytest.mark.parametrize(
    ("env", "settings"),
    [(lambda: BitFlip(3), {}), (TollTrack, {"n_envs": 2, "prioritized": True}), (Reach, {})],
)
@pytest.mark.slow
def test_a_run_resumes_exactly(env, settings):
    class Pause(rl.Callback):
        def on_evaluation(self, trainer, evaluation):
            trainer.stop()

    settings = SMALL | settings | {"eval_every": 70, "eval_episodes": 1}
    whole = rl.run(env, **settings).trainer
    rl.run(env, "run", callbacks=[Pause()], **settings)
    resumed = rl.run(env, "run", resume=True, **settings).trainer
    assert resumed.config.her and resumed.agent.config.goal_difference
    assert_same_state(resumed.agent, whole.agent)


@pytest.mark.slow
@pytest.mark.parametrize("env", [Reach, TollTrack])
def test_compiled_runs_make_the_eager_updates(env, device):
    found, expected = (
        rl.run(env, **SMALL | {"steps": 24} | x).agent for x in ({"device": device}, {"jit": False})
    )
    for ours, theirs in zip(found.model.parameters(), expected.model.parameters(), strict=True):
        np.testing.assert_allclose(ours.numpy(), theirs.numpy(), atol=2e-3)


def test_the_embeddings_predict_a_state_with_the_new_goal():
    learner = rl.run(Reach, **SMALL | {"steps": 30}, embedding_size=4).trainer._components.learner
    batch = learner._sample(learner.sampler, 50)
    goals = (x["desired_goal"].tolist() for x in (batch.obs, batch.extras["one_step_obs"]))
    assert next(goals) == next(goals)


def test_demonstrations_and_offline_data_are_relabelled_too():
    data = rl.record(lambda obs, mask: 0, EndingTrack, episodes=5)
    settings = {"her": True, "dataset": data, "steps": 400, "episodes": 1, "conservative": 0}
    agent = rl.run(EndingTrack, offline=True, gamma=0, **settings).agent
    obs = EndingTrack().reset(seed=0)[0]
    # In the data itself every reward is -1.
    assert agent.q_values(obs | {"desired_goal": obs["achieved_goal"] + 1})[0] > -0.3
    assert rl.run(EndingTrack, dataset=data, pretrain_updates=2, **SMALL).trainer.config.her
    with pytest.raises(rl.InputError, match="need `info`, which a dataset does not hold"):
        rl.run(TollTrack, **settings)


def test_the_goal_difference_reaches_the_network():
    env = Track()
    env.observation_space = goal_spaces(spaces.Box(0, 255, (2,), np.uint8), spaces.Box(0, 1, (1,)))
    agent = DQNAgent.for_env(env, DQNConfig(goal_difference=True))
    goals = {"achieved_goal": np.uint8([[5, 1]]), "desired_goal": np.uint8([[2, 3]])}
    obs = map_leaves(rl.tensor, goals | {"observation": np.float32([[0.5]])})
    assert agent.encoder(obs).tolist() == [[5, 1, 2, 3, 0.5, -3, 2, 3, 2]]
    with pytest.raises(rl.InputError, match=r"`goal_difference`.*must be a Dict"):
        DQNAgent.for_env("CartPole-v1", DQNConfig(goal_difference=True))


@pytest.mark.slow
@pytest.mark.parametrize(("env", "steps"), [(lambda: BitFlip(15), 10_000), (Reach, 4000)])
def test_auto_reaches_goals_that_chance_does_not(env, steps):
    result = rl.run(env, steps=steps, episodes=40)
    assert np.mean([info["is_success"] for info in result.evaluation.infos]) >= 0.9
