"""A run's settings: as they were given, and as they really applied."""

import json
from dataclasses import asdict
from pathlib import Path

from gymnasium.vector import VectorEnv

from rl_toolkit.agents import building
from rl_toolkit.agents.config import NETWORK_SETTINGS
from rl_toolkit.agents.networks import QNetwork
from rl_toolkit.errors import InputError
from rl_toolkit.optim import Optimizer
from rl_toolkit.optim.description import describe, schedule_of
from rl_toolkit.runs.recipe import as_toml
from rl_toolkit.storage.archive import Document
from rl_toolkit.training import decay
from rl_toolkit.training.assemble import Parts, Passed

_MAY_CHANGE = ("device", "threads", "jit", "time_budget", "checkpoint_every", "tensorboard")
_EPSILON = ("exploration_initial_eps", "exploration_final_eps", "exploration_fraction")
_USED = "used"  # The key under which a checkpoint's settings note what applied in their place.


class Provenance:
    """As a part of a checkpoint, it refuses to resume a run with other settings."""

    def __init__(self, parts: Parts, passed: Passed, folder: Path) -> None:
        self._parts, self._passed, self._folder = parts, passed, folder

    def recipe_text(self) -> str:
        """It leaves out each setting that something passed in Python took the place of."""
        own = self._own_parts()
        moot = {name for names in own.values() for name in names}
        settings = {name: value for name, value in self._used().items() if name not in moot}
        remark = f"# Passed in Python, and so not named here: {', '.join(own)}.\n" if own else ""
        return remark + as_toml(settings)

    def _given(self) -> Document:
        agent, plan = self._parts.agent, self._parts.plan
        run = {"steps": plan.steps, "seed": plan.seed, "device": str(agent.device)}
        return self._parts.origin | run | asdict(agent.config) | asdict(plan.config)

    def _used(self) -> Document:
        optimizer = self._parts.agent.optimizer
        lanes = {"n_envs": self._parts.source.now.lanes}
        return self._given() | lanes | _rule_settings(optimizer) | self._rate_settings()

    def _rate_settings(self) -> Document:
        optimizer, final = self._parts.agent.optimizer, self._parts.plan.config.final_learning_rate
        if schedule_of(optimizer) is None:
            return {"learning_rate": optimizer.lr, "final_learning_rate": None}
        if (schedule := decay.of_a_run(optimizer)) and schedule.end == final:
            return {"learning_rate": schedule.start, "final_learning_rate": final}
        return {}

    def _own_parts(self) -> dict[str, tuple[str, ...]]:
        """Each part that a recipe has no name for, with the settings that it makes moot."""
        agent, origin, passed = self._parts.agent, self._parts.origin, self._passed
        own: dict[str, tuple[str, ...]] = {}
        if "env" not in origin:
            own["the environment"] = ()
        made_here = self._parts.plan.config.n_envs > 1 and self._parts.env is not passed.env
        if isinstance(self._parts.env, VectorEnv) and not made_here:
            own["the vector of environments"] = ("vectorization",)
        if passed.eval_env is not None:
            own["the environment to evaluate on"] = ()
        whole = agent.spec.network == "model" or not isinstance(agent.model, QNetwork)
        if whole and not origin.get("model"):
            own["the model"] = NETWORK_SETTINGS
        elif agent.spec.network == "features":
            own["the features"] = ()
        if not _rule_settings(agent.optimizer):
            own["the optimizer"] = ("optimizer", "optimizer_eps")
        if not self._rate_settings():
            own["the learning rate's schedule"] = ("learning_rate", "final_learning_rate")
        if agent.loss_fn:
            own["the loss"] = ()
        if passed.exploration:
            own["the rule of exploration"] = _EPSILON
        return own

    def state(self) -> str:
        given = self._given()
        used = {name: value for name, value in self._used().items() if value != given[name]}
        return json.dumps(given | {_USED: used})

    def load(self, state: str) -> None:
        """A setting may be as it was given, or as the run's recipe names it."""
        before, now = json.loads(state), json.loads(json.dumps(self._given()))
        used = before.pop(_USED, {})
        changed = [
            name
            for name, value in before.items()
            if now.get(name, value) not in (value, used.get(name, value))
            and name not in _MAY_CHANGE
            and not (name == "steps" and now[name] > value)
        ]
        if changed:
            changes = "; ".join(f"`{x}` was {before[x]!r}, now {now[x]!r}" for x in changed)
            raise InputError(
                f"The run in '{self._folder}' has other settings: {changes}. A resumed run may "
                "only get more `steps`. For other changes, start a new run with --init-from."
            )


def _rule_settings(optimizer: Optimizer) -> Document:
    """The settings that build this optimizer, or none if no settings do."""
    eps, settings = getattr(optimizer, "eps", 0), describe(optimizer)["settings"]
    for name, kind in building.OPTIMIZERS.items():
        if type(optimizer) is kind and eps > 0 and describe(kind(eps=eps))["settings"] == settings:
            return {"optimizer": name, "optimizer_eps": eps}
    return {}
