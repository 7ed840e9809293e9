import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces
from helpers import assert_same_state, call

import rl_toolkit as rl
from rl_toolkit.agents import DQNAgent

pettingzoo = pytest.importorskip("pettingzoo")
from games import Nim, Script  # noqa: E402

TICTACTOE = "classic/tictactoe-v3"
SMALL = {"net_arch": [8], "steps": 400, "learning_starts": 50, "batch_size": 8, "episodes": 2}
SMALL |= {"eval_every": 100, "eval_episodes": 4, "opponents": 2}
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def perfect(heap, _):
    return max(heap % 3, 1)


class Pause(rl.Callback):
    def __init__(self, step):
        self.step = step

    def on_step(self, trainer, transition):
        if trainer.step >= self.step:
            trainer.stop()


def test_one_agent_learns_both_seats():
    result = rl.run(Nim, steps=5000, net_arch=[32])
    for heap in 1, 2, 4, 5, 7, 8:
        assert result.agent.act(heap, mask=[1, heap > 1]) == heap % 3
    outcomes = rl.evaluate(result.agent, Nim, 10, opponent=perfect).outcomes
    assert outcomes == {
        "first": {"wins": 5, "draws": 0, "losses": 0},
        "second": {"wins": 0, "draws": 0, "losses": 5},
    }
    row = result.trainer.history[-1]
    assert row["vs_random/first/wins"] == 1 > row["vs_random/second/wins"] > 0
    assert row["vs_anchor/first/wins"] > 0.5


def test_rewards_go_to_the_step_before_them_for_both_players():
    trainer = rl.run(Script, **SMALL | {"steps": 40, "n_steps": 1}).trainer
    batch = trainer.replay.sample(500)
    found = np.column_stack([batch.obs, batch.reward, batch.next_obs, batch.terminated])
    own_seat = {(4, 4, 3, 0), (3, 3 + 20, 1, 0), (1, 1, 0, 1), (2, 40 + 30 + 2 + 10, 0, 1)}
    assert set(map(tuple, found.tolist())) == own_seat
    assert len(trainer.replay) > 60
    assert rl.evaluate(perfect, Script, 2).returns.tolist() == [28, 82]


def test_a_game_that_ends_before_the_second_players_turn():
    short = type("Short", (Nim,), {"heaps": (1, 2)})
    result = rl.evaluate(perfect, short, 4, opponent=perfect)
    assert result.returns.tolist() == [1, -1, 1, -1]
    assert rl.run(short, **SMALL).trainer.step == 400


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"algo": "rainbow"},
        {"algo": "pqn", "n_envs": 4, "train_freq": 32},
        {"recurrent": "gru", "sequence_length": 2, "n_envs": 2, "opponents": 1},
    ],
    ids=str,
)
def test_it_resumes_exactly_in_the_middle_of_a_game(settings, caplog):
    given = SMALL | settings
    if settings.get("algo") == "pqn":
        del given["learning_starts"]
    whole = rl.run(TICTACTOE, **given).trainer
    for step in 77, 230:
        rl.run(TICTACTOE, "run", resume=True, callbacks=[Pause(step)], **given)
    resumed = rl.run(TICTACTOE, "run", resume=True, **given).trainer
    assert_same_state(resumed.agent, whole.agent)
    assert_same_state(rl.load("run"), whole.best)
    assert resumed.history[-1]["vs_best/margin"] == whole.history[-1]["vs_best/margin"]
    assert not caplog.text


def test_a_game_object_may_be_used_between_runs():
    game = Nim()
    config = rl.TrainConfig(learning_starts=20, eval_every=30, eval_episodes=2)
    trainer = rl.Trainer(DQNAgent.for_env(game), game, 100, config=config)
    while not trainer.finished:
        trainer.run(7)
        rl.evaluate(perfect, game, 1)
    assert trainer.history[-1]["episodes"] > 10


def test_an_agent_that_loses_to_the_best_is_not_kept():
    class Spoil(rl.Callback):
        def on_evaluation(self, trainer, evaluation):
            if trainer.step == 4000:
                self.good = trainer.agent.clone()
                trainer.agent.optimizer.lr = 0.0
                for x in trainer.agent.model.output.parameters():
                    x.assign(-x)

    spoil = Spoil()
    result = rl.run(Nim, steps=4500, eval_every=2000, net_arch=[32], callbacks=[spoil])
    assert result.trainer.history[-1]["vs_best/margin"] < -0.5
    assert_same_state(result.agent, spoil.good)


def test_opponents_are_earlier_clones_with_draws_of_their_own():
    trainer = rl.run(Nim, **SMALL | {"opponents": 3}).trainer
    agents = [trainer.agent, *trainer._components.collector._pool.clones]
    assert len({x.q_values(4).tobytes() for x in agents[1:]}) > 2
    assert len({x.stream.numpy().tobytes() for x in agents}) == 5


def test_the_commands(capsys):
    for name in "a", "b":
        shown = call(capsys, "train", TICTACTOE, "--steps", 40, "--seed", ord(name), "--out", name)
    assert sum(shown["outcomes"]["second"].values()) == 50
    ab, ba = (call(capsys, "eval", x, "--opponent", y)["outcomes"] for x, y in ("ab", "ba"))
    assert (ab["first"]["wins"], ab["first"]["draws"]) == (
        ba["second"]["losses"],
        ba["second"]["draws"],
    )
    assert call(capsys, "check", TICTACTOE)["resumes_exactly"]
    assert not call(capsys, "sweep", TICTACTOE, "--steps", 40, "--seeds", 1)["failures"]


def test_other_games_are_refused_with_the_reason():
    def changed(**members):
        return type("Changed", (Nim,), members)

    mistakes = {
        "has 3": changed(possible_agents="abc"),
        "differ in their action_space": changed(action_space=lambda _, x: spaces.Discrete(len(x))),
        "needs `possible_agents`": pettingzoo.ParallelEnv,
    }
    for cause, game in mistakes.items():
        with pytest.raises(rl.InputError, match=cause):
            rl.run(game)
    with pytest.raises(rl.InputError, match="two-player game"):
        rl.evaluate(perfect, "CartPole-v1", opponent=perfect)
    with pytest.raises(rl.InputError, match="PettingZoo's wrappers"):
        rl.run(Nim, wrappers=["FlattenObservation"])


def test_a_person_can_play(capsys, monkeypatch):
    rl.run(TICTACTOE, "run", **SMALL)
    answers = iter(["x", *"123456789" * 9])
    monkeypatch.setattr("builtins.input", lambda _: next(answers))
    monkeypatch.setattr(sys, "argv", ["", "run"])
    runpy.run_path(str(Path(__file__).parents[2] / "examples/play_tictactoe.py"))
    lines = capsys.readouterr().out.splitlines()
    assert sum(x in ("You win.", "A draw.", "You lose.") for x in lines) == 2
    assert "Choose one of 1, 2, 3, 4, 5, 6, 7, 8, 9" in lines


def test_auto_puts_filters_on_a_board_that_is_large_enough():
    assert rl.Recipe.auto(TICTACTOE).image_layout == "flat"
    agent = rl.run("classic/connect_four-v3", steps=1, episodes=1).agent
    assert agent.model.features[0].weight.shape == (64, 2, 4, 4)


def test_auto_has_munchausen_targets_where_there_is_a_target_network():
    assert rl.Recipe.auto(TICTACTOE).munchausen
    assert not rl.Recipe.auto(TICTACTOE, algo="pqn").munchausen
