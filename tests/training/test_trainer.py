import itertools

import gymnasium as gym
import numpy as np
import pytest
from helpers import Counting, Masked, assert_same_state, quick_trainer, small_recipe, trained

import rl_toolkit as rl
from rl_toolkit import nn
from rl_toolkit.agents import DQNAgent, DQNConfig
from rl_toolkit.evaluation.evaluate import REPORT_SEEDS, SELECTION_SEEDS, USER_SEEDS, derive_seeds


def test_one_seed_gives_the_same_actions_and_weights():
    envs = [Counting(), Counting(), Counting()]
    trainers = [trained(env, seed=seed) for env, seed in zip(envs, (1, 1, 2), strict=True)]
    assert envs[0].actions == envs[1].actions != envs[2].actions
    assert_same_state(trainers[0].agent, trainers[1].agent)


def test_evaluating_and_pausing_do_not_disturb_training():
    plain, watched = (
        trained("CartPole-v1", 400),
        quick_trainer("CartPole-v1", 400, eval_every=90),
    )
    for steps in 1, 53, None:
        watched.run(steps)
    assert_same_state(plain.agent, watched.agent)
    assert plain.best is plain.agent
    assert watched.best is not watched.agent
    assert [row["step"] for row in watched.history if "eval_return" in row] == [
        90,
        180,
        270,
        360,
        400,
    ]


def test_the_best_agent_is_the_one_that_evaluated_best():
    scores, agents = iter([1, 5, 2]), []

    class Keeper(rl.Callback):
        def on_evaluation(self, trainer, evaluation):
            agents.append(trainer.agent.clone())

    options = {
        "eval_env": gym.wrappers.TransformReward(Counting(1), lambda _: next(scores)),
        "callbacks": [Keeper()],
    }
    assert_same_state(
        trained(Counting(), 300, eval_every=100, eval_episodes=1, options=options).best, agents[1]
    )
    assert (
        len(
            {
                seed
                for purpose in (USER_SEEDS, SELECTION_SEEDS, REPORT_SEEDS)
                for seed in derive_seeds(100, 0, purpose)
            }
        )
        == 300
    )


@pytest.mark.parametrize("mode", ["sync", "async", "vector_entry_point"])
def test_a_vector_environment_is_evaluated_on(mode):
    options = {"context": "spawn"} if mode == "async" else None
    env = gym.wrappers.vector.RecordEpisodeStatistics(gym.make_vec("CartPole-v1", 2, mode, options))
    assert "eval_return" in trained(env, eval_every=100).history[-1]
    env.close()


def test_callbacks_log_and_stop():
    class Watcher(rl.Callback):
        def on_update(self, trainer, result):
            trainer.log("=spread", result.td_error.std())
            if trainer.step == 100:
                trainer.stop()

    trainer = trained(
        "CartPole-v1", log_layer_norms=True, options={"callbacks": [Watcher()], "out": "run"}
    )
    assert (trainer.step, trainer.finished) == (100, False)
    trainer.run()
    row = trainer.history[-1]
    assert row["=spread"] > 0
    assert 0 < row["grad_norm/output.weight"] < row["grad_norm"]
    assert ",'=spread" in (trainer.out / "metrics.csv").read_text()


def test_a_target_return_and_a_time_budget():
    solved = trained(Counting, 1000, eval_every=100, target_return=3)
    assert (solved.step, solved.finished) == (100, True)
    assert 0 < trained(Counting(), 10**9, time_budget=0.01).step < 10**6


def test_extending_keeps_the_horizon(caplog):
    trainer = trained("CartPole-v1", exploration_fraction=1, final_learning_rate=1e-4)
    trainer.extend(200)
    assert trainer.epsilon == pytest.approx(0.05)
    trainer.run()
    assert (trainer.step, trainer.agent.optimizer.lr) == (400, pytest.approx(1e-4))
    assert caplog.text.count("already decayed") == 1


def test_endless_episodes_show_progress_and_are_capped(caplog):
    trainer = trained(Counting(10**9), 6000, learning_starts=6000)
    assert len(trainer.history) == 6
    assert caplog.text.count("No episode has ended") == 1
    result = rl.evaluate(trainer.agent, Counting(10**9), episodes=2)
    assert (result.capped, result.lengths.tolist()) == (2, [10_000] * 2)
    assert "2 capped" in str(result)


