import logging
from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
from goal_envs import BitFlip

import rl_toolkit as rl
from rl_toolkit.recipes.horizon import (
    EpisodeRewards,
    first_gamma,
    longer_gamma,
    offline_gamma,
    team_gamma,
)
from rl_toolkit.training.tuners import stored_episodes


class Wait(gym.Env):
    """The first action earns 1 at once, or `late` at the last step."""

    observation_space, action_space = gym.spaces.Box(0, 1, (2,)), gym.spaces.Discrete(2)

    def __init__(self, length=150, late=2.0, truncates=False):
        self.length, self.late, self.truncates = length, late, truncates

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.waits = 0, False
        return np.zeros(2, np.float32), {}

    def step(self, action):
        self.time += 1
        self.waits = bool(action) if self.time == 1 else self.waits
        ends = self.time == self.length
        reward = self.late * ends if self.waits else float(self.time == 1)
        obs = np.float32([self.time / self.length, self.waits])
        return obs, reward, ends and not self.truncates, ends and self.truncates, {}


def short():
    return Wait(25, late=0.0, truncates=True)


def episodes_of(rewards, terminated=True):
    lengths = np.array([len(x) for x in rewards])
    return EpisodeRewards.end_to_end(
        np.concatenate(rewards), lengths, np.full(len(lengths), terminated)
    )


def gammas(result):
    return list(dict.fromkeys(row["gamma"] for row in result.trainer.history))


@pytest.mark.parametrize(
    ("length", "terminated", "her", "gamma"),
    [
        (25, False, False, 0.9),
        (50, False, False, 0.95),
        (3, False, False, 0.9),
        (100, False, False, 0.99),
        (25, True, False, 0.99),
        (40, True, True, 0.9),
        (200, False, True, 0.98),
        (1000, False, True, 0.99),
    ],
)
def test_the_first_gamma_follows_the_time_limit(length, terminated, her, gamma):
    assert first_gamma(episodes_of([np.zeros(length)] * 3, terminated), her) == gamma


def test_a_longer_horizon_is_tried_only_for_episodes_that_outlast_the_present_one():
    assert longer_gamma(0.99, 1000) == 0.999
    assert longer_gamma(0.99, 167) == 0.998
    assert longer_gamma(0.99, 99) is None


def test_discounting_misranks_a_late_reward_but_not_survival_or_a_goal():
    early, late = np.eye(300)[0], 2 * np.eye(300)[-1]
    assert episodes_of([early, late] * 3).misranked_share(0.99) == 1
    assert episodes_of([early, late] * 3).misranked_share(0.999) == 0
    assert episodes_of([np.ones(n) for n in (200, 500, 300)]).misranked_share(0.99) == 0
    assert episodes_of([np.eye(n)[-1] for n in (200, 500, 300)]).misranked_share(0.99) == 0


def test_offline_gamma_reaches_a_late_reward_but_not_for_noise():
    noise = np.random.default_rng(0).normal(size=(40, 301))
    lumps = np.arange(40)[:, None] % 2 * 30 * np.eye(301)[-1]
    assert offline_gamma(episodes_of(noise + lumps)) == 0.9989
    assert offline_gamma(episodes_of(noise)) == 0.99


@pytest.mark.parametrize(("make", "gamma"), [(short, 0.9), (Wait, 0.9978)])
def test_an_offline_recipe_goes_by_the_datasets_episodes(make, gamma):
    data = rl.record(lambda obs, mask: 0, make(), episodes=30, seed=0, epsilon=1)
    assert rl.Recipe.auto(data, conservative=0.1).gamma == gamma
    assert rl.Recipe.auto(data, conservative=0.1, gamma=0.5).gamma == 0.5


@pytest.mark.parametrize("n_envs", [1, 3])
def test_only_whole_episodes_are_read_from_a_ring_that_has_wrapped(n_envs):
    settings = {"steps": 990, "buffer_size": 400, "n_envs": n_envs, "eval_every": 0, "episodes": 1}
    trainer = rl.run(lambda: Wait(40), **settings).trainer
    episodes, ends = stored_episodes(trainer._components.collection.writer)
    assert episodes.lengths.tolist() == [40] * 9
    assert ends.max() == 959
    assert set(episodes.returns(0.5)) == {1, 2 * 0.5**39}


def test_a_short_time_limit_lowers_gamma_which_is_printed_and_recorded(tmp_path, caplog):
    with caplog.at_level(logging.WARNING):
        result = rl.run(short, tmp_path, steps=2000, episodes=1)
    assert "`gamma` is 0.9, to suit episodes of up to 25 steps." in caplog.messages
    assert result.trainer.history[-1]["gamma"] == 0.9
    assert rl.load(tmp_path / "agent.safetensors").config.gamma == 0.9
    assert rl.Recipe.load(tmp_path).gamma == 0.99  # The recipe repeats the run from its start.


@pytest.mark.parametrize("gamma", [0.5, 0.99])
def test_the_users_gamma_wins(gamma, tmp_path):
    assert rl.run(short, steps=1200, episodes=1, gamma=gamma).agent.config.gamma == gamma
    rl.Recipe.auto(short).save(tmp_path / "recipe.toml")
    assert not rl.Recipe.load(tmp_path / "recipe.toml", gamma=gamma).auto_gamma


