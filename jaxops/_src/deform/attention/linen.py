"""Deformable attention for Flax Linen."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax.typing import ArrayLike, DTypeLike

from jaxops._src.core.types import PrecisionLike
from jaxops._src.deform import layers
from jaxops._src.deform.attention.arguments import NumPoints, SpatialShapes
from jaxops._src.deform.attention.layer import Attention, Linear


class DeformAttention(nn.Module):
    """Multi-scale deformable attention, as in Deformable DETR, RT-DETR, D-FINE and Mask2Former.

    Each query predicts where its points lie around a reference, and how much each counts. The
    parameters are the Dense layers `value_proj`, `sampling_offsets`, `attention_weights` and
    `output_proj`. There is no dropout, residual or position embedding.

    Attributes:
        features: The width F of the queries, the values and the result.
        num_heads: It must divide the width of the projected values.
        num_points: How many points each head samples on each level.
        value_features: The width of the projected values. `None` means `features`.
        offset_scale: With reference boxes, an offset as large as its level's number of points moves
            this share of the box's side.
        project: Whether there are `value_proj` and `output_proj`. D-FINE has neither.
        dtype: Of the projections and the result. Offsets and weights are float32 at least.
        param_dtype: Of the parameters.
        precision: Of the matrix products.
    """

    features: int
    num_heads: int = 8
    num_points: NumPoints = (4, 4, 4, 4)
    _: dataclasses.KW_ONLY
    value_features: int | None = None
    offset_scale: float = 0.5
    project: bool = True
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    precision: PrecisionLike = None

    @nn.compact
    def __call__(
        self,
        query: ArrayLike,
        reference_points: ArrayLike,
        value: ArrayLike,
        mask: ArrayLike | None = None,
        *,
        spatial_shapes: SpatialShapes,
    ) -> jax.Array:
        """Returns `(N, Q, F)`.

        Args:
            query: `(N, Q, F)`.
            reference_points: `(N, Q, L, 2)` for points (x, y), or `(N, Q, L, 4)` for boxes
                (cx, cy, w, h), as shares of the image. With 1 for L, one serves every level.
            value: `(N, S, F)`: the levels one after another, each row by row.
            mask: bool `(N, S)`, true for real pixels.
            spatial_shapes: The static `(H, W)` of each level.
        """
        attention, linear = Attention.of(self), dict[str, Linear]()
        for name, (_, features, options, is_predictor) in attention.sub_layers().items():
            if is_predictor:
                options = options | {"promote_dtype": layers.widen_parameters}
            linear[name] = nn.Dense(features, name=name, **options)
        return attention(query, reference_points, value, mask, spatial_shapes, linear)
