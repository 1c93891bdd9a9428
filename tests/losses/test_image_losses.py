"""The photometric and smoothness losses at their edges."""

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest
from skimage.metrics import structural_similarity

from tests.helpers import assert_close
from tests.losses import cases

pytestmark = pytest.mark.hostile


def test_ssim_is_that_of_scikit_image():
    case = cases.photometric((1, 9, 11, 1), ssim_weight=1, data_range=2)
    x, y = (
        np.pad(image[0, ..., 0].astype(np.float64), 1, "reflect") for image in case.arrays.values()
    )
    _, ssim = structural_similarity(
        x, y, win_size=3, data_range=2, use_sample_covariance=False, full=True
    )
    assert_close(case.value()[0, ...], (1 - ssim[1:-1, 1:-1]) / 2)


@pytest.mark.parametrize("data_range", [1e-300, 1, 1e300])
def test_equal_images_have_no_loss_and_no_gradient(data_range):
    case = cases.photometric((1, 9, 40, 3), data_range=data_range)
    case.arrays["x"][:, :4] = 0
    got = case.replace(y=case.arrays["x"]).run()
    assert not any(array.any() for array in got.values())


def test_variances_do_not_cancel_on_bright_images():
    case = cases.photometric((1, 9, 11, 3))
    case = case.replace(
        **{name: np.round(16 * image) / 64 + 4000 for name, image in case.arrays.items()}
    )
    assert_close(case.value(), case.expected()["y"])


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e30])
@pytest.mark.parametrize("place", [(0, 0), (1, 29), (7, 59), (12, 63)])
def test_a_bad_pixel_spoils_only_its_neighbourhood(value, place):
    case = cases.photometric((1, 14, 65, 3))
    clean, dy = case.run(), case.cotangent()
    case.arrays["x"][0, *place, 1] = value
    distance = np.abs(np.indices((14, 65)) - np.reshape(place, (2, 1, 1))).max(0)[None]
    got = case.run(dy)
    assert not np.isnan(value) or np.isnan(got["y"][distance <= 1]).all()
    assert_close(got["y"][distance > 1], clean["y"][distance > 1])
    assert_close(got["x"][distance > 2], clean["x"][distance > 2])
    masked = case.run(np.where(distance <= 1, 0, dy))
    assert np.isfinite(masked["x"]).all()


@pytest.mark.parametrize("name", ["disparity", "image"])
def test_a_nan_stays_in_its_image(name):
    case = cases.smoothness((3, 5, 6, 3))
    clean = case.run()
    case.arrays[name][1, 4, 5] = np.nan
    got = case.run()
    assert np.isnan(got["y"][1])
    assert_close({key: a[::2] for key, a in got.items()}, {key: a[::2] for key, a in clean.items()})


def test_flat_maps_have_no_slope():
    case = cases.smoothness((1, 5, 6, 3))
    flat = case.replace(disparity=np.ones((1, 5, 6), np.float32)).run()
    assert not any(array.any() for array in flat.values())
    assert not case.replace(image=np.ones((1, 5, 6, 3), np.float32)).run()["image"].any()


@hypothesis.given(
    st.sampled_from([cases.photometric, cases.smoothness]),
    st.tuples(st.integers(0, 2), st.integers(2, 60), st.integers(2, 130), st.integers(1, 4)),
)
def test_any_shape_agrees_with_the_reference(make, shape):
    case = make(shape)
    assert_close(case.run(), case.expected())
