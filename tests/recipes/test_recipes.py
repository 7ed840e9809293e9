from pathlib import Path

import pytest
from helpers import PRESETS, assert_same_state, small_recipe

import rl_toolkit as rl
from rl_toolkit.workflows.request import env_factory_of

ROOT = Path(__file__).parents[2]
CLEAN = rl.Recipe(
    "CartPole-v1", steps=100_000, learning_rate=0.0001, batch_size=32, net_arch=(8, 8), double=False
)
TEXTS = {
    "toml": 'env = "CartPole-v1"\nsteps = 1e5\nlearning-rate = "1e-4"\nBatch_Size = 32\nnet_arch '
    '= "8, 8"\ndouble = false\n',
    "yaml": "env: CartPole-v1\nsteps: 100_000\nlearning_rate: 1e-4\nbatch-size: 032\nnet_arch: "
    "[8, '8']\ndouble: No\n",
    "json": '{"env": "CartPole-v1", "steps": "1e5",\n"learningRate": 1e-4, "batch size": 32.0, '
    '"net_arch": [8, 8], "double": "False"}',
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("form", TEXTS)
def test_files_as_people_save_them(form, encoding):
    path = Path(f"my réglages.{form}")
    path.write_bytes(TEXTS[form].replace("\n", "\r\n").encode(encoding))
    assert rl.Recipe.load(path) == CLEAN
    assert type(rl.Recipe.load(path).steps) is int


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"]
)
@pytest.mark.parametrize("text", ["", "é", "Zürich €5", "50° “q” ½", "Größe, año"])
def test_short_text_in_each_encoding(text, encoding):
    """Detectors that go by statistics misread files as short as these."""
    Path("short.toml").write_bytes(f'env_kwargs = {{a = "{text}", b = [1, 2]}}'.encode(encoding))
    assert rl.Recipe.load("short.toml").env_kwargs == {"a": text, "b": [1, 2]}


BOMB = "a0: &a0 [1, 1]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i}, ' * 9}]\n" for i in range(12))


