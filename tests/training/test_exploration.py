"""Random actions that are held, and returns that end before them."""

import itertools

import numpy as np
import pytest
from gymnasium import spaces
from helpers import Counting, Fixed, Sampled, assert_same_state, quick_trainer, trained

import rl_toolkit as rl
from rl_toolkit.agents import DQNAgent, DQNConfig

MANY = spaces.Discrete(1000)


def wide():
    return Sampled(spaces.Box(0, 1, (1,)), MANY)


def unmoved(env, q):
    """Its greedy choice is the first of the largest in `q`, however long it trains."""
    return DQNAgent.for_env(env, DQNConfig(learning_rate=0, gamma=1), model=Fixed(q))


def constant(epsilon):
    return {"exploration_fraction": 0, "exploration_final_eps": epsilon, "learning_starts": 0}


def test_holds_have_the_stated_lengths_and_epsilon_is_still_the_share_of_random_steps():
    env = wide()
    settings = constant(0.3) | {"exploration_hold": 4, "train_freq": 10**6}
    trained(env, 12_000, unmoved(env, np.zeros(1000)), **settings)
    assert np.mean(np.array(env.actions) > 0) == pytest.approx(0.3, abs=0.02)
    long, short = (
        [len(list(run)) for action, run in itertools.groupby(block) if action]
        for block in (env.actions[:4096] + env.actions[8192:], env.actions[4096:8192])
    )
    assert np.mean(short) < 1.01
    odds = 1 / np.arange(1, 5) ** 2
    assert np.bincount(long)[1:5] / len(long) == pytest.approx(odds / odds.sum(), abs=0.03)


class Paid(Counting):
    """Pays 1 for action 0, and 1,000 for any other."""

    action_space = MANY

    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, 1000.0 if action else 1.0, *rest


@pytest.mark.parametrize("n_envs", [1, 3])
@pytest.mark.parametrize("by_rule", [False, True])
def test_a_window_goes_on_only_through_greedy_actions(n_envs, by_rule):
    def sometimes(q, legal, step, generator):
        return generator.choice([0, 0, 7], len(q))

    settings = constant(0.3) | {"n_steps": 4, "n_envs": n_envs}
    options = {"exploration": sometimes if by_rule else None}
    for cut in True, False:
        agent = unmoved(Paid, np.zeros(1000))
        trainer = trained(lambda: Paid(50), 300, agent, options=options, cut_traces=cut, **settings)
        batch = trainer.replay.sample(500)
        later = batch.reward - np.where(batch.action, 1000, 1)
        assert (later == batch.steps - 1).all() == cut
        assert batch.steps.max() == 4


def test_a_rollouts_returns_are_cut_too():
    def losses(cut):
        seen = []

        class Listener(rl.Callback):
            def on_update(self, trainer, result):
                seen.extend(result.td_error)

        settings = constant(0.3) | {"q_lambda": 1, "train_freq": 64, "cut_traces": cut}
        agent, options = unmoved(Paid, np.zeros(1000)), {"callbacks": [Listener()]}
        quick_trainer(Paid(50), 64, agent, options=options, **settings).run()
        return max(seen)

    assert 1000 < losses(cut=True) < 1050 < 2000 < losses(cut=False)


class Late(Counting):
    """Pays nothing in its first 5,500 steps, but for one, and then 1 for action 1."""

    def step(self, action):
        obs, _, *rest = super().step(action)
        self.taken = getattr(self, "taken", 0) + 1
        return obs, float(self.taken == 1500 or (self.taken > 5500 and action)), *rest


def test_epsilon_waits_for_a_first_difference_in_return_and_resumes_exactly():
    def trainer(**options):
        settings = {"exploration_waits": True, "exploration_fraction": 2 / 7, "log_every": 1000}
        return quick_trainer(Late(), 7000, options=options, exploration_final_eps=0, **settings)

    (whole := trainer()).run()
    assert [row["epsilon"] for row in whole.history] == pytest.approx([1, 1, 0.5, 0.5, 0.5, 0.5, 0])
    assert np.mean(whole.env.actions[1000:2000]) == pytest.approx(0.5, abs=0.05)
    trainer(out="run").run(6303)
    (resumed := trainer(out="run", resume=True)).run()
    assert_same_state(resumed.agent, whole.agent)
