"""Sums of millions of like terms, of which float32 would round every one the same way."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.helpers import assert_close
from tests.sparse.cases import tensor

PLANE, TOLERANCE = (1080, 1920), 1e-4


def gradient_of_mean(function, x, *others):
    return jax.jit(jax.grad(lambda *arrays: function(*arrays).mean()))(x, *others)


@pytest.mark.parametrize("mode", ["bilinear", "nearest", "bicubic"])
@pytest.mark.parametrize("channels", [1, 3])
def test_a_grid_that_is_clamped_to_one_pixel(mode, channels):
    def sample(x, grid):
        return jaxops.grid_sample(x, grid, mode=mode, padding_mode="border")

    got = gradient_of_mean(sample, jnp.ones((1, 8, 9, channels)), jnp.full((1, *PLANE, 2), 5.0))
    assert_close(got, jnp.zeros_like(got).at[0, -1, -1].set(1 / channels), TOLERANCE)


def test_a_volume_that_is_sampled_in_one_cell():
    got = gradient_of_mean(
        jaxops.grid_sample, jnp.ones((2, 2, 2, 2, 1)), jnp.zeros((2, 2**20 + 9, 3))
    )
    assert_close(got, np.full(got.shape, 1 / 16), TOLERANCE)


def test_a_warp_that_leaves_the_picture():
    def warp(source, depth):
        pose = jnp.eye(4).at[:2, 3].set(-1e4)[None]
        return jaxops.warp_by_depth(source, depth, pose, jnp.eye(3)[None])[0]

    got = gradient_of_mean(warp, jnp.ones((1, *PLANE, 1)), jnp.ones((1, *PLANE)))
    assert_close(got, jnp.zeros_like(got).at[0, 0, 0].set(1), TOLERANCE)


@pytest.mark.parametrize("op", ["depthwise", "dense", "aggregate"])
def test_taps_that_all_land_on_one_pixel(op):
    def deform(x, offsets):
        if op == "aggregate":
            return jaxops.deform_aggregate2d(
                x, offsets, jnp.ones((1, *PLANE, 1)), kernel_size=(1, 1)
            )
        groups, kernel = (2, jnp.ones((1, 2))) if op == "depthwise" else (1, jnp.eye(2))
        return jaxops.deform_conv2d(x, offsets, kernel[None, None], feature_group_count=groups)

    offsets = -np.moveaxis(np.indices(PLANE, np.float32), 0, -1)[None]
    got = gradient_of_mean(deform, jnp.ones((1, *PLANE, 2)), offsets)
    assert_close(got, jnp.zeros_like(got).at[0, 0, 0].set(1 / 2), TOLERANCE)


def small_dense_kernel_gradient(x):
    def deform(kernel, x):
        return jaxops.deform_conv2d(x, jnp.zeros_like(x), kernel)

    return gradient_of_mean(deform, jnp.ones((1, 1, 2, 2)), x)


@pytest.mark.parametrize(
    "shape", [(1, *PLANE), (3, 541, 1283), (500, 64, 64), (300_007, 1, 1)], ids=str
)
def test_a_small_dense_kernel_that_meets_a_vast_number_of_pixels(shape):
    got = small_dense_kernel_gradient(jnp.ones((*shape, 2)))
    assert_close(got, np.full(got.shape, 1 / 2), TOLERANCE)


@pytest.mark.parametrize("shape", [(500, 64, 64), (300_007, 1, 1)], ids=str)
def test_the_same_kernel_exported_for_any_batch(shape):
    any_batch = jax.ShapeDtypeStruct((*jax.export.symbolic_shape("n"), *shape[1:], 2), np.float32)
    exported = jax.export.export(
        jax.jit(small_dense_kernel_gradient), disabled_checks=jaxops.EXPORT_CHECKS
    )(any_batch)
    got = exported.call(jnp.ones((*shape, 2)))
    assert_close(got, np.full(got.shape, 1 / 2), TOLERANCE)


@pytest.mark.parametrize("channels", [1, 4])
@pytest.mark.parametrize(("sampling_ratio", "bins"), [(None, 28), (2, 14), (28, 1)])
def test_boxes_that_all_lie_on_one_pixel(sampling_ratio, bins, channels):
    def crop(pyramid, boxes, levels):
        options = {"output_size": bins, "sampling_ratio": sampling_ratio, "spatial_scale": (1, 0.5)}
        return jaxops.roi_align(pyramid, boxes, levels, **options)

    pyramid = [jnp.ones((1, side, side, channels)) for side in (8, 4)]
    boxes, levels = jnp.tile(jnp.float32([0, 0, 0.25, 0.25]), (1, 3000, 1)), np.arange(3000) % 2
    for got in gradient_of_mean(crop, pyramid, boxes, levels[None]):
        assert_close(got, jnp.zeros_like(got).at[0, 0, 0].set(0.5 / channels), TOLERANCE)


def test_a_bin_that_covers_a_whole_picture():
    """On a ramp, the mean is the box's centre, which each end moves by half."""

    def mean(box, ramp):
        return jaxops.roi_align(ramp, box[None], output_size=1).sum()

    ramp = jnp.broadcast_to(1e4 + jnp.arange(1920.0)[:, None], (*PLANE, 1))
    value, d_box = jax.jit(jax.value_and_grad(mean))(jnp.float32([1, 1, 1919, 1079]), ramp)
    assert_close((value, d_box), (1e4 + 959.5, np.array([0.5, 0, 0.5, 0])), TOLERANCE)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_16_bit_row_that_is_taken_thousands_of_times(dtype):
    def total(x):
        return jaxops.take_neighbors(x, np.zeros((512, 8), np.int32)).astype(np.float32).sum()

    got = jax.jit(jax.grad(total))(jnp.ones(400, dtype))
    np.testing.assert_array_equal(got, jnp.zeros_like(got).at[0].set(4096), strict=True)


