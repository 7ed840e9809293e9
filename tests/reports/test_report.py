"""Reports on each kind of run, as their reader gets them."""

import base64
import contextlib
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from bs4 import BeautifulSoup
from gymnasium import spaces
from helpers import Walk, assert_same_state, call, quick_trainer, small_recipe

import rl_toolkit as rl
from rl_toolkit.cli.main import main
from rl_toolkit.reports import subject

pytest.importorskip("sklearn")
pytest.importorskip("imageio_ffmpeg")
HOSTILE = "$_$ 値 <script>alert(1)</script>"


class Telling(Walk):
    observation_space = spaces.Dict({HOSTILE: spaces.Discrete(6), "x": spaces.Box(-9, 9, (1,))})

    def look(self):
        return {HOSTILE: self.t, "x": self.np_random.random(1, "float32")}

    def notes(self):
        return {HOSTILE: 3}


@pytest.fixture(autouse=True)
def short_samples(monkeypatch):
    monkeypatch.setattr(subject, "_SAMPLES", [200])


class Report:
    def __init__(self, file="report.html"):
        self.html = BeautifulSoup(Path(file).read_bytes(), "html.parser")
        self.result = self.html.select_one(".result").text
        self.headings = [x.text for x in self.html("h2")]
        self.pictures = {
            x["alt"]: base64.b64decode(x["src"].partition(",")[2]).decode()
            for x in self.html("img")
        }

    def command(self):
        return shlex.split(self.html.select_one("pre.wraps").text)[1:]