def test_returns_are_unclipped_and_statistics_travel():
    env = Counting(reward=10)
    trainer = quick_trainer(
        env,
        400,
        DQNAgent.for_env(env, DQNConfig(normalize_obs=True)),
        reward_clip=1,
        n_steps=1,
        log_every=50,
    )
    trainer.run(200)
    trainer.agent.save("early.safetensors")
    expected = trainer.agent.q_values([1.0])
    trainer.run()
    assert (trainer.history[-1]["episode_return"], trainer.replay.sample(9).reward.max()) == (30, 1)
    early = rl.load("early.safetensors")
    before = early.clone()
    assert rl.evaluate(early, env, 5).mean == 30
    assert_same_state(early, before)
    np.testing.assert_array_equal(early.q_values([1.0]), expected)
    assert early.encoder.statistics[0].mean.item() == pytest.approx(1, abs=0.1)


def test_evaluation_is_repeatable_and_has_an_interval():
    agent = DQNAgent(nn.Linear(4, 2))
    first, second = (
        rl.evaluate(agent, "CartPole-v1", 9, 3),
        rl.evaluate(lambda obs, mask: agent.act(obs), "CartPole-v1", 5, 3),
    )
    assert first.returns[:5].tolist() == second.returns.tolist()
    assert (
        rl.evaluate(agent, gym.make_vec("CartPole-v1", 4, "sync"), 9, 3).returns.tolist()
        == first.returns.tolist()
    )
    assert len(rl.evaluate(agent, gym.make_vec("CartPole-v1", 4), 9, 3).returns) == 9
    assert rl.Evaluation(np.arange(10.0), np.ones(10)).ci == pytest.approx((2.334, 6.666), abs=1e-3)


def test_an_exploration_rule_of_ones_own():
    def highest_legal(q, legal, step, generator):
        return (legal * np.arange(3)).argmax(1)

    batch = trained(
        Masked(), learning_starts=0, options={"exploration": highest_legal}
    ).replay.sample(99)
    np.testing.assert_array_equal(batch.action, np.where(batch.obs == 2, 1, 2))
    with pytest.raises(rl.InputError, match="legal action"):
        trained(Masked(), options={"exploration": lambda q, *_: np.zeros(1, int)})


@pytest.mark.parametrize(
    ("head", "munchausen"),
    list(itertools.product(["scalar", "categorical", "quantile", "implicit"], [False, True])),
)
@pytest.mark.slow
def test_all_parts_compose_and_resume(head, munchausen):
    config = DQNConfig(
        head=head,
        munchausen=munchausen,
        dueling=True,
        noisy=True,
        layer_norm=True,
        net_arch=(8, 8),
        n_quantiles=4,
        n_atoms=5,
    )

    def trainer(**options):
        agent = DQNAgent.for_env(Masked, config, seed=0)
        return quick_trainer(
            Masked,
            240,
            agent,
            n_envs=3,
            prioritized=True,
            tau=0.5,
            target_update_interval=20,
            options=options,
        )

    (whole := trainer()).run()
    trainer(out="run").run(100)
    trainer(out="run", resume=True).run()
    assert_same_state(rl.load("run"), whole.agent)


@pytest.mark.parametrize(
    "part", [{"prioritized": True}, {"head": "quantile"}, {"munchausen": True}, {"n_steps": 5}]
)
def test_what_has_no_meaning_is_refused(part):
    with pytest.raises(rl.InputError, match=next(iter(part))):
        small_recipe(algo="pqn", **part)


def test_pqn_has_no_replay_or_target_and_takes_masks(device):
    agent = DQNAgent.for_env(Masked, DQNConfig(gamma=0, learning_rate=0.01), device=device, seed=0)
    trainer = trained(Masked, 1600, agent, q_lambda=0.5, n_envs=4, train_freq=32)
    assert (trainer.replay, trainer.target) == (None, None)
    assert rl.evaluate(agent, Masked, 1).mean == 7
