"""A small two-stage Deformable DETR (Zhu et al., 2021), whose decoder refines boxes layer by layer.

Boxes are (cx, cy, w, h), as shares of the image.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jaxops

Shapes = tuple[tuple[int, int], ...]
_WIDTH, _HEADS, _POINTS = 64, 4, (4, 4)


class Predictions(NamedTuple):
    logits: jax.Array  # (..., queries, classes), for a sigmoid
    boxes: jax.Array  # (..., queries, 4)


def _mlp(in_features: int, out_features: int, rngs: nnx.Rngs) -> nnx.Sequential:
    hidden = nnx.Linear(in_features, 2 * _WIDTH, rngs=rngs)
    return nnx.Sequential(hidden, nnx.relu, nnx.Linear(2 * _WIDTH, out_features, rngs=rngs))


def _convolution(in_features: int, features: int, stride: int, rngs: nnx.Rngs) -> nnx.Sequential:
    convolution = nnx.Conv(in_features, features, (3, 3), stride, rngs=rngs)
    return nnx.Sequential(convolution, nnx.LayerNorm(features, rngs=rngs), nnx.relu)


class Head(nnx.Module):
    """Classifies each query, and corrects its reference box."""

    def __init__(self, classes: int, rngs: nnx.Rngs) -> None:
        rare = nnx.initializers.constant(math.log(0.01))  # since most queries see no object
        self.norm = nnx.LayerNorm(_WIDTH, rngs=rngs)
        self.classify = nnx.Linear(_WIDTH, classes, bias_init=rare, rngs=rngs)
        self.correct = nnx.Linear(_WIDTH, 4, kernel_init=nnx.initializers.zeros, rngs=rngs)

    def __call__(self, x: jax.Array, references: jax.Array) -> Predictions:
        x, (centres, sides) = self.norm(x), jnp.split(references, 2, -1)
        shift, growth = jnp.split(self.correct(x), 2, -1)
        boxes = jnp.concatenate([centres + sides * shift, sides * jnp.exp(growth.clip(-4, 4))], -1)
        return Predictions(self.classify(x), boxes)


class Block(nnx.Module):
    """Deformable attention to the pyramid, and a feed-forward layer."""

    def __init__(self, rngs: nnx.Rngs) -> None:
        self.attention = jaxops.nnx.DeformAttention(_WIDTH, _HEADS, _POINTS, rngs=rngs)
        self.feed_forward = _mlp(_WIDTH, _WIDTH, rngs)
        self.norms = nnx.List(nnx.LayerNorm(_WIDTH, rngs=rngs) for _ in range(2))

    def __call__(
        self, x: jax.Array, references: jax.Array, pixels: jax.Array, shapes: Shapes
    ) -> jax.Array:
        x += self.attention(self.norms[0](x), references[:, :, None], pixels, spatial_shapes=shapes)
        return x + self.feed_forward(self.norms[1](x))


class DecoderLayer(nnx.Module):
    """The queries first attend to each other, which is how duplicates learn to give way."""

    def __init__(self, classes: int, rngs: nnx.Rngs) -> None:
        self.position, self.norm = _mlp(4, _WIDTH, rngs), nnx.LayerNorm(_WIDTH, rngs=rngs)
        self.self_attention = nnx.MultiHeadAttention(_HEADS, _WIDTH, decode=False, rngs=rngs)
        self.block, self.head = Block(rngs), Head(classes, rngs)

    def __call__(
        self, x: jax.Array, boxes: jax.Array, pixels: jax.Array, shapes: Shapes
    ) -> tuple[jax.Array, Predictions]:
        x += self.self_attention(self.norm(x) + self.position(8 * boxes - 4))
        x = self.block(x, boxes, pixels, shapes)
        return x, self.head(x, boxes)


def _anchors(shapes: Shapes) -> np.ndarray:
    """A box around each pixel of the pyramid, two pixels wide."""
    levels = []
    for shape in shapes:
        centres = ((np.indices(shape).reshape(2, -1).T + 0.5) / shape)[:, ::-1]
        levels.append(
            np.hstack([centres, np.broadcast_to(2 / np.array(shape[::-1]), centres.shape)])
        )
    return np.concatenate(levels, dtype=np.float32)


class Detector(nnx.Module):
    def __init__(self, classes: int, queries: int, rngs: nnx.Rngs) -> None:
        self.queries = queries
        self.stem = nnx.Sequential(
            _convolution(3, 16, 2, rngs),
            _convolution(16, 32, 2, rngs),
            _convolution(32, _WIDTH, 2, rngs),
            _convolution(_WIDTH, _WIDTH, 1, rngs),
        )
        self.down = _convolution(_WIDTH, _WIDTH, 2, rngs)
        self.encoder, self.propose = Block(rngs), Head(classes, rngs)
        self.decoder = nnx.List(DecoderLayer(classes, rngs) for _ in range(2))

    def __call__(self, images: jax.Array) -> tuple[Predictions, Predictions]:
        """A proposal for each pixel, and the predictions of each decoder layer, stacked."""
        fine = self.stem(images / 64 - 2)
        levels = fine, self.down(fine)  # of strides 8 and 16
        shapes = tuple((level.shape[1], level.shape[2]) for level in levels)
        pixels = jnp.concatenate([jax.lax.collapse(level, 1, 3) for level in levels], 1)
        anchors = jnp.broadcast_to(_anchors(shapes), (*pixels.shape[:2], 4))
        pixels = self.encoder(pixels, anchors[..., :2], pixels, shapes)
        proposals = self.propose(pixels, anchors)

        _, best = jax.lax.top_k(proposals.logits.max(-1), min(self.queries, pixels.shape[1]))
        x, boxes = jaxops.take_rows(pixels, best), jaxops.take_rows(proposals.boxes, best)
        stages = []
        for layer in self.decoder:
            x, predictions = layer(x, jax.lax.stop_gradient(boxes), pixels, shapes)
            boxes = predictions.boxes
            stages.append(predictions)
        return proposals, jax.tree.map(lambda *parts: jnp.stack(parts), *stages)
