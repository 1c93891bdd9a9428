"""Cases from public bug reports, and the sizes at which other libraries fail."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.helpers import assert_close, run_python


def scan(sides, classes=2):
    logits, image = (jax.random.uniform(jax.random.key(c), (1, *sides, c)) for c in (classes, 1))
    return logits, image, jaxops.CRFParams(3.0, 1.0, 5.0, 0.5, 5.0)


@pytest.mark.large
def test_a_whole_ct_scan_forward_and_backward():
    """Two iterations reach less far than the crop's margin, so its corner is the scan's."""
    logits, image, params = scan((512, 512, 96))

    @jax.jit
    def both(logits, image):
        y, pull_back = jax.vjp(
            lambda z: jaxops.dense_crf(z, image, params, num_iterations=2), logits
        )
        return y[:, :8, :8], pull_back(jnp.zeros_like(y).at[:, :8, :8, :, 0].set(1))[0][:, :8, :8]

    assert_close(both(logits, image), both(logits[:, :160, :160], image[:, :160, :160]), 1e-4)
    y = jax.jit(jaxops.dense_crf)(logits, image, params)
    assert jnp.abs(y.sum(-1) - 1).max() < 1e-5


@pytest.mark.large
def test_fifty_calls_leave_memory_flat():
    arrays, crf = scan((128, 128, 96)), jax.jit(jaxops.dense_crf)
    first, used = np.asarray(crf(*arrays)), []
    for _ in range(50):
        last = np.asarray(crf(*arrays))
        used.append(jax.devices()[0].memory_stats()["bytes_in_use"])
    assert max(used[25:]) <= max(used[:25])
    assert_close(last, first, 1e-4)


@pytest.mark.large
def test_too_little_memory_is_an_ordinary_error():
    script = """
import os
os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = "0.025"
import jax, jaxops, pytest
from tests.lattice.test_reported_cases import scan
with pytest.raises(jax.errors.JaxRuntimeError, match="RESOURCE_EXHAUSTED"):
    jax.block_until_ready(jax.jit(jaxops.dense_crf)(*scan((512, 512, 96))))
assert abs(jax.jit(jaxops.dense_crf)(*scan((32, 32, 32))).mean() - 0.5) < 1e-5
"""
    done = run_python("-c", script)
    assert done.returncode == 0, done.stderr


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
