"""ALIKED (Zhao et al., 2023), in NNX. The attribute names are those of the authors' checkpoints.

An encoder of four blocks, the last two deformable, feeds a dense map of scores and one of features.
The scores' peaks are the keypoints. Each then predicts a few places around itself, and the features
sampled there make its descriptor.
"""

import functools
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jaxops

POOLS = (2, 4, 4)  # before the second, third and fourth block
MULTIPLE = 32  # of the sides that the encoder takes
RADIUS, TEMPERATURE = 2, 0.1  # of the window in which a keypoint is a peak, and of its soft argmax


class Keypoints(NamedTuple):
    places: jax.Array  # (K, 2), as (x, y) in pixels
    scores: jax.Array  # (K,), falling; 0 if there are no more peaks
    descriptors: jax.Array  # (K, C), of length 1
    score_map: jax.Array  # (H, W)


def _plain(inputs: int, outputs: int, side: int, rngs: nnx.Rngs) -> nnx.Conv:
    return nnx.Conv(inputs, outputs, (side, side), use_bias=False, rngs=rngs)


def _unit_length(x: jax.Array) -> jax.Array:
    return x / jnp.maximum(jnp.linalg.norm(x, axis=-1, keepdims=True), 1e-12)


class Block(nnx.Module):
    """Two 3x3 convolutions. With a `max_offset` they are deformable."""

    def __init__(
        self, inputs: int, outputs: int, max_offset: float | None, *, residual: bool, rngs: nnx.Rngs
    ) -> None:
        def convolution(inputs: int) -> nnx.Conv | jaxops.nnx.DeformConv:
            if max_offset is None:
                return _plain(inputs, outputs, 3, rngs)
            return jaxops.nnx.DeformConv(
                inputs, outputs, 3, use_bias=False, max_offset=max_offset, rngs=rngs
            )

        norm = functools.partial(nnx.BatchNorm, outputs, use_running_average=True, rngs=rngs)
        self.conv1, self.bn1 = convolution(inputs), norm()
        self.conv2, self.bn2 = convolution(outputs), norm()
        self.downsample = nnx.data(
            nnx.Conv(inputs, outputs, (1, 1), rngs=rngs) if residual else None
        )

    def __call__(self, x: jax.Array) -> jax.Array:
        y = self.bn2(self.conv2(nnx.selu(self.bn1(self.conv1(x)))))
        return nnx.selu(y if self.downsample is None else y + self.downsample(x))


def _patches(image: jax.Array, pixels: jax.Array, radius: int) -> jax.Array:
    """`(K, side, side, C)` around whole pixels `(K, 2)`, with zeros outside the image."""
    steps = np.arange(-radius, radius + 1)
    grid = pixels[:, None, None] + np.stack(np.meshgrid(steps, steps), -1)
    return jaxops.grid_sample(
        image, grid.astype(np.float32), mode="nearest", align_corners=True, normalized=False
    )


class DescriptorHead(nnx.Module):
    def __init__(self, width: int, samples: int, rngs: nnx.Rngs) -> None:
        self.offset_conv = nnx.Sequential(
            nnx.Conv(width, 2 * samples, (3, 3), padding="VALID", rngs=rngs),
            nnx.selu,
            nnx.Conv(2 * samples, 2 * samples, (1, 1), rngs=rngs),
        )
        self.sf_conv = _plain(width, width, 1, rngs)
        self.agg_weights = nnx.Param(jnp.zeros((samples, width, width)))

    def __call__(self, features: jax.Array, places: jax.Array) -> jax.Array:
        limit = max(features.shape[:2]) / 4
        offsets = self.offset_conv(_patches(features, jnp.floor(places), 1)).clip(-limit, limit)
        offsets = offsets.reshape(len(places), 2, -1).swapaxes(1, 2)  # all x come before all y
        sampled = jaxops.grid_sample(
            features, places[:, None] + offsets, align_corners=True, normalized=False
        )
        sampled = nnx.selu(self.sf_conv(sampled))
        return _unit_length(jnp.einsum("ksc,scd->kd", sampled, self.agg_weights[...]))


def _peaks(scores: jax.Array) -> jax.Array:
    """The scores of the local maxima, and 0 elsewhere.

    A pixel may lose only to one that has itself lost, so what is far from all peaks gets two more
    chances.
    """

    def widened(array: jax.Array) -> jax.Array:
        return nnx.max_pool(array[..., None], (2 * RADIUS + 1,) * 2, padding="SAME")[..., 0]

    is_peak = scores == widened(scores)
    for _ in range(2):
        is_taken = widened(is_peak.astype(scores.dtype)) > 0
        rest = jnp.where(is_taken, 0, scores)
        is_peak |= (rest == widened(rest)) & ~is_taken
    return jnp.pad(jnp.where(is_peak, scores, 0)[RADIUS:-RADIUS, RADIUS:-RADIUS], RADIUS)


