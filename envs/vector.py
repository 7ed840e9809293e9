"""Steps a vector environment, and gives the same transitions in all three autoreset modes."""

import warnings
from typing import NamedTuple

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from rl_toolkit.envs.actions import spaces_of
from rl_toolkit.envs.sets import has_sequences
from rl_toolkit.envs.snapshot import EpisodeRecorder
from rl_toolkit.envs.spaces import MASK_KEY, Spaces
from rl_toolkit.envs.stepping import (
    MAX_REWARD,
    SingleStepper,
    Stepper,
    as_env_error,
    copy_arrays,
    observation_reader,
    unpack_reset,
)
from rl_toolkit.envs.types import AnyEnv, AnyVectorEnv, Info, Raw
from rl_toolkit.envs.vectorize import mask_in, sub_env_info
from rl_toolkit.errors import EnvError, InputError, UnsupportedEnvError
from rl_toolkit.program.ir import Array


class VectorStepResult(NamedTuple):
    """The result of each sub-environment's action, before any automatic reset.

    `valid` is False for a sub-environment that spent this step on a reset.
    """

    obs: list[Array]
    mask: Array | None
    reward: Array
    terminated: Array
    truncated: Array
    ended: Array
    valid: Array


class _RecordedSubEnvs:
    """Wraps the sub-environments of a sync environment in recorders, only inside `with`."""

    def __init__(self, env: AnyVectorEnv) -> None:
        self._env = env if isinstance(env, SyncVectorEnv) else None
        self._own = self._env.envs if self._env else []
        self.recorders = [
            x if isinstance(x, EpisodeRecorder) else EpisodeRecorder(x, i)
            for i, x in enumerate(self._own)
        ]

    def __enter__(self) -> None:
        if self._env:
            self._env.envs = self.recorders  # type: ignore[assignment]

    def __exit__(self, *_: object) -> None:
        if self._env:
            self._env.envs = self._own


def _batch_size(env: AnyVectorEnv) -> int:
    """Return how many sub-environments an asynchronous pool steps at a time."""
    if not hasattr(env, "recv"):
        return env.num_envs
    return int(getattr(env, "config", vars(env)).get("batch_size", env.num_envs))


