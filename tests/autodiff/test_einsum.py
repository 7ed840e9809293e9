import numpy as np
import pytest
from operations import assert_matches_finite_differences, operands, scalar

import rl_toolkit as rl

CASES = {
    "ij,jk": [(2, 3), (3, 4)],
    "ba": [(2, 3)],
    "ii": [(3, 3)],
    "iji->j": [(3, 2, 3)],
    "i,j->ji": [(2,), (3,)],
    "bi, bi -> b": [(2, 3), (1, 3)],
    "...ij,...jk->...ik": [(5, 1, 2, 3), (4, 3, 2)],
    "a...,...": [(2, 3), (3,)],
    "bi,ioj,bj->bo": [(2, 3), (3, 4, 5), (2, 5)],
    ",i->": [(), (3,)],
}


@pytest.mark.parametrize(("subscripts", "shapes"), CASES.items())
def test_it_is_numpys(subscripts, shapes):
    arrays = operands(shapes)
    expected = np.einsum(subscripts, *arrays)
    np.testing.assert_allclose(rl.einsum(subscripts, *arrays).numpy(), expected, strict=True)
    assert_matches_finite_differences(scalar(lambda *xs: rl.einsum(subscripts, *xs)), arrays)


@pytest.mark.parametrize(
    ("subscripts", "cause"),
    [("ij", "each operand"), ("ij,ij", "do not agree"), ("ij,jk->x", "distinct letters")],
)
def test_misuse_is_explained(subscripts, cause):
    with pytest.raises(rl.InputError, match=cause):
        rl.einsum(subscripts, *operands([(2, 3), (3, 4)]))
