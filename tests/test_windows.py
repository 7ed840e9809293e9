"""What Windows does differently, played out on any system."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import small_recipe

import rl_toolkit as rl
from rl_toolkit import shell
from rl_toolkit.cli.main import main
from rl_toolkit.recipes.recipe import parse_settings

ROOT = Path(__file__).parents[1]


def test_a_checkout_without_links_imports_from_its_own_folder():
    for name in "rl_toolkit", "agents", "envs":
        shutil.copytree(
            ROOT / name, name, ignore=shutil.ignore_patterns("__pycache__", "agents", "envs")
        )
    for name in "agents", "envs":
        Path("rl_toolkit", name).write_text(f"../{name}")
    script = "import rl_toolkit as rl; print(rl.agents.__file__); rl.Recipe.find('CartPole-v1')"
    found = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert Path(found.strip()).samefile("agents/__init__.py")


def test_metrics_that_are_open_elsewhere_do_not_end_the_run(monkeypatch, caplog):
    replace = Path.replace

    def as_with_excel(self, target):
        if target.name == "metrics.csv" and target.exists():
            raise PermissionError(13, "Access is denied")
        return replace(self, target)

    recipe = small_recipe(checkpoint_every=100, log_every=100)
    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", as_with_excel)
        assert rl.run(recipe, "run", episodes=1).trainer.finished
    assert caplog.text.count("another program has it open") == 1
    rl.run(recipe, "run", resume=True, episodes=1)
    assert len(Path("run/metrics.csv").read_text().splitlines()) == 7


def test_printed_commands_have_no_single_quotes_around_them(monkeypatch):
    monkeypatch.setattr(shell, "_is_windows", lambda: True)
    assert (
        shell.command_line(["--out", r"runs\a", "my runs\\", "a&b", ""])
        == r'--out runs\a "my runs\\" "a&b" ""'
    )
    wrappers = [{"my:Own": {"name": "1e3", "path": "a b", "on": True}}]
    assert '"' not in shell.data_argument(wrappers)
    assert parse_settings({"wrappers": shell.data_argument(wrappers)})["wrappers"] == wrappers


def test_quotes_that_cmd_has_kept_are_explained(capsys):
    assert main(["train", "FrozenLake-v1", "--env-kwargs", "'{is_slippery:", "false}'"]) == 2
    assert "double quotes" in capsys.readouterr().err


@pytest.mark.parametrize("text", ["[my_module:Shaped]", "[{DiscretizeAction: {bins: 5}}, a:B]"])
def test_the_documented_form_needs_no_inner_quotes(text):
    assert next(iter(parse_settings({"wrappers": text})["wrappers"][-1])) in (
        "my_module:Shaped",
        "a:B",
    )
