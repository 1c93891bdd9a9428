"""`affine_grid`."""

import jax
import numpy as np
import pytest

import jaxops
from tests.helpers import abstract, assert_close, assert_refused_while_tracing, uniform


@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize("size", [(3, 5), (1, 4), (2, 3, 4)])
def test_the_identity_samples_each_pixel_s_centre(size, align_corners):
    axes, x = len(size), uniform(np.random.default_rng(0), 2, *size, 3)
    theta = np.tile(np.eye(axes, axes + 1, dtype=np.float32), (2, 1, 1))
    grid = jaxops.affine_grid(theta, size=size, align_corners=align_corners)
    assert_close(jaxops.grid_sample(x, grid, align_corners=align_corners), x)


@pytest.mark.parametrize("batch", [(), (2,), (2, 1)])
def test_a_volume_s_points_are_mapped_as_x_y_z(batch):
    theta = uniform(np.random.default_rng(0), *batch, 3, 4)
    z, y, x = np.meshgrid([-0.5, 0.5], [0], [-0.75, -0.25, 0.25, 0.75], indexing="ij")
    expected = np.einsum("...ij,jdhw->...dhwi", theta, np.stack([x, y, z, np.ones_like(x)]))
    assert_close(jaxops.affine_grid(theta, size=(2, 1, 4)), expected)


def test_a_16_bit_map_gives_float32_points():
    grid = jax.eval_shape(
        lambda theta: jaxops.affine_grid(theta, size=(4, 5)), abstract(1, 2, 3, dtype=np.float16)
    )
    assert (grid.shape, grid.dtype) == ((1, 4, 5, 2), np.float32)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"theta": abstract(1, 3, 3)}, "Leave out its last row"),
        ({"size": (1, 3, 4, 5)}, r"size must be \(H, W\).*no batch or channel axis"),
        ({"size": (0, 5)}, "positive"),
        ({"align_corners": None}, "align_corners"),
    ],
)
def test_wrong_calls(changes, message):
    arguments = {"theta": abstract(1, 2, 3), "size": (4, 5)} | changes
    assert_refused_while_tracing("affine_grid", arguments, ValueError, message, [jaxops])
