"""What a release pickled still loads, and computes what it did in that release."""

import pickle

import numpy as np
import pytest
from compatibility.pickles import CASES, FOLDER


@pytest.mark.parametrize(
    "file", sorted(FOLDER.glob("*/*.pickle")), ids=lambda x: f"{x.parent.name}-{x.stem}"
)
def test_a_released_pickle_works(file):
    _, use = CASES[file.stem]
    found = use(pickle.loads(file.read_bytes()))
    np.testing.assert_allclose(found, np.loadtxt(file.with_suffix(".txt")), rtol=1e-4, atol=1e-6)
