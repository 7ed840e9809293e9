"""An agent's greedy policy as one pure program, which is what every export renders."""

from typing import NamedTuple

import numpy as np

from rl_toolkit.agents.action_selection import Q_VALUES, select_actions
from rl_toolkit.agents.agent import Agent
from rl_toolkit.agents.base import BaseActorCritic, codec_of
from rl_toolkit.agents.recurrent import zero_rnn_state
from rl_toolkit.autodiff.context import scope
from rl_toolkit.autodiff.functions import flatten
from rl_toolkit.autodiff.tensor import Tensor
from rl_toolkit.autodiff.tracing import Trace
from rl_toolkit.envs.codecs.base import ActionCodec
from rl_toolkit.envs.codecs.continuous import discrete_part
from rl_toolkit.envs.codecs.discrete import JointIndexer
from rl_toolkit.envs.spaces import MASK_KEY, Spaces
from rl_toolkit.errors import InputError
from rl_toolkit.program.ir import BOOL, FLOAT32, FLOAT64, INT64, Program, Type
from rl_toolkit.program.loops import unroll_loops

Q_OUTPUT, STATE_OUTPUT = "q_values", "next_state"


class PolicyProgram(NamedTuple):
    """A traced policy. Its inputs are `names`, then `cells`.

    Attributes:
        names: The names of the observation's leaves, followed by any `mask` and `state`.
        cells: The agent's weights and statistics that the program reads.
        mask: The name of the input that holds the action mask, or None.
        outputs: The names of any Q-values, of the action's leaves, and of any next state.
    """

    program: Program
    names: list[str]
    cells: list[Tensor]
    mask: str | None
    outputs: list[str]


def spaces_to_export(agent: Agent) -> Spaces:
    if not isinstance(agent, Agent) or agent.spec.spaces is None:
        raise InputError("Exporting needs an agent that knows its spaces, as `for_env` makes.")
    return agent.spec.spaces


def _mask_per_action(mask: Tensor, codec: ActionCodec) -> Tensor:
    """Convert a mask with one entry per combination, or per choice of each component."""
    mask, actions = flatten(mask), discrete_part(codec)
    if mask.shape[1] == codec.n:
        return mask
    if not isinstance(actions, JointIndexer) or mask.shape[1] != sum(actions.sizes):
        raise InputError(f"A mask of {mask.shape[1]} entries does not fit {codec.space}.")
    uses = np.zeros((mask.shape[1], actions.n), np.float32)
    np.put_along_axis(uses, actions.components.T, 1, axis=0)
    return mask.astype(BOOL).astype(FLOAT32) @ uses > len(actions.sizes) - 0.5


def policy_program(agent: Agent, size: int, float_boxes: bool = False) -> PolicyProgram:
    """Trace the policy for a batch of `size`.

    With `float_boxes`, a Box input is float32 unless its statistics show that it needs float64.
    """
    space, action_space = spaces_to_export(agent)
    trace, actions, inputs = Trace(), codec_of(agent), {}
    blank = zero_rnn_state(agent.model, size)
    names = [".".join(map(str, ("action", *path))) for path, _ in action_space.leaves()]
    names = names if isinstance(agent, BaseActorCritic) else [Q_OUTPUT, *names]
    names += [] if blank is None else [STATE_OUTPUT]
    if len(set(names)) < len(names):
        raise InputError(f"Two parts of {action_space} would be exported under one name.")
    taken = (*names, "mask") if blank is None else (*names, "mask", "state")
    precise = [bool(x and x.needs_float64()) for x in agent.encoder.statistics]
    with scope(trace=trace):
        for (path, leaf), needs_float64 in zip(space.leaves(), precise, strict=True):
            name = ".".join(map(str, path if space.kind == "dict" else ("obs", *path)))
            while not name or name in taken or name in inputs:
                name = f"obs.{name}"
            as_float = float_boxes and leaf.kind == "box" and name != MASK_KEY
            wide = leaf.storage == FLOAT64 and needs_float64
            type_ = Type((size, *leaf.shape), FLOAT32 if as_float and not wide else leaf.storage)
            inputs[name] = trace.argument(type_, agent.device)
        parts, rnn_state = list(inputs.values()), None
        if MASK_KEY not in inputs and (agent.spec.masked or space.mask_space):
            inputs["mask"] = trace.argument(Type((size, actions.n), BOOL), agent.device)
        mask_name = next((x for x in (MASK_KEY, "mask") if x in inputs), None)
        mask = _mask_per_action(inputs[mask_name], actions) if mask_name else None
        if blank is not None:
            rnn_state = inputs["state"] = trace.argument(
                Type(blank.shape, blank.dtype), agent.device
            )

        encoded, next_state, extras = select_actions(agent, parts, mask, rnn_state)
        outputs = [extras[Q_VALUES]] if Q_OUTPUT in names else []
        for x in action_space.split(actions.decode(encoded)):
            outputs.append(x if x.dtype.kind == "f" else x.astype(INT64))
        outputs += [] if next_state is None else [next_state]
        task, cells = trace.finish(outputs)
    if task.n_writes:
        raise InputError(
            "This model changes its state even in eval mode, so it cannot be exported."
        )
    return PolicyProgram(unroll_loops(task.program), list(inputs), cells, mask_name, names)
