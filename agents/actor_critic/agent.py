"""`ActorCriticAgent`, the agent for continuous and mixed actions."""

from rl_toolkit.agents import inputs
from rl_toolkit.agents.action_selection import select_actions
from rl_toolkit.agents.actor_critic import losses  # noqa: F401  # It registers the loss.
from rl_toolkit.agents.actor_critic.policy import action_values
from rl_toolkit.agents.agent import Agent
from rl_toolkit.agents.base import BaseActorCritic, codec_of
from rl_toolkit.agents.builder import check_model, check_settings, refuse_network_settings
from rl_toolkit.agents.config import DQNConfig
from rl_toolkit.agents.recurrent import is_recurrent
from rl_toolkit.autodiff.prepared import as_tensors, call
from rl_toolkit.autodiff.trees import leaves_of, map_leaves
from rl_toolkit.envs.spaces import Spaces
from rl_toolkit.envs.types import Raw
from rl_toolkit.errors import InputError
from rl_toolkit.nn.module import Parameter
from rl_toolkit.program.ir import Array
from rl_toolkit.settings import conflict

# The values of settings that only a DQN can use, with the reason.
_REFUSED: list[tuple[str, tuple[object, ...], str]] = [
    ("recurrent", ("gru", "lstm"), "a recurrent actor-critic is not supported. Stack observations"),
    ("noisy", (True,), "an actor-critic explores with noise on its actions, not on its weights"),
    ("munchausen", (True,), "Munchausen targets need a Q-value for every action"),
    ("head", ("implicit",), "a critic's head is scalar, categorical or quantile"),
]


class ActorCriticAgent(Agent, BaseActorCritic):
    """An agent for continuous and mixed actions (TD3 or SAC), with the contract of `DQNAgent`.

    It bundles a model, an optimizer and a device, and its target network is a clone. An agent that
    is built directly takes float arrays, and its actions run from -1 to 1; use `for_env` for one
    that knows an environment's spaces.

    Args:
        model: A module with a `policy`, from (batch, ...) to (batch, components) before a tanh, and
            a list of `critics`, each from that input and an action to (batch,).
        optimizer: The optimizer of the whole model, by default the one that `config` describes.
        device: The device to move everything to, by default the model's.
        config: The settings of the loss and the update, as a `DQNConfig`.
        seed: The seed of the agent's random numbers.
        loss_fn: A function `(agent, batch, target)` that replaces `td_loss`.
    """

    def q_values(self, obs: Raw, action: Raw) -> Array:
        """Return the critics' mean Q-value of `action` in `obs`: shape (), or (batch,) for a batch.

        The action is in the environment's own structure and units.
        """
        parts, single = inputs.observations(self.spec, obs)
        given = inputs.action(self.spec, action)
        batched = map_leaves(lambda x: (x[None] if single else x).numpy(), given)
        if any(x.shape[:1] != parts[0].shape[:1] for x in leaves_of(batched)):
            raise InputError(
                f"`action` must hold one action for each of {len(parts[0])} observations."
            )
        q: Array = call(action_values, self, parts, batched).numpy()
        return q[0] if single else q


@check_settings.register
def _check_settings(agent: BaseActorCritic, config: DQNConfig) -> None:
    model = agent.model
    for name, values, reason in _REFUSED:
        if getattr(config, name) in values:
            raise conflict(f"{reason}.", **{name: getattr(config, name)})
    critics = getattr(model, "critics", None)
    is_list = isinstance(critics, list | tuple) and len(critics)
    if not (is_list and callable(getattr(model, "policy", None))) or is_recurrent(model):
        raise InputError(
            "An actor-critic's model must be a feedforward module with a `policy` module and a "
            "list of `critics`. See docs/continuous.md, or pass your layers as `features=`."
        )
    if config.max_entropy and not isinstance(getattr(model, "log_temperature", None), Parameter):
        raise InputError(
            "With `max_entropy`, the model also needs `self.log_temperature = nn.Parameter(0.0)`."
        )
    refuse_network_settings(model, config)


@check_model.register
def _check_model(agent: BaseActorCritic, spaces: Spaces) -> None:
    obs = as_tensors(spaces.observations.zeros(2), agent.device)
    try:
        action = codec_of(agent).decode(select_actions(agent, obs, None, None).action)
        action_values(agent, obs, action)
    except (ValueError, TypeError) as error:
        raise InputError(
            f"The model cannot take {spaces}, with observations encoded as "
            f"{agent.encoder.shapes}: {error}"
        ) from error