@pytest.mark.parametrize(
    ("form", "text", "message"),
    [
        ("yaml", "gamma: 0,99", "`gamma`.*ambiguous"),
        ("toml", "gamma = 0,99", "gamma = 0,99.*point"),
        ("yaml", "batch_sise: 3", "did you mean `batch_size`"),
        ("yaml", "gamma: 1.5", "`gamma`.*at most 1"),
        ("yaml", "gamma: .nan", "`gamma` must be a number"),
        ("yaml", "steps: 1.5", "whole number"),
        ("yaml", "steps: 1:30", "must be a number"),
        ("yaml", "algo: rainbo", "did you mean `rainbow`"),
        ("yaml", "tau: 1\ntau: 1", "'tau' is repeated"),
        ("json", '{"tau": 1, "tau": 1}', "'tau' is repeated"),
        ("toml", "tau = 1\ntau = 1", "line 2|tau = 1"),
        ("toml", "n_envs = 1\nN-Envs = 1", "`n_envs` is repeated"),
        ("yaml", "env: !!python/object/apply:os.getcwd []", "constructor"),
        ("yaml", BOMB, "20,000 values"),
        ("yaml", "[" * 50_000, "nested"),
        ("json", "[" * 50_000 + "]" * 50_000, "nested"),
        ("toml", "a" + ".a" * 50_000 + " = 1", "nested"),
        ("toml", "#" * 300_000, "larger than"),
        ("yaml", "", "must hold settings"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_files_name_the_file_and_the_cause(form, text, message):
    Path(f"bad.{form}").write_text(text)
    with pytest.raises(rl.InputError, match=f"bad.{form}.*({message})"):
        rl.Recipe.load(f"bad.{form}")


def test_the_order_of_defaults_preset_recipe_and_changes(caplog):
    recipe = rl.Recipe.find("CartPole-v1", "rainbow", dueling=False)
    assert (recipe.tau, recipe.noisy, recipe.v_max, recipe.dueling) == (1, True, 100, False)
    assert recipe.replace(seed=1).replace(algo="pqn") == rl.Recipe.find(
        "CartPole-v1", "pqn", seed=1
    )
    assert not caplog.text
    assert rl.Recipe.find("Own-v0").train_config == rl.TrainConfig()
    assert "no built-in dqn recipe" in caplog.text


@pytest.mark.parametrize(
    "path", sorted((ROOT / "agents/recipes").glob("[A-Z]*")), ids=lambda path: path.stem
)
def test_built_in_recipes_resolve_for_every_preset(path):
    assert [rl.Recipe.find(path.stem, algo).algo for algo in PRESETS] == PRESETS


def test_the_written_recipe_reproduces_the_run():
    recipe = small_recipe(
        "FrozenLake-v1", env_kwargs={"desc": None, "is_slippery": False}, max_grad_norm=None
    )
    first = rl.run(recipe, "run", episodes=1)
    assert rl.Recipe.load("run") == recipe
    assert_same_state(rl.run(rl.Recipe.load("run/recipe.toml"), episodes=1).agent, first.agent)


def test_quoted_arguments_take_the_declared_type():
    lake = env_factory_of(
        rl.Recipe("FrozenLake-v1", env_kwargs={"is_slippery": "false", "max_episode_steps": "1e1"})
    )()
    assert (len(lake.unwrapped.P[0][0]), lake.spec.max_episode_steps) == (1, 10)
    swing = env_factory_of(
        rl.Recipe(
            "Pendulum-v1", env_kwargs={"g": "9.5"}, wrappers={"DiscretizeAction": {"bins": "3"}}
        )
    )()
    assert (swing.unwrapped.g, swing.action_space.n) == (9.5, 3)


ZOO = """
default:
  policy: 'MlpPolicy'
Small-v0: &small
  n_timesteps: !!float 3e4
  learning_rate: lin_2e-3
  n_envs: 2
  train_freq: 8
  gradient_steps: -1
  policy_kwargs: "dict(net_arch=[32], activation_fn=nn.Tanh)"
Sly-v0:
  <<: *small
  policy_kwargs: "dict(net_arch=open('ran', 'w'))"
Scaled-v0:
  normalize: true
"""


def test_zoo_files_give_sb3s_algorithm():
    Path("dqn.yml").write_text(ZOO)
    recipe = rl.Recipe.load("dqn.yml", env="Small-v0").to_dict()
    wanted = {
        "steps": 30_000,
        "train_freq": 16,
        "final_learning_rate": 0,
        "net_arch": [32],
        "activation": "tanh",
        "double": False,
        "n_steps": 1,
    }
    assert wanted.items() <= recipe.items()
    quantile = rl.Recipe.load("dqn.yml", env="Other-v0", algo="qrdqn")
    assert (quantile.n_quantiles, quantile.optimizer_eps, quantile.max_grad_norm) == (
        200,
        0.01 / 32,
        None,
    )
    for env, message in ("Sly-v0", "never run"), ("Scaled-v0", "normalize"):
        with pytest.raises(rl.InputError, match=message):
            rl.Recipe.load("dqn.yml", env=env)
    assert not Path("ran").exists()


@pytest.mark.parametrize("algo", ["dqn", "qrdqn"])
def test_zoos_own_files(algo):
    path = ROOT.parent / f"shared/data/sb3/{algo}.yml"
    if not path.exists():
        pytest.skip("needs RL Zoo's files")
    envs = ["CartPole-v1", "MountainCar-v0", "LunarLander-v3", "Acrobot-v1", "ALE/Pong-v5"]
    recipes = [rl.Recipe.load(path, env=env) for env in envs]
    assert [(x.algo, x.steps) for x in recipes] == [
        (algo, n) for n in (50_000, 120_000, 100_000, 100_000, 10**7)
    ]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.toml", "steps = 100.000"),
        ("a.yaml", "steps: 100.000"),
        ("a.yaml", "steps: '1.000.000'"),
        ("a.json", '{"buffer_size": 50.000}'),
        ("a.yaml", "net_arch: [1,024]"),
        ("a.yaml", "net_arch: 1,024"),
        ("a.toml", "net_arch = [1.000]"),
        ("a.yaml", "env_kwargs: {rate: 0,05}"),
    ],
)
def test_an_ambiguous_separator_is_refused_wherever_it_stands(name, text):
    Path(name).write_text(text)
    with pytest.raises(rl.InputError, match="ambiguous"):
        rl.Recipe.load(name)


def test_clear_separators_are_not():
    Path("a.yaml").write_text(
        "{tau: 1.000, steps: 100.0, net_arch: [256,256], env_kwargs: {x: [1,0,0.5]}}"
    )
    recipe = rl.Recipe.load("a.yaml")
    assert (recipe.tau, recipe.steps, recipe.net_arch) == (1, 100, (256, 256))
    assert rl.Recipe(net_arch="256,256").net_arch == (256, 256)


@pytest.mark.parametrize(
    ("kind", "name", "owner"),
    [
        (rl.TrainConfig, "learning_rate", "DQNConfig"),
        (rl.agents.DQNConfig, "batch_size", "TrainConfig"),
        (rl.TrainConfig, "steps", "a Recipe"),
    ],
)
def test_a_setting_of_the_other_config_is_called_that(kind, name, owner):
    with pytest.raises(rl.InputError, match=f"`{name}` is a setting of {owner}"):
        kind(**{name: 1})
