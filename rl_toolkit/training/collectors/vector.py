"""Collects from a Gymnasium vector environment."""

from gymnasium.vector import AsyncVectorEnv

from rl_toolkit.envs.actions import spaces_of
from rl_toolkit.envs.snapshot import plain_attributes, set_attributes
from rl_toolkit.envs.types import AnyVectorEnv, Info, wrapper_stack
from rl_toolkit.envs.vector import VectorStepper
from rl_toolkit.replay.schema import NEXT_MASK
from rl_toolkit.training.collectors.gymnasium import GymnasiumCollector, Snapshot
from rl_toolkit.training.step_state import PolicySpec


class VectorCollector(GymnasiumCollector):
    def __init__(self, env: AnyVectorEnv, seed: int, policy: PolicySpec) -> None:
        spaces = spaces_of(env, policy.sets)
        self._stepper = stepper = VectorStepper(env, policy.branching, spaces=spaces)
        stepper.reset(seed)
        super().__init__(env, stepper, seed, policy)
        self._copy_observations(stepper, slice(None))
        self._ended = list[int]()

    def take_step(self) -> None:
        stepper, arrays = self._stepper, self._arrays
        self.needs_reset = True
        outcome = stepper.step(stepper.actions[arrays.action])
        for place, part in zip(arrays.next_obs, outcome.obs, strict=True):
            place[...] = part
        if outcome.mask is not None:
            arrays.extras[NEXT_MASK][...] = outcome.mask
        arrays.reward[...], self._valid[...] = outcome.reward, outcome.valid
        arrays.terminated[...], arrays.truncated[...] = outcome.terminated, outcome.truncated
        self._ended = outcome.ended.nonzero()[0].tolist()
        self.needs_reset = bool(self._ended)

    def reset_ended(self) -> None:
        for env_index in self._ended:
            self._finish_episode(env_index)
        self._copy_observations(self._stepper, slice(None))
        self.needs_reset = False

    def _info(self, env_index: int) -> Info:
        return self._stepper.info(env_index)

    def _reset(self, seed: int) -> None:
        self._stepper.count = self.current.step
        self._stepper.reset(seed)
        self._copy_observations(self._stepper, slice(None))

    def _snapshot(self) -> Snapshot | None:
        if self.needs_reset:
            return None
        stepper = self._stepper
        try:
            sub_envs = stepper.ask_recorders("snapshot") if stepper.recorded else None
        except (EOFError, ConnectionError):
            return None  # A signal to the whole process group has ended the workers.
        return {
            "members": sub_envs,
            "attributes": [plain_attributes(layer) for layer in wrapper_stack(stepper.env)],
            "resetting": stepper.resetting,
        }

    def _restore(self, snapshot: Snapshot) -> str | None:
        stepper, inner = self._stepper, self._stepper.env.unwrapped
        if isinstance(snapshot, list):  # `SyncCollector` wrote this snapshot.
            snapshot = {"members": snapshot, "attributes": [], "resetting": stepper.resetting}
        stepper.count, stepper.resetting = self.current.step, snapshot["resetting"]
        for layer, values in zip(wrapper_stack(stepper.env), snapshot["attributes"], strict=False):
            set_attributes(layer, values)
        if stepper.recorded and snapshot["members"]:
            return next(filter(None, stepper.ask_recorders("restore", snapshot["members"])), None)
        if stepper.recorded or isinstance(inner, AsyncVectorEnv):
            return "its workers keep no record of their episodes, as those made with `n_envs` do"
        # Gymnasium's native vector environments keep all their state in plain attributes.
        if type(inner).__module__.startswith("gymnasium."):
            return None
        return "it is a native vector environment"
