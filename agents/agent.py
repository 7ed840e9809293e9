"""`DQNAgent`."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Self

import numpy as np

from rl_toolkit import nn, optim
from rl_toolkit.agents import acting, inputs, learning
from rl_toolkit.agents.config import NETWORK_SETTINGS, DQNConfig
from rl_toolkit.agents.encoding import Encoder
from rl_toolkit.agents.networks import QNetwork
from rl_toolkit.autodiff.gradients import Gradients
from rl_toolkit.autodiff.stateful import Stateful
from rl_toolkit.autodiff.tensor import Tensor, tensor
from rl_toolkit.autodiff.variable import RandomStream, Variable, seeds
from rl_toolkit.devices import Device, find_device
from rl_toolkit.envs.actions import actions_of
from rl_toolkit.envs.making import open_env, spaces_of
from rl_toolkit.envs.spaces import Space
from rl_toolkit.errors import InputError, expect_instance
from rl_toolkit.program.ir import Array
from rl_toolkit.replay.batch import Batch
from rl_toolkit.settings import as_seed, number
from rl_toolkit.storage.atomic import PathLike

LossFunction = Callable[["DQNAgent", Batch, "DQNAgent"], Any]
_OPTIMIZERS: dict[str, Any] = {
    "adam": optim.Adam,
    "adamw": optim.AdamW,
    "radam": optim.RAdam,
    "rmsprop": optim.RMSprop,
}


class DQNAgent(Stateful):
    """A model, an optimizer and a device. A target network is a clone.

    Built directly, it takes float arrays and gives action numbers. `for_env` adds the spaces.
    """

    _unlisted = frozenset({"_local", "_origin", "_masked", "_network"})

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
        if optimizer is None and isinstance(config, DQNConfig):
            optimizer = _OPTIMIZERS[config.optimizer](
                lr=config.learning_rate, eps=config.optimizer_eps
            )
        expect_instance("config", config, DQNConfig)
        expect_instance("model", model, nn.Module)
        expect_instance("optimizer", optimizer, optim.Optimizer)
        assert optimizer
        _refuse_network_settings(model, config)
        place = model.device if device is None else find_device(device)
        self.model, self.optimizer, self.config, self.loss_fn = model, optimizer, config, loss_fn
        self.encoder = Encoder(None, config)
        self.stream = RandomStream()
        self._observation_space: Space | None = None
        self._action_space: Space | None = None
        self._masked = False  # Whether it was trained with masks.
        self._network = "model"  # What `load` needs: "built-in", "features" or "model".
        self._origin: dict[str, Any] = {}  # The recipe's names for its environment and model.
        self._local = threading.local()
        self.to(place)
        optimizer._make_room(model)
        if seed is not None:
            self._reseed(seed)

    @classmethod
    def for_env(
        cls,
        env: Any,
        config: DQNConfig | None = None,
        *,
        model: nn.Module | None = None,
        features: Callable[[Any], nn.Module] | None = None,
        optimizer: optim.Optimizer | None = None,
        device: str | None = None,
        seed: int | None = None,
        loss_fn: LossFunction | None = None,
    ) -> Self:
        """An agent for the spaces of an environment, an id or a factory.

        `model` is the whole network. `features` is given the encoded input's shape, or a dict of
        them, and returns the module that goes under the built-in head.
        """
        opened = open_env(env)
        observations, actions = spaces_of(opened)
        if opened is not env:
            opened.close()
        spaces = actions, observations
        config = DQNConfig() if config is None else config
        if model is not None and features is not None:
            raise InputError("Give `model`, which is the whole network, or `features`, not both.")
        with seeded(seed):
            network = model
            if network is None:
                network = QNetwork(
                    Encoder(spaces[1], config).shapes, actions_of(spaces[0]).n, config, features
                )
            agent = cls(network, optimizer, device, config, seed=seed, loss_fn=loss_fn)
        agent._network = "model" if model is not None else "features" if features else "built-in"
        agent._adopt(spaces[1], spaces[0])
        return agent

    def _adopt(self, observations: Space, actions: Space) -> None:
        """Take on an environment's spaces, once the model is seen to fit them."""
        trial = object.__new__(type(self))
        vars(trial).update(vars(self), _observation_space=observations, _action_space=actions)
        trial.encoder = Encoder(observations, self.config).to(self.device)
        if self._network != "built-in":
            try:
                shape = acting.q_values(
                    trial, [tensor(x, device=self.device) for x in observations.zeros(2)]
                ).shape
            except (ValueError, TypeError) as error:
                raise InputError(
                    f"The model cannot take {observations}, encoded as {trial.encoder.shapes}: "
                    f"{error}"
                ) from error
            if shape != (2, n := actions_of(actions).n):
                raise InputError(
                    f"The model gives {shape[1]} Q-values per observation, but {actions} has {n} "
                    "actions."
                )
        self._observation_space, self._action_space, self.encoder = (
            observations,
            actions,
            trial.encoder,
        )
        self._local = threading.local()

    def _require(self, observations: Space, actions: Space) -> None:
        mine = self._observation_space, self._action_space
        if mine[0] is None or mine[1] is None:
            self._adopt(observations, actions)
        elif not (mine[0].accepts(observations) and mine[1].accepts(actions)):
            raise InputError(
                f"The agent was made for observations {mine[0]} and actions {mine[1]}, but this "
                f"environment has observations {observations} and actions {actions}."
            )

    @property
    def device(self) -> Device:
        return self.stream.device

    def act(self, obs: Any, epsilon: float = 0.0, mask: Any = None) -> Any:
        """The best legal action for one observation, or an array of them for a batch.

        With probability `epsilon`, it is a random legal action instead.
        """
        single: acting.SingleActor | None = vars(self._local).get("actor")
        if single is None:
            single = self._local.actor = acting.SingleActor(self)
        usual = type(obs) is np.ndarray and obs.shape == single.shape and 0 <= epsilon <= 1
        if usual and mask is None and not self._masked:
            return single.act(self, (obs,), None, epsilon)

        epsilon = number("epsilon", epsilon, float, 0, 1)
        parts, alone = inputs.observations(self, obs)
        legal = inputs.mask(self, obs, mask, len(parts[0]), alone)
        if alone:
            single.expect(self, parts[0], legal)
            return single.act(self, [x[0] for x in parts], legal, epsilon)
        chance = np.array(epsilon) if epsilon else None
        numbers = acting.call(self, acting.choose, parts, legal, chance).numpy()
        return actions_of(self._action_space).table[numbers] if self._action_space else numbers

    def q_values(self, obs: Any) -> Array:
        """The expected return of every action, legal or not, for one observation or a batch."""
        parts, single = inputs.observations(self, obs)
        q: Array = acting.call(self, acting.q_values, parts).numpy()
        return q[0] if single else q

    def distribution(self, obs: Any) -> tuple[Array, Array]:
        """Returns and their probabilities, each (actions, n), with a batch axis for a batch."""
        if self.config.head == "scalar":
            raise InputError(
                "A scalar head learns only the mean. Use a categorical, quantile or implicit "
                "`head`."
            )
        parts, single = inputs.observations(self, obs)
        returns, probabilities = (x.numpy() for x in acting.call(self, acting.distribution, parts))
        return (returns[0], probabilities[0]) if single else (returns, probabilities)

    def update(self, batch: Batch, target: DQNAgent) -> learning.UpdateResult:
        """One compiled step of learning."""
        return learning.as_result(
            acting.call(self, _update, inputs.batch(self, batch), self._peer(target))
        )

    def loss(self, batch: Batch, target: DQNAgent) -> Tensor:
        """The loss that `update` minimises, on the tape."""
        tensors = acting.as_tensors(inputs.batch(self, batch), self.device)
        return learning.objective(self, tensors, self._peer(target)).value

    def apply(self, grads: Gradients) -> None:
        """Clip the gradients and step the optimizer, as `update` does."""
        learning.descend(self, grads)

    def sync(self, source: DQNAgent, tau: float = 1.0) -> None:
        """Become `tau * source + (1 - tau) * self`, but for the optimizer and random state."""
        tau = number("tau", tau, float, 0, 1)
        acting.call(self, blend, self._peer(source), None if tau == 1 else tau)
        self._masked |= source._masked

    def _peer(self, other: Any) -> DQNAgent:
        if not isinstance(other, DQNAgent):
            raise InputError(
                f"Expected another agent, such as `agent.clone()`, not {type(other).__name__}."
            )
        return other

    def clone(self, seed: int | None = None) -> Self:
        """A copy with its own model, optimizer and random state, which `seed` starts anew."""
        twin = super().clone()
        if seed is not None:
            twin._reseed(seed)
        return twin

    def _reseed(self, seed: int) -> None:
        generator = np.random.default_rng([as_seed(seed), 1])
        for variable in self._variables().values():
            if isinstance(variable, RandomStream):
                variable._restart(generator)

    def save(self, path: PathLike) -> None:
        """Write the agent, optimizer included, to one safetensors file. `rl.load` reads it."""
        from rl_toolkit.agents.files import save

        save(self, path)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_local"}

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        vars(self).update(state, _local=threading.local())

    def __repr__(self) -> str:
        return f"DQNAgent({self.model!r}, {self.optimizer!r}, device='{self.device}')"


