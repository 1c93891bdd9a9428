"""Every variant of every kernel, against the reference in float64."""

import itertools

import pytest

from tests.helpers import DTYPES, assert_matches_reference
from tests.sampling import cases
from tests.sampling.cases import MODES, PADDINGS


@pytest.mark.parametrize(
    ("mode", "padding", "aligned"), list(itertools.product(MODES, PADDINGS, [False, True]))
)
def test_grid_sample_options_far_from_a_small_image(mode, padding, aligned):
    options = {"mode": mode, "padding_mode": padding, "align_corners": aligned}
    assert_matches_reference(cases.sampling((2, 2, 5, 2), (150,), reach=7, **options), "float64")


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("shape", "box", "mode"),
    [
        ((2, 9, 7, 3), (31, 61), "bilinear"),
        ((2, 9, 7, 3), (5, 7), "bilinear"),
        ((1, 9, 7, 44), (3, 2, 5, 3), "bilinear"),
        ((2, 9, 7, 37), (), "bilinear"),
        ((2, 5, 6, 7, 16), (8, 15, 16), "bilinear"),
        ((2, 5, 6, 7, 3), (50,), "bilinear"),
        ((2, 9, 7, 8), (40,), "bicubic"),
        ((2, 9, 7, 1), (40,), "bicubic"),
        ((2, 9, 7, 8), (40,), "nearest"),
        ((2, 5, 6, 7, 3), (40,), "nearest"),
    ],
)
def test_grid_sample_shapes(shape, box, mode, dtype):
    assert_matches_reference(cases.sampling(shape, box, mode=mode), dtype, ["x"])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("channels", "mode"),
    [(3, "bilinear"), (8, "bilinear"), (5, "bicubic"), (4, "bicubic"), (1, "nearest")],
)
def test_warp(channels, mode, dtype):
    assert_matches_reference(
        cases.warp((2, 6, 7, channels), (9, 13), mode=mode, padding_mode="zeros"), dtype, ["source"]
    )


def test_a_warp_of_many_tiles():
    assert_matches_reference(cases.warp((2, 62, 125, 3)), "float64")
