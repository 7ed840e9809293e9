"""Observations that are sets, and actions that choose one of their rows."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from helpers import Sampled
from set_envs import PAIR, AnyMarked, Knapsack, Largest, Routing, nearest_neighbour

import rl_toolkit as rl
from rl_toolkit import nn
from rl_toolkit.agents import ActorCriticAgent, DQNAgent, DQNConfig
from rl_toolkit.agents.normalizers import Standardizer, UnitFreeStandardizer
from rl_toolkit.errors import EnvError, InputError

SHORT = {"learning_starts": 100, "eval_every": 0, "episodes": 50, "net_arch": [16, 16]}
ITEMS = DQNConfig(item_actions=True, dueling=True, net_arch=(16, 16))
slow = pytest.mark.slow


def run(env, steps=2000, **settings):
    return rl.run(env, steps=steps, **SHORT | settings)


def bag(rows, seed=0):
    return {"items": np.random.default_rng(seed).random((rows, 2)), "room": [3.0]}


@pytest.mark.parametrize("stack", [False, pytest.param(True, marks=slow)])
def test_a_sequence_is_learned_from_with_no_settings(stack):
    result = run(partial(AnyMarked, stack=stack))
    assert (result.agent.config.set_obs, result.agent.config.max_items) == ((".",), 10)
    assert result.evaluation.mean == 1
    assert rl.evaluate(result.agent, AnyMarked(12, stack), 50).mean >= 0.9
    assert result.agent.act(()) == 0


def test_one_agent_chooses_among_any_number_of_rows():
    result = run(partial(Largest, 4, actions=6), 3000, item_actions=True)
    assert result.evaluation.mean >= 0.9
    assert rl.evaluate(result.agent, Largest(8), 100).mean >= 0.8
    rows = np.full((30, 2), 0.2)
    rows[25, 0] = 0.9
    assert result.agent.act(rows) == 25
    assert result.agent.act(np.stack([rows, rows[::-1]])).tolist() == [25, 4]
    assert result.agent.act(rows, mask=np.arange(40) == 3) == 3
    with pytest.raises(InputError, match="only actions beyond the rows"):
        result.agent.act(rows, mask=np.arange(40) == 35)


def test_a_mask_in_the_observation_may_grow_with_the_set():
    def masked(rows):
        mask = spaces.MultiBinary(rows)
        space = spaces.Dict(rows=spaces.Box(0, 1, (rows, 2)), action_mask=mask)
        obs = {"action_mask": np.arange(rows) == rows - 1}
        return gym.wrappers.TransformObservation(Largest(rows), lambda x: obs | {"rows": x}, space)

    agent, steps = DQNAgent.for_env(masked(3), ITEMS), []
    rl.evaluate(agent, masked(9), 3, on_step=steps.append)
    assert [x.action for x in steps] == [8] * 3
    assert agent.act(masked(20).reset()[0]) == 19


@slow
def test_a_route_of_more_stops_beats_nearest_neighbour():
    agent = rl.run(Routing, steps=15_000, item_actions=True, episodes=1).agent
    ours, nearest = (rl.evaluate(x, Routing(15)).mean for x in (agent, nearest_neighbour))
    assert ours > nearest


@pytest.mark.parametrize("rows", [1, 7, 50])
def test_shuffling_the_rows_only_shuffles_the_q_values(rows):
    by_item, pooled = (
        DQNAgent.for_env(Knapsack, x, seed=0)
        for x in (ITEMS, DQNConfig(set_obs="items", max_items=8))
    )
    obs, order = bag(rows), np.random.default_rng(0).permutation(rows)
    shuffled = obs | {"items": obs["items"][order]}
    assert by_item.q_values(shuffled) == pytest.approx(by_item.q_values(obs)[order], abs=1e-6)
    assert order[by_item.act(shuffled)] == by_item.act(obs)
    assert pooled.q_values(shuffled) == pytest.approx(pooled.q_values(obs), abs=1e-6)


def test_padding_changes_no_q_value():
    configs = (DQNConfig(item_actions=True, dueling=True, max_items=n) for n in (3, 20))
    few, many = (DQNAgent.for_env(Knapsack, x, seed=0).q_values(bag(3)) for x in configs)
    assert few == pytest.approx(many, abs=1e-6)


@pytest.mark.parametrize("kind", [Standardizer, UnitFreeStandardizer])
def test_absent_rows_are_not_counted_in_statistics(kind):
    x, present = np.array([[1000.0, 1], [0, 0], [1002, 5]]), np.array([True, False, True])
    padded, plain = kind((2,)), kind((2,))
    padded(rl.tensor(x), rl.tensor(present & False))
    padded(rl.tensor(x), rl.tensor(present))
    plain(rl.tensor(x[present]))
    np.testing.assert_equal(padded.state_dict(), plain.state_dict())


@pytest.mark.parametrize(("env", "obs"), [(Knapsack, bag(0)), (Largest, np.zeros((0, 2)))])
def test_an_empty_set_has_no_q_values_and_gets_action_zero(env, obs):
    agent = DQNAgent.for_env(env, ITEMS)
    assert agent.q_values(obs).shape == (0,)
    assert agent.q_by_action(obs) == {}
    assert agent.act(obs) == agent.act(obs, epsilon=1) == 0


@pytest.mark.parametrize(
    "settings",
    [
        {},
        *(pytest.param({"algo": x}, marks=slow) for x in ("rainbow", "iqn", "mdqn", "pqn")),
        *(pytest.param({x: True}, marks=slow) for x in ("overlap", "explore")),
        pytest.param({"n_envs": 3}, marks=slow),
        pytest.param(
            {"exploration": lambda q, legal, *_: (legal * (q - q.min() + 1)).argmax(1)},
            marks=slow,
            id="exploration",
        ),
    ],
    ids=str,
)
def test_no_action_is_beyond_the_rows(settings):
    # The environment raises for such an action, in training, evaluation and random play.
    steps = 20_000 if settings.get("algo") == "pqn" else 2500
    env = partial(Knapsack, 4, 6, slots=50)
    result = run(env, steps, item_actions=True, eval_epsilon=0.01, eval_every=2000, **settings)
    assert result.evaluation.mean > result.random.mean


def test_a_set_that_outgrows_its_padding_is_a_clear_error():
    with pytest.raises(EnvError, match=r"'items' has \d+ items, but training pads it to 5. Raise"):
        run(Knapsack, item_actions=True, max_items=5)


def test_a_resumed_run_has_the_weights_of_an_unbroken_one(tmp_path):
    class Pause(rl.Callback):
        def on_step(self, trainer, step):
            assert isinstance(step.obs["stops"], tuple)
            assert len(step.obs["stops"]) == 10 - step.time
            if trainer.step == 255:
                trainer.stop()

    whole = run(Routing, 400, item_actions=True).agent
    run(Routing, 400, out=tmp_path, item_actions=True, callbacks=[Pause()])
    run(Routing, 400, out=tmp_path, resume=True)
    np.testing.assert_equal(rl.load(tmp_path).model.state_dict(), whole.model.state_dict())
    larger = run(partial(Routing, 30), 150, init_from=tmp_path, episodes=1)
    assert larger.agent.config.max_items >= 30


def test_without_set_obs_a_sequence_in_a_dict_is_left_out(caplog):
    agent = DQNAgent.for_env(Routing)
    assert "obs['stops'] (Sequence)" in caplog.text
    assert "`set_obs`" in caplog.text
    obs, _ = Routing().reset(seed=0)
    assert (agent.q_values(obs) == agent.q_values(obs | {"stops": ()})).all()
    assert rl.Recipe.auto(Routing, n_envs=2, max_items=10).set_obs == ("stops",)
    assert rl.Recipe.auto(Routing, set_obs=[]).set_obs == ()


@slow
@pytest.mark.parametrize("settings", [{}, {"recurrent": "gru"}, {"item_actions": True}], ids=str)
def test_sets_may_be_several_nested_and_beside_images(settings):
    sets = spaces.Tuple([spaces.Sequence(spaces.Discrete(3)), spaces.Box(0, 1, (4, 2))])
    space = spaces.Dict(sets=sets, vector=spaces.Sequence(PAIR), map=spaces.Box(0, 1, (2, 5, 5)))
    env = Sampled(space, spaces.Discrete(4))
    names = ["sets.1", "sets.0", "vector"]
    agent = run(env, 200, set_obs=names, episodes=1, eval_max_steps=5, **settings).agent
    assert agent.actor().q_values(space.sample()).shape == (4,)


def test_an_actor_critic_takes_a_set():
    env = Sampled(spaces.Sequence(PAIR), spaces.Box(-1, 1, (2,)))
    agent, rows = ActorCriticAgent.for_env(env, seed=0), bag(5)["items"]
    assert agent.act(rows) == pytest.approx(agent.act(rows[::-1]), abs=1e-6)


def test_a_model_of_your_own_gets_padded_rows():
    class First(nn.Module):
        def __init__(self):
            self.scale = nn.Parameter(1.0)

        def forward(self, x):
            assert x["items"].shape[2] == 3
            return self.scale * x["items"][:, :, 0]

    agent = DQNAgent.for_env(Knapsack, DQNConfig(item_actions=True), model=First())
    assert agent.act(bag(70)) == bag(70)["items"][:, 0].argmax()


def test_check_plays_with_the_set():
    report = rl.check(AnyMarked, 100)
    assert report.observation_space.startswith("Set(Dict('mark'")
    assert report.resumes_exactly


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        (Knapsack, {"set_obs": "item"}, "did you mean `items`"),
        (Knapsack, {"set_obs": "room"}, "nor a 2-D Box"),
        ("CartPole-v1", {"item_actions": True}, "a Sequence or a 2-D Box"),
        (partial(Largest, 4, 3), {"item_actions": True}, "only 3 actions"),
        (Largest, {"item_actions": True, "recurrent": "gru"}, "row's number means nothing"),
        (partial(Sampled, spaces.Sequence(PAIR), PAIR), {"item_actions": True}, "one Discrete"),
        (partial(Sampled, spaces.Graph(PAIR, None)), {}, "not supported"),
        (lambda: gym.vector.SyncVectorEnv([AnyMarked]), {}, "cannot batch a Sequence"),
    ],
)
def test_what_has_no_meaning_is_refused(env, settings, message):
    with pytest.raises(InputError, match=message):
        rl.run(env, steps=10, **settings)


@pytest.mark.parametrize("items", [np.zeros((3, 5)), [[1, 2], [3]], "ab", None])
def test_rows_of_the_wrong_form_are_refused(items):
    with pytest.raises(InputError, match="Cannot use `obs`"):
        DQNAgent.for_env(Knapsack, ITEMS).act({"items": items, "room": [1]})


@slow
def test_a_tensor_environment_keeps_to_the_rows():
    class Rows(rl.envs.TensorEnv):
        observation_space, action_space = spaces.Box(0, 1, (4, 2)), spaces.Discrete(6)

        def start(self, n, random):
            return random.uniform((n, 4, 2))

        def observe(self, rows):
            return rows

        def step(self, rows, action, random):
            return rows, (rows[:, :, 0].argmax(1) == action) - 100.0 * (action > 3), action >= 0

    result = run(Rows, 3000, item_actions=True, n_envs=2)
    assert min(row["episode_return"] for row in result.trainer.history) > 0
    assert result.evaluation.mean >= 0.9


@slow
def test_an_export_takes_padded_items():
    runtime = pytest.importorskip("onnxruntime")
    agent, obs = run(Knapsack, 300, item_actions=True, episodes=1).agent, bag(7)
    rl.export_onnx(agent, "policy.onnx")
    padded = np.pad(obs["items"], [(0, 13), (0, 0)], constant_values=9)
    given = {"items.items": np.float32([padded]), "items.present": np.array([np.arange(20) < 7])}
    q, action = runtime.InferenceSession("policy.onnx").run(None, given | {"room": [[3.0]]})
    assert q[0, :7] == pytest.approx(agent.q_values(obs), abs=1e-4)
    assert action == agent.act(obs)


@slow
def test_a_report_says_why_it_has_no_explanation(tmp_path):
    pytest.importorskip("sklearn")
    agent = run(Knapsack, 200, out=tmp_path, item_actions=True).agent
    rl.report(tmp_path, tmp_path / "report.html", env=Knapsack)
    assert "whose rows have no order" in (tmp_path / "report.html").read_text("utf-8")
    with pytest.raises(InputError, match="fixed columns"):
        rl.explain(agent, Knapsack)
