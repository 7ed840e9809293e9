"""SB3 keeps VecNormalize's statistics outside a model's zip. These are the ways to cope."""

import base64
import logging
import pickletools
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from rl_toolkit.agents.agent import DQNAgent
from rl_toolkit.errors import InputError, brief
from rl_toolkit.program.ir import Array, Shape
from rl_toolkit.runs import documents
from rl_toolkit.storage.archive import Document

_LEAP = 0.5  # A move in one step that counts as large: VecNormalize's values have a size near 1.
_log = logging.getLogger("rl_toolkit")


def adopt(agent: DQNAgent, mean: ArrayLike, var: ArrayLike, count: int) -> None:
    """Our classic standardiser has VecNormalize's formula, with its default epsilon and clip."""
    (statistics,) = agent.encoder.statistics
    if statistics is None:
        raise InputError("`obs_mean` and `obs_var` apply only to a Box that is no uint8 image")
    shape = statistics.mean.shape
    mean, var = _checked("obs_mean", mean, shape), _checked("obs_var", var, shape)
    if (var < 0).any():
        raise InputError("`obs_var` holds variances, so none can be negative")
    statistics.load_state_dict({"count": np.float64(count), "mean": mean, "var": var})


def _checked(name: str, given: ArrayLike, shape: Shape) -> Array:
    with suppress(TypeError, ValueError):
        array = np.asarray(given, np.float64)
        if array.shape in (shape, (np.prod(shape),)) and np.isfinite(array).all():
            return array.reshape(shape)
    raise InputError(f"`{name}` must be finite numbers of shape {shape}, not {brief(given)}")


def warn_of_what_is_missing(path: Path, data: Document, has_statistics: bool) -> None:
    """Of what stood between the environment and the model, as far as there are signs of it."""
    folders = path.parent, path.parent / path.stem  # Zoo writes ENV.zip and ENV/config.yml.
    configs = [*(x / "config.yml" for x in folders), *path.parent.glob("*/config.yml")]
    config: Document = {}
    if file := next(filter(Path.is_file, configs), None):
        with suppress(InputError):
            config = documents.read(file)
    if wrapped := [name for name in ("env_wrapper", "frame_stack") if config.get(name)]:
        _log.warning(
            "'%s' shows that the model was trained with `%s`. Wrap the environment alike.",
            file,
            wrapped[0],
        )
    if has_statistics:
        return
    if "normalize" in config:
        setting = str(config["normalize"]).replace(" ", "")
        off = (
            not config["normalize"] or "'norm_obs':False" in setting or "norm_obs=False" in setting
        )
        sign = None if off else f"'{file}' sets `normalize`"
    elif saved := [x for folder in folders for x in folder.glob("vec*normalize*.pkl")]:
        sign = f"there is '{saved[0]}'"
    else:
        sign = "its last observation is unlike the original one" if _leaps(data) else None
    if sign:
        _log.warning(
            "This model seems to have been trained under VecNormalize: %s. If so, it acts wrongly "
            "without `obs_mean` and `obs_var` (--obs-mean, --obs-var), from its obs_rms.",
            sign,
        )


def _leaps(data: Document) -> bool:
    """Under VecNormalize, the two are one state in two forms. Else they are a step apart."""
    seen, original = (_floats(data, name) for name in ("_last_obs", "_last_original_obs"))
    if seen is None or original is None or seen.size != original.size or abs(seen).max() > 10:
        return False
    return bool(seen.dtype != original.dtype or (abs(seen - original) > _LEAP).mean() >= 0.5)


def _floats(data: Document, name: str) -> Array | None:
    """The numbers in a pickled array of floats, read without running the pickle."""
    with suppress(LookupError, TypeError, ValueError, StopIteration):
        items = [x for _, x, _ in pickletools.genops(base64.b64decode(data[name][":serialized:"]))]
        dtype = next(x for x in items if x in ("f4", "f8"))
        return np.frombuffer(
            max((x for x in items if isinstance(x, bytes | bytearray)), key=len), f"<{dtype}"
        )
    return None
