import io

import numpy as np
import pytest
from gymnasium import spaces

import rl_toolkit as rl
from rl_toolkit.agents import DQNAgent

SHOPS = {
    "store": ["b", "a", "b", "a", "b", "a"],
    "stock": [10, 20, 11, 21, 12, 22],
    "open": [True, False, True, True, False, True],
    "region": ["north", "south", "north", "south", "north", "=west"],
    "order": [2, 4, 4, 2, 2, 4],
    "move": ["wait", "buy", "buy", "wait", "wait", "sell"],
    "profit": [1.0, 2.0, 3.0, 4.0, 5.0, 6.0],
    "closed": [0, 0, 0, 0, 1, 0],
}
ROLES = {"obs": ["stock", "open"], "action": "order", "reward": "profit", "episode": "store"}
WITH_TEXT = {"obs": ["stock", "region"], "action": "move"}


@pytest.fixture(params=["dict", "text", "numpy", "pandas", "nullable", "polars"])
def table(request):
    """Makes the shops' table, with some changes, as one library or another has it."""

    def make(**changes):
        columns = SHOPS | changes
        if request.param == "text":
            return {
                k: ["" if x is None else f" {x}" for x in cells] for k, cells in columns.items()
            }
        if request.param == "numpy":
            return np.rec.fromarrays(list(map(np.array, columns.values())), names=list(columns))
        if request.param == "polars":
            return pytest.importorskip("polars").DataFrame(columns, strict=False)
        if request.param == "dict":
            return columns
        frame = pytest.importorskip("pandas").DataFrame(columns, index=[9, 3, 5, 1, 0, 7])
        return frame.convert_dtypes() if request.param == "nullable" else frame

    return make


def read(table, **roles):
    return rl.Dataset.from_table(table, **ROLES | roles)


def test_a_last_row_is_never_followed_by_another_episodes(table):
    data = read(table())
    assert data.obs.tolist() == [[10, 1], [11, 1], [20, 0], [21, 1]]
    assert data.next_obs.tolist() == [[11, 1], [12, 0], [21, 1], [22, 1]]
    assert (data.reward.tolist(), data.returns.tolist()) == ([1, 3, 2, 4], [9, 12])
    assert (data.truncated.tolist(), data.terminated.any()) == ([0, 1, 0, 1], False)
    assert (data.obs.dtype, data.action_space) == (np.float32, spaces.Discrete(3, start=2))


def test_a_row_that_terminates_is_a_step(table):
    data = read(table(), terminated="closed")
    assert (data.reward.tolist(), data.terminated.tolist()) == ([1, 3, 5, 2, 4], [0, 0, 1, 0, 0])
    assert read(table(), terminated=True).terminated.tolist() == [0, 0, 1] * 2
    assert read(table(), episode=None, terminated="closed").returns.tolist() == [15]
    assert read(table(), episode=["store", "open"], terminated=True).returns.tolist() == [
        4,
        2,
        10,
        5,
    ]


def test_the_agent_speaks_in_the_tables_columns_and_labels(table):
    DQNAgent.for_env(read(table(), **WITH_TEXT), seed=0).save("agent")
    agent, labels = rl.load("agent"), np.array(["buy", "sell", "wait"])
    q = agent.q_values(table())
    assert agent.act(table()).tolist() == labels[q.argmax(1)].tolist()
    for row in {"region": "=west", "stock": 22, "other": 0}, [22, "=west"]:
        np.testing.assert_allclose(agent.q_values(row), q[5], atol=1e-6)
        assert agent.act(row) == agent.actor().act(row) == labels[q[5].argmax()]
    assert agent.action_index(["wait", "buy"]).tolist() == [2, 0]
    with pytest.raises(rl.InputError, match=r"'region'.* none of the labels .*'north'"):
        agent.act([22, "east"])


@pytest.mark.parametrize("prices", [(0.5, 9.99), (100_200, 900_100), (False, True)])
def test_numbers_that_are_no_count_are_labels(prices):
    agent = DQNAgent.for_env(read(SHOPS | {"order": list(prices) * 3}))
    answer = agent.act([10, True])
    assert (answer in prices, type(answer), len(agent.q_values([10, 1]))) == (
        True,
        type(prices[0]),
        2,
    )


