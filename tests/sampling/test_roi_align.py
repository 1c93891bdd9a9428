"""`roi_align`: its values, its edge cases, and the faults reported of its originals."""

import json

import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.helpers import (
    DTYPES,
    TOLERANCE,
    abstract,
    abstract_ints,
    assert_close,
    assert_matches_reference,
    recorded_under,
)
from tests.sampling.cases import RoiCase, cropping

PYRAMID = ((12, 16), (6, 8), (3, 4))


@pytest.mark.parametrize(
    ("module", "dtype"), [*(("native", dtype) for dtype in DTYPES), ("reference", "float64")]
)
def test_vectors_from_torchvision_and_mmcv(shared, module, dtype, subtests):
    stored = dict(np.load(shared / "vectors" / "boxes.npz"))
    cases = json.loads(str(stored["cases"]))
    assert len(cases) == 5
    for name, options in cases.items():
        arrays = recorded_under(stored, name)
        features = [key for key in arrays if key.startswith("features")]
        given = {key: arrays[key] for key in (*features, "boxes", "levels") if key in arrays}
        case = RoiCase("roi_align", given, options)
        case = case.astype(dtype, None if dtype == "float64" else features)
        with subtests.test(name), jax.enable_x64(dtype == "float64"):
            got = case.run(
                arrays["dy"].astype(dtype), jaxops if module == "native" else jaxops.reference
            )
            assert_close(got.pop("boxes"), arrays["d_boxes"], max(TOLERANCE[dtype], 1e-5))
            expected = {"y": arrays["y"], **{key: arrays[f"d_{key}"] for key in features}}
            assert_close(got, expected, TOLERANCE[dtype])


@pytest.mark.parametrize(
    ("dtype", "channels", "options"),
    [
        ("float32", 40, {"output_size": (14, 11)}),
        ("float32", 3, {"sampling_ratio": 3, "aligned": False}),
        ("bfloat16", 264, {"output_size": 9, "rotated": True, "sampling_ratio": 2}),
        ("float16", 12, {"output_size": 1, "rotated": True, "aligned": False}),
    ],
)
def test_against_the_reference(dtype, channels, options):
    case = cropping(2, 7, channels, PYRAMID, **options)
    case = case.replace(mask=np.arange(14).reshape(2, 7) % 4 > 0)
    assert_matches_reference(case, dtype, rounded=("features0", "features1", "features2"))


def test_more_levels_than_one_native_call_takes():
    case = cropping(1, 12, 1, [(3, width) for width in range(2, 12)], sampling_ratio=1)
    case.arrays["levels"][0] = np.arange(-1, 11)
    got = case.value()
    assert np.isnan(got).all((0, 2, 3, 4)).tolist() == [True, *[False] * 10, True]
    assert_close(got, jax.jit(case.function(jaxops.reference))(case.arrays))


@jax.jit
def crop_of_ramps(box):
    ramps = jnp.stack(jnp.meshgrid(jnp.arange(32.0), jnp.arange(32.0)), -1)
    return jaxops.roi_align(ramps, box[None], output_size=(3, 2))[0]


@hypothesis.given(st.lists(st.floats(1, 15, width=32), min_size=4, max_size=4))
def test_a_bin_of_a_ramp_is_its_centre(numbers):
    x, y, width, height = numbers
    centres = np.meshgrid(
        x + width * np.float32([1, 3]) / 4, y + height * np.float32([1, 3, 5]) / 6
    )
    got = crop_of_ramps(np.float32([x, y, x + width, y + height]))
    assert_close(got, np.stack(centres, -1) - 0.5)


def with_boxes(*boxes, features=None, **options):
    case = cropping(1, len(boxes), **options).replace(boxes=np.float32([boxes]))
    return case if features is None else case.replace(features0=np.float32(features))


@pytest.mark.parametrize("module", [jaxops, jaxops.reference])
def test_whole_sides_take_one_sample_a_pixel_with_the_right_hand_slope(module):
    """21 times the float32 nearest to 1 / 7 is over 3."""
    squares = np.square(np.arange(23.0)).reshape(1, 1, 23, 1)
    case = with_boxes([1, 0, 22, 1], features=squares, output_size=(1, 7))
    got = case.run(np.ones((1, 1, 1, 7, 1), np.float32), module)
    assert_close(got["y"].ravel(), squares.ravel()[1:22].reshape(7, 3).mean(1))
    assert_close(got["boxes"][0, 0, ::2].sum(), np.float32(22**2 - 1) / 3)


def test_a_negative_side_mirrors_the_crop_or_leaves_it_empty():
    boxes = [1, 1, 6, 5], [6, 1, 1, 5]
    forwards, backwards = with_boxes(*boxes, sampling_ratio=2).value()[0]
    assert_close(backwards, forwards[:, ::-1])
    got = with_boxes(*boxes).run()
    assert not got["y"][0, 1].any() and not got["boxes"][0, 1].any()