def offline_run():
    random = np.random.default_rng(0)
    table = {"size": random.normal(size=1200), "offer": random.choice(["no", HOSTILE], 1200)}
    table |= {"gain": table["size"] * (table["offer"] == "no"), "id": np.arange(1200) // 3}
    rl.Dataset.from_table(table, obs="size", action="offer", reward="gain", episode="id").save(
        "log"
    )
    return rl.run(rl.Dataset.load("log"), "run", steps=500)


def small_sweep():
    variants = {"usual": {}, "wide": {"net_arch": [9, 9], "gamma": 0.9}}
    return rl.sweep(small_recipe(log_every=200), variants, [3, 4], out="run", episodes=3)


def test_a_run_has_every_part_and_its_command_repeats_it(capsys):
    result = rl.run(small_recipe(log_every=100), "run", episodes=5)
    call(capsys, "report", "run", "--names", "x", "speed", "angle", "spin")
    report = Report()
    assert f"{result.evaluation.mean:.2f} (95%" in report.result
    assert f"{result.random.mean:.2f} for random play" in report.result
    assert report.headings == [
        "Returns",
        "Learning curves",
        "Findings",
        "What the choices rest on",
        "The agent as a few rules",
        "Clip",
        "Settings",
    ]
    assert "Evaluation return" not in report.pictures
    assert "spin" in report.pictures["Importance of each input"]
    assert all(str(x) in report.html.text for x in result.findings)
    assert_same_state(rl.load(call(capsys, *report.command())["out"]), result.agent)


def test_text_stays_text_and_a_folder_imports_nothing(caplog, monkeypatch):
    result = rl.run(Telling, "run", steps=300, info_keys=[HOSTILE], episodes=2)
    with monkeypatch.context() as patch:
        patch.setattr(Telling, "__init__", lambda _: pytest.fail("It was made."))
        rl.report("run")
    report = Report()
    assert "no score for its rules" in caplog.text
    assert not report.html("script")
    assert f"Training {HOSTILE}" in report.pictures
    assert "$_$" in report.pictures["Importance of each input"]
    for arguments in {"run": result}, {"run": "run", "env": Telling}:
        rl.report(**arguments)
        assert "they score 5.00" in Report().html.text


def test_no_module_that_a_folder_names_is_imported(monkeypatch):
    Path("theirs.py").write_text("raise SystemExit")
    monkeypatch.syspath_prepend(Path.cwd())
    agent = rl.run(small_recipe(steps=60), "run", episodes=1).agent
    agent.spec.origin["env"] = "theirs:Env-v0"
    agent.save("run/agent.safetensors")
    rl.Recipe.load("run", env="theirs:Env-v0", loss_fn="theirs:loss").save("run/recipe.toml")
    rl.report("run")
    assert "Clip" not in Report().headings


@pytest.mark.parametrize("env", ["Mixed-v0", "rl_toolkit/Catch-v0"])
def test_replay_gives_the_states_when_there_is_no_environment(env):
    trainer = quick_trainer(env, 700, options={"out": "run"}, checkpoint_every=100)
    trainer.run()
    opened = subject.open_subject(Path("run"), subject.Given())
    found, space = opened.replayed_states(), trainer.agent.spec.observations
    sample = space.split(trainer.replay.sample(50).obs)
    assert len(found) == len(trainer.replay)
    assert {x.tobytes() for x in np.asarray(sample[0])} <= {x.tobytes() for x in found.parts[0]}
    assert (found.mask is not None) == (env == "Mixed-v0")


def test_a_run_that_has_just_begun_says_so():
    class Early(rl.Callback):
        def on_start(self, trainer):
            rl.report("run")

    rl.run(small_recipe(steps=5), "run", callbacks=[Early()], episodes=1)
    assert Report().result == "The run has made 0 of 5 environment steps. It has no final score."
    assert Report().headings == ["Findings", "Settings"]


@pytest.mark.slow
def test_an_offline_run_is_compared_with_the_logged_policy():
    result = offline_run()
    rl.report("run")
    report = Report()
    assert report.result == result.comparison.summary
    assert "better than the logged policy" in report.result
    assert "Updates" in report.pictures["Loss"]
    assert not [x for x in report.pictures if "return" in x]
    assert (f"choose {HOSTILE}" in report.html.text, report.html("script")) == (True, [])


@pytest.mark.slow
def test_a_sweep_has_its_intervals_and_its_command_repeats_it(capsys):
    result = small_sweep()
    rl.report(result)
    report = Report()
    assert all(str(x) in report.html.text for x in rl.compare("run").iqm.values())
    assert "for random play" in report.result
    again = call(capsys, *report.command())["scores"]
    assert {k: {int(i): x for i, x in v.items()} for k, v in again.items()} == result.scores


@pytest.mark.parametrize("name", ["run", "runs/offline_alone", "runs/pixels", "runs/recurrent"])
@pytest.mark.slow
def test_runs_of_earlier_releases_have_reports(name):
    shutil.copytree(Path(__file__).parents[1] / "data/v1" / name, "run")
    rl.report("run")
    assert "Loss" in Report().pictures


def test_what_cannot_be_reported_says_why(capsys, monkeypatch):
    result = rl.run(small_recipe(steps=5), episodes=1)
    with pytest.raises(rl.InputError, match="Train with `out`"):
        rl.report(result)
    rl.run(small_recipe(steps=5), "run", episodes=1)
    for arguments, message in [
        (["nowhere"], "There is no run in"),
        (["run", "--out", "run/metrics.csv"], "must end in .html"),
        (["run", "--env", "Acrobot-v1"], "was made for"),
    ]:
        assert main(["report", *arguments]) == 2
        assert message in capsys.readouterr().err
    monkeypatch.setitem(sys.modules, "jinja2", None)
    with pytest.raises(rl.InputError, match=r"\[report\]"):
        rl.report("run")


KINDS = {
    "vectors": lambda: rl.run(small_recipe(), "run", episodes=2),
    "pixels": lambda: rl.run(small_recipe("rl_toolkit/Catch-v0"), "run", episodes=2),
    "continuous": lambda: rl.run(small_recipe("Pendulum-v1", "td3"), "run", episodes=2),
    "offline": offline_run,
    "sweep": small_sweep,
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow
def test_in_a_browser_everything_loads_and_fits(kind):
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs Chromium")
    rl.report(KINDS[kind]())
    with playwright.sync_playwright() as driver:
        browser, events = driver.chromium.launch(executable_path=chromium), []
        with contextlib.closing(browser):
            page = browser.new_context(offline=True).new_page()
            page.on("request", lambda x: x.url.startswith(("file:", "data:")) or events.append(x))
            page.on("console", lambda x: events.append(x.text))
            page.goto(Path("report.html").absolute().as_uri())
            page.click("summary")
            for width in 1400, 360:
                page.set_viewport_size({"width": width, "height": 800})
                assert page.evaluate("document.documentElement.scrollWidth") <= width
            assert page.evaluate("[...document.images].every(x => x.naturalWidth > 0)")
            if kind not in ("offline", "sweep"):
                play = "async x => { await x.play(); return x.videoWidth }"
                assert page.locator("video").evaluate(play) > 0
    assert events == []