@pytest.mark.parametrize("name", ["stock", "region", "move", "profit", "store", "closed"])
def test_a_missing_value_names_its_column_and_row(table, name):
    cells = [*SHOPS[name][:4], None, SHOPS[name][5]]
    with pytest.raises(rl.InputError, match=f"'{name}', row 4, has no value"):
        read(table(**{name: cells}), **WITH_TEXT, terminated="closed")


@pytest.mark.parametrize(
    ("changes", "roles", "message"),
    [
        ({"stock": [1, 2, "n/a", 4, 5, 6]}, {}, "'stock', row 2, is not a number: 'n/a'"),
        ({"profit": ["1,5"] * 6}, {}, "'profit', row 0, is not a number"),
        ({"open": [True]}, {}, "'open' has no row 1"),
        ({}, {"reward": "profits"}, "did you mean `profit`"),
        ({}, {"episode": "stock"}, "terminated=True"),
        ({"stock": np.arange(6).astype("M8[D]")}, {}, "numbers or text"),
        (
            {"a": [1] * 6, "b": [1] * 5 + [0]},
            {"action": "open", "mask": ["a", "b"]},
            "row 5, is illegal",
        ),
    ],
)
def test_bad_tables_are_explained(changes, roles, message):
    with pytest.raises(rl.InputError, match=message):
        read(SHOPS | changes, **roles)


def test_masks_and_several_action_columns():
    data = read(SHOPS | {"legal": [[1, 0, 1, 0, 1]] * 6}, mask="legal")
    assert (data.action_space, data.next_mask.shape) == (spaces.Discrete(5), (4, 5))
    assert read(SHOPS, action=["order", "closed"]).action_space.nvec.tolist() == [3, 2]


def test_outcomes_in_last_rows_are_not_dropped_in_silence(caplog):
    read(SHOPS | {"profit": [0, 0, 0, 0, 1, -1]})
    assert "terminated=True" in caplog.text


def test_a_table_as_it_comes_from_a_file():
    pandas = pytest.importorskip("pandas")
    text = "day,store,stock,move,profit\n2026-01-01,7,3,buy ,1\n2026-01-02,7,4,buy,2\n"
    frame = pandas.read_csv(io.StringIO(text), parse_dates=["day"], dtype={"move": "category"})
    data = read(frame, obs="stock", action="move", episode="day", terminated=True)
    assert DQNAgent.for_env(data).act(frame.iloc[0]) == "buy"


def test_all_problems_are_reported_at_once(table):
    changes = {"stock": [1, None, 3, None, 5, 6], "profit": [1, 2, None, 4, 5, 6]}
    with pytest.raises(rl.InputError) as caught:
        read(table(**changes), episode="shop")
    problems = str(caught.value).splitlines()[1:]
    assert "no column 'shop'" in problems[0] and "It has 'store', 'stock'" in problems[0]
    assert "'stock', row 1," in problems[1] and "The same holds for row 3." in problems[1]
    assert "'profit', row 2," in problems[2]


def test_rows_are_never_taken_for_columns():
    rows = np.arange(9.0).reshape(3, 3)
    for given in rows, rows.tolist(), pytest.importorskip("polars").DataFrame(rows):
        with pytest.raises(rl.InputError, match=r"no named columns|no column 0"):
            rl.Dataset.from_table(given, obs=0, action=1, reward=2)
    data = rl.Dataset.from_table(dict(enumerate(rows.T)), obs=0, action=1, reward=2)
    assert data.reward.tolist() == [2, 5]


@pytest.mark.parametrize("episode", ["store", None])
def test_a_log_with_the_newest_row_first(episode, caplog):
    newest_first = {name: cells[-2::-1] for name, cells in SHOPS.items()}
    read(newest_first, terminated="closed", episode=episode)
    assert "Rows come after the end of their episode" in caplog.text
    caplog.clear()
    data = read(newest_first, terminated="closed", time="stock")
    assert (data.reward.tolist(), caplog.text) == ([1, 3, 5, 2], "")


def test_notices_stay_with_a_saved_dataset(caplog):
    read(SHOPS | {"store": list("aabbac")}).save("log")
    notices = caplog.messages
    assert "leaves out 1 row, first row 5" in notices[0]
    caplog.clear()
    rl.Dataset.load("log")
    assert caplog.messages == notices
