"""DETR's set loss: each object is matched to one query, and the other queries learn to see none."""

import jax
import jax.numpy as jnp
import optax

import jaxops
from examples.detection.model import Predictions

# The weights of the three terms, in the matching and in the loss alike.
_CLASS, _L1, _GIOU = 2, 5, 2


def corners(boxes: jax.Array) -> jax.Array:
    """From (cx, cy, w, h) to (x1, y1, x2, y2)."""
    centres, sides = jnp.split(boxes, 2, -1)
    return jnp.concatenate([centres - sides / 2, centres + sides / 2], -1)


def _focal(logits: jax.Array, is_object: jax.Array) -> jax.Array:
    return optax.sigmoid_focal_loss(logits, is_object, alpha=0.25)


def _box_cost(boxes: jax.Array, targets: jax.Array) -> jax.Array:
    giou = jaxops.box_giou(corners(boxes), corners(targets))
    return _L1 * jnp.abs(boxes - targets).sum(-1) + _GIOU * (1 - giou)


def image_loss(predictions: Predictions, boxes: jax.Array, labels: jax.Array) -> jax.Array:
    """Summed over one image's objects, which are padded with the label -1."""
    logits = predictions.logits[:, labels]
    cost = _CLASS * (_focal(logits, jnp.ones_like(logits)) - _focal(logits, jnp.zeros_like(logits)))
    cost += _box_cost(predictions.boxes[:, None], boxes[None])
    match = jaxops.linear_sum_assignment(cost, column_mask=labels >= 0)

    wanted = jaxops.take_rows(labels, match.row_to_column, fill_value=-1)
    of_classes = _focal(predictions.logits, jax.nn.one_hot(wanted, predictions.logits.shape[-1]))
    of_boxes = _box_cost(jaxops.take_rows(predictions.boxes, match.column_to_row), boxes)
    return _CLASS * of_classes.sum() + of_boxes.sum(where=match.column_to_row >= 0)


def batch_loss(
    proposals: Predictions, stages: Predictions, boxes: jax.Array, labels: jax.Array
) -> jax.Array:
    """The mean for an object, summed over the encoder and the decoder's layers."""
    over_images = jax.vmap(image_loss)
    total = over_images(proposals, boxes, labels).sum()
    total += jax.vmap(over_images, (0, None, None))(stages, boxes, labels).sum()
    return total / jnp.maximum((labels >= 0).sum(), 1)
