"""Games are checked against PettingZoo's contract, and found by its ids."""

import sys

import numpy as np
import pytest

import rl_toolkit as rl

pytest.importorskip("pettingzoo")
from games import Nim


def returns_of(game):
    return rl.evaluate(lambda obs, mask: 1, game, 6, seed=0).returns.tolist()


class NeverAccumulates(Nim):
    def _accumulate_rewards(self):
        pass


class NeverClears(Nim):
    def _accumulate_rewards(self):
        self.rewards = dict.fromkeys(self.agents, 1)
        self.moves = getattr(self, "moves", 0) + 1
        self._cumulative_rewards = dict.fromkeys(self.agents, self.moves)


class NeverRemoves(Nim):
    def _was_dead_step(self, action):
        pass


class PaysAgain(Nim):
    def _was_dead_step(self, action):
        self._accumulate_rewards()
        super()._was_dead_step(action)


class MaskedByMethod(Nim):
    def last(self):
        return *super().last()[:4], {}

    def action_masks(self):
        return np.array([True, self.heap > 1])


@pytest.mark.parametrize(
    ("game", "cause"),
    [
        (NeverAccumulates, "_accumulate_rewards"),
        (NeverClears, "_cumulative_rewards"),
        (NeverRemoves, "_was_dead_step"),
    ],
)
def test_a_slip_in_the_bookkeeping_is_named(game, cause):
    with pytest.raises(rl.EnvError, match=cause):
        rl.run(game, steps=100, episodes=2)
    with pytest.raises(rl.EnvError, match=cause):
        rl.check(game, 100)


def test_a_reward_that_is_paid_again_on_the_closing_step_counts_once(caplog):
    assert returns_of(PaysAgain) == returns_of(Nim)
    assert caplog.text.count("counted once") == 1


def test_a_mask_may_come_from_a_method():
    assert rl.run(MaskedByMethod, steps=200, episodes=2).agent.spec.masked


@pytest.mark.parametrize("name", ["classic/tictactoe-v3", "classic/tictactoe_v3"])
def test_a_registry_id_trains_and_resumes(name, tmp_path):
    rl.run(name, tmp_path / "run", steps=60, episodes=2)
    assert rl.run(name, tmp_path / "run", resume=True, steps=80, episodes=2).trainer.step == 80


def test_a_game_whose_package_is_missing_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "pettingzoo.classic.chess.chess", None)
    with pytest.raises(rl.InputError, match=r"pip install 'pettingzoo\[classic\]'"):
        rl.check("classic/chess-v6")
