"""Fits a small decision tree to an agent's Q-values.

A classifier of the agent's actions spends its leaves on choices that hardly matter. So scikit-learn
grows several larger trees on the advantages, Q minus the state's best Q. Each is pruned to the
subtree that loses the least advantage, and the best of those is kept. This follows Bastani, Pu and
Solar-Lezama, "Verifiable reinforcement learning via policy extraction" (VIPER), 2018.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from rl_toolkit.agents.base import BaseAgent, codec_of
from rl_toolkit.envs.codecs.continuous import ContinuousCodec
from rl_toolkit.program.ir import Array
from rl_toolkit.workflows.explanation.inputs import Input
from rl_toolkit.workflows.explanation.rules import Condition, Leaf, Node, Split, legality
from rl_toolkit.workflows.explanation.states import States, greedy_actions, values_of

_MAX_ACTIONS, _MAX_CONTINUOUS_ACTIONS, _MAX_CATEGORIES = 48, 16, 24
_CLIPS = (0.1, 0.3, 0.6, 0.9)  # Quantiles of the advantages' sizes.
_LEAF_COST = 0.001  # A leaf must remove this share of the regret of a tree with no split.
_GROWTH = 4  # A tree is grown to this many times the leaves that it may keep.


class _Pruned(NamedTuple):
    regret: float
    root: Node


class _Problem(NamedTuple):
    """What a tree is fitted to.

    Attributes:
        actions: The encoded actions that leaves choose from.
        advantages: Their advantage in each state, shape (states, actions), or NaN if illegal.
        features: One condition for each column that the library sees. Its threshold is not yet set.
    """

    states: States
    actions: Array
    advantages: Array
    features: list[Condition]


def fit_tree(agent: BaseAgent, states: States, inputs: list[Input], max_leaves: int) -> Node:
    actions = _usual_actions(agent, greedy_actions(agent, states))
    if states.mask is not None:
        states = states[np.flatnonzero(legality(codec_of(agent), actions, states.mask).any(1))]
    q = values_of(agent, states, np.broadcast_to(actions, (len(states), *actions.shape)))
    if states.mask is not None:
        q[~legality(codec_of(agent), actions, states.mask)] = np.nan
    advantages = (q - np.nanmax(q, 1, keepdims=True)).astype(float)
    features = [feature for x in inputs for feature in _features_of(x, states)]
    problem = _Problem(states, actions, advantages, features)
    everything = np.arange(len(states))
    pruned = [(1, stump := _leaf_for(problem, everything))]
    for tree in _grown_trees(problem, max_leaves) if len(actions) > 1 and features else ():
        pruned += _prunings(problem, tree, 0, everything, max_leaves).items()
    return min(pruned, key=lambda x: x[1].regret + x[0] * _LEAF_COST * stump.regret)[1].root


def _usual_actions(agent: BaseAgent, chosen: Array) -> Array:
    """Return the agent's most frequent actions, or for continuous ones one from each cluster."""
    from sklearn.cluster import KMeans

    distinct, counts = np.unique(chosen.round(2), axis=0, return_counts=True)
    if isinstance(codec_of(agent), ContinuousCodec) and len(distinct) > _MAX_CONTINUOUS_ACTIONS:
        distances = KMeans(_MAX_CONTINUOUS_ACTIONS, random_state=0).fit_transform(distinct)
        return np.asarray(distinct[np.unique(distances.argmin(0))])
    return np.asarray(distinct[np.argsort(-counts, kind="stable")[:_MAX_ACTIONS]])


def _features_of(x: Input, states: States) -> Iterator[Condition]:
    """Yield a threshold for anything but labels, and tests of equality for anything discrete."""
    if not x.labels:
        yield Condition(x, math.nan, equals=False)
    values, counts = np.unique(x.values(states.parts), return_counts=True)
    for value in values[np.argsort(-counts)[:_MAX_CATEGORIES]] if x.is_discrete else ():
        yield Condition(x, float(value), equals=True)


