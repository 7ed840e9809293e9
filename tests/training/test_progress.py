"""Nothing looks hung, and only `check` and a paused run's score depend on the clock."""

import sys
import time

import gymnasium as gym
import pytest
from helpers import Walk

import rl_toolkit as rl
from rl_toolkit.agents import DQNAgent

CALLS = {
    "10/10": lambda env, **x: rl.train(DQNAgent.for_env(env), env, 10, **x),
    "scoring: 2/2": lambda env, **x: rl.run(env, steps=1, episodes=2, **x),
    "evaluating: 2/2": lambda env, **x: rl.evaluate(lambda obs, mask: 0, env, 2, **x),
    "checking": lambda env, **x: rl.check(env, 4, **x),
}


class Slow(Walk):
    def notes(self):
        time.sleep(0.03)
        return {}


@pytest.mark.parametrize("text", CALLS)
@pytest.mark.parametrize("place", ["terminal", "notebook"])
@pytest.mark.slow
def test_it_shows_unasked(place, text, capsys, monkeypatch):
    if place == "terminal":
        monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
        monkeypatch.setenv("COLUMNS", "120")
    else:
        monkeypatch.setitem(sys.modules, "ipykernel", sys)
    CALLS[text](Slow)
    assert text in capsys.readouterr().err
    CALLS[text](Slow, progress=False)
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize("text", CALLS)
def test_elsewhere_it_shows_if_asked(text, capsys):
    CALLS[text](Slow)
    assert capsys.readouterr() == ("", "")
    CALLS[text](Walk, progress=True)
    assert text in capsys.readouterr().err


def test_check_stops_early_after_a_whole_episode(monkeypatch):
    monkeypatch.setattr("rl_toolkit.workflows.check.MAX_SECONDS", 1e-9)
    report = rl.check(Walk)
    assert (report.steps, report.episodes, report.mean_return) == (5, 1, 5)
    assert "stopped early" in str(report)


def test_only_a_paused_runs_score_stops_early(monkeypatch, caplog):
    monkeypatch.setattr("rl_toolkit.workflows.run.PAUSED_SCORING_SECONDS", 0)
    assert len(rl.run(Walk, steps=50, time_budget=999).evaluation.returns) == 100
    assert not caplog.text
    assert rl.run(Walk, steps=50, time_budget=1e-9).evaluation.returns.tolist() == [5]
    assert "stopped early, after 1 episode" in caplog.text


def test_check_reports_sizes_and_tries_the_other_paths():
    class Telling(Walk):
        pay = -250.0

        def notes(self):
            return {"cost": 3, "name": "x"}

    report = rl.check(Telling, 50)
    assert (report.observation_range, report.reward_range) == ((1, 5), (-250, -250))
    assert (report.info_keys, report.resumes_exactly) == (("cost",), True)
    drifts = gym.wrappers.TransformObservation(Walk(), lambda x: x + time.perf_counter() % 1, None)
    assert not rl.check(drifts, 52).resumes_exactly
    assert rl.check(gym.make_vec("CartPole-v1", 3), 300).seeding_works
