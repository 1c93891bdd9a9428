"""The 3-D ops and layer. They share their checks and their dense driver with the 2-D ones."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import jaxops
from jaxops._src.deform import im2col
from tests.deform.cases import make, on_path
from tests.helpers import (
    DTYPES,
    abstract,
    assert_close,
    assert_matches_reference,
    assert_refused_while_tracing,
    build_layer,
)

PATHS = ("aggregate", "conv_depthwise", "conv_dense")


def volume(path, shape=(1, 3, 4, 5, 8), window=(2, 3, 2), **changes):
    return on_path(path, shape=shape, window=window, **changes)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_each_path_in_each_dtype(path, dtype):
    assert_matches_reference(volume(path, offset_groups=2), dtype, ("x", "kernel", "mask"))


SHAPES = {
    "odd channels": {"op": "conv", "shape": (2, 5, 2, 6, 3), "window": (3, 3, 3)},
    "a run of several chunks": {"op": "conv", "shape": (1, 2, 5, 3, 72), "window": (1, 2, 5)},
    "strides": {
        "op": "aggregate",
        "shape": (1, 6, 5, 7, 48),
        "window": (2, 2, 3),
        "offset_groups": 2,
        "strides": (2, 1, 3),
        "kernel_dilation": (1, 2, 2),
        "padding": ((2, 0), 1, (0, 3)),
    },
    "5x5x5 in groups": {"op": "conv", "shape": (1, 3, 3, 3, 8), "window": (5,) * 3, "groups": 2},
    "7x7x7, depthwise": {"op": "conv", "shape": (1, 2, 3, 2, 4), "window": (7,) * 3, "mask": False},
    "7x7x7 in groups": {"op": "conv", "shape": (1, 2, 2, 2, 6), "window": (7,) * 3, "groups": 3},
}


@pytest.mark.parametrize("name", SHAPES)
def test_shapes_and_options(name):
    assert_matches_reference(make(**SHAPES[name]))


def test_a_dense_call_in_many_chunks(monkeypatch):
    monkeypatch.setattr(im2col, "_CHUNK_BYTES", dict.fromkeys(("cpu", "cuda"), 10_000))
    assert_matches_reference(volume("conv_dense", (2, 3, 4, 7, 8)))


@pytest.mark.parametrize("path", PATHS)
def test_one_plane_gives_the_2d_op(path):
    flat, deep = on_path(path, shape=(2, 4, 5, 8)), volume(path, (2, 1, 4, 5, 8), (1, 3, 3))
    pairs = flat.arrays["offsets"].reshape(2, 1, 4, 5, 9, 2)
    arrays = {
        name: a.reshape(deep.arrays[name].shape)
        for name, a in flat.arrays.items()
        if name != "offsets"
    }
    offsets = np.concatenate([0 * pairs[..., :1], pairs], -1).reshape(2, 1, 4, 5, 27)
    assert_close(deep.replace(**arrays, offsets=offsets).value()[:, 0], flat.value())


def test_the_slope_at_a_whole_position_is_the_right_hand_one():
    x = np.float32([3, 10]).reshape(1, 2, 1, 1, 1)

    def first(dz):
        offsets = jnp.zeros((1, 2, 1, 1, 3)).at[..., 0].set(dz)
        return jaxops.deform_aggregate3d(x, offsets, None, kernel_size=(1, 1, 1)).ravel()[0]

    assert jax.vmap(jax.grad(first))(np.float32([-2, -1, 0, 1, 2])).tolist() == [0, 3, 7, -10, 0]


@pytest.mark.hostile
@pytest.mark.parametrize("path", PATHS)
def test_a_tap_far_outside_adds_nothing(path):
    case = volume(path)
    offsets, mask = case.arrays["offsets"].copy(), case.arrays["mask"].copy()
    far = np.float32([np.inf, -np.inf, 1e32, 2**31, -(2**31), 99])
    taps = np.arange(len(far))
    offsets[0, 1, 1, 1, 3 * taps + taps % 3] = far
    mask[0, 1, 1, 1, taps] = 0
    expected = case.replace(mask=mask).run()
    expected["mask"] = expected["mask"] * (mask != 0)
    assert_close(case.replace(offsets=offsets).run(), expected)


@pytest.mark.hostile
@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("name", ["offsets", "mask"])
def test_a_nan_tap_spoils_only_what_it_feeds(path, name):
    case, voxel = volume(path, offset_groups=2), (0, 1, 2, 3)
    arrays = {key: case.arrays[key].copy() for key in ("offsets", "mask")}
    arrays["offsets"][*voxel, 1] = 1e32
    arrays[name][*voxel, 0] = np.nan
    bad, dy = case.replace(**arrays), case.cotangent()
    got = bad.run(dy)
    assert np.argwhere(np.isnan(got["y"])).tolist() == [[*voxel, c] for c in range(4)]
    assert np.argwhere(np.isnan(got["offsets"])).tolist() == [[*voxel, a] for a in range(3)]
    assert np.argwhere(np.isnan(got["mask"])).tolist() == [[*voxel, 0]]
    assert all(np.isfinite(got[key]).all() for key in ("x", "kernel") if key in got)
    dy[*voxel, :4] = 0
    assert all(np.isfinite(array).all() for key, array in bad.run(dy).items() if key != "y")


def test_a_nan_in_x_reaches_the_cells_that_hold_it():
    x = np.zeros((1, 4, 4, 4, 1), np.float32)
    x[0, 2, 2, 2] = np.nan
    y = jaxops.deform_aggregate3d(x, np.zeros((1, 4, 4, 4, 3), "f"), None, kernel_size=(1, 1, 1))
    assert np.isnan(y).sum() == np.isnan(y[0, 1:3, 1:3, 1:3]).sum() == 8


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("shape", [(0, 3, 4, 5, 8), (1, 1, 4, 5, 8)])
def test_an_empty_result_has_zero_gradients(path, shape):
    got = volume(path, shape, padding="VALID").run()
    assert got["y"].size == 0 and not any(array.any() for array in got.values())


@pytest.mark.parametrize("groups", [1, 2])
def test_a_voxel_that_every_tap_reads_gets_an_accurate_gradient(groups):
    sides = (40, 50, 60)
    offsets = np.float32(0.3 - np.moveaxis(np.indices(sides), 0, -1)[None])
    kernel = np.ones((1, 1, 1, 2 // groups, 2), np.float32)

    def total(x):
        return jaxops.deform_conv3d(x, offsets, kernel, feature_group_count=groups).sum()

    d_x = jax.jit(jax.grad(total))(np.zeros((1, *sides, 2), np.float32))
    weights = (1 - offsets.astype(np.float64) % 1).prod(-1).sum()
    np.testing.assert_allclose(d_x[0, 0, 0, 0], weights * 2 / groups, rtol=2e-6)


@pytest.mark.parametrize("shape", [(1, 128, 128, 128, 3), (2, 128, 128, 128, 32)])
def test_a_large_volume_needs_no_whole_column_buffer(shape):
    types = abstract(*shape), abstract(*shape[:-1], 81), abstract(3, 3, 3, shape[-1], shape[-1])
    memory = jax.jit(jaxops.deform_conv3d).lower(*types).compile().memory_analysis()
    assert memory.temp_size_in_bytes <= 64 << 20


@pytest.mark.large
@pytest.mark.parametrize("shape", [(1, 128, 128, 128, 3), (2, 128, 128, 128, 32)])
def test_a_large_volume_without_offsets_is_a_convolution(shape):
    x = jax.random.normal(jax.random.key(0), shape)
    kernel = jax.random.normal(jax.random.key(1), (3, 3, 3, shape[-1], 4))
    layout = ("NDHWC", "DHWIO", "NDHWC")
    expected = jax.lax.conv_general_dilated(x, kernel, (1,) * 3, "SAME", dimension_numbers=layout)
    assert_close(jaxops.deform_conv3d(x, jnp.zeros((*shape[:-1], 81)), kernel), expected)


GOOD = {
    "x": abstract(1, 4, 5, 6, 2),
    "offsets": abstract(1, 4, 5, 6, 81),
    "kernel": abstract(3, 3, 3, 2, 7),
}
REFUSED = {
    r"x.transpose\(0, 2, 3, 4, 1\)": {"x": abstract(1, 2, 4, 5, 6)},
    r"kernel.transpose\(2, 3, 4, 1, 0\)": {"kernel": abstract(7, 2, 3, 3, 3)},
    r"\(KD, KH, KW, C / feature_group_count, F\)": {"kernel": abstract(3, 3, 2, 7)},
    r"KD \* KH \* KW \* 3\).*needs 81": {"offsets": abstract(1, 4, 5, 6, 54)},
    "strides must be .* or three of them": {"strides": (1, 1)},
    "each of the 3 axes": {"padding": (1, 1)},
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_wrong_call_is_refused(message):
    arguments, modules = GOOD | REFUSED[message], (jaxops, jaxops.reference)
    assert_refused_while_tracing("deform_conv3d", arguments, ValueError, message, modules)


@pytest.mark.parametrize("size", [3, (3, 3)])
def test_aggregation_needs_three_sizes(size):
    arguments = {"x": GOOD["x"], "offsets": GOOD["offsets"], "mask": None, "kernel_size": size}
    assert_refused_while_tracing("deform_aggregate3d", arguments, ValueError, "three", [jaxops])


X = np.random.default_rng(0).standard_normal((2, 1, 3, 4, 5, 4), np.float32)


def test_a_fresh_layer_is_flax_s_conv():
    options = {"strides": (1, 2, 1), "feature_group_count": 2}
    layer = jaxops.linen.DeformConv(6, (3, 1, 2), modulated=True, offset_group_count=2, **options)
    variables = jax.jit(layer.init)(jax.random.key(0), X)
    assert variables["params"]["offset_predictor"]["kernel"].shape == (3, 1, 2, 4, 2 * 6 * 4)
    own = {name: variables["params"][name] for name in ("kernel", "bias")}
    expected = linen.Conv(6, (3, 1, 2), **options).apply({"params": own}, X)
    assert_close(jax.jit(layer.apply)(variables, X), expected)


def test_a_layer_predicts_three_offsets_and_then_a_logit_for_each_tap():
    layer = jaxops.nnx.DeformConv(4, 6, (2, 1, 1), modulated=True, rngs=nnx.Rngs(0))
    layer.offset_predictor.bias[...] = bias = jnp.linspace(-1, 1, 8)
    x, each = X[0, 0], functools.partial(jnp.tile, reps=(3, 4, 5, 1))
    mask = each(2 * jax.nn.sigmoid(bias[6:]))
    assert_close(layer(x), jaxops.deform_conv3d(x, each(bias[:6]), layer.kernel[...], mask))


def test_an_int_still_means_a_square():
    layer = jaxops.linen.DeformConv(6, 3)
    assert jax.eval_shape(layer.init, jax.random.key(0), X[0])["params"]["kernel"].ndim == 4


@pytest.mark.parametrize("name", ["DeformKernel", "CondConv"])
def test_the_other_layers_refuse_three_sizes(name):
    with pytest.raises(ValueError, match=r"kernel_size must be .* or a pair"):
        build_layer("nnx", name, 4, 4, (3, 3, 3))
