"""Opens a saved agent with its environment, for the `eval` command."""

import json
import logging
import shlex

from rl_toolkit.agents.agent import DQNAgent
from rl_toolkit.agents.building import OwnParts
from rl_toolkit.agents.loading import SavedAgent
from rl_toolkit.devices import find_device
from rl_toolkit.envs.blueprints import Blueprint
from rl_toolkit.errors import InputError
from rl_toolkit.runs.folder import RECIPE_FILE
from rl_toolkit.runs.recipe import clean
from rl_toolkit.storage.archive import Document
from rl_toolkit.storage.atomic import PathLike


def open_saved(path: PathLike, named: Document, device: str = "cpu") -> tuple[DQNAgent, Blueprint]:
    """A saved agent and its environment. Code that is not ours runs only if `named` names it."""
    saved = SavedAgent(path)
    file, origin = saved.file, saved.spec.origin
    stored = clean(
        {key: origin[key] for key in ("env", "env_kwargs", "wrappers", "model") if key in origin}
    )
    if named.get("env", stored.get("env")) != stored.get("env") and ":" not in named["env"]:
        stored.pop("env_kwargs", None)
    settings = stored | named
    if not settings.get("env"):
        raise InputError(f"'{file}' does not name its environment. Pass it with --env.")
    kwargs = {k: v for k, v in settings.get("env_kwargs", {}).items() if k != "render_mode"}
    plan = Blueprint(settings["env"], kwargs, settings.get("wrappers", []))

    needed = []
    if "env" not in named and plan.env in plan.foreign():
        needed += ["--env", plan.env]
    if saved.spec.network != "built-in" and not named.get("model"):
        if not stored.get("model"):
            raise InputError(
                f"'{file}' has a network of your own. Pass --model module:factory, or use rl.load."
            )
        needed += ["--model", stored["model"]]
    if "wrappers" not in named and set(plan.foreign()) - {plan.env}:
        recipe = file.with_name(RECIPE_FILE)
        needed = (
            ["--recipe", str(recipe)]
            if recipe.is_file()
            else [*needed, "--wrappers", json.dumps(plan.wrappers)]
        )
    if needed:
        raise InputError(
            f"'{file}' needs code that is not Gymnasium's or ours, and a file alone never makes us "
            f"import any. If you trust it, add: {shlex.join(needed)}"
        )
    if any("Normalize" in name for wrapper in plan.wrappers for name in wrapper):
        logging.getLogger("rl_toolkit").warning(
            "A normalising wrapper starts with new statistics here. Train with `normalize_obs` "
            "to keep them in the agent."
        )
    place = find_device(device)
    return saved.restore(OwnParts(model_factory=named.get("model"))).to(place), plan
