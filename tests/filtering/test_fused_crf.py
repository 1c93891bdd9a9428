"""The fused CRF, for two classes and for more. The general kernels are a second oracle."""

import jax
import numpy as np
import pytest

from jaxops._src.filtering.crf import fused
from tests.filtering import cases
from tests.filtering.test_values import BACKWARD, FORWARD, check
from tests.helpers import assert_close

INF, NAN = np.inf, np.nan
two_and_more = pytest.mark.parametrize("classes", [2, 5])


def is_fused(case):
    return "FusedCRF" in str(jax.make_jaxpr(case.function())(case.arrays))


def check_against_general(monkeypatch, case, dy=None):
    assert is_fused(case)
    got = case.run(dy)
    monkeypatch.setattr(fused, "plan", lambda *_, **__: None)
    assert not is_fused(case)
    expected = case.run(dy)
    assert_close(got.pop("y"), expected.pop("y"), FORWARD)
    assert_close(got, expected, BACKWARD)


@two_and_more
@pytest.mark.parametrize("colours", [1, 2, 3])
@pytest.mark.parametrize("sides", [(19, 37), (5, 9, 21)])
def test_each_scene(sides, colours, classes):
    options = {"num_iterations": colours, "return_logits": colours == 2}
    case = cases.crf((2, *sides, classes), colours, **options)
    rng = np.random.default_rng(0)
    if colours > 1:
        spacing = 0.7 + rng.random((2, len(sides)), np.float32)
        case = case.replace(mask=rng.random((2, *sides)) < 0.8, spacing=spacing)
    assert is_fused(case)
    check(case)


@pytest.mark.parametrize("classes", [3, 16, 21, 33, 128])
def test_each_size_of_lane_group(monkeypatch, classes):
    case = cases.crf((1, 21, 40, classes))
    if classes == 21:
        del case.arrays["compatibility"]
    check_against_general(monkeypatch, case)


def test_too_many_classes_or_too_large_tables_take_the_general_kernels():
    assert not is_fused(cases.crf((1, 4, 5, 129)))
    with cases.short_of_memory():
        assert not is_fused(cases.crf((1, 4, 5, 3)))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_narrow_logits(dtype):
    check(cases.crf((1, 5, 6, 2)), dtype, ["logits"])


@two_and_more
@pytest.mark.parametrize(
    ("spatial", "colour"), [(0.41, 0.013), (1.93, 0.21), (4.7, 0.83), (1e4, 1e4)]
)
def test_tiles_with_many_vertices_or_few(monkeypatch, spatial, colour, classes):
    case = cases.crf((1, 9, 17, 33, classes), num_iterations=3).replace(
        bilateral_spatial_sigma=np.float32(1.1 * spatial),
        gaussian_spatial_sigma=np.float32(spatial),
        bilateral_color_sigma=np.float32(colour),
    )
    if spatial < 100:
        return check_against_general(monkeypatch, case)
    assert_close(case.value(), case.expected()["y"], FORWARD)


def test_more_tiles_than_parts(monkeypatch):
    case = cases.crf((1, 701, 803, 2))
    del case.arrays["bilateral_spatial_sigma"]
    check_against_general(monkeypatch, case, case.value())


@two_and_more
@pytest.mark.parametrize("name", ["logits", "compatibility", "gaussian_spatial_sigma", "image"])
def test_each_gradient_alone(name, classes):
    case = cases.crf((2, 6, 7, classes))
    dy, function = case.cotangent(), case.function()
    got = jax.jit(jax.grad(lambda a: (function(case.arrays | {name: a}) * dy).sum()))(
        case.arrays[name]
    )
    assert_close(got, case.run(dy)[name], FORWARD)


@pytest.mark.parametrize("factor", [1e-24, 1e24])
def test_cotangents_of_any_size(factor):
    case = cases.crf((1, 6, 7, 2))
    got, expected = case.run(case.cotangent() * np.float32(factor)), case.run()
    del got["y"], expected["y"]
    assert_close(jax.tree.map(lambda g: g / factor, got), expected, FORWARD)


@pytest.mark.hostile
@two_and_more
@pytest.mark.parametrize("far", ["image", "spacing"])
def test_voxels_that_are_their_own_neighbours(monkeypatch, far, classes):
    case = cases.crf((1, 9, 11, classes), num_iterations=4)
    if far == "image":
        case.arrays["image"][0, ::2, ::3] = 1e30
    else:
        case = case.replace(spacing=np.float32([1e9, 1]))
    check_against_general(monkeypatch, case)


@pytest.mark.hostile
@two_and_more
@pytest.mark.parametrize(
    "logits", [(NAN, 0), (0, INF), (INF, 0), (-INF, -INF), (-INF, 0), (0, -INF)]
)
def test_a_bad_logit_spreads_no_further_than_the_filters_reach(monkeypatch, logits, classes):
    case = cases.crf((2, 3, 200, classes))
    case.arrays["logits"][0, 1, 100] = np.resize(logits, classes)
    y = case.value()
    assert np.isfinite(y[0, :, :40]).all() and np.isfinite(y[1]).all()
    assert np.isnan(y[0, 1, 99]).all() == (not np.isfinite(np.max(logits)))
    check_against_general(monkeypatch, case)
