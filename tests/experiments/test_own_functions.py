"""Recipes, sweeps and searches take the user's functions, by name or as they are."""

import importlib
import sys
from pathlib import Path

import pytest
from helpers import assert_same_state, call, quick_trainer, small_recipe

import rl_toolkit as rl
from rl_toolkit.cli.main import main
from rl_toolkit.recipes.config import FUNCTIONS

IDEAS = """
from rl_toolkit import nn
from rl_toolkit.agents import td_loss

def features(shape):
    return nn.Linear(shape[0], 5)

def loss_fn(agent, batch, target):
    return td_loss(agent, batch, target).value + (agent.model(batch.obs) ** 2).mean()

def exploration(q, legal, step, generator):
    return (q + generator.gumbel(size=q.shape)).argmax(1)

def reward_bonus(batch):
    return -abs(batch.next_obs[:, 2])

number = 3
"""


@pytest.fixture(autouse=True)
def ideas(monkeypatch):
    Path("ideas.py").write_text(IDEAS)
    monkeypatch.syspath_prepend(Path.cwd())
    yield importlib.import_module("ideas")
    del sys.modules["ideas"]


@pytest.mark.parametrize("setting", FUNCTIONS)
def test_a_name_trains_as_its_function_does_and_stays_in_the_recipe(setting, ideas, capsys):
    passed = rl.run(small_recipe(), episodes=1, **{setting: getattr(ideas, setting)})
    named = rl.run(small_recipe(), "run", episodes=1, **{setting: f"ideas:{setting}"})
    assert_same_state(named.agent, passed.agent)
    assert rl.Recipe.load("run").to_dict()[setting] == f"ideas:{setting}"
    assert call(capsys, "train", "--out", "run", "--resume", "--steps", 700)["steps"] == 700
    with pytest.raises(rl.InputError, match=f"`{setting}` was 'ideas:{setting}', now None"):
        rl.run(small_recipe(steps=700), "run", resume=True)


def test_a_sweep_compares_one_changed_part(ideas):
    variants = {"plain": {}, "own": {name: getattr(ideas, name) for name in FUNCTIONS}}
    assert not rl.sweep(small_recipe(), variants, 1, out="study", episodes=1).failures
    alone = rl.run(small_recipe(), episodes=1, **variants["own"]).agent
    assert_same_state(rl.load("study/own/seed-0", features=ideas.features), alone)
    assert set(rl.compare("study").runs) == {"plain", "own"}
    changed = {"plain": {"loss_fn": "ideas:loss_fn"}}
    (failure,) = rl.sweep(small_recipe(), changed, 1, out="study", episodes=1).failures.values()
    assert "`loss_fn` was None" in failure


def test_a_search_chooses_among_functions(ideas):
    pytest.importorskip("optuna")
    space = {"reward_bonus": [ideas.reward_bonus]}
    found = rl.tune(small_recipe(loss_fn="ideas:loss_fn"), space, trials=1, seeds=1, episodes=1)
    best = rl.Recipe.load(found.path)
    assert (best.loss_fn, best.reward_bonus) == ("ideas:loss_fn", "ideas:reward_bonus")


def test_auto_says_when_a_loss_changes_more_than_the_loss(caplog):
    recipe = rl.Recipe.auto("CartPole-v1", steps=10)
    assert not recipe.replace(loss_fn="ideas:loss_fn").normalize_returns
    rl.sweep(recipe, {"plain": {}, "own": {"loss_fn": "ideas:loss_fn"}}, 1, episodes=1)
    assert caplog.text.count("differs in more than its loss") == 1


def test_eval_imports_features_only_when_told_to(capsys):
    rl.run(small_recipe(features="ideas:features"), "run", episodes=1)
    assert main(["eval", "run"]) == 2
    assert "add: --features ideas:features" in capsys.readouterr().err
    assert call(capsys, "eval", "run", "--features", "ideas:features")["episodes"] == 100


def test_a_later_trainer_does_not_claim_a_function_that_it_lacks():
    agent = rl.run(small_recipe(reward_bonus="ideas:reward_bonus"), episodes=1).agent
    quick_trainer("CartPole-v1", agent=agent, options={"out": "later"})
    assert rl.Recipe.load("later").reward_bonus is None


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (lambda batch: 0, "top level of a module"),
        ("ideas", "form module:name"),
        ("ideas:reward_bonsu", "did you mean `reward_bonus`"),
        ("ideas:number", "must name a function"),
    ],
)
def test_what_cannot_be_imported_is_refused_before_any_run(value, message):
    with pytest.raises(rl.InputError, match=message):
        rl.sweep(small_recipe(reward_bonus=value), out="study")
    assert not Path("study").exists()
