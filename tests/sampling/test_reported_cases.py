"""Cases from public bug reports, and a real stereo pair."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import ndimage

import jaxops
from examples.joint_depth import stereo
from tests.helpers import assert_close
from tests.sampling import cases

pytestmark = pytest.mark.hostile


@pytest.mark.parametrize("mode", cases.MODES)
def test_wild_grids(mode):
    """PyTorch, reports 35202 and 24823."""
    grid = jnp.array([[[-10059144, 67680944], [1e20, 1e20], [jnp.inf, 0], [0, jnp.nan]]])
    y = jaxops.grid_sample(jnp.ones((1, 480, 640, 1)), grid, mode=mode)
    np.testing.assert_array_equal(y.ravel(), [0, 0, 0, np.nan])


def test_a_half_image_keeps_float32_coordinates():
    """PyTorch, report 94733. In float16 these positions would be whole numbers."""
    x = (jnp.arange(4000) % 2).astype(jnp.float16).reshape(1, 1, 4000, 1)
    y = jaxops.grid_sample(x, jnp.array([[[3000.25, 0], [3001.25, 0]]]), normalized=False)
    assert y.dtype == np.float16 and y.ravel().tolist() == [0.25, 0.75]


@pytest.mark.parametrize("padding", cases.PADDINGS)
@pytest.mark.parametrize("shape", [(7, 33, 3), (7, 9, 4), (3, 5, 7, 1)])
def test_whole_positions_return_the_image_bit_for_bit(shape, padding):
    """PyTorch, report 195497."""
    x = np.random.default_rng(0).choice(np.float32([-0.0, 0, 0.1, -3e38, 3e38, 1e-30]), (1, *shape))
    grid = np.stack(np.indices(shape[:-1], np.float32)[::-1], -1)[None]
    y = jaxops.grid_sample(x, grid, padding_mode=padding, normalized=False)
    assert np.asarray(y).tobytes() == x.tobytes()


@pytest.mark.parametrize("padding", cases.PADDINGS)
def test_holes_and_points_behind_the_camera(padding):
    """Kornia, report 4555."""
    case = cases.warp((2, 6, 8, 3), padding_mode=padding)
    depth, pose = np.ones((2, 6, 8), np.float32), np.tile(np.eye(4, dtype=np.float32), (2, 1, 1))
    depth[0, ::2, ::3], pose[1, 2, 3] = 0, -2
    got = case.replace(depth=depth, pose=pose).run()
    lost = np.stack([depth[0] == 0, np.full((6, 8), True)])
    np.testing.assert_array_equal(got["flags"][0], ~lost)
    assert_close(got["y"], np.where(lost[..., None], 0, case.arrays["source"]))
    assert not got["y"][lost].any() and not got["depth"][lost].any()
    assert not any(got[name][1].any() for name in case.arrays)
    assert all(np.isfinite(got[name]).all() for name in case.arrays)


def test_no_rotation_has_a_gradient():
    """Kornia, report 611."""
    zero = jnp.zeros(3)
    np.testing.assert_array_equal(jaxops.pose_matrix(zero, zero), np.eye(4))
    assert jax.grad(lambda v: jaxops.pose_matrix(v, zero)[1, 0])(zero).tolist() == [0, 0, 1]


def test_the_stereo_pair_agrees_best_at_its_true_depth():
    pair = stereo.load()
    known = np.isfinite(pair.depth[0])
    scored = ndimage.binary_erosion(known, np.ones((3, 3))) & (np.arange(741) >= 96)
    assert scored.sum() == 257_759

    def loss(depth):
        view = pair.right
        if depth is not None:
            view = view._replace(image=view.seen_from(depth, pair.intrinsics))
        return np.asarray(jaxops.photometric_loss(view.image, pair.left))[0][scored].mean()

    depths = [pair.depth, 1.1 * pair.depth, 0.9 * pair.depth, np.full_like(pair.depth, 2.75), None]
    expected = [0.0396, 0.2039, 0.2075, 0.2201, 0.2607]
    np.testing.assert_allclose([loss(depth) for depth in depths], expected, atol=1e-4)
