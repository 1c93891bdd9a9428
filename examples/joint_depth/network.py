"""One encoder, shared by a depth decoder and a segmentation decoder."""

import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx

import jaxops

WIDTHS = (8, 16, 32, 48, 64)  # from the full size down to a sixteenth
SCALES = 4
DEPTH_SHARE, SEGMENTATION_SHARE = 0.9, 0.1  # of the encoder's gradient
FIRST_LOGIT = -3.6  # of the disparity: 3.6 m. From much nearer, auto-masking hides the far wall.


class Decoder(nnx.Module):
    """Gives maps of `channels` channels at the `scales` finest sizes, the finest first."""

    def __init__(self, channels: int, scales: int, rngs: nnx.Rngs) -> None:
        pairs = itertools.pairwise(WIDTHS)
        self.merges = nnx.List(
            nnx.Conv(fine + coarse, fine, (3, 3), rngs=rngs) for fine, coarse in pairs
        )
        self.heads = nnx.List(
            nnx.Linear(width, channels, kernel_init=nnx.initializers.zeros, rngs=rngs)
            for width in WIDTHS[:scales]
        )

    def __call__(self, features: Sequence[jax.Array]) -> list[jax.Array]:
        x, maps = features[-1], list[jax.Array]()
        for level in reversed(range(len(self.merges))):
            x = jnp.concatenate([features[level], x.repeat(2, 1).repeat(2, 2)], -1)
            x = nnx.elu(self.merges[level](x))
            if level < len(self.heads):  # each map refines the one before
                coarse = (
                    jax.image.resize(maps[0], (*x.shape[:3], maps[0].shape[3]), "bilinear")
                    if maps
                    else 0
                )
                maps.insert(0, self.heads[level](x) + coarse)
        return maps


class Network(nnx.Module):
    def __init__(self, classes: int, rngs: nnx.Rngs) -> None:
        self.encoder = nnx.List(
            nnx.Conv(before, after, (3, 3), 2 if level else 1, rngs=rngs)
            for level, (before, after) in enumerate(itertools.pairwise((5, *WIDTHS)))
        )
        self.depth, self.segmentation = Decoder(1, SCALES, rngs), Decoder(classes, 1, rngs)

    def __call__(self, images: jax.Array) -> tuple[list[jax.Array], jax.Array]:
        """Disparity maps in (0, 1) at four scales, and class logits at the finest."""
        places = jnp.stack(
            jnp.meshgrid(*(jnp.linspace(-2, 2, n) for n in images.shape[2:0:-1])), -1
        )
        x = jnp.concatenate([4 * images - 2, jnp.broadcast_to(places, (*images.shape[:3], 2))], -1)
        features = []
        for conv in self.encoder:
            features.append(x := nnx.elu(conv(x)))
        maps = self.depth(jaxops.scale_gradient(features, DEPTH_SHARE))
        (logits,) = self.segmentation(jaxops.scale_gradient(features, SEGMENTATION_SHARE))
        return [nnx.sigmoid(FIRST_LOGIT + 0.3 * z[..., 0]) for z in maps], logits
