"""A column that is declared in the schema needs no code in storage, the writer or checkpoints."""

import numpy as np
import pytest

import rl_toolkit as rl
from rl_toolkit.agents import td_loss
from rl_toolkit.agents.action_selection import Q_VALUES
from rl_toolkit.program.ir import FLOAT32, Type
from rl_toolkit.training import builder
from rl_toolkit.training.step_state import PolicySpec

GREEDY = {"learning_starts": 0, "exploration_initial_eps": 0, "exploration_final_eps": 0}
FROZEN = GREEDY | {"learning_rate": 0, "eval_every": 0, "steps": 64, "batch_size": 8}
FROZEN["final_learning_rate"] = None


@pytest.mark.parametrize(
    ("env", "n_actions", "settings"),
    [
        ("CartPole-v1", 2, {"n_envs": 2}),
        ("CartPole-v1", 2, {"algo": "pqn", "n_envs": 2, "train_freq": 16}),
        ("rl_toolkit/CartPole-v1", 2, {"prioritized": True}),
        ("rl_toolkit/Catch-v0", 3, {}),
    ],
)
def test_a_new_column_reaches_the_loss_also_after_resuming(env, n_actions, settings, monkeypatch):
    """The column has the Q-values at acting time, which frozen weights must give again."""
    spec = PolicySpec(False, {Q_VALUES: Type((n_actions,), FLOAT32)})
    monkeypatch.setattr(builder, "policy_spec", lambda agent, config: spec)
    largest_error, calls = rl.Variable(0.0), rl.Variable(0)

    def loss_fn(agent, batch, target):
        error = abs(agent.model(agent.encoder(batch.obs)) - batch.extras[Q_VALUES]).max()
        largest_error.assign(rl.maximum(largest_error, error))
        calls.assign(calls + 1)
        return td_loss(agent, batch, target)

    recipe = rl.Recipe(env, **FROZEN | settings)
    rl.run(recipe, "run", loss_fn=loss_fn, episodes=1)
    before = calls.item()
    rl.run(recipe, "run", loss_fn=loss_fn, episodes=1, resume=True, steps=96)
    assert 0 < before < calls.item()
    assert largest_error.item() < 1e-5


def test_a_batch_of_ones_own_passes_its_extras_to_the_loss():
    def loss_fn(agent, batch, target):
        return td_loss(agent, batch, target).value * 0 + batch.extras["bonus"].sum()

    agent = rl.agents.DQNAgent.for_env("CartPole-v1", loss_fn=loss_fn)
    obs, target = np.zeros((1, 4), "float32"), agent.clone()
    for bonus in 2.0, 3.0, 5.0:
        fields = obs, np.zeros(1, int), np.ones(1), obs, np.ones(1, bool)
        batch = rl.Batch(*fields, extras={"bonus": np.array([bonus])})
        assert agent.update(batch, target).loss == bonus
