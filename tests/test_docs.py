"""The examples, and the code in the README and the docs, run as they are written."""

import json
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import outside

import rl_toolkit as rl
from rl_toolkit.cli.parser import parse
from rl_toolkit.devices.cpu import executables
from rl_toolkit.recipes.config import FIELDS
from rl_toolkit.recipes.recipe import parse_settings
from rl_toolkit.runs.metrics import COLUMNS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(
        rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE
    )


def example(name, capsys):
    runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
    return float(re.search(r"mean return (\S+)", capsys.readouterr().out)[1])


def test_the_quickstart_and_its_evaluation(capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["evaluate.py"])
    assert example("quickstart.py", capsys) >= 475
    assert example("evaluate.py", capsys) >= 475


def test_several_agents_are_ranked(capsys, monkeypatch):
    for name, steps in ("untrained", 1), ("trained", 5000):
        rl.run("CartPole-v1", name, steps=steps, episodes=1)
    monkeypatch.setattr(sys, "argv", ["", "CartPole-v1", "untrained", "trained"])
    runpy.run_path(str(ROOT / "examples/evaluate_many.py"), run_name="__main__")
    assert re.findall(r"^\w+", capsys.readouterr().out, re.MULTILINE) == ["trained", "untrained"]


def test_the_logger_gets_settings_and_every_row(capsys):
    runpy.run_path(str(ROOT / "examples/logger.py"), run_name="__main__")
    settings, *rows = map(json.loads, capsys.readouterr().out.splitlines())
    assert settings["gamma"] == 0.99
    assert (rows[-1]["step"], all(0 < row["pole_angle"] < 0.21 for row in rows)) == (5000, True)


@pytest.mark.slow
def test_the_inventory_task_is_learned(capsys):
    assert example("inventory.py", capsys) >= 500


@pytest.mark.slow
def test_a_loop_of_ones_own(capsys):
    assert example("own_loop.py", capsys) >= 475


@pytest.mark.parametrize("name", ["regulariser.py", "population.py"])
@pytest.mark.slow
def test_other_examples_learn_on_the_compiled_path(name, capsys):
    executables.clear()
    assert example(name, capsys) >= 100
    assert 0 < executables.stats().misses < 10


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
@pytest.mark.slow
def test_pages(page, capsys, monkeypatch):
    needs = {"games.md": "pettingzoo", "teams.md": "mpe2", "reports.md": "sklearn"}
    if needed := needs.get(page.name):
        pytest.importorskip(needed)
    if page.name == "tutorial.md":
        Path("bakery.py").write_text(blocks(page, "python")[0])
        monkeypatch.syspath_prepend(Path.cwd())
    names = {"__name__": "__main__"}
    for code in blocks(page, "python"):
        exec(compile(code, page.name, "exec"), names)
    printed = capsys.readouterr().out
    assert all(text in printed for text in blocks(page, "text"))
    for line in "".join(blocks(page, "sh")).replace("\\\n", "").splitlines():
        if line.startswith("rl-toolkit "):
            parse_settings(getattr(parse(shlex.split(line, comments=True)[1:]), "settings", {}))
    for text in blocks(page, "toml"):
        Path("recipe.toml").write_text(text)
        assert rl.Recipe.load("recipe.toml").env
    for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text("utf-8")):
        assert (page.parent / link).exists()


def test_every_setting_and_metric_is_documented():
    assert [
        x for x in FIELDS if f"| `{x}` |" not in (ROOT / "docs/settings.md").read_text("utf-8")
    ] == []
    assert [
        x for x in COLUMNS if f"`{x}`" not in (ROOT / "docs/training.md").read_text("utf-8")
    ] == []


@pytest.mark.skipif(sys.platform == "win32" or not shutil.which("cc"), reason="needs a C compiler")
def test_an_episode_is_played_in_c(capsys):
    assert example("play_in_c.py", capsys) >= 475


@pytest.mark.slow
def test_the_tutorials_commands_work_in_order_and_each_script_works_alone():
    pytest.importorskip("sklearn")
    page = ROOT / "docs/tutorial.md"
    Path("bakery.py").write_text(blocks(page, "python")[0])
    lines = "".join(blocks(page, "sh")).splitlines()
    for line in lines + [x for x in lines if " train " in x]:
        done = outside(*line.split()[1:])
        assert done.returncode == 0, done.stderr
    for code in 2 * blocks(page, "python"):
        subprocess.run([sys.executable, "-c", code], check=True)
    assert "old_loaves" in Path("bakery.html").read_text("utf-8")
    assert "int bakery_act(const float *obs);" in Path("bakery.h").read_text()
