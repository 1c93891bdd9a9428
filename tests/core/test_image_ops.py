"""What the sampling ops and the losses promise alike: dtypes, lone gradients, repeatability."""

import functools

import jax
import numpy as np
import pytest

from tests.helpers import (
    TOLERANCE,
    assert_close,
    floats,
    gradient_key,
    vjp,
)
from tests.losses import cases as loss_cases
from tests.sampling import cases as sampling_cases


@pytest.mark.parametrize(
    "case",
    [
        sampling_cases.sampling((2, 9, 7, 3), (31, 61)),
        sampling_cases.warp((2, 9, 37, 3)),
        loss_cases.photometric((2, 9, 37, 3)),
        loss_cases.photometric((2, 5, 6, 2)),
        loss_cases.smoothness((2, 5, 6, 3)),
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
    case = (sampling_cases.calls(2) | loss_cases.calls(2))[op]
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
        loss_cases.entropy((3, 111, 113, 20), reduction="mean"),
        sampling_cases.warp((2, 62, 125, 3)),
        loss_cases.photometric((2, 53, 67, 3)),
        loss_cases.smoothness((2, 70, 270, 3)),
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
        "cross_entropy": loss_cases.entropy((1, 4, width, channels), weighted=False),
        "grid_sample": sampling_cases.sampling((1, 4, width, channels), (50,), normalized=False),
        "photometric_loss": loss_cases.photometric((1, 4, width, channels)),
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
