import os

import pytest
from hypothesis import settings

import rl_toolkit as rl
from rl_toolkit.devices import cpu, find_device
from rl_toolkit.program.cache import Cache

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=40)
settings.load_profile("seeded")
os.environ["SDL_VIDEODRIVER"] = os.environ["SDL_AUDIODRIVER"] = "dummy"
# Trackers write to local files only, and send no usage reports.
os.environ.update(
    MLFLOW_DISABLE_TELEMETRY="true", WANDB_ERROR_REPORTING="false", WANDB_MODE="offline"
)
for name in "MLFLOW_TRACKING_URI", "MLFLOW_EXPERIMENT_ID", "MLFLOW_EXPERIMENT_NAME":
    os.environ.pop(name, None)


@pytest.fixture(autouse=True)
def seeded_in_a_scratch_folder(tmp_path, monkeypatch):
    rl.manual_seed(0)
    monkeypatch.chdir(tmp_path)
    # Or a program that LLVM refuses would pass every test, on NumPy.
    monkeypatch.setattr(cpu, "_fall_back", lambda _, error: pytest.fail(str(error)))


@pytest.fixture(params=["llvm", "numpy", "xla:cpu", "cuda"])
def device(request, monkeypatch):
    """The device name for each way to run a program."""
    if request.param == "numpy":
        monkeypatch.setattr(cpu, "executables", Cache(128))
        monkeypatch.setattr(cpu, "_compiler", lambda: cpu._on_numpy)
    if request.param in ("llvm", "numpy"):
        return "cpu"
    try:
        return find_device(request.param)
    except rl.DeviceError as error:
        pytest.skip(str(error)[:60])
