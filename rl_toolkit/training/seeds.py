"""Seeds for each purpose, whose episodes never coincide."""

import numpy as np

USER, SELECTION, REPORT, TRAINING = range(4)


def derive_seeds(n: int, *key: int) -> list[int]:
    """The first seeds of a sequence that `key` names."""
    return list((np.random.SeedSequence(key).generate_state(n) >> 1).tolist())