def find_keypoints(score_map: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """The highest peaks, each moved to the soft argmax of its window, and their scores."""
    scores, index = jax.lax.top_k(_peaks(score_map).ravel(), min(count, score_map.size))
    pixels = jnp.stack(jnp.divmod(index, score_map.shape[1])[::-1], -1)
    windows = _patches(score_map[..., None], pixels, RADIUS)[..., 0]
    weights = jax.nn.softmax(windows / TEMPERATURE, (1, 2))
    steps = np.arange(-RADIUS, RADIUS + 1, dtype=np.float32)
    shifts = jnp.stack([weights.sum(1) @ steps, weights.sum(2) @ steps], -1)
    return pixels.astype(np.float32) + shifts, scores


class ALIKED(nnx.Module):
    """For pictures of this longest side, on which the limit of its offsets depends."""

    def __init__(self, widths: list[int], samples: int, longest_side: int, rngs: nnx.Rngs) -> None:
        side, quarter = -(-longest_side // MULTIPLE) * MULTIPLE, widths[3] // 4
        self.block1 = Block(3, widths[0], None, residual=False, rngs=rngs)
        self.block2 = Block(widths[0], widths[1], None, residual=True, rngs=rngs)
        self.block3 = Block(widths[1], widths[2], side / 8 / 4, residual=True, rngs=rngs)
        self.block4 = Block(widths[2], widths[3], side / 32 / 4, residual=True, rngs=rngs)
        self.conv1, self.conv2, self.conv3, self.conv4 = (
            _plain(w, quarter, 1, rngs) for w in widths
        )
        self.score_head = nnx.Sequential(
            *(_plain(widths[3], 8, 1, rngs), nnx.selu),
            *(_plain(8, 4, 3, rngs), nnx.selu),
            *(_plain(4, 4, 3, rngs), nnx.selu),
            _plain(4, 1, 3, rngs),
        )
        self.desc_head = DescriptorHead(widths[3], samples, rngs)

    def dense_maps(self, image: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The features and the scores of an RGB picture `(H, W, 3)` in [0, 1]."""
        spare = [-side % MULTIPLE for side in image.shape[:2]]
        padding = [(n // 2, n - n // 2) for n in spare]
        levels = [self.block1(jnp.pad(image, [*padding, (0, 0)], "edge"))]
        for pool, block in zip(POOLS, (self.block2, self.block3, self.block4), strict=True):
            levels.append(block(nnx.avg_pool(levels[-1], (pool, pool), (pool, pool))))

        grid = jaxops.affine_grid(
            np.eye(2, 3, dtype=np.float32), size=levels[0].shape[:2], align_corners=True
        )
        convs = (self.conv1, self.conv2, self.conv3, self.conv4)
        finest, *coarser = (nnx.selu(conv(x)) for conv, x in zip(convs, levels, strict=True))
        enlarged = (
            jaxops.grid_sample(x, grid, padding_mode="border", align_corners=True) for x in coarser
        )
        features = jnp.concatenate([finest, *enlarged], -1)
        inside = tuple(
            slice(low, low + side) for (low, _), side in zip(padding, image.shape, strict=False)
        )
        return _unit_length(features[inside]), nnx.sigmoid(self.score_head(features))[*inside, 0]

    def __call__(self, image: jax.Array, count: int) -> Keypoints:
        with jax.default_matmul_precision("highest"):  # TF32 would move the keypoints
            features, score_map = self.dense_maps(image)
            places, scores = find_keypoints(score_map, count)
            return Keypoints(places, scores, self.desc_head(features, places), score_map)


def load(state: Mapping[str, np.ndarray], longest_side: int) -> ALIKED:
    """Any of the authors' models, whose sizes its weights tell."""
    # Their deformable layer is two convolutions, which under mmcv's names load as one `DeformConv`.
    state = {
        key.replace(".regular_conv.", ".").replace(".offset_conv.", ".conv_offset.")
        if key.startswith("block")
        else key: value
        for key, value in state.items()
    }
    sizes = [*(f"block{number}.conv1.weight" for number in range(1, 5)), "desc_head.agg_weights"]
    if missing := [key for key in sizes if key not in state]:
        raise ValueError(
            f"it is no ALIKED checkpoint: it lacks {missing[0]}, and starts {[*state][:3]}"
        )
    *widths, samples = (len(state[key]) for key in sizes)
    model = nnx.eval_shape(lambda: ALIKED(widths, samples, longest_side, nnx.Rngs(0)))
    jaxops.convert.from_mmcv(model, state)
    return model
