"""Installed away from the checkout, in a folder that has its own agents/ and envs/."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import rl_toolkit as rl

ROOT = Path(__file__).parents[1]


def run(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, check=True, **options).stdout


@pytest.fixture
def source():
    """A copy without the two links, as on a system that has none."""
    copy = Path("source").absolute()
    skip = shutil.ignore_patterns("__pycache__", "agents", "envs")
    for name in "rl_toolkit", "agents", "envs":
        shutil.copytree(ROOT / name, copy / name, ignore=skip)
    for name in "pyproject.toml", "README.md", "LICENSE":
        shutil.copy(ROOT / name, copy)
    return copy


def assert_installs(what):
    site = Path("site").absolute()
    run(
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-index",
        "--no-build-isolation",
        "--target",
        site,
        what,
    )
    for name in "agents", "envs":
        Path(name).mkdir()
        Path(name, "__init__.py").write_text("raise SystemExit('the wrong package')")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(site), "."])}
    where = run(
        sys.executable, "-c", "import rl_toolkit.agents as a; print(a.__file__)", env=environment
    )
    assert where.startswith(str(site))
    flags = ["--steps", "1100", "--episodes", "1", "--json"]
    assert (
        json.loads(run(site / "bin/rl-toolkit", "train", "CartPole-v1", *flags, env=environment))[
            "steps"
        ]
        == 1100
    )


def test_the_wheel_is_complete_and_works(source):
    pytest.importorskip("build")
    files = [x.relative_to(source).as_posix() for x in source.glob("*/**/*") if x.is_file()]
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", "dist", source)
    (wheel,) = Path("dist").iterdir()
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info" not in name}
    assert packed == {"rl_toolkit/" + name.removeprefix("rl_toolkit/") for name in files}
    assert_installs(wheel)


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
@pytest.mark.slow
def test_a_git_url_works(source):
    for name in "agents", "envs":
        (source / "rl_toolkit" / name).symlink_to(f"../{name}")
    for command in (
        "init",
        "add .",
        "-c user.name=test -c user.email=test@example.org commit -m test",
    ):
        run("git", *command.split(), cwd=source)
    assert_installs(f"git+{source.as_uri()}")


@pytest.mark.parametrize("module", [rl, rl.agents, rl.envs, rl.nn, rl.optim])
def test_every_public_name_exists(module):
    assert all(getattr(module, name) for name in module.__all__)
