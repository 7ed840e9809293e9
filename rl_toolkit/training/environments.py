"""Opens and closes a run's environments: for training, for evaluation and for final scoring."""

from contextlib import ExitStack, suppress
from typing import cast

from rl_toolkit.envs.factory import EnvFactory, as_env, factory_of
from rl_toolkit.envs.identify import describe_by_spec, reproduces
from rl_toolkit.envs.tensor.adapters import tensor_task_of
from rl_toolkit.envs.types import AnyEnv, EnvLike, innermost, num_envs_of
from rl_toolkit.envs.vectorize import vectorize
from rl_toolkit.errors import InputError, logger
from rl_toolkit.recipes.config import TrainConfig
from rl_toolkit.runs.folder import RunFolder
from rl_toolkit.storage.archive import Document
from rl_toolkit.storage.atomic import PathLike

# Marks an origin whose id and arguments may not reproduce the environment exactly.
UNCONFIRMED = "unconfirmed"


class Environments:
    """The environments of one run.

    A second one is created only from an id or a factory, because nothing shows all that a user has
    done to an instance.

    Attributes:
        training: The training environment, or None for an offline run that has none.
        factory: What made it, or None if it is the user's own object.
        borrowed: Whether the training environment is the user's own object.
    """

    def __init__(
        self,
        env: EnvLike | None,
        eval_env: EnvLike | None,
        config: TrainConfig,
        resumed: PathLike | None = None,
    ) -> None:
        self.eval_env_given = eval_env is not None
        eval_env = None if eval_env is env and env is not None and not factory_of(env) else eval_env
        self.factory = None if env is None else factory_of(env)
        self._eval_env, self._config, self._owned = eval_env, config, ExitStack()
        if config.eval_in_turns and eval_env is not None and eval_env is not env:
            raise InputError(
                "`eval_in_turns` evaluates on the training environment, so leave `eval_env` out."
            )
        self.borrowed = self.factory is None
        self.named = bool(self.factory and isinstance(self.factory.env, str))
        self.vectorized = bool(self.factory) and config.n_envs > 1
        self.training: AnyEnv | None
        if self.factory and self.vectorized:
            native = resumed is not None and _began_native(RunFolder(resumed))
            vector = vectorize(self.factory, config.n_envs, config.vectorization, native)
            self.training = self._own(vector)
        elif self.factory:
            self.training = self._own(self.factory())
        else:
            self.training = None if env is None else as_env(env)
        if config.n_envs not in (1, self.training is not None and num_envs_of(self.training)):
            raise InputError(
                f"`n_envs` is {config.n_envs}, so pass an id, a class, a factory, or a vector "
                "environment of that size."
            )
        self._takes_turns = config.eval_in_turns or (self.borrowed and eval_env is None)

    @property
    def playable(self) -> bool:
        """Whether there is an environment to evaluate on."""
        return self.eval_env_given or self.training is not None

    def _own(self, env: AnyEnv) -> AnyEnv:
        self._owned.callback(env.close)
        return env

    def for_evaluation(self) -> AnyEnv:
        """Return the evaluation environment, which is the training one if they must share."""
        training = self.training
        if self._takes_turns and training is not None:
            return training
        factory = self.factory if self._eval_env is None else factory_of(self._eval_env)
        try:
            env = factory() if factory else as_env(cast(EnvLike, self._eval_env))
        except Exception as error:
            if self._eval_env is not None or training is None:
                raise
            logger.warning(
                "A second environment could not be made (%r), so evaluation takes turns on the "
                "first. Set `eval_in_turns` to ask for that.",
                error,
            )
            env = training
        self._takes_turns = training is not None and innermost(env) is innermost(training)
        return self._own(env) if factory and not self._takes_turns else env

    def for_scoring(self) -> AnyEnv:
        """Return an environment for the final score. The others are closed before it is created."""
        if not self._takes_turns:
            self.close()
        return self.for_evaluation()

    def origin(self, seed: int, in_folder: bool) -> Document:
        """Return the id and arguments of the training environment, which was just reset with
        `seed`.
        """
        factory, config = self.factory, self._config
        named = factory.to_document() if factory else {}
        if factory and (self.named or factory.env_kwargs or factory.wrappers):
            return named
        if self.training is None or not (described := describe_by_spec(self.training)):
            return named
        twin = EnvFactory(**described)
        # A third party's simulator may not allow a second instance, so avoid needless ones.
        may_compare = in_folder and config.eval_every and not (named or self.eval_env_given)
        comparable = not config.eval_in_turns and (may_compare or not twin.third_party_names())
        if comparable and self._is_made_by(twin, seed):
            return described
        return named or described | {UNCONFIRMED: True}

    def _is_made_by(self, factory: EnvFactory, seed: int) -> bool:
        assert self.training is not None
        if self._config.offline or tensor_task_of(self.training):  # A trainer never steps those.
            self.training.reset(seed=seed)
        if not (self.factory and self.vectorized and self._config.vectorization == "async"):
            return reproduces(factory, self.training, seed)
        sample = self._own(vectorize(self.factory, 1, "sync"))
        sample.reset(seed=seed)
        return reproduces(factory, sample, seed)

    def close(self) -> None:
        """Close the environments that were created here, but not the user's own."""
        with suppress(EOFError, ConnectionError):  # A signal may have ended their workers.
            self._owned.close()


def _began_native(folder: RunFolder) -> bool:
    snapshot = (folder.peek() or {}).get("collector", {}).get("env")
    return isinstance(snapshot, dict) and not snapshot.get("members")
