"""A lattice depends on its operands alone, since XLA may build it twice and mix the copies."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.filtering import cases
from tests.helpers import assert_close, floats, with_structures_rebuilt

ORDER = 1e-4  # what the order of a GPU's sums may change, in a gradient


def filter_loss(sigma, values, features):
    return jnp.sin(jaxops.permutohedral_filter(values, features * sigma)).sum()


def crf_loss(sigma, logits, image):
    params = jaxops.CRFParams(3.0, 1.0, 4.1 * sigma, 0.9 * sigma, 2.3 * sigma)
    return (jaxops.dense_crf(logits, image, params, num_iterations=2) ** 2).sum()


@pytest.mark.parametrize(("loss", "channels"), [(filter_loss, 2), (crf_loss, 2), (crf_loss, 3)])
def test_gradients_under_map_are_those_of_a_loop(loss, channels):
    rng = np.random.default_rng(0)
    values, features = (rng.random((4, 2, 64, 64, c), np.float32) for c in (channels, 3))

    def mapped(sigma, features):
        return jax.lax.map(lambda item: loss(sigma, *item), (values, features)).sum()

    got = jax.jit(jax.grad(mapped, (0, 1)))(1.0, 3 * features)
    one = jax.jit(jax.grad(loss, (0, 2)))
    sigmas, images = zip(
        *(one(1.0, v, 3 * f) for v, f in zip(values, features, strict=True)), strict=True
    )
    assert_close(got, (sum(sigmas), np.stack(images)), 10 * ORDER)


@pytest.mark.parametrize(
    "case",
    [
        cases.filtering((2, 90, 90, 2), 3, spread=9),
        cases.filtering((1, 5000, 1), 9),
        cases.crf((1, 90, 90, 2), 3),
        cases.crf((1, 20, 20, 20, 3)),
    ],
    ids=["filter", "nine features", "two classes", "three classes"],
)
def test_one_copy_serves_forward_and_another_backward(case):
    def forward(arrays):
        return jax.vjp(case.function(), floats(arrays))

    @jax.jit
    def gradients(arrays, dy):
        return with_structures_rebuilt(forward(arrays)[1], forward, arrays)(dy)[0]

    dy, expected = case.cotangent(), case.run()
    del expected["y"]
    assert_close(gradients(case.arrays, dy), expected, ORDER)


@pytest.mark.parametrize(("dims", "spread"), [(1, 999), (3, 3), (3, 99), (5, 9), (9, 2)])
def test_every_build_numbers_its_vertices_alike(dims, spread):
    features = spread * np.random.default_rng(0).random((2, 30_000, dims), np.float32)
    build = jax.jit(jaxops.permutohedral_lattice)

    def written(lattice):
        arrays, least = jax.device_get(lattice._arrays), int(lattice.num_vertices.min())
        return arrays["order"], arrays["counts"], arrays["neighbours"][:, :, :least]

    first = written(build(features))
    for _ in range(4):
        jax.tree.map(np.testing.assert_array_equal, written(build(features)), first)
