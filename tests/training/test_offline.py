"""Learning from a dataset: alone, and as demonstrations."""

from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from helpers import Fixed, Masked, Mixed, Sampled, Walk, assert_same_state, call

import rl_toolkit as rl
from rl_toolkit.agents import DQNAgent, DQNConfig, losses
from rl_toolkit.cli.main import main
from rl_toolkit.envs import GridWorld

SMALL = {"net_arch": [8], "batch_size": 8, "steps": 120, "log_every": 50, "episodes": 1}
GUIDED = {"pretrain_updates": 20, "learning_starts": 10, "train_freq": 4, "eval_every": 0}
RECURRENT = {"recurrent": "gru", "sequence_length": 3, "burn_in": 2}


def random_dataset(env, episodes=20, seed=0):
    return rl.record(lambda *_: None, env, episodes, seed, epsilon=1)


class Pause(rl.Callback):
    def __init__(self, updates):
        self.left = updates

    def on_update(self, trainer, result):
        self.left -= 1
        if not self.left:
            trainer.stop()


def test_the_penalty_by_hand():
    q, action = rl.tensor([[0.0, np.log(3), 9.0]] * 2), rl.tensor([0, 1])
    found = losses.conservative_penalty(q, action, rl.tensor([[True, True, False]] * 2))
    np.testing.assert_allclose(found, np.log([4, 4 / 3]), rtol=1e-6)
    agent = DQNAgent(Fixed([0.0, np.log(3)]), config=DQNConfig(conservative=2))
    batch = rl.Batch(np.zeros((1, 1)), [0], [0.0], np.zeros((1, 1)), [True])
    assert agent.loss(batch, agent).item() == pytest.approx(2 * np.log(4))
    assert agent.loss(replace(batch, caution=[0.5]), agent).item() == pytest.approx(np.log(4))


@pytest.mark.slow
def test_random_steps_give_the_best_policy_and_its_value():
    result = rl.run(random_dataset(GridWorld, 300), steps=4000, gamma=0.9)
    assert (result.evaluation, result.random, result.trainer.replay) == (None, None, None)
    assert result.trainer.history[-1]["updates"] == 4000
    starts, exact = np.array(GridWorld.starts), GridWorld().q_values(0.9)
    best = exact[starts].max(1)
    np.testing.assert_allclose(exact[starts, result.agent.act(starts)], best)
    assert result.estimate.mean == pytest.approx(best.mean(), abs=0.03)


def test_an_action_that_the_log_never_takes_is_not_chosen():
    obs = np.random.default_rng(0).normal(size=(200, 2))
    steps = {"reward": -1 - obs[:, 0] ** 2, "terminated": np.ones(200), "action": np.full(200, 1)}
    data = rl.Dataset(obs=obs, next_obs=obs, **steps, action_space=spaces.Discrete(4))
    assert set(rl.run(data, steps=1500).agent.act(obs)) == {1}


@pytest.mark.parametrize("offline", [True, False])
@pytest.mark.parametrize(
    "settings",
    [{"algo": "rainbow"}, {"algo": "iqn", "jit": False}, RECURRENT | {"prioritized": True}],
    ids=str,
)
@pytest.mark.slow
def test_it_composes_and_resumes_exactly(offline, settings, caplog):
    online = {"eval_every": 0} if offline else GUIDED
    given = SMALL | online | settings | {"dataset": random_dataset(Mixed), "offline": offline}
    whole = rl.run(Mixed, **given).trainer
    for updates in 7, 25:
        rl.run(Mixed, "run", resume=True, callbacks=[Pause(updates)], **given)
    resumed = rl.run(Mixed, "run", resume=True, **given).trainer
    assert_same_state(resumed.agent, whole.agent)
    assert resumed.history[-1]["updates"] == (120 if offline else 20 + 28)
    assert not caplog.text


def test_branching_takes_masks_by_component():
    env = Sampled(spaces.Box(0, 1, (2,)), spaces.MultiDiscrete([2, 3]))
    env.action_masks = lambda: (np.array([1, 1]), np.array([0, 1, 1]))
    result = rl.run(random_dataset(env), branching=True, **SMALL)
    assert len(result.agent.q_values([0.5, 0.5])) == 5
    assert result.estimate.uncovered == 0


