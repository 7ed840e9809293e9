"""Each fault gets its finding, whose settings mend it, and a healthy run gets none."""

import shlex

import gymnasium as gym
import numpy as np
import pytest
from helpers import Counting, call

import rl_toolkit as rl
from rl_toolkit.agents import DQNAgent
from rl_toolkit.cli.main import main
from rl_toolkit.workflows.diagnose import Evidence, findings_in

SHORT = {"steps": 4000, "learning_starts": 500, "eval_every": 1000, "eval_episodes": 3}

# What the auto recipe sets against these faults.
UNGUARDED = dict.fromkeys(["normalize_obs", "normalize_returns", "layer_norm", "dueling"], False)
UNGUARDED |= {"loss": "huber", "final_learning_rate": None}


def pole(observations=1.0, rewards=1.0):
    def make():
        env = gym.wrappers.TransformReward(gym.make("CartPole-v1"), lambda x: rewards * x)
        return gym.wrappers.TransformObservation(env, lambda x: observations * x, None)

    return make


def costs():
    return Counting(length=50, reward=-1.0, truncates=True)


def by_name(result):
    return {finding.name: finding for finding in result.findings}


@pytest.mark.parametrize(
    ("name", "env", "settings"),
    [
        ("extreme_inputs", pole(observations=1e4), {}),
        ("extreme_inputs", pole(observations=1e-5), {}),
        ("extreme_rewards", pole(rewards=1e5), {}),
        ("extreme_rewards", pole(rewards=1e-4), {"algo": "pqn"}),
        ("returns_outside_range", costs, {"algo": "rainbow"}),
        ("returns_outside_range", pole(), {"algo": "c51"}),
        ("gradients_clipped", pole(), {"max_grad_norm": 0.01}),
        ("impossible_q_values", pole(), {"learning_rate": 0.1, "target_update_interval": 1}),
        ("no_better_than_random", pole(), {"learning_rate": 0}),
    ],
)
@pytest.mark.slow
def test_a_fault_is_found_and_its_settings_mend_it(name, env, settings):
    settings = UNGUARDED | settings
    result = rl.run(env, "run", episodes=10, **SHORT | settings)
    assert rl.diagnose("run") == rl.diagnose(result.trainer) == result.findings
    mended = SHORT | settings | by_name(result)[name].settings
    assert name not in by_name(rl.run(env, episodes=10, **mended))


def test_no_reward_is_the_one_finding_then():
    assert list(by_name(rl.run(pole(rewards=0.0), episodes=2, **SHORT))) == ["no_reward"]


def test_one_rare_reward_is_enough():
    paid = iter(np.arange(10**6) == 700)
    env = gym.wrappers.TransformReward(Counting(10**6), lambda _: float(next(paid)))
    config = rl.TrainConfig(buffer_size=1000, eval_every=0)
    findings = rl.diagnose(rl.train(DQNAgent.for_env(env), env, 3000, config=config))
    assert "no_reward" not in [x.name for x in findings]


def test_a_late_collapse():
    class Wrecker(rl.Callback):
        def on_log(self, trainer, row):
            if row["step"] == 12_000:
                trainer.agent.model.load_state_dict(untrained)
                trainer.agent.optimizer.lr = 0

    untrained = rl.run("CartPole-v1", steps=1, episodes=1).agent.model.state_dict()
    result = rl.run("CartPole-v1", steps=16_000, episodes=10, callbacks=[Wrecker()])
    assert list(by_name(result)) == ["collapse"]


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        ("CartPole-v1", {"seed": 1}),
        ("CartPole-v1", {"algo": "c51", "steps": 15_000}),
        ("CartPole-v1", {"algo": "pqn", "steps": 100_000}),
        ("CliffWalking-v1", {"steps": 20_000}),
        ("Blackjack-v1", {"steps": 40_000}),
        ("rl_toolkit/Catch-v0", {"steps": 6000}),
    ],
)
@pytest.mark.slow
def test_a_healthy_run_has_none(env, settings, caplog):
    result = rl.run(env, **settings)
    assert (result.findings, rl.diagnose(result.trainer)) == ([], [])
    assert "Try:" not in caplog.text


def test_bare_train_logs_them(caplog):
    rl.train(DQNAgent.for_env(pole(1e4)), pole(1e4), 1200)
    assert caplog.text.count("Try: normalize_obs=True") == 1


def test_the_commands_print_flags_that_work(capsys):
    train = ["train", "CartPole-v1", "--algo=c51", "--steps=3000", "--episodes=5"]
    assert main([*train, "--v-max=2", "--out=run"]) == 0
    *_, random, finding = capsys.readouterr().out.splitlines()[:5]
    assert random.startswith("Random play: mean return")
    assert call(capsys, "diagnose", "run")["findings"][0]["name"] == "returns_outside_range"
    mended = call(capsys, *train, *shlex.split(finding.partition("Try: ")[2]))
    assert "returns_outside_range" not in [x["name"] for x in mended["findings"]]


def test_a_final_score_like_random_play_is_reported_despite_good_evaluations():
    evidence = Evidence(
        agent=rl.agents.DQNConfig(),
        training=rl.TrainConfig(),
        built_in_network=True,
        history=[{"step": step, "eval_return": 500.0} for step in range(1000, 9000, 1000)],
        diagnostics={},
        score=[19.0, 21.0, 20.0, 23.0],
        random_score=[18.0, 25.0, 22.0, 20.0],
    )
    assert [x.name for x in findings_in(evidence)] == ["no_better_than_random"]


@pytest.mark.parametrize(
    ("space", "suggested"),
    [
        (gym.spaces.Box(0, 255, (3,)), True),
        (gym.spaces.Box(0, 255, (1, 40, 40), np.uint8), False),
        (gym.spaces.Discrete(3), False),
    ],
)
def test_normalize_obs_is_suggested_only_for_inputs_that_it_would_scale(space, suggested):
    env = gym.wrappers.TransformObservation(costs(), lambda _: space.sample(), space)
    space.seed(0)
    settings = UNGUARDED | {"steps": 1000, "learning_starts": 1000, "eval_every": 0}
    finding = by_name(rl.run(env, episodes=2, **settings))["no_better_than_random"]
    assert ("normalize_obs" in finding.settings) == suggested
