"""Modes that stand in for every module's own, in this thread, without changing any module."""

from contextlib import AbstractContextManager
from enum import Enum

from rl_toolkit.autodiff.context import scope


class Mode(Enum):
    EVAL = "as if in eval mode"
    NOISY = "the same, but noisy layers keep their noise"


def inference(mode: Mode = Mode.EVAL) -> AbstractContextManager[None]:
    """Run modules in that mode, and record no derivatives."""
    return scope(mode=mode, grad_enabled=False)


def differentiable_inference() -> AbstractContextManager[None]:
    """Change no module's state, but record the tape that learning would."""
    return scope(mode=Mode.EVAL, grad_enabled=True)
