"""Hostile values, whole positions and empty arrays."""

import numpy as np
import pytest

from tests.deform.cases import PATHS, make, on_path, paths_with
from tests.helpers import Case, assert_close

FAR = [np.inf, -np.inf, 1e32, -1e32, 2.0**31, -(2.0**31), 2.0**30, -(2.0**30), 2.0**32, 1001.0]
SIDE_INPUTS = [(a, p) for a in ("offsets", "kernel_offsets", "mask") for p in paths_with(a)]


@pytest.mark.hostile
@pytest.mark.parametrize(("name", "path"), [pair for pair in SIDE_INPUTS if pair[0] != "mask"])
@pytest.mark.parametrize("axis", [0, 1])
def test_far_taps_add_nothing_and_have_no_gradient(name, path, axis):
    case = on_path(path)
    far = case.arrays[name].copy()
    far[..., axis::2] = np.resize(np.float32(FAR), far[..., axis::2].shape)
    for key, value in case.replace(**{name: far}).run().items():
        np.testing.assert_array_equal(value, 0, err_msg=key)


def _poisoned(name, path):
    """A case with a NaN in the second of two groups, its clean copy, its place and its features."""
    case = on_path(path, offset_groups=2, scope_groups=2)
    array = case.arrays[name].copy()
    pixel = (0, 0, 0) if array.shape[1] == 1 else (0, 2, 3)
    place = (*pixel, array.shape[-1] // 2 + 4)
    if name != "mask":
        array[(*pixel, place[-1] + 1)] = np.inf  # the other coordinate must not hide the NaN
    clean = case.replace(**{name: array.copy()})
    array[place] = np.nan
    fed = np.zeros(case.cotangent().shape, bool)
    fed[(0, ...) if array.shape[1] == 1 else pixel][..., 4:] = True
    return case.replace(**{name: array}), clean, place, fed


@pytest.mark.parametrize(("name", "path"), SIDE_INPUTS)
def test_a_nan_spoils_exactly_what_its_group_feeds(name, path):
    case, clean, place, fed = _poisoned(name, path)
    got, expected = case.run(), clean.run()
    assert_close(got["y"], np.where(fed, np.nan, expected["y"]))
    assert np.isnan(got[name][place])
    if name == "offsets":
        assert_close(got["x"], expected["x"])
    for key in case.arrays.keys() - {"kernel"}:
        assert_close(got[key][1], expected[key][1])
    for key in case.arrays:
        first_group = np.s_[..., : got[key].shape[-1] // 2]
        assert_close(got[key][first_group], expected[key][first_group])


@pytest.mark.parametrize(("name", "path"), SIDE_INPUTS)
def test_a_zero_cotangent_masks_a_nan(name, path):
    case, clean, _, fed = _poisoned(name, path)
    dy = np.where(fed, np.float32(0), case.cotangent())
    got, expected = case.run(dy), clean.run(dy)
    del got["y"], expected["y"]
    assert_close(got, expected)


@pytest.mark.parametrize("path", paths_with("offsets"))
def test_a_nan_offset_keeps_a_nan_cotangent_out_of_d_x(path):
    case = on_path(path)
    case = case.replace(offsets=np.full_like(case.arrays["offsets"], np.nan))
    np.testing.assert_array_equal(case.run(case.value())["x"], 0)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("spread", [0, 2])
def test_a_bad_pixel_reaches_only_the_samples_whose_cell_holds_it(path, value, spread):
    case = on_path(path, spread=spread)
    x = case.arrays["x"].copy()
    x[0, 0, 0, 1] = x[1, -1, -1, 6] = x[1, 2, 3, 0] = value
    case = case.replace(x=x)
    if "kernel_offsets" in case.arrays:
        case = case.replace(kernel_offsets=case.arrays["kernel_offsets"].clip(-0.4, 0.4))
    spoilt = ~np.isfinite(case.value())
    assert 0 < spoilt.mean() < 0.5
    np.testing.assert_array_equal(spoilt, ~np.isfinite(case.expected()["y"]))


@pytest.mark.parametrize("path", paths_with("kernel"))
def test_a_bad_weight_stays_in_its_feature(path):
    case = on_path(path)
    kernel = case.arrays["kernel"].copy()
    kernel[1, 1, 0, 5] = np.nan
    got, expected = case.replace(kernel=kernel).value(), case.value()
    assert np.isnan(got[..., 5]).any()
    assert_close(np.delete(got, 5, -1), np.delete(expected, 5, -1))


@pytest.mark.parametrize(
    ("row", "value", "slope"),
    [(-2, 0, 0), (-1.5, 0, 0), (-1, 0, 3), (0, 3, 2), (1, 5, 6), (2, 11, -11), (3, 0, 0)],
)
@pytest.mark.parametrize("features", [1, 2], ids=["depthwise", "dense"])
def test_whole_positions_take_the_right_hand_slope(row, value, slope, features):
    column, offsets = np.float32([3, 5, 11]), np.float32([row, 0]).reshape(1, 1, 1, 2)
    dy = np.float32([1, 0][:features]).reshape(1, 1, 1, features)
    image = {"x": column.reshape(1, 3, 1, 1), "kernel": np.ones((1, 1, 1, features), np.float32)}
    got = Case("deform_conv2d", {**image, "offsets": offsets}, {"strides": 3}).run(dy)
    assert (got["y"].flat[0], got["offsets"].flat[0]) == (value, slope)

    scope = {"x": np.ones((1, 1, 1, 1), np.float32), "kernel_offsets": offsets - np.float32([1, 0])}
    scope["kernel"] = np.tile(column.reshape(3, 1, 1, 1), features)
    got = Case("deform_kernel2d", scope, {"kernel_size": (1, 1)}).run(dy)
    assert (got["y"].flat[0], got["kernel_offsets"].flat[0]) == (value, slope)


@pytest.mark.parametrize(("dtype", "width"), [("float16", 1100), ("float32", 2**23 + 8)])
def test_accuracy_does_not_fall_with_image_size(dtype, width):
    x = (np.arange(width) % 2).astype(dtype).reshape(1, 1, width, 1)
    offsets = np.tile(np.array([0, 0.25], dtype), (1, 1, width, 1))
    arrays = {"x": x, "offsets": offsets, "mask": np.ones_like(x)}
    y = Case("deform_aggregate2d", arrays, {"kernel_size": (1, 1)}).value()
    np.testing.assert_array_equal(y[0, 0, -4:-1, 0], [0.25, 0.75, 0.25])


def test_16_bit_gradients_are_summed_in_float32():
    """All 4,096 taps point at one pixel; a bfloat16 sum would stall at 256."""
    offsets = -np.float32(np.indices((64, 64)).transpose(1, 2, 0))[None]
    x = np.ones((1, 64, 64, 8), "bfloat16")
    case = Case("deform_conv2d", {"x": x, "offsets": offsets, "kernel": x[:, :1, :1]})
    case.options["feature_group_count"] = 8
    got = case.run(np.ones_like(x))
    np.testing.assert_array_equal(np.float32(got["x"][0, 0, 0]), 4096)
    np.testing.assert_array_equal(np.float32(got["kernel"]), 4096)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize(
    ("shape", "out"),
    [((0, 5, 6, 8), (0, 3, 4)), ((2, 2, 6, 8), (2, 0, 4)), ((2, 5, 1, 8), (2, 3, 0))],
)
def test_empty_results_have_zero_gradients(path, shape, out):
    case = on_path(path, shape=shape, padding="VALID")
    got = case.run()
    assert got.pop("y").shape == (*out, 8)
    assert_close(got, {name: np.zeros_like(array) for name, array in case.arrays.items()})


@pytest.mark.hostile
def test_the_largest_padding_and_stride_do_not_overflow():
    case = make("conv", (1, 2, 2, 4), strides=2**29 - 8, padding=2**29 - 8)
    offsets = case.arrays["offsets"].copy()
    offsets[..., :4] = [2**29, -(2**29), 2**30 - 64, -(2**30) + 64]
    case = case.replace(offsets=offsets)
    assert_close(case.run(), case.expected())
