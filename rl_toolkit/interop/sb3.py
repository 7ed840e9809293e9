"""Converts a Stable-Baselines3 DQN, or an sb3-contrib QR-DQN, into an agent."""

import base64
import json
import math
import pickletools
import re
import zipfile
import zlib
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from rl_toolkit.agents.base import AgentSpec
from rl_toolkit.agents.builder import bind_spaces, build_agent
from rl_toolkit.agents.config import DQNConfig
from rl_toolkit.agents.dqn import DQNAgent
from rl_toolkit.envs.actions import action_indexer, spaces_of
from rl_toolkit.envs.factory import opened_env
from rl_toolkit.envs.spaces import Space, Spaces
from rl_toolkit.errors import FileError, InputError, logger, short_repr
from rl_toolkit.interop.torch_files import member, read_state_dict
from rl_toolkit.program.ir import DTYPES, Array, Shape
from rl_toolkit.recipes.parsing import read_document
from rl_toolkit.recipes.zoo import ACTIVATIONS
from rl_toolkit.storage.archive import Document
from rl_toolkit.storage.atomic import PathLike

_NETWORKS = {
    "stable_baselines3.dqn.policies": "q_net",
    "sb3_contrib.qrdqn.policies": "quantile_net",
}
_IGNORED = ("optimizer_class", "optimizer_kwargs")
_UNDERSTOOD = ("net_arch", "activation_fn", "n_quantiles", "normalize_images", *_IGNORED)
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError)
_NATURE = [f"features_extractor.{layer}" for layer in ("cnn.0", "cnn.2", "cnn.4", "linear.0")]


def import_sb3(
    path: PathLike,
    env: str | None = None,
    *,
    obs_mean: ArrayLike | None = None,
    obs_var: ArrayLike | None = None,
) -> DQNAgent:
    """Return the agent in a Stable-Baselines3 DQN or QR-DQN file, with a new optimizer.

    Args:
        path: The zip file that the model's `save` wrote.
        env: The environment's id, to check the spaces and record it. Images with their channels
            last need it, because SB3 transposes them before it saves their shape.
        obs_mean: The `obs_rms.mean` of the VecNormalize wrapper, if the model was trained under
            one.
        obs_var: The `obs_rms.var` of that wrapper.
    """
    if (obs_mean is None) != (obs_var is None):
        raise InputError("Give both `obs_mean` and `obs_var`, or neither.")
    spaces = None
    if env is not None:
        with opened_env(env) as made:
            spaces = spaces_of(made)
    try:
        with zipfile.ZipFile(path) as archive:
            data = json.loads(member(archive, "data", 1 << 27))
            looks_older = "policy" in data or "parameters" in archive.namelist()
            if looks_older and "policy_class" not in data:
                raise ValueError(
                    "it comes from the older Stable Baselines, for TensorFlow, and only models of "
                    "Stable-Baselines3 are converted"
                )
            module = data["policy_class"]["__module__"]
            if module not in _NETWORKS:
                raise ValueError(
                    f"its policy comes from {short_repr(module)}, and only DQN and QR-DQN are "
                    "converted"
                )
            weights = read_state_dict(member(archive, "policy.pth"), _NETWORKS[module] + ".")
            agent = _convert(data, _NETWORKS[module], weights, spaces, obs_mean is not None)
            if obs_mean is not None and obs_var is not None:
                load_statistics(agent, obs_mean, obs_var, max(1, data.get("num_timesteps", 1)))
    except OSError as error:
        raise FileError(f"Cannot read '{path}': {error.strerror}.") from error
    except (ValueError, InputError) as error:
        raise FileError(f"Cannot convert '{path}': {str(error).rstrip('.')}.") from error
    except (*_DAMAGE, LookupError, TypeError, AttributeError, RuntimeError) as error:
        raise FileError(
            f"'{path}' is damaged, or not an SB3 model ({short_repr(error, 200)})."
        ) from error
    warn_of_missing_wrappers(Path(path), data, obs_mean is not None)
    agent.spec = replace(agent.spec, origin={"env": env} if env else {})
    return agent


def _numbers(text: object) -> tuple[int, ...]:
    return tuple(int(x) for x in re.findall(r"(?<![\w.])-?\d+", str(text)))


