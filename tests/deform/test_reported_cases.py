"""Calls that were reported to crash or mislead the PyTorch extensions, and very large ones."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.deform.cases import make, on_path
from tests.helpers import assert_close


def test_repeated_calls_on_a_tall_input_with_nine_channels():
    case = make("conv", (8, 1000, 110, 9), groups=1, mask=False, spread=1.0)
    dy = case.cotangent()
    first = case.run(dy)
    for _ in range(2):
        assert_close(case.run(dy), first)
    last = case.replace(x=case.arrays["x"][-1:], offsets=case.arrays["offsets"][-1:])
    expected = last.expected(dy[-1:])
    for name in ("y", "x", "offsets"):
        assert_close(first[name][-1:], expected[name])


@pytest.mark.parametrize("batch", [33, 64])
@pytest.mark.parametrize("path", ["conv_dense", "conv_depthwise", "kernel_depthwise_both"])
def test_a_batch_equals_its_images_taken_singly(path, batch):
    case = on_path(path, shape=(batch, 5, 6, 8))
    function = jax.jit(case.function())
    singly = [
        function({k: v if k == "kernel" else v[n : n + 1] for k, v in case.arrays.items()})
        for n in range(batch)
    ]
    assert_close(case.value(), np.concatenate(singly))


@pytest.mark.parametrize("path", ["conv_dense", "conv_depthwise"])
def test_a_batch_beyond_one_grid_axis(path):
    case = on_path(path, shape=(70_001, 1, 2, 4), window=(1, 2), spread=0.5)
    assert_close(case.run(), case.expected())


@pytest.mark.parametrize(
    "case",
    [
        {"shape": (2, 8, 8, 12), "offset_groups": 4},
        {"shape": (1, 336, 580, 8), "offset_groups": 2, "strides": 2},
    ],
    ids=["three_channels_a_group", "stride_two"],
)
def test_aggregation(case):
    case = make("aggregate", **case)
    assert_close(case.run(), case.expected())


def test_a_gradient_of_a_gradient_works_through_the_reference(x64):
    case = make("conv", (1, 4, 4, 2), groups=1).astype(np.float64)

    def penalty(module, kernel):
        def loss(x):
            return (case.function(module)({**case.arrays, "x": x, "kernel": kernel}) ** 2).sum()

        return (jax.grad(loss)(case.arrays["x"]) ** 2).sum()

    kernel, step = case.arrays["kernel"], 1e-6
    gradient = jax.jit(jax.grad(lambda k: penalty(jaxops.reference, k)))(kernel)
    slope = (penalty(jaxops, kernel + step) - penalty(jaxops, kernel - step)) / (2 * step)
    np.testing.assert_allclose(gradient.sum(), slope, rtol=1e-6)


@pytest.mark.large
def test_over_two_to_the_31_elements():
    """One after another, so that a GPU's memory holds them."""
    _check_far_corner((257, 512, 512, 32), 32)
    _check_far_corner((1, 8200, 8200, 32), 32)
    _check_far_corner((1, 11600, 11600, 16), 16)  # too many pixels for 32-bit records
    _check_far_corner((257, 512, 512, 32), 1)


def _check_far_corner(shape, groups):
    """Only the far corner is non-zero, so it must equal a small call on that corner."""
    small = make("conv", (1, 16, 16, shape[-1]), groups=groups, mask=False).astype("float16")
    dy = small.cotangent()
    padding = [(size - part, 0) for size, part in zip(shape[:3], dy.shape, strict=False)] + [(0, 0)]

    @jax.jit
    def far_corner(arrays, dy):
        large = {k: v if k == "kernel" else jnp.pad(v, padding) for k, v in arrays.items()}
        y, pull_back = jax.vjp(small.function(), large)
        results = {"y": y, **pull_back(jnp.pad(dy, padding))[0]}
        return {k: v if k == "kernel" else v[-1:, -16:, -16:] for k, v in results.items()}

    assert np.prod(shape) > 2**31
    assert_close(far_corner(small.arrays, dy), small.expected(), 4e-3)
