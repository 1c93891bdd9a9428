"""Hostile coordinates, pixels and cameras."""

import hypothesis
import hypothesis.strategies as st
import jax
import numpy as np
import pytest

import jaxops
from tests.helpers import TOLERANCE, assert_close
from tests.sampling import cases
from tests.sampling.cases import MODES, PADDINGS

pytestmark = pytest.mark.hostile
INF, NAN = np.inf, np.nan


def at(points, shape=(1, 4, 5, 3), **options):
    case = cases.sampling(shape, (1,), normalized=False, **options)
    return case.replace(grid=np.float32([points]))


@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize("mode", MODES)
def test_a_nan_point_spoils_itself_alone(mode, padding):
    options = {"mode": mode, "padding_mode": padding}
    bad = [NAN, 1.5] if padding != "reflection" else [1.5, -INF]
    dy = np.float32([[[0, 0, 1], [0, 0, 0], [1, 2, 3]]])
    got = at([bad, bad, [2.2, 1.3]], **options).run(dy)
    alone = at([[2.2, 1.3]], **options).run(dy[:, 2:])
    assert np.isnan(got["y"][0, :2]).all()
    np.testing.assert_array_equal(
        got["grid"][0, :2], [[0 if mode == "nearest" else NAN] * 2, [0, 0]]
    )
    assert_close({"y": got["y"][:, 2:], "x": got["x"], "grid": got["grid"][:, 2:]}, alone)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("far", [2.0**30, 2.0**31, 2.0**63, 1e32, INF])
def test_far_points(mode, far):
    points = [[far, 1], [-far, 2], [3, far], [-far, -far]]
    got = at(points, mode=mode).run()
    assert not any(array.any() for array in got.values())

    case = at(points, mode=mode, padding_mode="border")
    got = case.run()
    assert_close(got["y"][0], case.arrays["x"][0, [1, 2, 3, 0], [4, 0, 3, 0]])
    assert not got["grid"][np.abs(case.arrays["grid"]) == far].any()

    if far < INF:
        case = at(points, mode=mode, padding_mode="reflection")
        y = case.replace(x=np.ones((1, 4, 5, 3), np.float32)).value()
        assert_close(y, np.ones((1, 4, 3)))


def test_the_slope_is_zero_on_a_clamp_and_turns_in_a_mirror():
    ramp = np.arange(5, dtype=np.float32).reshape(1, 1, 5, 1)
    points = [[u, 0] for u in (-1.5, 0, 2, 4, 4.5, 9)]
    slopes = {
        "zeros": [0, 1, 1, -4, -4, 0],
        "border": [0, 0, 1, 0, 0, 0],
        "reflection": [-1, 0, 1, 0, -1, 1],
    }
    for padding, expected in slopes.items():
        case = at(points, padding_mode=padding, align_corners=True).replace(x=ramp)
        assert case.run(np.ones((1, 6, 1), np.float32))["grid"][0, :, 0].tolist() == expected


def test_nearest_rounds_halves_to_even():
    case = at([[u, 0] for u in (-0.5, 0.5, 1.5, 2.5, 4.5)], mode="nearest")
    assert case.replace(
        x=np.int32([1, 2, 3, 4, 5]).reshape(1, 1, 5, 1)
    ).value().ravel().tolist() == [1, 1, 3, 3, 5]


@pytest.mark.parametrize(
    "dtype", ["bool", "uint8", "int16", "uint32", "int64", "float16", "bfloat16", "float64"]
)
@pytest.mark.parametrize("channels", [1, 3, 80])
def test_nearest_copies_exactly(x64, dtype, channels):
    x = np.random.default_rng(0).integers(-(2**62), 2**62, (1, 4, 5, channels))
    x = (x % 2 if dtype == "bool" else x % 99 if "float" in dtype else x).astype(dtype)
    y = at([[3, 2], [9, 0], [NAN, 0]], mode="nearest").replace(x=x).value()[0]
    assert y.dtype == dtype and y[0].tobytes() == x[0, 2, 3].tobytes() and not y[1].any()
    assert np.isnan(y[2].astype(np.float32)).all() if "float" in dtype else not y[2].any()


@pytest.mark.parametrize("mode", MODES)
def test_a_bad_pixel_reaches_only_the_points_that_tap_it(mode):
    case = at([[0.2, 0.2], [-7, 0], [4.5, 3.5]], mode=mode)
    case.arrays["x"][0, 0, 0] = [NAN, INF, 0]
    got = case.run()
    assert np.isfinite(got["y"][0]).tolist() == [[False, False, True], [True] * 3, [True] * 3]
    assert np.isfinite(got["grid"][0, 1:]).all() and np.isfinite(got["x"]).all()


@pytest.mark.parametrize(("batch", "box"), [(0, (3,)), (2, (0,)), (2, (3, 0))])
def test_no_points(batch, box):
    got = cases.sampling((batch, 4, 5, 3), box).run()
    assert got["y"].shape == (batch, *box, 3) and not got["x"].any()


