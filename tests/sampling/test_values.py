"""Every variant of every kernel, against the reference in float64."""

import dataclasses
import functools
import itertools
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import jaxops
from tests.helpers import DTYPES, TOLERANCE, assert_close, assert_matches_reference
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


@pytest.mark.parametrize("dtype", DTYPES)
def test_tricubic_sampling_is_bicubic_in_each_slice_and_then_across_them(dtype):
    case = cases.sampling((1, 5, 6, 7, 4), (9,), mode="bicubic", padding_mode="reflection")

    def in_two_steps(x, grid, **options):
        sample = functools.partial(jaxops.grid_sample, **options)
        slices = jax.vmap(sample, (0, None))(x[0].astype(grid.dtype), grid[0, :, :2])
        return jax.vmap(sample)(
            slices.swapaxes(0, 1)[:, None], grid[0, :, 1:].at[:, 0].set(0)[:, ::-1]
        )[None]

    with jax.enable_x64(dtype == "float64"):
        case = case.astype(dtype, None if dtype == "float64" else ["x"])
        got, dy = case.run(), case.cotangent().astype(case.arrays["grid"].dtype)
        expected = case.run(dy, SimpleNamespace(grid_sample=in_two_steps))
    assert_close(got, expected, TOLERANCE[dtype])


@pytest.mark.parametrize(
    ("shape", "box", "mode", "padding"),
    [
        ((2, 9, 7, 3), (31, 61), "bilinear", "border"),
        ((2, 9, 7, 8), (40,), "bilinear", "zeros"),
        ((2, 9, 7, 4), (40,), "bicubic", "reflection"),
        ((2, 5, 6, 7, 8), (4, 5, 6), "bilinear", "reflection"),
        ((1, 4, 3, 5, 2), (20,), "bicubic", "border"),
        ((2, 9, 7, 2), (40,), "nearest", "zeros"),
    ],
)
def test_the_tangent_along_the_grid_and_its_gradients(shape, box, mode, padding):
    case = cases.sampling(shape, box, mode=mode, padding_mode=padding)
    velocity = cases.sampling(shape, box, seed=1).arrays["grid"]
    case = dataclasses.replace(case, op="tangent").replace(velocity=velocity)
    ours, reference = (
        SimpleNamespace(tangent=functools.partial(cases.tangent, module))
        for module in (jaxops, jaxops.reference)
    )
    dy = np.random.default_rng(1).normal(size=(shape[0], *box, shape[-1])).astype(np.float32)
    assert_close(case.run(dy, ours), case.run(dy, reference))
