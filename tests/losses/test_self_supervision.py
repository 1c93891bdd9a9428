"""The pieces without a kernel."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxops


def test_the_first_minimum_takes_the_gradient_and_nan_wins():
    errors = jnp.array([[1, 2, 1, jnp.nan, 0], [1, 1, 1, 0, jnp.nan]])
    identity = jnp.array([[1, 3, 2, 0, 0.0]])
    least, pull_back = jax.vjp(jaxops.min_reprojection, errors, identity)
    np.testing.assert_array_equal(least, [1, 1, 1, np.nan, np.nan])
    by_errors, by_identity = pull_back(jnp.ones(5))
    assert by_identity.tolist() == [[1, 0, 0, 0, 0]]
    assert by_errors.tolist() == [[0, 0, 1, 1, 0], [0, 1, 0, 0, 1]]
    np.testing.assert_array_equal(jaxops.min_reprojection(errors[:1]), errors[0])


def test_only_images_below_the_threshold_are_masked():
    labels = jnp.uint8([[[255, 0, 0]], [[255, 7, 0]], [[0, 0, 0]]])
    warped = jnp.int32([[[[0, 7, -1]], [[7, 255, 0]], [[0, 0, 0]]]])
    mask = functools.partial(jaxops.moving_object_mask, moving_classes=(7, 255, 256))
    keep, iou = jax.jit(mask)(labels, warped, 0.5)
    np.testing.assert_array_equal(iou, [0, 1, np.nan])
    assert keep[:, 0].tolist() == [[False, False, True], [True] * 3, [True] * 3]


def test_scale_gradient_scales_a_tree_and_gets_no_gradient():
    tree = {"a": jnp.ones(2, jnp.bfloat16), "b": (3.0,)}

    def total(tree, scale):
        scaled, count = jaxops.scale_gradient((tree, jnp.int32(2)), scale)
        return count.astype(jnp.bfloat16) * (scaled["a"].sum() + scaled["b"][0])

    value, (by_tree, by_scale) = jax.jit(jax.value_and_grad(total, (0, 1)))(tree, -0.5)
    assert value == 10 and by_scale == 0 and by_tree["b"] == (-1,)
    assert by_tree["a"].dtype == jnp.bfloat16 and by_tree["a"].tolist() == [-1, -1]


def test_scale_gradient_takes_numpy_arrays_under_vmap():
    def total(x, constant, scale):
        return sum(jaxops.scale_gradient((x, constant), scale)).sum()

    constants, scales = np.ones((2, 3), np.float32), np.float32([2, 5])
    gradient = jax.jit(jax.grad(lambda x: jax.vmap(total)(x, constants, scales).sum()))
    assert gradient(jnp.ones((2, 3))).tolist() == [[2, 2, 2], [5, 5, 5]]
