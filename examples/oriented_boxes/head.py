"""The network, its loss and its detections."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jaxops

STRIDE = 8  # of the head's grid
POSITIVES = 3  # cells assigned to each object


class View(NamedTuple):
    image: jax.Array  # (H, W, 3)
    boxes: jax.Array  # (M, 4, 2)
    present: jax.Array  # (M,): the others are padding


class Head(nnx.Module):
    """For each cell of a grid: nine points, and a logit for how well their hull fits an object."""

    def __init__(self, rngs: nnx.Rngs) -> None:
        plan = [(3, 16, 2), (16, 32, 2), (32, 64, 2), (64, 64, 1), (64, 64, 1)]
        # A padding of 1 keeps the grid in place for pictures of any size.
        self.convs = nnx.List(nnx.Conv(a, b, (3, 3), s, padding=1, rngs=rngs) for a, b, s in plan)
        self.out = nnx.Linear(64, 19, kernel_init=nnx.initializers.zeros, rngs=rngs)

    def __call__(self, images: jax.Array) -> tuple[jax.Array, jax.Array]:
        x = 4 * images - 2
        for conv in self.convs:
            x = nnx.gelu(conv(x))
        rows, columns = jnp.indices(x.shape[1:3], np.float32).reshape(2, -1, 1)
        centres = STRIDE * jnp.stack([columns, rows], -1)
        x = self.out(x).reshape(len(images), -1, 19)
        # On a circle every point starts as a corner: the loss never moves an inner one.
        turns = np.linspace(0, 2 * np.pi, 9, endpoint=False)
        circle = np.stack([np.cos(turns), np.sin(turns)], -1)
        offsets = x[..., :18].reshape(*x.shape[:2], 9, 2) + circle
        return centres + STRIDE * offsets, x[..., 18] - 2


def loss_of(model: Head, views: View) -> jax.Array:
    points, logits = model(views.image)
    overlaps = jaxops.convex_iou(
        jax.lax.stop_gradient(points), views.boxes, mask2=views.present, masked_value=-1.0
    )  # (B, cells, M)
    best, cells = jax.lax.top_k(overlaps.swapaxes(1, 2), POSITIVES)
    chosen = jaxops.take_neighbors(points, cells)
    fit = jaxops.convex_giou_loss(chosen, views.boxes[:, :, None], best > 0)
    quality = optax.sigmoid_binary_cross_entropy(logits, overlaps.max(-1).clip(0) ** 2)
    return fit.sum() / jnp.maximum((best > 0).sum(), 1) + 2 * quality.mean()


class Detections(NamedTuple):
    boxes: jax.Array  # (B, K, 4, 2)
    scores: jax.Array  # (B, K), and 0 for padding
    ious: jax.Array  # (B, M): of each true box, with the detection that fits it best


@nnx.jit
def detect(model: Head, views: View) -> Detections:
    points, logits = model(views.image)
    boxes, scores = jaxops.min_area_polygons(points), jax.nn.sigmoid(logits)
    most = -(-scores.shape[1] // 4)
    kept = jaxops.polygon_nms(
        boxes, scores, iou_threshold=0.1, max_output_size=most, score_threshold=0.1
    )
    boxes, scores = (jaxops.take_rows(array, kept.indices) for array in (boxes, scores))
    ious = jaxops.convex_iou(views.boxes, boxes, views.present, scores > 0).max(-1)
    return Detections(boxes, scores, ious)
