"""The call that crashed each of the five originals. On a GPU it has its reported size."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxops
from examples.denoise import training
from examples.denoise.unet import UNet
from tests.filtering.cases import scan
from tests.geometry.cases import degenerate
from tests.helpers import Case, assert_close
from tests.losses.cases import entropy
from tests.sparse.cases import convolution, live

ON_A_GPU = jax.default_backend() == "gpu"
large_on_a_gpu = pytest.mark.large if ON_A_GPU else lambda test: test


@large_on_a_gpu
@pytest.mark.parametrize("layer", ["DeformConv", "DeformKernel", "both"] if ON_A_GPU else ["both"])
def test_deformable_kernels_as_the_last_layer_of_a_unet(layer):
    side = 512 if ON_A_GPU else 16
    clean = jnp.broadcast_to(jnp.linspace(0, 1, side)[:, None], (4, side, side, 4))
    model = UNet(layer, nnx.Rngs(0))
    graph, state = nnx.split((model, training.optimizer_for(model, 5)))
    step, losses = jax.jit(functools.partial(training.step, graph)), []
    for _ in range(5):
        with jax.numpy_dtype_promotion("standard"):  # Optax's Adam needs it
            state, loss = step(state, clean, jax.random.key(0))
        losses.append(loss)
    assert losses[-1] < losses[0]
    assert all(jnp.isfinite(array).all() for array in jax.tree.leaves(state))


@pytest.mark.hostile
def test_mmcv_s_convex_giou_on_sets_that_collapse_at_the_border():
    rng = np.random.default_rng(0)
    points, targets = degenerate("border", rng, 4096, 9), degenerate("border", rng, 4096, 4)
    points[0], targets[0] = 1024, [(24, 564), (1e-5, 567), (1e-5, 517), (15, 514)]
    case = Case("convex_giou", {"points1": points, "points2": targets}, {"aligned": True})
    got = case.run(np.ones(4096, np.float32))
    assert all(np.isfinite(array).all() for array in got.values()) and abs(got["y"]).max() <= 1
    np.testing.assert_allclose(got["y"][0], -0.9680495, atol=1e-6)
    np.testing.assert_allclose(got["points1"][0, 0], (-2.7367e-5, -7.7453e-6), rtol=1e-4)
    np.testing.assert_array_equal(got["points1"][0, 1:], 0)


@pytest.mark.hostile
def test_sgdepth_on_raw_cityscapes_ids_against_twenty_classes():
    case = entropy((1, 192, 640, 20), reduction="mean", ignore_index=255)
    labels = np.random.default_rng(0).choice(np.uint8([*range(34), 255]), (1, 192, 640))
    invalid = (labels >= 20) & (labels != 255)
    assert jaxops.count_invalid_labels(labels, num_classes=20, ignore_index=255) == invalid.sum()

    got = case.replace(labels=labels).run()
    expected = case.replace(labels=np.where(invalid, 255, labels)).expected()
    assert np.isnan(got["y"])
    assert_close(got["logits"], np.where(invalid[..., None], np.nan, expected["logits"]))
    case.options["invalid_labels"] = "ignore"
    assert_close(case.replace(labels=labels).run(), expected)


@large_on_a_gpu
def test_monai_s_crf_on_a_whole_ct_scan():
    """Two iterations reach less far than the crop's margin, so its corner is the scan's."""
    logits, image, params = scan((512, 512, 96) if ON_A_GPU else (192, 192, 4))

    @jax.jit
    def both(logits, image):
        y, pull_back = jax.vjp(
            lambda z: jaxops.dense_crf(z, image, params, num_iterations=2), logits
        )
        return y[:, :8, :8], pull_back(jnp.zeros_like(y).at[:, :8, :8, :, 0].set(1))[0][:, :8, :8]

    assert_close(both(logits, image), both(logits[:, :160, :160], image[:, :160, :160]), 1e-4)
    y = jax.jit(jaxops.dense_crf)(logits, image, params)
    assert jnp.abs(y.sum(-1) - 1).max() < 1e-5


@pytest.mark.hostile
def test_torchsparse_s_strided_convolution_in_a_grid_of_over_2_to_the_31_cells():
    sites = [[0, 0, 0, 0], [0, 3301, 3301, 3301]]
    case = convolution(sites, 2, 16, 32, strides=2, spare=0)
    y, (features, kernel, bias) = case.value(), case.arrays.values()
    assert live(y) == [[0, 0, 0, 0], [0, 1650, 1650, 1650]]
    assert_close(y.features, np.stack([features[i] @ kernel[i, i, i] for i in (0, 1)]) + bias)
