"""`photometric_loss` with a mask, whose windows leave the false pixels out."""

import jax
import numpy as np
import pytest

import jaxops
from tests.helpers import DTYPES, TOLERANCE, assert_close, uniform
from tests.losses import cases as loss_cases
from tests.sampling import cases as sampling_cases


def masked(shape, share=0.8, **options):
    mask = np.random.default_rng(1).random(shape[:3]) < share
    return loss_cases.photometric(shape, **options).replace(mask=mask)


def test_holes_in_the_depth_cost_nothing():
    rng = np.random.default_rng(0)
    image, depth = uniform(rng, 2, 24, 32, 3), np.float32(rng.random((2, 24, 32)) > 0.1)
    pose = np.tile(np.eye(4, dtype=np.float32), (2, 1, 1))
    view, valid = jaxops.warp_by_depth(image, depth, pose, sampling_cases.camera(2, 24, 32))
    assert jaxops.photometric_loss(view, image, valid).mean(where=valid) < 1e-5


def test_a_window_s_moments_are_those_of_its_true_pixels():
    case = masked((1, 3, 3, 1), ssim_weight=1.0)
    x, y, mask = case.arrays.values()
    mask[0, 1, 1], mask[0, 0, 0] = True, False
    x, y = np.float64(x[mask][:, 0]), np.float64(y[mask][:, 0])
    (vx, vxy), (_, vy) = np.cov(x, y, bias=True)
    top = (2 * x.mean() * y.mean() + 0.01**2) * (2 * vxy + 0.03**2)
    ssim = top / ((x.mean() ** 2 + y.mean() ** 2 + 0.01**2) * (vx + vy + 0.03**2))
    assert_close(case.value()[0, 1, 1], (1 - ssim) / 2)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        *(((2, 9, 35, 3), dtype) for dtype in DTYPES),
        ((1, 2, 2, 1), "float32"),
        ((1, 70, 65, 5), "float32"),
    ],
)
def test_against_the_reference(shape, dtype):
    with jax.enable_x64(dtype == "float64"):
        case = masked(shape).astype(dtype)
        assert_close(case.run(), case.expected(), TOLERANCE[dtype])


def test_a_full_mask_changes_nothing():
    assert_close(masked((2, 9, 35, 3), 1).run(), loss_cases.photometric((2, 9, 35, 3)).run())


@pytest.mark.hostile
@pytest.mark.parametrize("value", [np.nan, np.inf, 1e30])
def test_a_false_pixel_may_hold_anything(value):
    case = masked((2, 9, 35, 3), 0.5)
    expected, is_false = case.run(), ~case.arrays["mask"]
    case.arrays["x"][is_false] = case.arrays["y"][is_false] = value
    assert_close(case.run(), expected, 0)
    assert not any(array[is_false].any() for array in expected.values())
