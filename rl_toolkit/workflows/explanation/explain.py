"""`explain`, which says what an agent's choices rest on."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from rl_toolkit.agents.agent import Agent
from rl_toolkit.agents.base import codec_of
from rl_toolkit.datasets.conversion import convert_to_spaces
from rl_toolkit.datasets.dataset import Dataset, episodes_of
from rl_toolkit.envs.actions import spaces_of
from rl_toolkit.envs.codecs.continuous import ContinuousCodec
from rl_toolkit.envs.factory import opened_env
from rl_toolkit.envs.inspection import time_limit
from rl_toolkit.envs.types import AnyEnv, EnvLike
from rl_toolkit.errors import expect_instance, import_optional
from rl_toolkit.evaluation.evaluate import (
    SELECTION_SEEDS,
    USER_SEEDS,
    Evaluation,
    derive_seeds,
    play,
)
from rl_toolkit.evaluation.policies import PolicyLike, branching_of, with_spaces
from rl_toolkit.evaluation.record import EpisodeRecorder, require_fixed_columns
from rl_toolkit.evaluation.rollout import Rollouts
from rl_toolkit.settings import as_seed, parse_number
from rl_toolkit.workflows.explanation import figures
from rl_toolkit.workflows.explanation.importance import importance_of
from rl_toolkit.workflows.explanation.inputs import Input, inputs_of
from rl_toolkit.workflows.explanation.result import Explanation
from rl_toolkit.workflows.explanation.rules import Node, Rules, choose
from rl_toolkit.workflows.explanation.saliency import saliency_of
from rl_toolkit.workflows.explanation.states import States, greedy_actions, room_for
from rl_toolkit.workflows.explanation.tree import fit_tree

MAX_LEAVES, STEPS = 8, 5000
_EPSILON = 0.05  # Some random actions show the states that lie beside the agent's usual path.
_ROUNDS, _MAX_EPISODES, _TREE_INPUTS = 3, 1000, 16
_TOLERANCE = 0.2  # Two continuous components agree within a tenth of their range, from -1 to 1.


def explain(
    agent: Agent,
    env: EnvLike | Dataset,
    *,
    names: Sequence[str] | None = None,
    max_leaves: int = MAX_LEAVES,
    steps: int = STEPS,
    seed: int = 0,
) -> Explanation:
    """Find what an agent's choices rest on, and return an `Explanation`.

    Args:
        agent: The agent to explain, which is not changed.
        env: An environment, an id or a factory to play in, or a `Dataset` to take states from.
        names: A name for each input, in place of a column, a key, or a position such as obs[2].
        max_leaves: The most leaves that the decision tree may have.
        steps: The number of states to look at. About six times as many steps are played.
        seed: The seed of the episodes.
    """
    expect_instance("agent", agent, Agent)
    require_fixed_columns(agent, None, "An explanation")
    import_optional("sklearn", "report", "An explanation")
    max_leaves = parse_number("max_leaves", max_leaves, int, 1, 256)
    steps, seed = parse_number("steps", steps, int, 1, 10**6), as_seed(seed)
    if isinstance(env, Dataset):
        episodes = episodes_of(env)
        agent = agent if agent.spec.spaces else with_spaces(agent, episodes.spaces)
        assert agent.spec.spaces
        episodes = convert_to_spaces(episodes, agent.spec.spaces, agent.spec.table_schema)
        states = States.of(agent, episodes, room_for(agent, steps))
        return explain_states(agent, states, inputs_of(agent, names), max_leaves)
    with opened_env(env) as made:
        agent = with_spaces(agent, spaces_of(made))
        inputs, player = inputs_of(agent, names), _Player(agent, made, steps, seed)
        states, _ = player.visit(agent, SELECTION_SEEDS, _EPSILON)
        found, top = _without_rules(agent, states, inputs)
        if not top:
            return found
        root = _tree_by_play(player, states, lambda x: fit_tree(agent, x, top, max_leaves))
        rules, (unseen, agent_score) = Rules(root, agent), player.visit(agent, USER_SEEDS)
        count = len(agent_score.returns)
        return replace(
            found,
            rules=rules,
            agreement=_agreement(root, agent, unseen),
            score=player.score(rules, count),
            agent_score=agent_score,
            random_score=player.score(None, count),
        )


def explain_states(
    agent: Agent, states: States, inputs: list[Input], max_leaves: int = MAX_LEAVES
) -> Explanation:
    """Explain the agent in the given states, with no environment."""
    found, top = _without_rules(agent, states, inputs)
    if not top:
        return found
    root = fit_tree(agent, states, top, max_leaves)
    return replace(found, rules=Rules(root, agent), agreement=_agreement(root, agent, states))


def _without_rules(
    agent: Agent, states: States, inputs: list[Input]
) -> tuple[Explanation, list[Input]]:
    """Also return the most important inputs that are single numbers, which a tree may use."""
    importance, saliency = importance_of(agent, states, inputs), saliency_of(agent, states)
    numbers = [x for x in inputs if x.position is not None]
    top = sorted(numbers, key=lambda x: -importance[x.name])[:_TREE_INPUTS]
    panels = [figures.importance_panel(importance)] if len(inputs) > 1 else []
    if top:
        panels += figures.action_panels(agent, states, greedy_actions(agent, states), top)
    panels += [figures.saliency_panel(*pair) for pair in saliency.items()]
    return Explanation(importance=importance, saliency=saliency, _panels=panels), top


class _Player:
    """Plays about `steps` steps at a time. An episode ends at that length at the latest."""

    def __init__(self, agent: Agent, env: AnyEnv, steps: int, seed: int) -> None:
        self.agent, self._env, self._seed = agent, env, seed
        self._steps = room_for(agent, steps)
        self._cap = min(time_limit(env) or steps, self._steps)

    def visit(
        self, policy: PolicyLike, purpose: int, epsilon: float = 0.0, share: float = 1.0
    ) -> tuple[States, Evaluation]:
        """Return the states that a policy meets in a share of the steps, and its results."""
        first, *spare = derive_seeds(_MAX_EPISODES, self._seed, purpose)
        recorder, steps = EpisodeRecorder(), round(share * self._steps)
        rollouts = Rollouts(seeds=[first], spare_seeds=spare, min_steps=steps, max_steps=self._cap)
        rollouts.epsilon, rollouts.on_step = epsilon, recorder.add
        evaluation = play(policy, self._env, rollouts)
        episodes = recorder.episodes(spaces_of(self._env), branching_of(policy))
        return States.of(self.agent, episodes, self._steps), evaluation

    def score(self, policy: PolicyLike | None, episodes: int) -> Evaluation:
        seeds = derive_seeds(episodes, self._seed, USER_SEEDS)
        return play(policy, self._env, Rollouts(seeds=seeds, max_steps=self._cap))


def _tree_by_play(player: _Player, states: States, fit: Callable[[States], Node]) -> Node:
    """Fit trees that also learn from the states which earlier ones led to, as DAgger does.

    Return the one that played best.
    """
    tried = []
    for _ in range(_ROUNDS):
        root = fit(states)
        visited, evaluation = player.visit(Rules(root, player.agent), SELECTION_SEEDS, share=0.5)
        tried.append((evaluation.mean, root))
        states = states.joined(visited)
    return max(tried, key=lambda pair: pair[0])[1]


def _agreement(root: Node, agent: Agent, states: States) -> float:
    each = (states[np.array([i])] for i in range(len(states)))
    own = np.concatenate([choose(root, agent, x.parts, x.mask) for x in each])
    tolerance = _TOLERANCE if isinstance(codec_of(agent), ContinuousCodec) else 0
    close = abs(own - greedy_actions(agent, states)) <= tolerance
    return float(close.reshape(len(states), -1).all(1).mean())
