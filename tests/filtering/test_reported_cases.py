"""Cases from public bug reports, and the sizes at which other libraries fail."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.filtering.cases import scan
from tests.helpers import assert_close


@pytest.mark.large
def test_fifty_calls_leave_memory_flat():
    arrays, crf = scan((128, 128, 96)), jax.jit(jaxops.dense_crf)
    first, used = np.asarray(crf(*arrays)), []
    for _ in range(50):
        last = np.asarray(crf(*arrays))
        used.append(jax.devices()[0].memory_stats()["bytes_in_use"])
    assert max(used[25:]) <= max(used[:25])
    assert_close(last, first, 1e-4)


@pytest.mark.hostile
@pytest.mark.parametrize("sigma", [1e-8, 1e-10])
def test_a_tiny_colour_sigma(sigma):
    logits, image, _ = scan((64, 64), 3)
    params = jaxops.CRFParams(2.0, 0.0, 5.0, sigma, 5.0)
    z = jaxops.dense_crf(logits, image, params, num_iterations=1, return_logits=True)
    far = np.asarray(image[..., 0] / sigma > 2**20 + 1)
    assert np.isfinite(z).all() and far.mean() > 0.9
    assert_close(z[far], (logits + 2 * jax.nn.softmax(logits))[far])


def test_a_fine_gaussian_fits_the_default_capacity():
    logits, image, params = scan((69, 51, 72), 15)
    y, overflow = jaxops.dense_crf(
        logits,
        image,
        params._replace(gaussian_spatial_sigma=1.0),
        num_iterations=1,
        return_overflow=True,
    )
    assert not overflow and jnp.abs(y.sum(-1) - 1).max() < 1e-5


def test_a_million_points_on_one_vertex():
    values = np.random.default_rng(0).random((1, 2**20, 1), np.float32)
    lattice = jaxops.permutohedral_lattice(jnp.full((1, 2**20, 3), 0.3))
    one = jaxops.permutohedral_filter(
        jnp.ones((1, 1, 1)), jnp.full((1, 1, 3), 0.3), normalization="none"
    )
    assert lattice.num_vertices == 4
    got = jaxops.permutohedral_filter(values, lattice, normalization="none")
    assert_close(got, np.full(values.shape, one.item() * values.sum(dtype=float)), 1e-3)


@pytest.mark.large
@pytest.mark.parametrize("op", ["permutohedral_filter", "bilateral_filter"])
def test_the_far_end_of_over_two_billion_bytes(op):
    """Only the last rows are lit, and the others lie too far from them to count."""
    rows, width, channels = 2**15 + 1, 2**12, 4
    rng = np.random.default_rng(0)
    values, features = (rng.random((1, 4, width, c), np.float32) for c in (channels, 1))

    @functools.partial(jax.jit, static_argnums=0)
    def far_end(rows, values, features):
        def call(values, features):
            above = (0, 0), (rows - 4, 0), (0, 0), (0, 0)
            values, features = jnp.pad(values, above), jnp.pad(features, above, constant_values=99)
            if op == "bilateral_filter":
                return jaxops.bilateral_filter(values, 1.0, 1.0, features, kernel_size=3)[:, -4:]
            return jaxops.permutohedral_filter(values, features)[:, -4:]

        y, pull_back = jax.vjp(call, values, features)
        return y, pull_back(jnp.cos(y))

    assert_close(far_end(rows, values, features), far_end(5, values, features), 1e-3)
