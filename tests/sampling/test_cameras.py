"""`pose_matrix`."""

import jax
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

import jaxops
from tests.helpers import assert_close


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
