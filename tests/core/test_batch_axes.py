"""The image ops take no batch axis, or several."""

import jax
import numpy as np
import pytest

import jaxops
from tests.cases import CASES, plain
from tests.helpers import assert_close
from tests.sampling.cases import sampling

IMAGE_OPS = {
    name: CASES[name]
    for name in (
        "aggregate",
        "conv_depthwise",
        "conv_dense_3d",
        "kernel_depthwise_both",
        "deform_attention2d",
        "grid_sample",
        "roi_align",
        "warp_by_depth",
        "photometric_loss",
        "smoothness_loss",
    )
} | {"volume": sampling((8, 3, 4, 5, 2), (6,))}


def changed(case, change):
    return {name: a if name in case.shared else change(a) for name, a in case.arrays.items()}


@pytest.mark.parametrize("name", IMAGE_OPS)
@pytest.mark.parametrize(
    "change",
    [lambda a: a[3], lambda a: a.reshape(2, 2, 2, *a.shape[1:])],
    ids=["no axis", "three axes"],
)
def test_the_result_has_the_same_batch_axes(name, change):
    case = IMAGE_OPS[name]
    (y, flags), _ = plain(case)
    arrays, expected = changed(case, change), jax.tree.map(change, [y, *flags])
    assert_close(jax.tree.leaves(jax.jit(case.function())(arrays)), expected)
    by_reference = jax.eval_shape(case.function(jaxops.reference), arrays)
    assert jax.tree.leaves(by_reference)[0].shape == expected[0].shape


def test_vmap_over_single_images():
    case = CASES["grid_sample"]
    got = jax.jit(jax.vmap(jaxops.grid_sample))(case.arrays["x"], case.arrays["grid"])
    assert_close(got, case.value())


def test_batch_axes_that_differ_are_refused():
    x = np.zeros((2, 3, 4, 5, 1), np.float32)
    with pytest.raises(ValueError, match=r"grid_sample: grid .* batch axes of x, \(2, 3\)"):
        jaxops.grid_sample(x, np.zeros((2, 7, 2), np.float32))


def test_an_error_says_how_the_axes_were_read():
    x, kernel = np.zeros((4, 5, 1), np.float32), np.zeros((3, 3, 1, 1), np.float32)
    with pytest.raises(ValueError, match=r"x has shape \(4, 5, 1\), which is read as"):
        jaxops.deform_conv2d(x, np.zeros((1, 4, 5, 18), np.float32), kernel)
