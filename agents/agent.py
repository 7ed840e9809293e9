"""`DQNAgent`."""

from __future__ import annotations

from typing import Any, Self

import numpy as np

from rl_toolkit import nn, optim
from rl_toolkit.agents import inputs
from rl_toolkit.agents.action_selection import distribution, q_values, select_actions
from rl_toolkit.agents.actor import Actor, SingleActor, layout_of
from rl_toolkit.agents.base import (
    AgentSpec,
    BaseAgent,
    LossFunction,
    indexer_of,
    mark_masked,
    to_user_actions,
)
from rl_toolkit.agents.builder import (
    CustomParts,
    build_agent,
    default_optimizer,
    reconfigure,
    refuse_network_settings,
)
from rl_toolkit.agents.call_cache import CallCache
from rl_toolkit.agents.config import DQNConfig
from rl_toolkit.agents.encoders import Encoder, require_clear_layouts
from rl_toolkit.agents.networks import Features
from rl_toolkit.agents.serialization import save_agent
from rl_toolkit.agents.update import (
    UpdateResult,
    apply_gradients,
    as_update_result,
    loss_without_side_effects,
)
from rl_toolkit.autodiff.gradients import Gradients
from rl_toolkit.autodiff.prepared import as_tensors, call
from rl_toolkit.autodiff.stateful import reseed
from rl_toolkit.autodiff.tensor import Tensor
from rl_toolkit.datasets.dataset import Dataset, episodes_of
from rl_toolkit.devices import find_device
from rl_toolkit.envs.actions import spaces_of
from rl_toolkit.envs.factory import opened_env
from rl_toolkit.envs.inspection import warn_of_ignored_parts
from rl_toolkit.envs.spaces import Spaces
from rl_toolkit.envs.types import EnvLike, Raw
from rl_toolkit.errors import InputError, expect_instance
from rl_toolkit.optim.serialization import init_state
from rl_toolkit.program.ir import Array
from rl_toolkit.replay.batch import Batch
from rl_toolkit.settings import parse_number
from rl_toolkit.storage.atomic import PathLike


