"""One network for all the players of a team, each of whom is a row of its input."""

import numpy as np

from rl_toolkit import nn
from rl_toolkit.agents.encoders import Encoded
from rl_toolkit.agents.networks import BuiltInNetwork
from rl_toolkit.agents.recurrent import initial_state, is_recurrent
from rl_toolkit.agents.rows import fold, for_each_row, unfold
from rl_toolkit.agents.unroll import burn_in_model, step_model, unroll_model, with_last_action
from rl_toolkit.autodiff.tensor import Tensor
from rl_toolkit.autodiff.trees import Tree, leaves_of
from rl_toolkit.errors import InputError


class TeamNetwork(nn.Module):
    """Applies `network` to each player, and joins their outputs as the branches of one action.

    An action's value is the mean over its branches, so this is a value decomposition network (VDN):
    Sunehag et al., "Value-decomposition networks for cooperative multi-agent learning", 2018.

    Args:
        network: A model for one player, with as many outputs as any player has actions.
        sizes: The number of actions of each player.
    """

    def __init__(self, network: nn.Module, sizes: tuple[int, ...]) -> None:
        self.network, self.sizes = network, sizes

    def forward(self, x: Encoded, *fractions: Tensor) -> Tensor:
        return self.joined(self.network(fold(x), *self.for_each_player(fractions)))

    def for_each_player(self, tensors: tuple[Tensor, ...]) -> list[Tensor]:
        return [for_each_row(x, len(self.sizes)) for x in tensors]

    def joined(self, outputs: Tensor) -> Tensor:
        """Convert (batch * players, actions, ...) to (batch, the choices of all players, ...)."""
        n, width = len(self.sizes), max(self.sizes)
        if not isinstance(outputs, Tensor) or outputs.shape[1:2] != (width,):
            raise InputError(
                f"A team's model gets one player at a time, and must give {width} Q-values for it, "
                f"not {getattr(outputs, 'shape', type(outputs).__name__)}."
            )
        joined = outputs.reshape(len(outputs) // n, n * width, *outputs.shape[2:])
        is_choice = np.arange(width) < np.array(self.sizes)[:, None]
        return joined if is_choice.all() else joined[:, np.flatnonzero(is_choice)]


class RecurrentTeamNetwork(TeamNetwork):
    """A `TeamNetwork` whose players each have a recurrent state, of shape (batch, players, ...)."""

    def initial_state(self, n: int) -> Tree:
        return unfold(initial_state(self.network, n * len(self.sizes)), n)

    def forward(self, x: Encoded, state: Tree, *fractions: Tensor) -> tuple[Tensor, Tree]:  # type: ignore[override]
        arguments = fold(x), fold(state), *self.for_each_player(fractions)
        outputs, following = step_model(self.network, *arguments)
        return self.joined(outputs), unfold(following, _batch_of(state))

    def own_actions(self, action_index: Tensor) -> Tensor:
        """Convert columns of Q, shape (..., batch, players), to (..., batch * players) actions."""
        own = action_index - np.cumsum((0, *self.sizes[:-1]))
        return own.reshape(*own.shape[:-2], own.shape[-2] * own.shape[-1])


def _batch_of(state: Tree) -> int:
    return len(leaves_of(state)[0])


@with_last_action.register
def _with_last_action(model: RecurrentTeamNetwork, state: Tree, action_index: Tensor) -> Tree:
    own = with_last_action(model.network, fold(state), model.own_actions(action_index))
    return unfold(own, _batch_of(state))


@unroll_model.register
def _unroll(
    model: RecurrentTeamNetwork, x: Encoded, state: Tree, action_index: Tensor, *fractions: Tensor
) -> Tensor:
    arguments = fold(x), fold(state), model.own_actions(action_index)
    return model.joined(unroll_model(model.network, *arguments, *model.for_each_player(fractions)))


@burn_in_model.register
def _burn_in(
    model: RecurrentTeamNetwork,
    x: Encoded,
    state: Tree,
    action_index: Tensor,
    valid: Tensor,
    *fractions: Tensor,
) -> Tree:
    each_valid = for_each_row(valid.flatten(), len(model.sizes)).reshape(len(valid), -1)
    arguments = fold(x), fold(state), model.own_actions(action_index), each_valid
    own = burn_in_model(model.network, *arguments, *model.for_each_player(fractions))
    return unfold(own, _batch_of(state))


def for_team(network: nn.Module, sizes: tuple[int, ...]) -> nn.Module:
    if isinstance(network, TeamNetwork):
        return network
    return (RecurrentTeamNetwork if is_recurrent(network) else TeamNetwork)(network, sizes)


def for_one_player(model: nn.Module) -> nn.Module:
    """Return the network that a team's players share. Any other model is returned as it is."""
    return model.network if isinstance(model, TeamNetwork) else model


def is_built_in(model: nn.Module) -> bool:
    """Return whether the settings describe the network, unlike one of the user's own."""
    return isinstance(for_one_player(model), BuiltInNetwork)