@pytest.mark.parametrize("dtype", ["int32", "uint32", "int8"])
def test_a_few_rows_that_are_taken_a_million_times(dtype):
    x = np.arange(1, 13, dtype=np.float32).reshape(2, 3, 2)
    index = np.resize([0, 0, 2, -1, 3], (2, 10**6)).astype(dtype)
    expected = np.pad(x, ((0, 0), (0, 1), (0, 0)))[:, np.resize([0, 0, 2, 3, 3], 10**6)]
    np.testing.assert_array_equal(jax.jit(jaxops.take_rows)(x, index), expected)
    got = gradient_of_mean(jaxops.take_rows, x, index)
    assert_close(got, np.broadcast_to([[0.1], [0], [0.05]], x.shape), TOLERANCE)


def test_points_that_share_a_voxel():
    points = jnp.full((2 * 10**6, 3), 0.5)
    x, _ = jaxops.voxelize(points, jnp.full((len(points), 1), 0.1), voxel_size=1, capacity=1)
    assert_close(x.features, np.full((1, 1), 0.1), TOLERANCE)

    def read(features, points):
        return jaxops.devoxelize(
            x.replace(features=features), points, voxel_size=1, method="nearest"
        )

    assert_close(gradient_of_mean(read, x.features, points), np.ones((1, 1)), TOLERANCE)


def test_a_kernel_that_meets_millions_of_sites():
    x = tensor(np.indices((1, 1000, 2000, 1)).reshape(4, -1).T)

    def convolve(kernel, x):
        return jaxops.sparse_conv3d(x, kernel).features

    got = gradient_of_mean(convolve, jnp.ones((1, 1, 1, 1, 1)), x)
    assert_close(got, np.ones(got.shape), TOLERANCE)


def test_a_box_that_meets_a_million_others():
    box, other = jnp.array([[[0, 0, 4, 2, 0.1]], [[1, 0.3, 3, 2, 0.4]]])
    got = gradient_of_mean(jaxops.rotated_box_iou, box, jnp.tile(other, (10**6, 1)))
    assert_close(got, gradient_of_mean(jaxops.rotated_box_iou, box, other), TOLERANCE)
