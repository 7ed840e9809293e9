"""Saliency maps (Simonyan, Vedaldi and Zisserman, 2014): the gradient of a choice by each pixel."""

from typing import NamedTuple

import numpy as np

from rl_toolkit.agents.actor_critic.policy import Policy, features_of
from rl_toolkit.agents.base import BaseActorCritic, BaseAgent, indexer_of
from rl_toolkit.agents.encoders import as_image
from rl_toolkit.agents.heads import head_of
from rl_toolkit.agents.recurrent import unpack_state
from rl_toolkit.agents.unroll import step_model
from rl_toolkit.autodiff.derivatives import grad
from rl_toolkit.autodiff.prepared import as_tensors
from rl_toolkit.autodiff.tensor import Tensor, tensor
from rl_toolkit.envs.types import Raw
from rl_toolkit.nn.module import differentiable_inference
from rl_toolkit.program.ir import FLOAT32, Array
from rl_toolkit.workflows.explanation.inputs import name_of_leaf
from rl_toolkit.workflows.explanation.rules import action_text
from rl_toolkit.workflows.explanation.states import States, greedy_actions

_SHOWN, _MAX_COMPONENTS = 4, 8


class Saliency(NamedTuple):
    """Some of the images that an agent saw, and the pixels that its choices depended on.

    Attributes:
        images: The images, shape (n, channels, height, width).
        maps: The size of the gradient at each pixel, from 0 to 1, shape (n, height, width).
        actions: The action that the agent chose for each image, as text.
    """

    images: Array
    maps: Array
    actions: list[str]


def saliency_of(agent: BaseAgent, states: States) -> dict[str, Saliency]:
    """Return maps for each image in the observation, at states spread over the sample."""
    assert agent.spec.observations
    rows = np.unique((np.arange(_SHOWN) + 0.5) * len(states) // _SHOWN).astype(int)
    states, found = states[rows], {}
    leaves = zip(agent.spec.observations.leaves(), agent.encoder.plan, strict=True)
    for leaf, ((path, space), encoding) in enumerate(leaves):
        if encoding.name is not None and encoding.layout:
            chosen = greedy_actions(agent, states)
            pair = states.parts[leaf], _slopes(agent, states, chosen, leaf)
            images, slopes = (as_image(tensor(x), space, encoding.layout).numpy() for x in pair)
            maps = slopes.sum(1)
            maps /= maps.max((1, 2), keepdims=True).clip(min=1e-30)
            actions = [action_text(agent, x) for x in chosen]
            found[name_of_leaf(path)] = Saliency(images, maps, actions)
    return found


def _slopes(agent: BaseAgent, states: States, chosen: Array, leaf: int) -> Array:
    """Return the absolute gradient by one leaf, summed over the outputs that make the choice."""
    parts, mask, rnn_state, index = as_tensors(
        (states.parts, states.mask, states.rnn_state, chosen), agent.device
    )

    assert agent.spec.observations
    parts[leaf] = image = tensor(
        states.parts[leaf], FLOAT32, device=agent.device, requires_grad=True
    )
    with differentiable_inference():
        encoded = agent.encoder(agent.spec.observations.join(parts))
        if isinstance(agent, BaseActorCritic):
            policy = Policy(agent, features_of(agent.model, encoded))
            outputs = policy.outputs_for(policy.best_choice(mask))[:, : policy.actions.size]
        else:
            outputs = _lead(agent, encoded, rnn_state, index)
        totals = [outputs[:, i].sum() for i in range(min(outputs.shape[1], _MAX_COMPONENTS))]
    return np.asarray(sum(abs(grad(total, image).numpy()) for total in totals))


def _lead(agent: BaseAgent, encoded: Raw, rnn_state: Tensor | None, index: Tensor) -> Tensor:
    """Return the chosen action's Q-value minus the mean of all, shape (batch, 1)."""

    def recurrent_step(x: Raw, *fractions: Tensor) -> Tensor:
        assert rnn_state is not None
        return step_model(agent.model, x, unpack_state(agent.model, rnn_state), *fractions)[0]

    q = (
        head_of(agent.config)
        .predict(agent.model if rnn_state is None else recurrent_step, encoded)
        .q
    )
    return ((indexer_of(agent).weights(index, q) - 1 / q.shape[1]) * q).sum(1, keepdims=True)