@hypothesis.given(st.data())
def test_any_points_agree_with_the_reference(data):
    sides = data.draw(st.lists(st.integers(1, 5), min_size=2, max_size=3))
    case = cases.sampling(
        (2, *sides, data.draw(st.sampled_from([1, 3, 4, 9]))),
        (40,),
        mode=data.draw(st.sampled_from(MODES[: 5 - len(sides)])),
        padding_mode=data.draw(st.sampled_from(PADDINGS)),
        align_corners=data.draw(st.booleans()),
        normalized=False,
    )
    # Eighths are exact in float32, and include whole positions, ties and the mirrors.
    pool = [*np.arange(-100, 100) / 8, *[NAN, INF, -INF] * 3]
    pool += [] if case.options["padding_mode"] == "reflection" else [2.0**31, -(2.0**31), 1e32] * 3
    grid = np.random.default_rng(data.draw(st.integers(0, 99))).choice(
        np.float32(pool), (2, 40, len(sides))
    )
    got, expected = case.replace(grid=grid).run(), case.replace(grid=grid).expected()
    if case.options["mode"] != "nearest":
        expected["grid"] = np.where(np.isnan(expected["y"][..., :1]), NAN, expected["grid"])
    # Where all taps are one pixel, the slope is 0 only within rounding.
    np.testing.assert_allclose(got.pop("grid"), expected.pop("grid"), atol=TOLERANCE["float32"])
    assert_close(got, expected)


@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize("mode", MODES)
def test_random_bits_in_a_warp_stay_in_their_image(mode, padding):
    case = cases.warp((4, 9, 11, 3), mode=mode, padding_mode=padding)
    expected, rng = case.run(), np.random.default_rng(0)
    for item, names in enumerate([["depth"], ["pose"], list(case.arrays)], 1):
        for array in (case.arrays[name][item] for name in names):
            array[:] = rng.integers(2**32, size=array.shape, dtype=np.uint32).view(np.float32)
    assert_close(*jax.tree.map(lambda array: array[0], (case.run(), expected)))


def test_nan_depth_spoils_its_pixel_and_its_matrices_unless_masked():
    case = cases.warp((2, 6, 8, 3))
    case.arrays["depth"][1, 2, 3] = NAN
    bad, dy = np.isnan(case.arrays["depth"]), case.cotangent()
    got = case.run(dy)
    np.testing.assert_array_equal(np.isnan(got["y"]).all(-1), bad)
    np.testing.assert_array_equal(np.isnan(got["depth"]), bad)
    assert not got["flags"][0][bad] and np.isfinite(got["source"]).all()
    assert np.isnan(got["pose"][1, :3]).all() and np.isfinite(got["pose"][0]).all()
    masked = case.run(np.where(bad[..., None], 0, dy))
    assert all(np.isfinite(masked[name]).all() for name in case.arrays)


@pytest.mark.parametrize(
    ("name", "value"),
    [("intrinsics", 0), ("intrinsics", INF), ("pose", NAN), ("source_intrinsics", INF)],
)
def test_a_bad_camera_spoils_its_image_unless_masked(name, value):
    case = cases.warp((2, 6, 8, 3), (5, 7))
    case.arrays[name][1, 0, 0] = value
    dy = case.cotangent()
    got = case.run(dy)
    assert (
        np.isnan(got["y"][1]).all()
        and np.isnan(got["depth"][1]).all()
        and not got["flags"][0][1].any()
    )
    assert all(np.isfinite(array[0]).all() for array in jax.tree.leaves(got))
    dy[1] = 0
    masked = case.run(dy)
    assert not any(masked[name][1].any() for name in case.arrays)


def test_a_point_at_infinity_moves_with_the_rotation_alone():
    case = cases.warp((1, 6, 8, 3))
    still = case.arrays["pose"] * np.float32([1, 1, 1, 0])
    got, expected = (
        case.replace(depth=np.full((1, 6, 8), INF, np.float32)).run(),
        case.replace(pose=still).run(),
    )
    assert_close((got["y"], got["pose"][..., :3]), (expected["y"], expected["pose"][..., :3]))
    assert not got["depth"].any() and not got["pose"][..., 3].any()


def test_the_fourth_row_of_a_pose_is_unused():
    case = cases.warp((1, 6, 8, 3))
    expected = case.run()
    case.arrays["pose"][:, 3] = NAN
    assert_close(case.run(), expected)


def test_a_warp_computes_no_gradient_for_a_constant_source():
    case = cases.warp((1, 6, 8, 3), (5, 7))
    gradient = jax.grad(
        lambda depth: jaxops.warp_by_depth(**{**case.arrays, "depth": depth})[0].sum()
    )
    (line,) = [
        line
        for line in jax.jit(gradient).lower(case.arrays["depth"]).as_text().splitlines()
        if "sample_bwd" in line
    ]
    assert line.endswith("-> tensor<1x5x7xf32>")
