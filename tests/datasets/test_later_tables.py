"""An agent keeps its table's schema, its actions and its range, and reads later tables by them."""

import numpy as np
import pytest
from gymnasium import spaces
from helpers import Fixed, Walk, assert_same_state

import rl_toolkit as rl
from rl_toolkit.agents import DQNAgent, DQNConfig


def decisions(table, obs, action="act", **options):
    table = table | {"over": np.ones(len(table["gain"]), bool)}
    roles = {"obs": obs, "action": action, "reward": "gain", "terminated": "over"}
    return rl.Dataset.from_table(table, **roles, **options)


PRICES = {"x": np.arange(6.0), "act": [10, 12, 15] * 2, "gain": np.ones(6)}
FAVOURS_A_GAP = [1.0, 9.0, 3.0, 0.0, 0.0, 2.0]


def test_only_actions_that_exist_are_answers():
    data = decisions(PRICES, "x")
    assert (data.action_space, data.mask) == (spaces.Discrete(6, start=10), None)
    DQNAgent.for_env(data, model=Fixed(FAVOURS_A_GAP)).save("agent")
    agent = rl.load("agent", model=Fixed(FAVOURS_A_GAP))
    assert agent.act([1.0]) == agent.actor().act({"x": 1}) == 12
    assert agent.act([1.0], mask=[1, 1, 0, 1, 1, 1]) == 15
    assert set(agent.act(np.ones((200, 1)), epsilon=1).tolist()) == {10, 12, 15}
    assert agent.q_by_action({"x": 1}) == {10: 1, 12: 3, 15: 2}


def test_no_value_is_bootstrapped_from_a_gap():
    agent = DQNAgent.for_env(decisions(PRICES, "x"), DQNConfig(gamma=1), model=Fixed(FAVOURS_A_GAP))
    batch = rl.Batch(np.ones((1, 1)), [10], [0.0], np.ones((1, 1)), [False])
    assert agent.update(batch, agent.clone()).td_error.tolist() == [3 - 1]


@pytest.mark.parametrize("branching", [False, True])
def test_each_column_of_an_action_has_its_own_gaps(branching):
    data = decisions(PRICES | {"size": [1, 3] * 3}, "x", ["act", "size"])
    agent = DQNAgent.for_env(data, DQNConfig(branching=branching), seed=0)
    answers = agent.act(np.ones((300, 1)), epsilon=1)
    assert [set(x) for x in answers.T.tolist()] == [{10, 12, 15}, {1, 3}]


def test_a_space_that_was_given_or_is_an_environments_has_no_gaps():
    ones = np.ones((2, 3), np.float32)
    arrays = {
        "obs": ones,
        "action": [0, 2],
        "reward": [0, 0],
        "next_obs": ones,
        "terminated": [1, 1],
    }
    inferred, given = rl.Dataset(**arrays), rl.Dataset(**arrays, action_space=spaces.Discrete(3))
    agents = [DQNAgent.for_env(x, model=Fixed([0.0, 2.0, 1.0])) for x in (inferred, given)]
    assert [x.act(ones[0]) for x in agents] == [2, 1]

    class Three(Walk):
        action_space = spaces.Discrete(3)

    rl.Trainer(agents[0], Three, 1).close()
    assert agents[0].act(ones[0]) == 1


def test_q_values_by_label():
    data = decisions(PRICES | {"act": ["wait", "buy"] * 3}, "x")
    agent = DQNAgent.for_env(data, model=Fixed([1.0, 2.0]))
    assert agent.q_by_action([0]) == {"buy": 1, "wait": 2}
    assert agent.q_by_action(PRICES)["wait"].tolist() == [2] * 6


def test_an_input_far_outside_the_data_gets_one_notice(caplog):
    DQNAgent.for_env(decisions(PRICES, "x")).save("agent")
    agent = rl.load("agent")
    for x in 0, 7, -2:
        agent.act(np.float32([x]))
    assert not caplog.text
    for _ in range(2):
        agent.act(np.float32([500]))
    assert caplog.text.count("The input 'x' is 500, far outside the 0 to 5") == 1


@pytest.mark.parametrize(
    ("labels", "later"),
    [
        (["12", "14", "night", "day"], 14),
        (["007", "14"], "14"),
        (["auto", "on"], "on"),
        (["0.1", "0.3", "none", "all"], 0.3),
        (["a", "e\N{COMBINING ACUTE ACCENT}"], "é"),
    ],
)
def test_a_later_table_has_the_same_labels_whatever_they_look_like(labels, later):
    def read(cells):
        return decisions(
            {"line": cells * 20, "act": [0] * 20 * len(cells), "gain": [1] * 20 * len(cells)},
            "line",
        )

    agent = DQNAgent.for_env(read(labels), seed=0)
    assert (agent.q_values({"line": later}) == agent.q_values([labels[1]])).all()
    seen = set()
    rl.estimate(agent, read([later]), updates=1, against=lambda row, _: seen.add(row["line"]) or 0)
    assert seen == {labels[1]}


def shop(obs, rows=slice(None)):
    u, v, coin = np.random.default_rng(0).random((3, 400))
    table = {"u": u, "v": v, "act": np.array(["buy", "hold", "sell"])[(3 * coin).astype(int)]}
    table["gain"] = 1.0 * (table["act"] == np.where(u > 0.5, "sell", "hold"))
    return decisions({name: x[rows] for name, x in table.items()}, obs)


@pytest.mark.slow
def test_init_from_and_resume_read_the_data_as_the_saved_agent_did():
    first = rl.run(shop(["u", "v"]), "first", steps=300).agent
    later = shop(["v", "u"], shop("u").action > 0)  # Its labels have other indices.
    settings = {"init_from": "first", "learning_rate": 1e-9, "final_learning_rate": None}
    agent = rl.run(later, "second", steps=2, **settings).agent
    assert [agent.act({"u": u, "v": 1 - u}) for u in (0.1, 0.9)] == ["hold", "sell"]
    assert agent.spec.table_schema == first.spec.table_schema
    resumed = rl.run(later, "second", steps=4, resume=True).agent
    assert_same_state(resumed, rl.run(later, steps=4, **settings).agent)

    with pytest.raises(rl.InputError, match="no input for the columns 'gain'"):
        rl.run(shop(["u", "v", "gain"]), steps=1, init_from="first")
    with pytest.raises(rl.InputError, match="no column 'v'"):
        rl.run(shop("u"), steps=1, init_from="first")
    with pytest.raises(rl.InputError, match="The actions are labels"):
        rl.run("CartPole-v1", steps=1, init_from="first")
