"""Deformable attention for Flax NNX."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike, DTypeLike

from jaxops._src.core.types import PrecisionLike
from jaxops._src.deform.attention import arguments
from jaxops._src.deform.attention.arguments import NumPoints, SpatialShapes
from jaxops._src.deform.attention.layer import Attention
from jaxops._src.deform.nnx import widen_parameters


class DeformAttention(nnx.Module):
    """Multi-scale deformable attention: see `jaxops.linen.DeformAttention`."""

    sampling_offsets: nnx.Linear
    attention_weights: nnx.Linear
    value_proj: nnx.Linear  # this and the next exist only with `project`
    output_proj: nnx.Linear

    def __init__(
        self,
        features: int,
        num_heads: int = 8,
        num_points: NumPoints = (4, 4, 4, 4),
        *,
        value_features: int | None = None,
        offset_scale: float = 0.5,
        project: bool = True,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        precision: PrecisionLike = None,
        rngs: nnx.Rngs,
    ) -> None:
        self.features, self.num_heads = features, num_heads
        self.num_points: NumPoints = arguments.check_num_points("DeformAttention", num_points)
        self.value_features, self.offset_scale, self.project = value_features, offset_scale, project
        self.dtype, self.param_dtype, self.precision = dtype, param_dtype, precision
        sub_layers = Attention.of(self).sub_layers()
        self._names = tuple(sub_layers)
        for name, (in_features, out_features, options, is_predictor) in sub_layers.items():
            if is_predictor:
                options = options | {"promote_dtype": widen_parameters}
            setattr(self, name, nnx.Linear(in_features, out_features, rngs=rngs, **options))

    def __call__(
        self,
        query: ArrayLike,
        reference_points: ArrayLike,
        value: ArrayLike,
        mask: ArrayLike | None = None,
        *,
        spatial_shapes: SpatialShapes,
    ) -> jax.Array:
        linear = {name: getattr(self, name) for name in self._names}
        return Attention.of(self)(query, reference_points, value, mask, spatial_shapes, linear)
