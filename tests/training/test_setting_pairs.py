"""Every two values of the switches and choices train, save and resume together."""

import importlib.util
import itertools
import random
import typing

import numpy as np
import pytest
from helpers import assert_same_state

import rl_toolkit as rl
from rl_toolkit.recipes.config import ACTOR_CRITICS, FIELDS

BASE = {
    "env": "helpers:Mixed-v0",
    "steps": 48,
    "net_arch": [4, 4],
    "n_atoms": 3,
    "n_quantiles": 2,
    "n_cosines": 2,
    "batch_size": 4,
    "buffer_size": 30,
    "sequence_length": 3,
    "learning_starts": 7,
    "train_freq": 8,
    "target_update_interval": 12,
    "eval_every": 16,
    "eval_episodes": 1,
}
# Numbers that switch a part on or off.
SWITCHING = {
    "n_envs": [1, 2],
    "n_steps": [1, 2],
    "burn_in": [0, 2],
    "tau": [1.0, 0.5],
    "q_lambda": [None, 0.5],
    "gradient_steps": [1, 2],
    "final_learning_rate": [None, 1e-4],
    "max_grad_norm": [None, 1.0],
    "reward_clip": [None, 0.5],
}
# These have test_offline.py, test_hindsight.py, test_lives.py, test_sets.py and test_teams.py.
NEED_THEIR_OWN_TASK = (
    "offline",
    "her",
    "absorbing_failures",
    "goal_difference",
    "terminal_on_life_loss",
    "item_actions",
    "team_reward",
)


def choices():
    found = dict(SWITCHING)
    for name, field in FIELDS.items():
        if field.type is bool and name not in NEED_THEIR_OWN_TASK:
            found[name] = [False, True]
        elif typing.get_origin(field.type) is typing.Literal:
            found[name] = list(typing.get_args(field.type))
    return found | {"algo": [x for x in found["algo"] if x not in ACTOR_CRITICS]}


def allowed(settings):
    try:
        return bool(rl.Recipe(**BASE | {"loss": "huber"} | settings))
    except rl.InputError:
        return False


def pairs_in(settings):
    return set(itertools.combinations(sorted(settings.items()), 2))


def covering(values, generator):
    """Whole sets of settings that hold every allowed pair, and the pairs that none can hold."""
    plain = {name: getattr(rl.Recipe(**BASE), name) for name in values} | {"n_steps": 1}
    items = [(name, value) for name in sorted(values) for value in values[name]]
    waiting = [(a, b) for a, b in itertools.combinations(items, 2) if a[0] != b[0]]
    generator.shuffle(waiting)
    waiting, cases, refused = dict.fromkeys(waiting), [], set()
    while waiting:
        case = dict(pair := next(iter(waiting)))
        if not allowed(plain | case):
            refused.add(pair)
            del waiting[pair]
            continue
        for name in generator.sample(sorted(values.keys() - case), len(values) - 2):
            gains = {
                x: sum(tuple(sorted([(name, x), item])) in waiting for item in case.items())
                for x in sorted(values[name], key=lambda x: x != plain[name])
            }
            best_first = sorted(gains, key=gains.get, reverse=True)
            case[name] = next(x for x in best_first if allowed(plain | case | {name: x}))
        cases.append(case)
        for pair in pairs_in(case):
            waiting.pop(pair, None)
    return cases, refused


CASES, REFUSED = covering(choices(), random.Random(0))
FOR_ACTOR_CRITICS = {name: SWITCHING[name] for name in ("n_envs", "n_steps", "gradient_steps")}
FOR_ACTOR_CRITICS |= {"algo": ACTOR_CRITICS, "head": ["scalar", "categorical", "quantile"]}
FOR_ACTOR_CRITICS |= {
    x: [False, True]
    for x in ("prioritized", "normalize_returns", "cut_traces", "explore", "overlap")
}
WITH_MIXED_ACTIONS = {"env": "continuous_envs:MixedActions", "loss": "huber"}
WITH_MIXED_ACTIONS |= {"exploration_initial_eps": 1, "exploration_final_eps": 0.1}
CASES += [x | WITH_MIXED_ACTIONS for x in covering(FOR_ACTOR_CRITICS, random.Random(0))[0]]


def test_only_pairs_with_no_meaning_are_left_out():
    distributional = [("head", x) for x in ("categorical", "quantile", "implicit")]
    with_pqn = [*distributional, ("munchausen", True), ("n_steps", 2), ("prioritized", True)]
    with_pqn += [("auto_gamma", True), ("explore", True), ("auto_explore", True), ("overlap", True)]
    assert {
        *((("explore", True), ("recurrent", x)) for x in ("gru", "lstm")),
        *((x, ("loss", "mse")) for x in distributional),
        *((x, ("q_lambda", 0.5)) for x in with_pqn),
    } == REFUSED


class Pause(rl.Callback):
    def on_evaluation(self, trainer, evaluation):
        trainer.stop()


@pytest.mark.parametrize("case", CASES, ids=range(len(CASES)))
@pytest.mark.slow
def test_they_train_save_and_resume(case, caplog):
    if not importlib.util.find_spec("tensorboard"):
        case = case | {"tensorboard": False}
    if case.get("overlap"):  # Its updates come up to two windows later.
        case = case | {"steps": 96, "eval_every": 48}
    recipe = rl.Recipe(**BASE | case)
    whole = rl.run(recipe, "whole", episodes=1).trainer
    paused = rl.run(recipe, "run", callbacks=[Pause()], episodes=1).trainer
    resumed = rl.run(rl.Recipe.load("run"), "run", resume=True, episodes=1).trainer

    assert 0 < paused.history[-1]["updates"] < resumed.history[-1]["updates"]
    assert not np.array_equal(*(x.agent.model.parameters()[-1].numpy() for x in (paused, resumed)))
    assert_same_state(resumed.agent, whole.agent)
    assert_same_state(rl.load("run"), rl.load("whole"))
    assert rl.Recipe.load("run") == recipe
    # The cases give many settings that do not apply. Nothing else may be worth a notice.
    assert all(" no effect, because " in x for x in caplog.messages)