@pytest.mark.hostile
@pytest.mark.parametrize("has_cotangent", [False, True])
@pytest.mark.parametrize(("name", "bad"), [("boxes", np.nan), ("boxes", np.inf), ("levels", 99)])
def test_an_invalid_roi_spoils_only_itself_unless_it_is_masked(name, bad, has_cotangent):
    case = cropping(sides=((15, 19), (2, 2)))
    case.options["spatial_scale"] = (0.1, 0.1)
    mask = np.arange(6).reshape(2, 3) != 4
    dy = case.cotangent()
    dy[1, 1] = 0
    dy[1, 1, -1, -1, -1] = has_cotangent
    expected = jax.tree.map(np.copy, case.replace(mask=mask).run(dy))
    case.arrays[name][1, 1] = [bad, 0, bad, 1] if name == "boxes" else bad
    assert_close(case.replace(mask=mask).run(dy), expected)
    assert not expected["y"][1, 1].any() and not expected["boxes"][1, 1].any()
    expected["y"][1, 1], expected["boxes"][1, 1] = np.nan, np.nan if has_cotangent else 0
    assert_close(case.run(dy), expected)


@pytest.mark.parametrize("dtype", ["uint8", "uint32", "int64"])
def test_a_level_of_any_integer_dtype_never_wraps_into_range(x64, dtype):
    case = cropping(1, 2, sides=PYRAMID)
    levels = np.array([[1, np.iinfo(dtype).max // 2 + 2]], dtype)
    assert np.isnan(case.replace(levels=levels).value()).any((0, 2, 3, 4)).tolist() == [False, True]


@pytest.mark.hostile
@pytest.mark.parametrize("rotated", [False, True])
@pytest.mark.parametrize("sampling_ratio", [None, 1])
def test_a_finite_roi_of_any_size_gives_finite_results(rotated, sampling_ratio):
    sizes = [1e-38, 1e9, 1e32, 3e38]
    boxes = [[2, 2, size, size, 1] if rotated else [-size, -size, size, size] for size in sizes]
    case = with_boxes(*boxes, rotated=rotated, sampling_ratio=sampling_ratio, output_size=3)
    assert all(np.isfinite(array).all() for array in case.run().values())


def test_a_nan_pixel_reaches_only_the_bins_that_read_it():
    features = np.float32([1, 1, 1, 1, 1, np.nan]).reshape(1, 1, 6, 1)
    got = with_boxes([0, 0, 6, 1], features=features, output_size=(1, 3)).value()
    assert_close(got.ravel(), np.float32([1, 1, np.nan]))


@pytest.mark.parametrize(("batch", "rois"), [(0, 3), (2, 0)])
def test_no_images_or_no_boxes(batch, rois):
    got = cropping(batch, rois).run()
    assert got["y"].shape == (batch, rois, 2, 3, 4) and not got["features0"].any()


def test_an_adaptive_crop_has_second_derivatives():
    case = cropping(1, 2, 1, ((5, 6), (3, 3)))

    def hessian(module):
        def total(boxes):
            return jnp.square(case.function(module)(case.arrays | {"boxes": boxes})).sum()

        return jax.jit(jax.hessian(total))(case.arrays["boxes"])

    assert_close(hessian(jaxops), hessian(jaxops.reference), 2e-4)


@pytest.mark.large
def test_over_2_to_the_31_elements():
    features = jnp.zeros((1, 4100, 2048, 256), jnp.bfloat16).at[0, -1, -1].set(2)
    last = jnp.float32([[[2047, 4099, 2048, 4100]]])
    total = jax.value_and_grad(lambda x: jaxops.roi_align(x, last, output_size=1).sum())
    y, gradient = jax.jit(total)(features)
    assert y == 512 and (gradient[0, -1, -1] == 1).all()


MAP, BOXES = abstract(2, 5, 6, 3), abstract(2, 7, 4)
LISTED = {"features": [MAP, MAP], "spatial_scale": (1, 0.5), "levels": abstract_ints(2, 7)}


@pytest.mark.parametrize("module", [jaxops, jaxops.reference])
@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"boxes": abstract(7, 5)}, ValueError, "starts with a batch index"),
        ({"boxes": abstract(2, 7, 5)}, ValueError, "pass rotated=True"),
        ({"boxes": abstract(1, 7, 4)}, ValueError, r"boxes must be \(2, R, 4\)"),
        ({"boxes": abstract_ints(2, 7, 4)}, TypeError, "boxes must be float32"),
        ({"mask": abstract(7, dtype=bool)}, ValueError, r"mask must be \(2, 7\)"),
        ({"sampling_ratio": -1}, ValueError, "pass None"),
        ({"output_size": 0}, ValueError, "output_size must be"),
        ({"spatial_scale": 0}, ValueError, "spatial_scale must be"),
        ({"levels": abstract_ints(2, 7)}, ValueError, "a pyramid needs"),
        (LISTED | {"levels": None}, ValueError, "no levels"),
        (LISTED | {"spatial_scale": (1,)}, ValueError, "a spatial_scale for each"),
        (LISTED | {"levels": abstract(2, 7)}, TypeError, "levels must be integers"),
        (LISTED | {"features": [MAP, abstract(2, 5, 3, 2)]}, ValueError, "looks channels-first"),
        (
            LISTED | {"features": [MAP, abstract(2, 5, 6, 3, dtype="float16")]},
            TypeError,
            "one dtype",
        ),
    ],
)
def test_wrong_calls(module, changes, error, message):
    given = {"features": MAP, "boxes": BOXES, "output_size": 2} | changes
    arrays = {key: given.pop(key, None) for key in ("features", "boxes", "levels", "mask")}
    with pytest.raises(error, match=f"^roi_align: .*{message}"):
        jax.eval_shape(lambda arrays: module.roi_align(**arrays, **given), arrays)
