"""`jax_debug_nans` names the op in which a NaN first arises."""

import jax
import numpy as np
import pytest

import jaxops
from tests.cases import CASES, plain, with_gradients
from tests.helpers import assert_close

INVALID_OPERAND = {
    "conv_dense": "offsets",
    "convex_iou": "points1",
    "cross_entropy": "logits",
    "permutohedral_filter": "features",
    "sparse_conv3d": "features",
}


@pytest.mark.jax_internals
@pytest.mark.parametrize("name", INVALID_OPERAND)
@pytest.mark.parametrize("transform", [lambda function: function, jax.jit], ids=["eager", "jit"])
def test_the_error_names_our_op(name, transform):
    case, operand = CASES[name], INVALID_OPERAND[name]
    value = np.nan if name == "conv_dense" else np.inf
    arrays = jax.device_put(case.arrays | {operand: np.full_like(case.arrays[operand], value)})
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match=rf"jaxops\.{case.op}"):
        transform(case.function())(arrays)


@pytest.mark.parametrize("name", CASES)
def test_good_input_raises_nothing(name):
    """Not even for what lies in scratch memory, or beyond the end of a list."""
    case = CASES[name]
    with jax.debug_nans(True), jax.disable_jit():
        got = with_gradients(case.function())(case.arrays)
    assert_close(got, plain(case))


def test_an_image_without_moving_objects_raises_nothing():
    def keep(labels):
        return jaxops.moving_object_mask(labels, labels[None], 0.5, moving_classes=(1,))[0]

    with jax.debug_nans(True):
        for function in (keep, jax.jit(keep)):
            assert function(np.zeros((1, 4, 5), np.int32)).all()
