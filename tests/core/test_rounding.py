"""An argument in two roles gets a gradient that is rounded once, after its parts are added."""

import jax.numpy as jnp
import numpy as np
import pytest

from tests.filtering.cases import bilateral
from tests.helpers import gradient_key
from tests.sampling.cases import warp


@pytest.mark.parametrize(
    ("case", "name"),
    [(warp((4, 9, 37, 3)), "intrinsics"), (bilateral((2, 19, 23, 3), method="lattice"), "x")],
    ids=["warp_by_depth", "bilateral_filter"],
)
def test_a_gradient_in_bfloat16_is_that_in_float32_rounded(case, name):
    narrow = case.astype("bfloat16", [name])
    wide = narrow.astype("float32", [name])
    dy = narrow.cotangent().astype(jnp.bfloat16)
    got = narrow.run(dy.astype(narrow.run()["y"].dtype))[gradient_key(name)]
    expected = wide.run(dy.astype(np.float32))[gradient_key(name)]
    assert got.dtype == jnp.bfloat16
    np.testing.assert_allclose(np.float32(got), expected, 2**-8, 1e-5 * np.abs(expected).max())
