"""Every variant of every kernel, against the reference in float64."""

import functools
import itertools

import jax
import numpy as np
import pytest

from tests.depth import cases
from tests.depth.cases import MODES, PADDINGS
from tests.helpers import DTYPES, TOLERANCE, assert_close, floats, gradient_key, vjp


def check(case, dtype="float32", rounded=None):
    with jax.enable_x64(dtype == "float64"):
        case = case.astype(dtype, None if dtype == "float64" else rounded)
        got, expected = case.run(), case.expected()
    assert all(
        got[gradient_key(name)].dtype == array.dtype for name, array in floats(case.arrays).items()
    )
    assert_close(got, expected, TOLERANCE[dtype])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("classes", [19, 20, 2051, 2052])
def test_cross_entropy_in_each_dtype(dtype, classes):
    check(cases.entropy((3, 37, classes), ignore_index=3), dtype, ["logits"])


@pytest.mark.parametrize("classes", [1, 2, 7, 8, 32, 33, 150, 256, 1000, 1024])
def test_cross_entropy_with_any_number_of_classes(classes):
    check(cases.entropy((2, 45, classes), weighted=classes % 2, label_smoothing=0.2))


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("shape", [(5,), (9, 5), (3, 111, 113, 5)])
def test_cross_entropy_reductions(reduction, shape):
    check(cases.entropy(shape, reduction=reduction, labels=np.uint8))


@pytest.mark.parametrize(
    ("mode", "padding", "aligned"), list(itertools.product(MODES, PADDINGS, [False, True]))
)
def test_grid_sample_options_far_from_a_small_image(mode, padding, aligned):
    options = {"mode": mode, "padding_mode": padding, "align_corners": aligned}
    check(cases.sampling((2, 2, 5, 2), (150,), reach=7, **options), "float64")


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
    check(cases.sampling(shape, box, mode=mode), dtype, ["x"])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("channels", "mode"),
    [(3, "bilinear"), (8, "bilinear"), (5, "bicubic"), (4, "bicubic"), (1, "nearest")],
)
def test_warp(channels, mode, dtype):
    check(
        cases.warp((2, 6, 7, channels), (9, 13), mode=mode, padding_mode="zeros"), dtype, ["source"]
    )


def test_a_warp_of_many_tiles():
    check(cases.warp((2, 62, 125, 3)), "float64")


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(2, 53, 67, 3), (1, 7, 31, 4), (3, 2, 3, 1), (1, 3, 2, 5)])
@pytest.mark.parametrize("make", [cases.photometric, cases.smoothness])
def test_image_losses(make, shape, dtype):
    check(make(shape), dtype)


@pytest.mark.parametrize("shape", [(2, 1, 300, 2), (2, 9, 1, 2), (1, 1, 1, 1), (1, 70, 270, 3)])
@pytest.mark.parametrize("normalize", [False, True])
def test_smoothness_on_lines_and_on_many_parts(shape, normalize):
    check(cases.smoothness(shape, normalize=normalize))


def test_smoothness_with_a_negative_mean():
    case = cases.smoothness((2, 5, 6, 3))
    check(case.replace(disparity=-case.arrays["disparity"]))


@pytest.mark.parametrize(
    "case",
    [
        cases.sampling((2, 9, 7, 3), (31, 61)),
        cases.warp((2, 9, 37, 3)),
        cases.photometric((2, 9, 37, 3)),
        cases.photometric((2, 5, 6, 2)),
        cases.smoothness((2, 5, 6, 3)),
    ],
    ids=lambda case: case.op,
)
def test_each_gradient_alone(case):
    dy, every = case.cotangent(), case.run()
    for name, array in case.arrays.items():

        def alone(array, name=name):
            return jax.tree.leaves(case.function()({**case.arrays, name: array}))[0]

        assert_close(
            jax.jit(lambda a, f=alone: jax.vjp(f, a)[1](dy)[0])(array), every[gradient_key(name)]
        )


@pytest.mark.parametrize(
    ("op", "dtypes", "result"),
    [
        ("cross_entropy", {"logits": "bfloat16", "class_weights": "float64"}, "float32"),
        ("grid_sample", {"x": "float16", "grid": "float64"}, "float16"),
        ("grid_sample", {"x": "float64", "grid": "bfloat16"}, "float64"),
        ("warp_by_depth", {"depth": "float16", "pose": "float64"}, "float32"),
        ("photometric_loss", {"x": "float16", "y": "bfloat16"}, "float32"),
        ("photometric_loss", {"y": "float64"}, "float64"),
        ("smoothness_loss", {"disparity": "float64", "image": "float16"}, "float64"),
    ],
)
def test_mixed_dtypes(x64, op, dtypes, result):
    case = cases.calls(2)[op]
    for name, dtype in dtypes.items():
        case = case.astype(dtype, [name])
    got, expected = case.run(), case.expected()
    assert got["y"].dtype == result
    like = {gradient_key(name): array for name, array in floats(case.arrays).items()}
    for name, array in {"y": got["y"], **like}.items():
        assert got[name].dtype == array.dtype
        assert_close(got[name], expected[name], TOLERANCE[array.dtype.name])


@pytest.mark.parametrize(
    "case",
    [
        cases.entropy((3, 111, 113, 20), reduction="mean"),
        cases.warp((2, 62, 125, 3)),
        cases.photometric((2, 53, 67, 3)),
        cases.smoothness((2, 70, 270, 3)),
    ],
    ids=lambda case: case.op,
)
def test_results_repeat_bit_for_bit(case):
    first, second = case.run(), case.run()
    if jax.default_backend() != "cpu":
        first["source"] = second["source"] = 0
    assert_close(first, second, 0)


@pytest.mark.large
@pytest.mark.parametrize("op", ["cross_entropy", "grid_sample", "photometric_loss"])
def test_the_far_end_of_over_two_billion_elements(op):
    rows, width, channels = 2**15 + 1, 2**12, 16
    case = {
        "cross_entropy": cases.entropy((1, 4, width, channels), weighted=False),
        "grid_sample": cases.sampling((1, 4, width, channels), (50,), normalized=False),
        "photometric_loss": cases.photometric((1, 4, width, channels)),
    }[op].astype("bfloat16", ["logits", "x", "y"])
    if op == "grid_sample":
        case = case.replace(grid=np.float32([[[x + 0.5, 2.25] for x in range(50)]]))

    def far_end(arrays):
        def grown(name, a):
            if name == "grid":
                return a.at[..., 1].add(rows - 4)
            return jax.numpy.pad(a, [(0, 0), (rows - 4, 0)] + [(0, 0)] * (a.ndim - 2))

        y = case.function()({name: grown(name, a) for name, a in arrays.items()})
        return y if op == "grid_sample" else y[:, -3:]

    def near_end(arrays):
        y = case.function()(arrays)
        return y if op == "grid_sample" else y[:, -3:]

    @functools.partial(jax.jit, static_argnums=0)
    def both(function, arrays):
        y, pull_back, _ = vjp(function, arrays)
        return y, pull_back(jax.numpy.cos(y))

    assert_close(both(far_end, case.arrays), both(near_end, case.arrays), TOLERANCE["bfloat16"])