def _column(feature: Condition, states: States) -> Array:
    """Return a column for the library, which takes rows to the left where it is small.

    Ranks keep the order of values that its float32 would not tell apart.
    """
    if feature.equals:
        return ~feature.holds(states.parts)
    return np.unique(feature.input.values(states.parts), return_inverse=True)[1]


def _grown_trees(problem: _Problem, max_leaves: int) -> Iterator[Any]:
    from sklearn.tree import DecisionTreeRegressor

    columns = np.column_stack([_column(x, problem.states) for x in problem.features])
    advantages, is_legal = problem.advantages, ~np.isnan(problem.advantages)
    if not len(losses := -advantages[is_legal & (advantages < 0)]):
        return
    stakes = -np.nanmean(advantages, 1)
    # Clipping keeps the tree from splitting on differences among actions that are all bad. The
    # smallest limit makes it a classifier, so there each state is weighted by what is at stake.
    for limit, weights in (losses.min(), stakes), *((x, None) for x in np.quantile(losses, _CLIPS)):
        targets = np.maximum(advantages / limit, -1)
        targets -= np.nanmean(targets, 1, keepdims=True)
        # An illegal action gets its mean, so that no split is spent on what the mask does anyway.
        targets = np.where(is_legal, targets, np.nanmean(targets, 0))
        tree = DecisionTreeRegressor(max_leaf_nodes=_GROWTH * max_leaves, random_state=0)
        yield tree.fit(columns, targets, weights).tree_, columns


def _prunings(
    problem: _Problem, grown: Any, node: int, rows: Array, max_leaves: int
) -> dict[int, _Pruned]:
    """Return the best subtree at a node of the library's tree, for each number of leaves."""
    (tree, columns), best = grown, {1: _leaf_for(problem, rows)}
    if tree.children_left[node] < 0 or max_leaves == 1:
        return best
    feature, left = tree.feature[node], columns[rows, tree.feature[node]] <= tree.threshold[node]
    condition = problem.features[feature]
    if not condition.equals:
        values = condition.input.values(problem.states.parts)[rows].astype(float)
        condition = condition._replace(value=_round_threshold(values, left))
    yes = _prunings(problem, grown, tree.children_left[node], rows[left], max_leaves - 1)
    no = _prunings(problem, grown, tree.children_right[node], rows[~left], max_leaves - 1)
    for size, (i, j) in sorted((i + j, (i, j)) for i, j in itertools.product(yes, no)):
        regret = yes[i].regret + no[j].regret
        if size <= max_leaves and regret < min(x.regret for x in best.values()):
            best[size] = _Pruned(regret, Split(condition, yes[i].root, no[j].root))
    return best


def _round_threshold(values: Array, left: Array) -> float:
    """Return a short number that parts the values on the left from the others, or very nearly."""
    low, high = values[left].max(), values[~left].min()
    if not (values % 1).any():
        return float((low + high) // 2)
    middle, slack = (low + high) / 2, max((high - low) / 4, values.std() / 200)
    rounded = (
        round(middle, digits) for digits in itertools.count(-math.ceil(math.log10(slack)) - 1)
    )
    return float(next(x for x in rounded if abs(x - middle) <= slack)) + 0.0


def _leaf_for(problem: _Problem, rows: Array) -> _Pruned:
    """Choose the best action, then the best for the states that do not allow it, and so on."""
    advantages, order, regret = problem.advantages[rows], [], 0.0
    while len(advantages):
        counts = (~np.isnan(advantages)).sum(0)
        means = np.nansum(advantages, 0) / counts.clip(min=1)
        order.append(best := np.where(counts >= counts.max() / 4, means, -np.inf).argmax())
        regret -= means[best] * counts[best]
        advantages = advantages[np.isnan(advantages[:, best])]
    return _Pruned(regret, Leaf(problem.actions[order]))