class VectorStepper(Stepper):
    def __init__(
        self, env: AnyVectorEnv, branching: bool | None = None, *, spaces: Spaces | None = None
    ) -> None:
        super().__init__(spaces or spaces_of(env), branching, env.num_envs)
        if has_sequences(self.space):
            raise UnsupportedEnvError(
                "A vector environment cannot batch a Sequence, whose size varies. Pass a function "
                "that makes one environment, and set `n_envs`, but not `vectorization` async."
            )
        self.env, inner = env, env.unwrapped
        # Some environments share one metadata dict, so their own attribute comes first.
        declared = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self._mode = AutoresetMode(getattr(inner, "autoreset_mode", declared))
        self.resetting = self._ended = np.zeros(self.n_envs, bool)
        self._began_at = np.full(self.n_envs, -1)
        self._read = observation_reader(self.space, self.n_envs)
        self._read_one = observation_reader(self.space)
        self._method = getattr(inner, "action_masks", None)
        self.recorded = isinstance(inner, SyncVectorEnv)
        self._sub_envs = _RecordedSubEnvs(inner)
        if isinstance(inner, AsyncVectorEnv):
            self.recorded = inner.call("has_wrapper_attr", "snapshot_before_failure")[0]
            if not self.recorded and inner.call("has_wrapper_attr", "action_masks")[0]:
                self._method = lambda: np.stack(inner.call("action_masks"))
        if _batch_size(inner) < self.n_envs:
            raise UnsupportedEnvError(
                "This vector environment steps only some of its sub-environments at a time. Make "
                "it with `batch_size` equal to `num_envs`."
            )
        if self._method and self._mode is AutoresetMode.SAME_STEP:
            raise InputError(
                "This vector environment resets before `action_masks()` can be asked about an "
                f"episode's last state. Put the mask in info['{MASK_KEY}'], or use next-step "
                "autoreset."
            )

    def reset(self, seed: int | list[int] | None = None) -> None:
        self.resetting = np.zeros(self.n_envs, bool)
        try:
            with self._sub_envs, warnings.catch_warnings():
                warnings.filterwarnings("ignore", "EnvPool seeds are fixed")
                raw, info = unpack_reset(self.env.reset(seed=seed))  # type: ignore[arg-type]
            self.obs, self.mask = self._read(raw), self._read_mask(raw, info, self.resetting)
        except Exception as error:
            self._refuse(self._plainest(error), resetting=True)

    def step(self, actions: Raw) -> VectorStepResult:
        try:
            with self._sub_envs:
                raw, reward, terminated, truncated, info = self.env.step(actions)
            reward, terminated = np.array(reward, np.float64), np.array(terminated, bool)
            if not np.abs(reward).max() <= MAX_REWARD:
                env_index = int(np.argmin(np.abs(reward) <= MAX_REWARD))
                raise EnvError(f"the reward of environment {env_index} is {reward[env_index]}")
            truncated, self._info = np.array(truncated, bool), info
            self._ended = ended = terminated | truncated
            waits = ended if self._mode is not AutoresetMode.SAME_STEP else self.resetting
            obs, mask = self._read(raw), self._read_mask(raw, info, waits)
            valid = ~self._was_reset(info)
            outcome = VectorStepResult(obs, mask, reward, terminated, truncated, ended, valid)
            self.obs, self.mask = obs, mask
            if self._mode is AutoresetMode.NEXT_STEP:
                self.resetting = ended
            elif ended.any() and self._mode is AutoresetMode.SAME_STEP:
                outcome = self._before_reset(outcome, info)
            elif ended.any():
                self._reset_ended(ended)
        except Exception as error:
            self._refuse(self._plainest(error))
        self.count += self.n_envs
        return outcome

    def _was_reset(self, info: Info) -> Array:
        """Return which sub-environments spent the last step on a reset.

        With `life_loss_info`, ale-py reports a lost life as `terminated`, but does not reset. The
        frame at which its episode began shows whether it did.
        """
        if "episode_frame_number" not in info or "frame_number" not in info:
            return self.resetting
        before, self._began_at = self._began_at, info["frame_number"] - info["episode_frame_number"]
        return np.asarray(self.resetting & (self._began_at != before))

    def info(self, env_index: int = 0) -> Info:
        batched = self._info
        if self._mode is AutoresetMode.SAME_STEP and self._ended[env_index]:
            batched = batched.get("final_info", batched)
        copy: Info = copy_arrays(sub_env_info(batched, env_index, self.n_envs))
        return copy

    def ask_recorders(self, method: str, *arguments: object) -> tuple[Raw, ...]:
        """Call a method of each sub-environment's recorder. This needs `recorded` to be true."""
        inner = self.env.unwrapped
        assert isinstance(inner, SyncVectorEnv | AsyncVectorEnv)
        with self._sub_envs:
            return inner.call(method, *arguments)

    def _plainest(self, error: Exception) -> Exception:
        """Return the real cause if Gymnasium failed on a faulty observation before we saw it."""
        if not isinstance(error, EnvError) and as_env_error(error):
            for sub_env in self._sub_envs.recorders:
                try:
                    if sub_env.last_obs is not None:
                        self._read_one(sub_env.last_obs)
                except EnvError as cause:
                    return cause
        return error

    def _before_reset(self, outcome: VectorStepResult, info: Info) -> VectorStepResult:
        obs, mask = [x.copy() for x in outcome.obs], outcome.mask
        if mask is not None and not self._in_obs:
            last = self._read_mask(None, info.get("final_info", {}), np.ones(self.n_envs, bool))
            mask = np.where(outcome.ended[:, None], np.asarray(last), mask)
        elif mask is not None:
            mask = mask.copy()
        for env_index in np.flatnonzero(outcome.ended):
            final = info["final_obs"][env_index]
            for part, value in zip(obs, self._read_one(final), strict=True):
                part[env_index] = value
            if mask is not None and self._in_obs:
                mask[env_index] = self.actions.mask(final[MASK_KEY])
        return outcome._replace(obs=obs, mask=mask)

    def _reset_ended(self, ended: Array) -> None:
        with self._sub_envs:
            raw, info = self.env.reset(options={"reset_mask": ended.copy()})
        self.obs = [
            np.where(ended.reshape(-1, *[1] * (new.ndim - 1)), new, old)
            for new, old in zip(self._read(raw), self.obs, strict=True)
        ]
        if self.mask is not None:
            fresh = np.asarray(self._read_mask(raw, info, ~ended))
            self.mask = np.where(ended[:, None], fresh, self.mask)

    def _read_mask(self, raw: Raw, info: Info, excused: Array) -> Array | None:
        """Return the masks. `excused` sub-environments may have no legal action, or no mask."""
        if self._masked is False and MASK_KEY not in info:
            return None
        given = raw[MASK_KEY] if self._in_obs else info.get(MASK_KEY)
        if given is None and self._method:
            given = self._method()
        self._expect_mask(given is not None, bool(excused.all()))
        if given is None:
            return np.ones((self.n_envs, self.actions.n), bool) if self._masked else None
        everywhere = np.ones(self.n_envs, bool)
        present = everywhere if self._in_obs else info.get(f"_{MASK_KEY}", everywhere)
        self._expect_mask(bool(present.all()), bool((present | excused).all()))
        if getattr(given, "dtype", None) == np.dtype(object):
            everything = np.ones(self.actions.n, bool)
            masks = (everything if x is None else self.actions.mask(mask_in(x)) for x in given)
            mask = np.stack(list(masks))
        else:
            mask = self.actions.mask(given, self.n_envs) | ~present[:, None]
        if not (mask.any(1) | excused).all():
            raise EnvError("an action mask allows no action, but its episode has not ended")
        return mask


def stepper_for(
    env: AnyEnv, branching: bool | None, spaces: Spaces
) -> SingleStepper | VectorStepper:
    """Return a stepper for playing, in which a set may have any size."""
    if isinstance(env, VectorEnv):
        return VectorStepper(env, branching, spaces=spaces)
    return SingleStepper(env, branching, spaces=spaces, any_size=True)