def test_an_agent_with_its_own_gamma_keeps_it():
    recipe = rl.Recipe.auto(short)
    agent = rl.agents.DQNAgent.for_env(short, replace(recipe.agent_config, gamma=0.7))
    rl.train(agent, short, 1200, config=recipe.train_config)
    assert agent.config.gamma == 0.7


def test_a_longer_horizon_is_kept_where_it_earns_more():
    result = rl.run(Wait, steps=60_000, episodes=1, seed=0)
    assert gammas(result) == [0.99, 0.9978]
    assert result.evaluation.mean == 2
    assert result.agent.q_values([0, 0])[1] == pytest.approx(2 * 0.9978**149, rel=0.15)


class Noisy(Wait):
    """Actions change nothing, so no horizon is better than another."""

    def step(self, action):
        obs, _, terminated, truncated, info = super().step(0)
        return obs, self.np_random.normal(), terminated, truncated, info


def test_a_trial_that_gains_nothing_is_undone_and_resumes_exactly(tmp_path):
    settings = {"steps": 20_000, "episodes": 1, "net_arch": [8], "eval_every": 1000}
    whole = rl.run(Noisy, **settings)
    values = [row["gamma"] for row in whole.trainer.history]
    assert gammas(whole) == [0.99, 0.9978]
    assert values[-1] == 0.99

    class Pause(rl.Callback):
        def on_log(self, trainer, row):
            if row["step"] == 1000 * (values.index(0.9978) + 2):
                trainer.stop()

    paused = rl.run(Noisy, tmp_path, callbacks=[Pause()], **settings)
    assert paused.trainer.agent.config.gamma == 0.9978
    resumed = rl.run(Noisy, tmp_path, resume=True, **settings)
    np.testing.assert_equal(resumed.trainer.agent.state_dict(), whole.trainer.agent.state_dict())
    assert resumed.trainer.agent.config.gamma == 0.99
    assert resumed.agent.config.gamma == whole.agent.config.gamma


def test_the_trained_agent_itself_can_resume_its_run(tmp_path):
    recipe = rl.Recipe.auto(short)
    agent = rl.agents.DQNAgent.for_env(short, recipe.agent_config)
    for steps in 1200, 1400:
        trainer = rl.train(agent, short, steps, 0, recipe.train_config, out=tmp_path, resume=True)
    assert (trainer.step, agent.config.gamma) == (1400, 0.9)


def test_pqn_is_refused():
    assert not rl.Recipe.auto(short, "pqn").auto_gamma
    with pytest.raises(rl.InputError, match="PQN has none"):
        rl.Recipe("CartPole-v1", algo="pqn", auto_gamma=True)


class NoisyThrottle(Noisy):
    action_space = gym.spaces.Box(-1, 1, (1,))


def test_an_actor_critics_policy_starts_a_trial_anew_even_after_a_resume(tmp_path):
    small = {"net_arch": [8], "embedding_size": 0, "head": "scalar", "batch_size": 8}
    settings = small | {"steps": 20_000, "episodes": 1, "eval_every": 1000, "seed": 0}
    first = {}

    class Watch(rl.Callback):
        def on_step(self, trainer, *_):
            gamma, model = trainer.agent.config.gamma, trainer.agent.model
            weights = (next(iter(x.parameters())) for x in (model.policy, model.critics[0]))
            first.setdefault(gamma, [x.numpy().copy() for x in weights])
            if trainer.step == 3000 or gamma != 0.99:
                trainer.stop()

    rl.run(NoisyThrottle, tmp_path, callbacks=[Watch()], **settings)
    rl.run(NoisyThrottle, tmp_path, resume=True, callbacks=[Watch()], **settings)
    policy_moved, critic_moved = (abs(a - b).max() for a, b in zip(*first.values(), strict=True))
    assert policy_moved < 0.005 < 0.05 < critic_moved  # The policy has had one update at most.


class NoisyGoal(BitFlip):
    """Its returns are noise, which discounting ranks wrongly."""

    def step(self, action):
        obs, reward, _, _, info = super().step(action)
        self.elapsed = (getattr(self, "elapsed", 0) + 1) % 60
        return obs, reward + 10 * self.np_random.normal(), False, not self.elapsed, info


@pytest.mark.parametrize(("her", "count"), [(False, 2), (True, 1)])
@pytest.mark.slow
def test_no_longer_horizon_is_tried_with_her(her, count):
    result = rl.run(
        lambda: NoisyGoal(3), steps=12_000, episodes=1, net_arch=[8], her=her, eval_every=1000
    )
    assert len(set(gammas(result)) - {0.99}) == count


@pytest.mark.parametrize(
    ("rewards", "gamma"),
    [([0] * 20, 0.9), ([0] * 50, 0.92), ([0] * 1000, 0.99), ([0] * 20 + [1], 0.983)],
)
def test_a_team_starts_with_a_short_horizon_unless_its_reward_is_late(rewards, gamma):
    assert team_gamma(episodes_of([np.array(rewards, float)] * 5, True)) == gamma


def test_the_chosen_gamma_reaches_the_updates_on_a_second_thread():
    """A reward of 1 at every step is worth 10 with gamma 0.9, and 100 with the default."""

    def paid():
        return gym.wrappers.TransformReward(short(), lambda _: 1.0)

    result = rl.run(paid, steps=12_000, overlap=True, eval_every=0, episodes=1)
    assert result.agent.config.gamma == 0.9
    assert result.agent.q_values(np.float32([0.4, 0])).max() == pytest.approx(10, rel=0.1)