class DQNAgent(BaseAgent):
    """A `model`, an `optimizer` and a `device`. A target network is a clone.

    Built directly, it takes float arrays and gives action numbers; `for_env` adds the spaces. The
    model maps (batch, ...) to (batch, actions), or to its head's shape. `config` is a `DQNConfig`,
    which also gives the default optimizer. `seed` starts its random draws. `loss_fn(agent, batch,
    target)` replaces `td_loss`.
    """

    _unlisted = frozenset({"_local"})
    _local: CallCache

    def __init__(
        self,
        model: nn.Module,
        optimizer: optim.Optimizer | None = None,
        device: str | None = None,
        config: DQNConfig | None = None,
        *,
        seed: int | None = None,
        loss_fn: LossFunction | None = None,
    ) -> None:
        config = DQNConfig() if config is None else config
        expect_instance("config", config, DQNConfig)
        optimizer = default_optimizer(config) if optimizer is None else optimizer
        expect_instance("model", model, nn.Module)
        expect_instance("optimizer", optimizer, optim.Optimizer)
        refuse_network_settings(model, config)
        place = model.device if device is None else find_device(device)
        super().__init__(model, optimizer, config, loss_fn)
        self.to(place)
        init_state(optimizer, model)
        if seed is not None:
            reseed(self, seed)

    @classmethod
    def for_env(
        cls,
        env: EnvLike | Dataset,
        config: DQNConfig | None = None,
        *,
        model: nn.Module | None = None,
        features: Features | None = None,
        optimizer: optim.Optimizer | None = None,
        device: str | None = None,
        seed: int | None = None,
        loss_fn: LossFunction | None = None,
    ) -> Self:
        """An agent for the spaces of `env`: an environment, an id, a factory, a game or a dataset.

        `model` is the whole network. `features` is given the encoded input's shape, or a dict of
        them, and returns the module that goes under the built-in head. `seed` also fixes the first
        weights. `config`, `optimizer`, `device` and `loss_fn` are the constructor's.
        """
        if isinstance(env, Dataset):
            spaces, table_schema = episodes_of(env).spaces, episodes_of(env).table_schema
        else:
            with opened_env(env) as made:
                spaces, table_schema = spaces_of(made), None
                warn_of_ignored_parts(made)
        if model is not None and features is not None:
            raise InputError("Give `model`, which is the whole network, or `features`, not both.")
        config = DQNConfig() if config is None else config
        expect_instance("config", config, DQNConfig)
        require_clear_layouts(spaces.observations, config)
        own = CustomParts(model=model, features=features, optimizer=optimizer, loss_fn=loss_fn)
        spec = AgentSpec(spaces, network=own.network, table_schema=table_schema)
        return build_agent(cls, spec, config, own, device=device, seed=seed)

    def act(self, obs: Raw, epsilon: float = 0.0, mask: Raw = None) -> Raw:
        """The best legal action for one `obs`, or an array of them for a batch.

        With probability `epsilon`, it is a random legal action instead. `mask` has a truth for each
        action, and is needed if the agent learned with masks that are not in the observation.
        """
        actor = self._local.actor
        plain = actor and type(obs) is np.ndarray and obs.shape == actor.unchecked_shape
        if actor and plain and mask is None and 0 <= epsilon <= 1:
            return actor.act((obs,), epsilon)

        epsilon = parse_number("epsilon", epsilon, float, 0, 1)
        parts, alone = inputs.observations(self.spec, obs)
        legal = inputs.mask(self, obs, mask, len(parts[0]), alone)
        if alone:
            if actor is None or actor.layout != layout_of(parts, legal):
                actor = self._local.actor = SingleActor(self, parts, legal)
            return actor.act(parts if legal is None else [*parts, legal], epsilon)
        chance = np.array(epsilon) if epsilon else None
        index = call(select_actions, self, parts, legal, None, chance).action_index
        return to_user_actions(self, index.numpy())

    def actor(self, n: int | None = None) -> Actor:
        """What acts for it through an episode, or through one in each of `n` lanes.

        The actor carries any memory, so that the agent itself has no episode in progress.
        """
        return Actor(self, n)

    def q_values(self, obs: Raw) -> Array:
        """The expected return of every action, legal or not: (actions,), or (batch, actions).

        `obs` is one observation or a batch. With `branching`, these are the components' values end
        to end; an action's is their mean.
        """
        parts, single = inputs.observations(self.spec, obs)
        q: Array = call(q_values, self, parts).numpy()
        return q[0] if single else q

    def action_index(self, action: Raw) -> Raw:
        """The columns of Q for a batch's `action`: (batch,), or with `branching` one per component.

        A tensor gives a tensor, and anything else an array.
        """
        given = inputs.action(self.spec, action)
        if not given.ndim:
            raise InputError("`action` must be a batch of actions, along its first axis.")
        index = indexer_of(self).to_index(given)
        return index if given is action else index.numpy()

    def distribution(self, obs: Raw) -> tuple[Array, Array]:
        """Returns and their probabilities in `obs`, each (actions, n), or (batch, actions, n)."""
        if self.config.head == "scalar":
            raise InputError(
                "A scalar head learns only the mean. Use a categorical, quantile or implicit "
                "`head`."
            )
        parts, single = inputs.observations(self.spec, obs)
        returns, probabilities = (x.numpy() for x in call(distribution, self, parts))
        return (returns[0], probabilities[0]) if single else (returns, probabilities)

    def update(self, batch: Batch, target: DQNAgent) -> UpdateResult:
        """One compiled step of learning from `batch`, towards `target`. Gives an `UpdateResult`."""
        return as_update_result(self._local.update(self, batch, _peer(target)))

    def loss(self, batch: Batch, target: DQNAgent) -> Tensor:
        """The scalar that `update` minimises for `batch` and `target`, on the tape.

        The agent takes in the batch's statistics, and its noise moves on, only once you
        differentiate this loss.
        """
        tensors = as_tensors(inputs.batch(self, batch), self.device)
        return loss_without_side_effects(self, tensors, _peer(target))

    def apply(self, grads: Gradients) -> None:
        """Clip `grads` and step the optimizer, as `update` does."""
        apply_gradients(self, grads)

    def sync(self, source: DQNAgent, tau: float = 1.0) -> None:
        """Move a share `tau` of the way to `source`, but for the optimizer and random state."""
        tau = parse_number("tau", tau, float, 0, 1)
        self._local.sync(self, _peer(source), tau)
        if source.spec.masked:
            mark_masked(self)

    def clone(self, seed: int | None = None) -> Self:
        """A copy with its own model, optimizer and random state, which `seed` starts anew."""
        twin = super().clone()
        if seed is not None:
            reseed(twin, seed)
        return twin

    def save(self, path: PathLike) -> None:
        """Write the agent, optimizer included, to the safetensors file `path`, for `rl.load`."""
        save_agent(self, path)

    def __setattr__(self, name: str, value: object) -> None:
        if name == "config" and hasattr(self, "spec"):  # Once it is built.
            reconfigure(self, value)
        if name == "spec":
            self._local = CallCache()  # What `act` had prepared was for the old one.
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_local"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "spec" not in state:  # The first release had neither a spec nor a return normaliser.
            config, space = DQNConfig(**vars(state["config"])), state["_observation_space"]
            super().__init__(state["model"], state["optimizer"], config, state["loss_fn"])
            self.encoder, self.stream = Encoder(space, config), state["stream"]
            self.encoder.statistics = state["encoder"].statistics
            spaces = space and Spaces(space, state["_action_space"])
            self.spec = AgentSpec(spaces, state["_masked"], state["_network"], state["_origin"])
        else:
            vars(self).update(state, _local=CallCache())

    def __repr__(self) -> str:
        return f"DQNAgent({self.model!r}, {self.optimizer!r}, device='{self.device}')"


def _peer(other: object) -> DQNAgent:
    if not isinstance(other, DQNAgent):
        raise InputError(
            f"Expected another agent, such as `agent.clone()`, not {type(other).__name__}."
        )
    return other
