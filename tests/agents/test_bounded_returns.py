"""The bounded return normaliser keeps Q-values within what the rewards can add up to."""

import gymnasium as gym
import numpy as np
import pytest

import rl_toolkit as rl
from rl_toolkit import nn
from rl_toolkit.agents.normalizers import BoundedReturnNormalizer, RewardNormalizer


class ManyActions(gym.ActionWrapper):
    """CartPole, where no discounted return is above 100, with each action repeated 64 times."""

    def __init__(self):
        super().__init__(gym.make("CartPole-v1"))
        self.action_space = gym.spaces.Discrete(128)

    def action(self, action):
        return int(action) % 2


class StopEarly(rl.Callback):
    def on_log(self, trainer, row):
        if row["step"] >= 12_000:
            trainer.stop()


def start_of_a_long_run(**settings):
    return rl.run(ManyActions, steps=300_000, callbacks=[StopEarly()], episodes=2, **settings)


def largest_q(run):
    return max(row.get("q", 0) for row in run.trainer.history)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"head": "quantile", "n_quantiles": 4},
        {"head": "categorical", "n_atoms": 11},
        {"model": nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 128))},
        {"algo": "pqn"},
    ],
)
@pytest.mark.slow
def test_auto_keeps_q_values_possible_while_it_explores(settings):
    run = start_of_a_long_run(**settings)
    assert largest_q(run) < 110
    assert "impossible_q_values" not in [x.name for x in rl.diagnose(run.trainer)]


def test_diagnose_names_the_remedy_when_the_classic_formula_diverges():
    run = start_of_a_long_run(return_normalizer="classic")
    assert largest_q(run) > 200
    (finding,) = (x for x in rl.diagnose(run.trainer) if x.name == "impossible_q_values")
    assert finding.settings["return_normalizer"] == "bounded"


@pytest.mark.parametrize(
    ("reward", "discount", "bounded"),
    [
        ([1, -50], [0.9, 0], [-50, 10]),
        ([2, 3], [0.5, 0], [0, 4]),
        ([0, 0], [1, 0.9], [0, 0]),
        ([-1, 5], [1, 0], [-1000, 5]),
    ],
)
def test_the_bound_is_the_return_of_repeating_a_transition(reward, discount, bounded):
    normalizer = BoundedReturnNormalizer()
    normalizer.observe_rewards(rl.tensor(np.float32(reward)), rl.tensor(np.float32(discount)))
    np.testing.assert_allclose(normalizer.bound(rl.tensor([-1e3, 1e3])), bounded, rtol=1e-5)


@pytest.mark.parametrize(
    ("reward", "target", "scale"),
    [([3, -4], [90, 110], 12.5**0.5 / 4), ([0, 8], [0, 8], 2), ([0, 0], [-100, 100], 1)],
)
def test_the_reward_formula_divides_by_the_size_of_the_rewards(reward, target, scale):
    normalizer = RewardNormalizer()
    normalizer.observe_rewards(rl.tensor(np.float32(reward)), rl.tensor([0.9, 0.9]))
    normalizer.update(rl.tensor(np.float32(target)))
    assert normalizer.denormalize(rl.tensor([0.0, 2.0])).tolist() == pytest.approx([0, 2 * scale])
