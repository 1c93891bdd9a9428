"""The pieces without a kernel."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

import jaxops
from tests.helpers import assert_close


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


@pytest.mark.parametrize("angle", [1e-30, 1e-4, 0.05, 0.99, 1.01, 1.99, 2.01, 3, 40])
def test_poses_at_any_angle(x64, angle):
    v, t = angle * np.array([0.6, 0, -0.8]), np.array([1.0, 2, 3])
    pose = jaxops.pose_matrix(v, t)
    assert_close(pose[:3], np.column_stack([Rotation.from_rotvec(v).as_matrix(), t]), 1e-14)
    assert_close(jaxops.pose_matrix(v, t, invert=True) @ pose, np.eye(4), 1e-14)
    steps = [Rotation.from_rotvec(v + s * 1e-6 * np.eye(3)).as_matrix() for s in (1, -1)]
    slope = jax.jacobian(jaxops.pose_matrix)(v.astype(np.float32), t.astype(np.float32))
    assert slope.dtype == np.float32
    assert_close(np.moveaxis(slope[:3, :3], -1, 0), (steps[0] - steps[1]) / 2e-6)
