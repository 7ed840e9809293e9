"""Collects from a tensor environment, which steps inside the compiled loop."""

import numpy as np

from rl_toolkit.agents.base import BaseAgent
from rl_toolkit.autodiff import trees
from rl_toolkit.autodiff.indexing import put_rows
from rl_toolkit.autodiff.prepared import Execution, PreparedCall, call
from rl_toolkit.autodiff.routines import LoopSteps
from rl_toolkit.autodiff.stateful import Stateful
from rl_toolkit.autodiff.tensor import Tensor, host_array, where
from rl_toolkit.autodiff.trees import Tree
from rl_toolkit.autodiff.variable import Variable, lazy_zeros
from rl_toolkit.devices import Device
from rl_toolkit.envs.actions import spaces_of
from rl_toolkit.envs.snapshot import plain_attributes, set_attributes
from rl_toolkit.envs.tensor.adapters import TensorTask
from rl_toolkit.envs.tensor.purity import require_pure
from rl_toolkit.envs.tensor.simulation import Simulation, key_from, rows_of, where_rows
from rl_toolkit.envs.tensor.validation import checked_mask
from rl_toolkit.envs.types import Info
from rl_toolkit.errors import EnvError, InputError
from rl_toolkit.evaluation.evaluate import derive_seeds
from rl_toolkit.program.ir import INT64
from rl_toolkit.storage.archive import Document
from rl_toolkit.training.collectors.base import Collector, Episode
from rl_toolkit.training.noise import steps_drawn_ahead
from rl_toolkit.training.step_state import PolicySpec, StepState


class _FinishedEpisodes(Stateful):
    """The episodes that ended since the last pause. The last row absorbs unwanted writes."""

    def __init__(self, capacity: int, example: Tree) -> None:
        self.count, leaves = Variable(0, INT64), list[Tensor]()
        self._treedef = trees.flatten(example, leaves)
        self._columns = tuple(lazy_zeros((capacity + 1, *x.shape[1:]), x.dtype) for x in leaves)

    def __execution__(self) -> Execution:
        return Execution(device=self.count.device)

    def add(self, ended: Tensor, record: Tree) -> None:
        counts = self.count + ended.cumsum(0)
        for column, values in zip(self._columns, trees.leaves_of(record), strict=True):
            column.assign(put_rows(column, where(ended, counts, len(column)) - 1, values))
        self.count.assign(counts[-1])

    def take(self) -> list[tuple[int, Episode]]:
        if not (count := int(self.count)):
            return []
        self.count.assign(0)
        *columns, infos = trees.unflatten(self._treedef, iter(self._columns))
        steps, returns, lengths = (host_array(x)[:count].tolist() for x in columns)
        infos = rows_of(infos, range(count)) if infos else [None] * count
        return list(zip(steps, map(Episode, returns, lengths, infos), strict=True))


class _TensorSteps(Stateful):
    """The collector's tensor code. With the agent's `jit` off, a debugger can step into it."""

    _unlisted = frozenset({"_agent"})

    def __init__(self, agent: BaseAgent, simulation: Simulation, current: StepState) -> None:
        self._agent, self.simulation, self.current = agent, simulation, current
        capacity = steps_drawn_ahead(current.n_envs) * current.n_envs
        self.episodes = _FinishedEpisodes(capacity, self._record())

    def __execution__(self) -> Execution:
        return Execution(self._agent.config.jit, device=self.current.device)

    def _record(self) -> Tree:
        current, info = self.current, self.info()
        return current.count.broadcast_to((current.n_envs,)), current.returns, current.lengths, info

    def info(self) -> Info:
        return self.simulation.info(self.simulation.state)

    def step(self) -> None:
        current, simulation = self.current, self.simulation
        action = current.actions.decode(current.action)
        state, reward, terminated, truncated = simulation.outcome(action)
        parts, mask = simulation.observe(state)
        if current.next_mask is not None:
            current.next_mask.assign(checked_mask(mask, current.actions, ~(terminated | truncated)))
        simulation.enter(state, simulation.elapsed + 1)
        places = [current.reward, current.terminated, current.truncated, *current.next_obs]
        for place, value in zip(places, [reward, terminated, truncated, *parts], strict=True):
            place.assign(value)
        for key, column in current.info_columns().items():
            current.check_lives(self.info())
            column.assign(self.info()[key])

    def reset_ended(self) -> None:
        call(_FinishedEpisodes.add, self.episodes, self.current.ended(), self._record())
        self.restart(self.current.ended())

    def restart(self, selected: Tensor) -> None:
        current, simulation = self.current, self.simulation
        simulation.restart(selected)
        parts, mask = simulation.observe(simulation.state)
        if current.mask is not None:
            legal = checked_mask(mask, current.actions, selected)
            current.mask.assign(where_rows(selected, legal, current.mask))
        for place, part in zip(current.obs, parts, strict=True):
            place.assign(where_rows(selected, part, place))
        for total in current.returns, current.lengths:
            total.assign(where(selected, 0, total))


class TensorCollector(Collector):
    is_compiled = True

    def __init__(
        self, agent: BaseAgent, task: TensorTask, n_envs: int, seed: int, policy: PolicySpec
    ) -> None:
        simulation = Simulation(task.env, n_envs, task.limit)
        _, mask = simulation.observe(simulation.state)
        current = StepState(spaces_of(task.env, policy.sets), n_envs, mask is not None, policy)
        super().__init__(current.spaces, current)
        self._env, self._steps = task.env, _TensorSteps(agent, simulation, current)
        self._seed = seed
        self._begin(seed)
        require_pure(task.env)

    def _begin(self, seed: int) -> None:
        seeds = range(seed, seed + self.current.n_envs)
        self._steps.simulation.seed([key_from(np.random.default_rng(x)) for x in seeds])
        self._steps.restart(self.current.valid.detach())
        self.current.clear_episodes()
        self.needs_reset = False

    def build_env_steps(self) -> LoopSteps:
        return [PreparedCall(_TensorSteps.step, self._steps)]

    def build_reset_steps(self) -> LoopSteps:
        return [PreparedCall(_TensorSteps.reset_ended, self._steps)]

    def take_episodes(self) -> list[tuple[int, Episode]]:
        return self._steps.episodes.take()

    def infos(self) -> list[Info]:
        return rows_of(call(_TensorSteps.info, self._steps), range(self.current.n_envs))

    def restart(self) -> None:
        self._begin(derive_seeds(1, self._seed, self.current.step)[0])

    def on_error(self, error: BaseException) -> None:
        current = self.current
        start_failed = (current.ended() & (current.lengths > 0)).any()
        self.needs_reset |= bool(start_failed)
        if isinstance(error, EnvError):
            error.args = (f"At step {current.step + current.n_envs}: {error}",)

    def to(self, device: Device) -> None:
        self._steps.to(device)

    def state_dict(self) -> Document:
        simulation = self._steps.simulation
        env = {"state": simulation.state_dict(), "attributes": plain_attributes(self._env)}
        return self.current.state_dict() | {"simulation": None if self.needs_reset else env}

    def load_state_dict(self, state: Document) -> str | None:
        self.current.load_state_dict(state)
        if not (saved := state.get("simulation")):
            return self._restored_unless("it had raised an error, or was stepped in Python")
        try:
            self._steps.simulation.load_state_dict(saved["state"])
        except InputError:
            return self._restored_unless("its state now has another form")
        set_attributes(self._env, saved["attributes"])
        return None