def _space(described: Document, real: Space | None) -> Space:
    """Rebuild a space from SB3's description. `real` is the environment's, if one was named."""
    kind = described[":type:"].rstrip("'>").rpartition(".")[2]
    shape = _numbers(described.get("_shape", described.get("shape")))
    if kind == "Box":
        bounds = [set(_numbers(described.get(side))) for side in ("low", "high")]
        given = np.dtype(described["dtype"])
        dtype = given.name if given in DTYPES else "float32"
        return Space("box", shape, dtype, pixels=dtype == "uint8" and bounds == [{0}, {255}])
    if kind == "MultiBinary":
        return Space("binary", shape, "int8")
    if kind not in ("Discrete", "MultiDiscrete"):
        raise ValueError(f"it has a {kind} space, which is not converted")
    sizes = _numbers(described["n" if kind == "Discrete" else "nvec"])
    if len(sizes) < math.prod(shape):  # NumPy prints only the ends of a long array.
        if real is None or real.shape != shape or real.kind != "discrete":
            raise ValueError(
                "it lists only some sizes of a long MultiDiscrete space. Name the `env`"
            )
        sizes = real.sizes
    if any(_numbers(described.get("start", 0))):
        raise ValueError(f"its {kind} space does not start at 0, which SB3 itself misreads")
    return Space("discrete", shape, "int64", sizes, (0,) * len(sizes))


def _activation(kwargs: Document) -> Any:
    known = [*_UNDERSTOOD, ":type:", ":serialized:"]
    if re.fullmatch(
        r"<class 'stable_baselines3\.common\.torch_layers\.(NatureCNN|FlattenExtractor)'>",
        str(kwargs.get("features_extractor_class")),
    ):
        known += ["features_extractor_class"]
    if "features_extractor_class" in known or "features_extractor_class" not in kwargs:
        known += ["features_extractor_kwargs"]
    if unknown := [name for name in kwargs if name not in known]:
        raise ValueError(
            f"its policy has a custom `{unknown[0][:80]}`: {short_repr(kwargs[unknown[0]])}"
        )
    given = kwargs.get("activation_fn", "<class 'torch.nn.modules.activation.ReLU'>")
    name = given.removeprefix("<class 'torch.nn.modules.activation.").removesuffix("'>")
    if name not in ACTIVATIONS:
        raise ValueError(
            f"its activation {short_repr(given)} is not one of {', '.join(ACTIVATIONS)}"
        )
    return ACTIVATIONS[name]


def _convert(
    data: Document, net: str, weights: dict[str, Array], spaces: Spaces | None, normalized: bool
) -> DQNAgent:
    kwargs = data["policy_kwargs"]
    activation = _activation(kwargs)
    observations = _space(data["observation_space"], spaces.observations if spaces else None)
    actions = _space(data["action_space"], spaces.actions if spaces else None)
    shape, n_actions = observations.shape, action_indexer(actions, False).n
    # SB3 moves an image's channels to the front before it notes the shape.
    real_shape = spaces.observations.shape if spaces else shape
    transposed = real_shape != shape and real_shape == shape[1:] + shape[:1]

    names = list(dict.fromkeys(name.rpartition(".")[0] for name in weights))
    convolutional = names[:4] == _NATURE
    dense = names[len(_NATURE) :] if convolutional else names
    if dense != [f"{net}.{2 * i}" for i in range(len(dense))] or len(weights) != 2 * len(names):
        raise ValueError(f"its network has custom layers: {short_repr(names)}")
    layers = [[weights[f"{name}.weight"], weights[f"{name}.bias"]] for name in names]
    if convolutional and activation != "relu" and len(dense) > 1:
        raise ValueError("it mixes NatureCNN's ReLU with another `activation_fn`")

    # Ours scales pixels only for a convolution. Any difference goes into the first layer.
    scaled = observations.pixels and len(shape) == 3 and kwargs.get("normalize_images", True)
    we_scale = convolutional and observations.pixels
    first = layers[0][0] * (255 if we_scale else 1) / (255 if scaled else 1)
    if transposed and not convolutional:
        first = first.reshape(-1, *shape).transpose(0, 2, 3, 1).reshape(first.shape)
    layers[0][0] = first
    # SB3's outputs are (quantiles, actions), and ours (actions, quantiles).
    layers[-1] = [
        x.reshape(-1, n_actions, *x.shape[1:]).swapaxes(0, 1).reshape(x.shape) for x in layers[-1]
    ]

    observations = replace(observations, shape=real_shape) if transposed else observations
    layout: Any = "channels_last" if transposed else "channels_first"
    config = DQNConfig(
        net_arch=tuple(len(bias) for weight, bias in layers[:-1] if weight.ndim == 2),
        activation="relu" if convolutional else activation,
        head="scalar" if net == "q_net" else "quantile",
        n_quantiles=len(layers[-1][1]) // n_actions if net != "q_net" else DQNConfig.n_quantiles,
        image_layout=layout if convolutional else "flat",
        gamma=data["gamma"],
        max_grad_norm=data.get("max_grad_norm"),
        learning_rate=rate if isinstance(rate := data.get("learning_rate"), float) else 1e-4,
        double=False,
        normalize_obs=normalized and not observations.pixels,
    )
    spec = AgentSpec(Spaces(observations, actions), network="built-in")
    size = sum(x.size for x in weights.values())
    agent = build_agent(DQNAgent, spec, config, seed=0, max_parameters=size)
    arrays = (x for layer in layers for x in layer)
    agent.model.load_state_dict(dict(zip(agent.model.state_dict(), arrays, strict=True)))
    if spaces:
        bind_spaces(agent, spaces)
    return agent


