"""Values and gradients against the reference, a plain convolution and finite differences."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops._src.deform import im2col
from tests.deform.cases import PATHS, make, on_path
from tests.helpers import DTYPES, TOLERANCE, assert_close


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("channels", [16, 6], ids=["packed", "odd"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_kernel_variant(path, channels, dtype):
    case = on_path(path, shape=(2, 9, 19, channels), offset_groups=2).astype(dtype)
    with jax.enable_x64(dtype == "float64"):
        got = case.run()
        assert {value.dtype.name for value in got.values()} == {dtype}
        assert_close(got, case.expected(), TOLERANCE[dtype])


LAYOUTS = {
    "many_tiles": {"shape": (1, 70, 37, 32)},
    "wide_groups": {"shape": (1, 5, 6, 600), "offset_groups": 2},
    "ragged_chunks": {"shape": (1, 5, 6, 88), "offset_groups": 2},
    "crossing_groups": {"shape": (1, 5, 6, 48), "offset_groups": 3, "scope_groups": 4},
    "one_group_a_channel": {"shape": (1, 5, 6, 4), "offset_groups": 4, "scope_groups": 4},
    "large_window": {"shape": (1, 9, 8, 8), "window": (5, 7), "scope": (6, 9)},
    "small_scope": {"window": (4, 3), "scope": (1, 2)},
    "one_tap": {"window": (1, 1), "scope": (2, 2)},
    "one_row": {"shape": (2, 1, 300, 8)},
    "one_column": {"shape": (2, 300, 1, 8)},
    "strided": {"strides": (3, 2), "kernel_dilation": (1, 2), "padding": ((4, 0), 3)},
    "far_flung": {"shape": (1, 80, 80, 4), "spread": 40.0},
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "path",
    ["aggregate", "conv_depthwise", "conv_dense", "kernel_depthwise", "kernel_depthwise_both"],
)
def test_layouts(path, layout):
    case = on_path(path, **LAYOUTS[layout])
    assert_close(case.run(), case.expected())


@pytest.mark.parametrize("path", [path for path in PATHS if "dense" in path])
@pytest.mark.parametrize("chunk_bytes", [1, 6000])
def test_dense_path_in_several_chunks(path, chunk_bytes, monkeypatch):
    monkeypatch.setattr(im2col, "_CHUNK_BYTES", dict.fromkeys(im2col._CHUNK_BYTES, chunk_bytes))
    jax.clear_caches()
    case = on_path(path, shape=(2, 7, 11, 8), features=6)
    assert "while" in jax.jit(case.function()).lower(case.arrays).as_text()
    assert_close(case.run(), case.expected())
    jax.clear_caches()


@pytest.mark.parametrize("path", ["conv_depthwise", "conv_dense", "kernel_depthwise_both"])
@pytest.mark.parametrize(
    ("data", "side"), [("float32", d) for d in DTYPES[1:]] + [("float64", "float16")]
)
def test_offsets_and_mask_keep_their_own_dtype(path, data, side, x64):
    case = on_path(path).astype(data).astype(side, ("offsets", "mask", "kernel_offsets"))
    got, expected = case.run(), case.expected()
    for name, array in {"y": case.arrays["x"], **case.arrays}.items():
        assert got[name].dtype == array.dtype
        assert_close(got[name], expected[name], max(TOLERANCE[data], TOLERANCE[array.dtype.name]))


@pytest.mark.parametrize("path", PATHS)
def test_each_gradient_alone_and_by_finite_differences(path, x64):
    case = on_path(path, shape=(2, 4, 5, 4)).astype(np.float64)
    dy, together = case.cotangent(), case.run()
    rng, step = np.random.default_rng(2), 1e-7
    for name, array in case.arrays.items():
        loss = jax.jit(lambda a, name=name: jnp.vdot(case.function()({**case.arrays, name: a}), dy))
        gradient = jax.grad(loss)(array)
        assert_close(gradient, together[name], TOLERANCE["float64"])
        direction = rng.normal(size=array.shape)
        slope = (loss(array + step * direction) - loss(array - step * direction)) / (2 * step)
        np.testing.assert_allclose(np.vdot(gradient, direction), slope, rtol=1e-5)


def test_unwanted_gradients_are_not_computed():
    case = make("conv")
    loss = lambda kernel: case.function()({**case.arrays, "kernel": kernel}).sum()  # noqa: E731
    text = jax.jit(jax.grad(loss)).lower(case.arrays["kernel"]).as_text()
    (line,) = (line for line in text.splitlines() if "depthwise_bwd" in line)
    assert "results = 16 " in line  # slot 4 alone


@pytest.mark.parametrize("groups", [1, 2, 8])
@pytest.mark.parametrize(
    "geometry",
    [{}, {"strides": (2, 2)}, {"padding": "VALID", "kernel_dilation": (2, 1), "strides": (1, 3)}],
)
def test_zero_offsets_equal_a_plain_convolution(groups, geometry):
    case = make(
        "conv", (2, 8, 9, 8), window=(3, 2), groups=groups, mask=False, spread=0, **geometry
    )
    expected = jax.lax.conv_general_dilated(
        case.arrays["x"],
        case.arrays["kernel"],
        geometry.get("strides", (1, 1)),
        geometry.get("padding", "SAME"),
        rhs_dilation=geometry.get("kernel_dilation"),
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        feature_group_count=groups,
    )
    assert_close(case.value(), expected)


@pytest.mark.parametrize("path", PATHS)
def test_the_result_repeats_bit_for_bit(path):
    case = on_path(path, shape=(2, 40, 40, 16))
    function = jax.jit(case.function())
    first = function(case.arrays)
    for _ in range(5):
        np.testing.assert_array_equal(function(case.arrays), first)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_every_16_bit_value_is_read_and_rounded_as_numpy_does(dtype):
    x = np.arange(2**16, dtype=np.uint16).view(dtype).reshape(1, 1, -1, 1)
    with np.errstate(all="ignore"):
        wide = x.astype(np.float32)
        x = np.where(np.isfinite(wide) & ((wide == 0) | (np.abs(wide) > 1e-30)), x, x[0, 0, 0])
        for factor in np.float32([1, 1.5, 1 / 3, 1e-3]):
            expected = (x.astype(np.float32) * factor).astype(dtype)
            offsets = np.zeros((1, 1, 2**16, 2), np.float32)
            mask = np.full(x.shape, factor)
            got = jaxops.deform_aggregate2d(x, offsets, mask, kernel_size=(1, 1))
            np.testing.assert_array_equal(np.float32(got), np.float32(expected))


def test_precision_follows_the_default_and_the_argument():
    case = make("conv", groups=1)

    def lowered(**options):
        function = lambda a: jaxops.deform_conv2d(**a, **options)  # noqa: E731
        return jax.jit(function).lower(case.arrays).as_text()

    assert "HIGHEST" in lowered()
    assert "HIGHEST" not in lowered(precision=jax.lax.Precision.DEFAULT)
    with jax.default_matmul_precision("default"):
        assert "HIGHEST" not in lowered()
        assert "HIGHEST" in lowered(precision="highest")