def _update(agent: DQNAgent, batch: Batch, target: DQNAgent) -> tuple[Tensor, ...]:
    loss, norm, _ = learning.update(agent, batch, target)
    return learning.summary(loss, norm)


def _weights(agent: DQNAgent) -> dict[str, Variable]:
    found = agent._variables().items()
    return {
        path: x
        for path, x in found
        if not path.startswith("optimizer.") and not isinstance(x, RandomStream)
    }


def blend(target: DQNAgent, source: DQNAgent, tau: Any) -> None:
    """A `tau` of None is an exact copy."""
    mine, theirs = _weights(target), _weights(source)
    if different := {(path, x._type) for path, x in mine.items()} ^ {
        (path, x._type) for path, x in theirs.items()
    }:
        paths = ", ".join(sorted({path for path, _ in different}))
        raise InputError(
            f"`sync` needs two agents with the same network, but they differ in {paths}."
        )
    for path, x in mine.items():
        exact = tau is None or x.dtype.kind != "f"
        x.assign(theirs[path] if exact else tau * theirs[path] + (1 - tau) * x)


def _refuse_network_settings(model: nn.Module, config: DQNConfig) -> None:
    given = [name for name in NETWORK_SETTINGS if getattr(config, name) != getattr(DQNConfig, name)]
    if any(isinstance(part, nn.NoisyLinear) for _, part in model._walk()):
        given = [name for name in given if name != "noisy"]
    if given and not isinstance(model, QNetwork):
        raise InputError(
            f"`{'`, `'.join(given)}` cannot apply to your own model, which is the whole network. "
            "Leave that out, or pass `features=` to put your layers under the built-in head."
        )


@contextmanager
def seeded(seed: int | None) -> Iterator[None]:
    """Seed the layers built inside, and leave `manual_seed`'s sequence as it was."""
    before = seeds.generator
    seeds.generator = before if seed is None else np.random.default_rng(as_seed(seed))
    try:
        yield
    finally:
        seeds.generator = before
