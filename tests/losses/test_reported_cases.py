"""Cases from public bug reports, and a real stereo pair."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.losses import cases

pytestmark = pytest.mark.hostile


def test_a_label_one_past_the_last_class():
    """Optax, report 1185."""
    loss, gradient = jax.value_and_grad(jaxops.cross_entropy)(jnp.zeros(4), jnp.array(4))
    assert np.isnan(loss) and np.isnan(gradient).all()
    assert jaxops.count_invalid_labels(jnp.array(4), num_classes=4) == 1


def test_the_mean_of_nothing_but_ignored_labels():
    """PyTorch, report 70348."""
    case = cases.entropy((2, 9, 5), reduction="mean", ignore_index=-100)
    got = case.replace(labels=np.full((2, 9), -100)).run()
    assert got["y"] == 0 and not got["logits"].any()


def test_flat_images_that_almost_agree():
    """fused-ssim, report 37."""
    x = jnp.full((1, 8, 8, 3), 0.6)
    loss = jaxops.photometric_loss(x, x + 1e-7)
    assert ((loss >= 0) & (loss <= 1e-6)).all()
