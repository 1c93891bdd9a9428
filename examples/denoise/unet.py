"""The UNet of "Learning to See in the Dark", with a choice of last 3x3 convolution."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

import jaxops

LAYERS = ("plain", "DeformConv", "DeformKernel", "both")
PLANES = 4
WIDTHS = (32, 64, 128, 256, 512)


def _activate(x: jax.Array) -> jax.Array:
    return jax.nn.leaky_relu(x, 0.2)


def _last_layer(layer: str, width: int, rngs: nnx.Rngs) -> nnx.Module:
    if layer == "plain":
        return nnx.Conv(width, width, (3, 3), rngs=rngs)
    if layer == "DeformConv":
        return jaxops.nnx.DeformConv(width, width, 3, feature_group_count=width, rngs=rngs)
    return jaxops.nnx.DeformKernel(
        width, width, 3, feature_group_count=width, deform_input=layer == "both", rngs=rngs
    )


class Stage(nnx.Module):
    """3x3 convolutions through the given widths."""

    def __init__(self, *widths: int, rngs: nnx.Rngs) -> None:
        self.convs = nnx.List(
            nnx.Conv(a, b, (3, 3), rngs=rngs) for a, b in itertools.pairwise(widths)
        )

    def __call__(self, x: jax.Array) -> jax.Array:
        for conv in self.convs:
            x = _activate(conv(x))
        return x


class UNet(nnx.Module):
    """Maps noisy Bayer planes `(N, H, W, 4)` of any size to clean ones."""

    def __init__(self, layer: str, rngs: nnx.Rngs) -> None:
        self.down = nnx.List(
            Stage(a, b, b, rngs=rngs) for a, b in itertools.pairwise((PLANES, *WIDTHS))
        )
        steps = list(itertools.pairwise(reversed(WIDTHS)))
        self.enlarge = nnx.List(nnx.ConvTranspose(a, b, (2, 2), 2, rngs=rngs) for a, b in steps)
        # The top stage's second convolution is `last`.
        self.up = nnx.List(
            Stage(a, *[b] * (1 if b == WIDTHS[0] else 2), rngs=rngs) for a, b in steps
        )
        self.last: Any = _last_layer(layer, WIDTHS[0], rngs)
        self.head = nnx.Conv(WIDTHS[0], PLANES, (1, 1), rngs=rngs)

    def features(self, x: jax.Array) -> jax.Array:
        """The input of the last layer."""
        height, width = x.shape[1:3]
        unit = 2 ** len(self.up)
        x = jnp.pad(x, ((0, 0), (0, -height % unit), (0, -width % unit), (0, 0)), "edge")
        skips = []
        for depth, stage in enumerate(self.down):
            x = stage(nnx.max_pool(x, (2, 2), (2, 2)) if depth else x)
            skips.append(x)
        for enlarge, stage, skip in zip(self.enlarge, self.up, skips[-2::-1], strict=True):
            x = stage(jnp.concatenate([enlarge(x), skip], -1))
        return x[:, :height, :width]

    def __call__(self, x: jax.Array) -> jax.Array:
        return x + self.head(_activate(self.last(self.features(x))))

    def offsets(self, x: jax.Array) -> dict[str, jax.Array]:
        """What the last layer predicts, `(N, H, W, 9, 2)`, by name and unit."""
        features = self.features(x)
        predictors = {
            "offsets (pixels)": getattr(self.last, "offset_predictor", None),
            "kernel offsets (cells)": getattr(self.last, "kernel_offset_predictor", None),
        }
        return {
            name: predictor(features).reshape(*x.shape[:3], 9, 2)
            for name, predictor in predictors.items()
            if predictor is not None
        }
