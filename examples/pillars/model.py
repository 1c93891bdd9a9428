"""PointPillars (Lang et al., 2019), with a head that predicts a box from each cell of its map."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jaxops
from examples.pillars.scenes import CAR, Scene

PILLAR, LOWEST, HIGHEST = 0.4, -1.0, 4.0  # in metres
POINTS_PER_PILLAR, WIDTH, STRIDE = 6, 32, 2
POSITIVES = 4  # cells that learn each box


class Detections(NamedTuple):
    boxes: jax.Array  # (B, K, 7)
    scores: jax.Array  # (B, K), and 0 for padding


class PointPillars(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.encoder = nnx.Linear(6, WIDTH // 2, rngs=rngs)
        plan = [(WIDTH // 2, STRIDE, 1), (WIDTH, 1, 1), (WIDTH, 1, 2), (WIDTH, 1, 1)]
        self.convs = nnx.List(
            nnx.Conv(inputs, WIDTH, (3, 3), stride, kernel_dilation=dilation, rngs=rngs)
            for inputs, stride, dilation in plan
        )
        self.head = nnx.Linear(WIDTH, 9, kernel_init=nnx.initializers.zeros, rngs=rngs)

    def canvas(self, points: jax.Array, reach: float) -> jax.Array:
        """Clouds `(B, P, 3)` as a map from above, `(B, side, side, C)`, out to `reach` metres."""
        clouds, count, _ = points.shape
        side, points = round(2 * reach / PILLAR), points.reshape(-1, 3)
        voxels = jaxops.hard_voxelize(
            points,
            points,
            jnp.arange(clouds).repeat(count),
            batch_size=clouds,
            voxel_size=(PILLAR, PILLAR, HIGHEST - LOWEST),
            origin=(-reach, -reach, LOWEST),
            spatial_shape=(side, side, 1),
            max_voxels=min(side * side, count),  # so that it cannot overflow
            max_points=POINTS_PER_PILLAR,
        )
        # Each point is described by its height, and by its place within its pillar and its points.
        is_taken = jnp.arange(POINTS_PER_PILLAR)[:, None] < voxels.counts[:, None, None]
        means = voxels.features.sum(1, keepdims=True) / jnp.maximum(
            is_taken.sum(1, keepdims=True), 1
        )
        centres = (voxels.coords[:, None, 1:3] + 0.5) * PILLAR - reach
        within = (voxels.features[..., :2] - centres) / PILLAR
        described = jnp.concatenate([within, voxels.features[..., 2:], voxels.features - means], -1)
        pillars = jnp.where(is_taken, nnx.relu(self.encoder(described)), 0).max(1)
        x, _ = jaxops.sparse_tensor(pillars, voxels.coords, spatial_shape=(side, side, 1))
        return jaxops.sparse_to_dense(x, batch_size=clouds)[:, :, :, 0]

    def __call__(self, points: jax.Array, reach: float) -> tuple[np.ndarray, jax.Array, jax.Array]:
        """The centre `(cells, 2)` of each cell, its logit `(B, cells)` and its box's code."""
        first, *others = self.convs
        x = nnx.relu(first(self.canvas(points, reach)))
        for conv in others:
            x += nnx.relu(conv(x))
        centres = (np.indices(x.shape[1:3]).reshape(2, -1).T + 0.5) * STRIDE * PILLAR - reach
        y = self.head(x).reshape(len(x), len(centres), -1)
        return centres.astype(np.float32), y[..., 0] - 4, y[..., 1:]


def encode(boxes: jax.Array, centres: jax.Array) -> jax.Array:
    """A box is the same after half a turn, so its yaw is coded by twice that angle."""
    place = [boxes[..., :2] - centres, boxes[..., 2:3] - CAR[2] / 2]
    turn = [jnp.cos(2 * boxes[..., 6:]), jnp.sin(2 * boxes[..., 6:])]
    return jnp.concatenate([*place, jnp.log(boxes[..., 3:6] / CAR), *turn], -1)


def decode(codes: jax.Array, centres: jax.Array | np.ndarray) -> jax.Array:
    place = [codes[..., :2] + centres, codes[..., 2:3] + CAR[2] / 2]
    # The angle's gradient is unbounded near the code (0, 0), so only the code's own loss trains it.
    yaw = jax.lax.stop_gradient(jnp.arctan2(codes[..., 7:], codes[..., 6:7]) / 2)
    return jnp.concatenate([*place, CAR * jnp.exp(codes[..., 3:6]), yaw], -1)


def loss_of(model: PointPillars, scenes: Scene, reach: float) -> jax.Array:
    centres, logits, codes = model(scenes.points, reach)
    # The nearest cells of each real box are its positives. Padding gets -1.
    cells = jaxops.knn(scenes.boxes[..., :2], centres, scenes.is_real, k=POSITIVES).indices
    own_codes, own_centres = (jaxops.take_neighbors(a, cells) for a in (codes, centres[None]))
    targets = jnp.broadcast_to(scenes.boxes[:, :, None], (*cells.shape, 7))
    giou = jaxops.box3d_giou(decode(own_codes, own_centres), targets, cells >= 0)
    errors = 1 - giou + jnp.abs(own_codes - encode(targets, own_centres)).sum(-1) / 2
    is_positive = jax.nn.one_hot(cells, len(centres)).max((1, 2))
    focal = optax.sigmoid_focal_loss(logits, is_positive)
    return (jnp.where(cells >= 0, errors, 0).sum() + focal.sum()) / jnp.maximum(
        (cells >= 0).sum(), 1
    )


@nnx.jit(static_argnums=2)
def detect(model: PointPillars, points: jax.Array, reach: float) -> Detections:
    """From points to boxes, in one compiled program."""
    centres, logits, codes = model(points, reach)
    boxes, scores = decode(codes, centres), nnx.sigmoid(logits)
    kept = jaxops.box3d_nms(
        boxes, scores, iou_threshold=0.05, score_threshold=0.4, max_output_size=len(centres) // 32
    )
    return Detections(jaxops.take_rows(boxes, kept.indices), jaxops.take_rows(scores, kept.indices))