def test_on_every_device(device):
    result = rl.run(random_dataset(Masked), device=device, **SMALL | {"steps": 6})
    assert (result.agent.device, result.trainer.history[-1]["updates"]) == (device, 6)


@pytest.mark.slow
def test_a_resumed_run_notices_changed_data(capsys):
    random_dataset(Walk).save("log")
    shown = call(capsys, "train", "--dataset", "log", "--offline", "--steps", 20, "--out", "run")
    assert "mean_return" not in shown
    assert shown["estimate"]["ci"][0] <= shown["estimate"]["mean"]
    assert call(capsys, "train", "--out", "run", "--resume", "--steps", 30)["steps"] == 30
    random_dataset(Walk, seed=1).save("log")
    assert main(["train", "--out", "run", "--resume", "--steps", "40"]) == 2
    assert "has changed" in capsys.readouterr().err


def test_a_sweep_reports_estimates_as_such(capsys):
    random_dataset(Walk).save("log")
    arguments = ["--dataset", "log", "--offline", "--steps", "20", "--seeds", "1", "--out", "study"]
    assert main(["sweep", *arguments]) == 0
    assert "estimated discounted return" in capsys.readouterr().out
    assert "not scores" in str(rl.compare("study"))
    random_dataset(Walk, seed=1).save("log")
    assert main(["sweep", *arguments]) == 1


def test_a_table_is_read_in_the_environments_spaces():
    table = {"x": [0, 1, 2], "y": [0, 0, 0], "z": [1, 1, 1], "a": [1, 1, 1], "r": [1, 1, 1]}
    data = rl.Dataset.from_table(table, obs=list("xyz"), action="a", reward="r")
    result = rl.run(data, eval_env=Walk, **SMALL)
    assert (result.evaluation.mean, result.estimate) == (5, None)
    assert len(result.agent.q_values([0, 0, 1])) == 2


@pytest.mark.parametrize("settings", [{}, RECURRENT], ids=str)
def test_demonstrations_come_first_and_keep_their_share(settings):
    shares = []

    def loss(agent, batch, target):
        shares.append(batch.reward.reshape(-1, 8).numpy()[0].tolist())
        if batch.history:
            seen = batch.history.steps.obs.reshape(-1, 3)
            np.testing.assert_array_equal(seen[batch.history.next_position], batch.next_obs)
        return rl.agents.td_loss(agent, batch, target)

    data = random_dataset(gym.wrappers.TransformReward(Walk(), lambda _: 7.0))
    given = SMALL | GUIDED | settings | {"buffer_size": 20, "n_steps": 1, "jit": False}
    rl.run(Walk, dataset=data, loss_fn=loss, **given)
    assert shares == [[7] * 8] * 20 + [[7] * 2 + [1] * 6] * 28


def test_misuse_is_explained():
    data, unmasked = random_dataset(Walk), Sampled(spaces.Discrete(5), spaces.Discrete(3))
    table = {"x": [0, 1], "move": ["up", "down"]}
    labelled = rl.Dataset.from_table(table, obs=["x"] * 3, action="move", reward="x")
    mistakes = {
        "needs data to learn from": lambda: rl.run(Walk, offline=True),
        "cannot use a dataset": lambda: rl.run(Walk, dataset=data, algo="pqn"),
        "needs `offline`": lambda: rl.run(data, offline=False),
        "given twice": lambda: rl.run(data, dataset=data),
        "are needed": lambda: rl.run("CartPole-v1", dataset=data),
        "the environment has none": lambda: rl.run(unmasked, dataset=random_dataset(Masked)),
        "are labels": lambda: rl.run(labelled, eval_env=Walk),
        "No dataset is named": lambda: rl.sweep(rl.Recipe.auto(data)),
    }
    for cause, mistake in mistakes.items():
        with pytest.raises(rl.InputError, match=cause):
            mistake()


def test_auto_is_more_conservative_where_the_log_does_not_explore():
    def balancing(obs, _):
        return int(np.dot(obs, [0.1, 0.3, 3, 1]) > 0)

    logs = (rl.record(balancing, "CartPole-v1", 40, epsilon=x) for x in (0, 0.4))
    recipes = [rl.Recipe.auto(data) for data in logs]
    assert [(x.conservative, x.steps) for x in recipes] == [(0.3, 20_000), (0.03, 20_000)]
