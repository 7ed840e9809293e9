"""From observations and masks to values and actions, as tensor code.

Each function takes a batch of observations in parts, as `Space.split` gives them.
"""

from collections.abc import Sequence

from rl_toolkit.agents.actions import shuffled_by_chance
from rl_toolkit.agents.branches import branches_of
from rl_toolkit.agents.heads import Prediction, head_of
from rl_toolkit.agents.parts import AgentParts, actions_for
from rl_toolkit.autodiff.indexing import ensure
from rl_toolkit.autodiff.tensor import Tensor
from rl_toolkit.errors import DivergenceError
from rl_toolkit.nn.modes import Mode, inference

_NOT_FINITE = "A Q-value is not finite: the observation has NaN or inf, or the weights diverged."


def predict(agent: AgentParts, parts: Sequence[Tensor], mode: Mode = Mode.EVAL) -> Prediction:
    space = agent.spec.observations
    with inference(mode):
        x = agent.encoder(space.join(parts) if space else parts[0])
        return head_of(agent.config).predict(agent.model, x)


def q_values(agent: AgentParts, parts: Sequence[Tensor], mode: Mode = Mode.EVAL) -> Tensor:
    return agent.units.to_environment(predict(agent, parts, mode).q)


def distribution(agent: AgentParts, parts: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    values, probabilities = head_of(agent.config).distribution(predict(agent, parts).outputs)
    return agent.units.to_environment(values), probabilities


def choose(
    agent: AgentParts,
    parts: Sequence[Tensor],
    mask: Tensor | None,
    epsilon: Tensor | None = None,
    mode: Mode = Mode.EVAL,
) -> Tensor:
    """The number of the best legal action, or with probability `epsilon` of a random one."""
    q = q_values(agent, parts, mode)
    ensure(q.isfinite(), DivergenceError, _NOT_FINITE)
    if epsilon is not None:
        q = shuffled_by_chance(q, epsilon, agent.stream)
    return branches_of(actions_for(agent)).best(q, mask)