_LARGE_CHANGE = 0.5  # Too much for one step, since VecNormalize's values have a size near 1.


def load_statistics(agent: DQNAgent, mean: ArrayLike, var: ArrayLike, count: int) -> None:
    """Load VecNormalize's statistics. Our classic standardiser has its formula and defaults."""
    (statistics,) = agent.encoder.statistics
    if statistics is None:
        raise InputError("`obs_mean` and `obs_var` apply only to a Box that is not a uint8 image")
    shape = statistics.mean.shape
    mean = _checked_statistic("obs_mean", mean, shape)
    var = _checked_statistic("obs_var", var, shape)
    if (var < 0).any():
        raise InputError("`obs_var` holds variances, so none can be negative")
    statistics.load_state_dict({"count": np.float64(count), "mean": mean, "var": var})


def _checked_statistic(name: str, given: ArrayLike, shape: Shape) -> Array:
    with suppress(TypeError, ValueError):
        array = np.asarray(given, np.float64)
        if array.shape in (shape, (np.prod(shape),)) and np.isfinite(array).all():
            return array.reshape(shape)
    raise InputError(f"`{name}` must be finite numbers of shape {shape}, not {short_repr(given)}")


def warn_of_missing_wrappers(path: Path, data: Document, has_statistics: bool) -> None:
    """Warn if there are signs that the model was trained under wrappers that we cannot restore."""
    folders = path.parent, path.parent / path.stem  # Zoo writes ENV.zip and ENV/config.yml.
    configs = [*(x / "config.yml" for x in folders), *path.parent.glob("*/config.yml")]
    config: Document = {}
    if file := next(filter(Path.is_file, configs), None):
        with suppress(InputError):
            config = read_document(file)
    if wrapped := [name for name in ("env_wrapper", "frame_stack") if config.get(name)]:
        message = "'%s' shows that the model was trained with `%s`. Use the same wrappers."
        logger.warning(message, file, wrapped[0])
    if has_statistics:
        return
    if "normalize" in config:
        setting = str(config["normalize"]).replace(" ", "")
        off = not config["normalize"] or re.search("'norm_obs':False|norm_obs=False", setting)
        sign = None if off else f"'{file}' sets `normalize`"
    elif saved := [x for folder in folders for x in folder.glob("vec*normalize*.pkl")]:
        sign = f"there is '{saved[0]}'"
    else:
        sign = "its last observation is unlike the raw one" if _looks_normalized(data) else None
    if sign:
        logger.warning(
            "This model seems to have been trained under VecNormalize: %s. If so, it acts wrongly "
            "without `obs_mean` and `obs_var` (--obs-mean, --obs-var), from its obs_rms.",
            sign,
        )


def _looks_normalized(data: Document) -> bool:
    """Return whether the saved observation and its raw original differ by more than one step."""
    seen, original = (_floats(data, name) for name in ("_last_obs", "_last_original_obs"))
    if seen is None or original is None or seen.size != original.size or abs(seen).max() > 10:
        return False
    changed = (abs(seen - original) > _LARGE_CHANGE).mean()
    return bool(seen.dtype != original.dtype or changed >= 0.5)


def _floats(data: Document, name: str) -> Array | None:
    """Return the numbers in a pickled float array, without running the pickle."""
    with suppress(LookupError, TypeError, ValueError, StopIteration):
        items = [x for _, x, _ in pickletools.genops(base64.b64decode(data[name][":serialized:"]))]
        dtype = next(x for x in items if x in ("f4", "f8"))
        raw = max((x for x in items if isinstance(x, bytes | bytearray)), key=len)
        return np.frombuffer(raw, f"<{dtype}")
    return None
