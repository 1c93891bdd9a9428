"""What `DeformAttention` computes. Each framework adds only the keeping of its sub-layers."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxops._src.core import checks
from jaxops._src.core.promotion import standard_promotion
from jaxops._src.core.types import PrecisionLike, Shape
from jaxops._src.deform import layers
from jaxops._src.deform.attention import arguments
from jaxops._src.deform.attention.arguments import Levels, NumPoints, SpatialShapes
from jaxops._src.deform.attention.ops import deform_attention2d

_NAME = "DeformAttention"
Linear = Callable[[jax.Array], jax.Array]


class AttentionLayer(Protocol):
    """The options of either framework's layer."""

    features: int
    num_heads: int
    num_points: NumPoints
    value_features: int | None
    offset_scale: float
    project: bool
    dtype: DTypeLike | None
    param_dtype: DTypeLike
    precision: PrecisionLike


class SubLayer(NamedTuple):
    in_features: int
    out_features: int
    options: dict[str, Any]  # the keywords that Linen's Dense and NNX's Linear share
    is_predictor: bool  # which works in float32 at least


@dataclasses.dataclass(frozen=True)
class Attention:
    """A layer's options, checked."""

    layer: AttentionLayer
    features: int
    value_features: int
    heads: int
    points: Shape
    offset_scale: float

    @classmethod
    def of(cls, layer: AttentionLayer) -> "Attention":
        features = width = checks.positive_int(_NAME, "features", layer.features)
        checks.choice(_NAME, "project", layer.project, (False, True))
        if layer.value_features is not None:
            if not layer.project:
                raise ValueError(
                    f"{_NAME}: value_features needs project=True, to reach that width."
                )
            width = checks.positive_int(_NAME, "value_features", layer.value_features)
        return cls(
            layer,
            features,
            width,
            checks.groups(_NAME, "num_heads", layer.num_heads, width, "channels of the values"),
            arguments.check_num_points(_NAME, layer.num_points),
            checks.real_number(_NAME, "offset_scale", layer.offset_scale, 0, math.inf),
        )

    def sub_layers(self) -> dict[str, SubLayer]:
        layer, samples, initializers = (
            self.layer,
            self.heads * sum(self.points),
            jax.nn.initializers,
        )
        common = {"param_dtype": layer.param_dtype, "precision": layer.precision}
        predictor = common | {
            "kernel_init": initializers.zeros,
            "dot_general": layers.multiply_widened,
        }
        offsets = predictor | {"bias_init": initializers.constant(self._initial_offsets())}
        found = {
            "sampling_offsets": SubLayer(self.features, 2 * samples, offsets, is_predictor=True),
            "attention_weights": SubLayer(self.features, samples, predictor, is_predictor=True),
        }
        if not layer.project:
            return found
        options = common | {"kernel_init": initializers.glorot_uniform(), "dtype": layer.dtype}
        return found | {
            "value_proj": SubLayer(self.features, self.value_features, options, is_predictor=False),
            "output_proj": SubLayer(
                self.value_features, self.features, options, is_predictor=False
            ),
        }

    def _initial_offsets(self) -> np.ndarray:
        """Each head looks in a direction of its own, and its k-th point on a level k pixels far."""
        angles = 2 * np.pi * np.arange(self.heads) / self.heads
        directions = np.stack([np.cos(angles), np.sin(angles)], -1)
        directions /= np.abs(directions).max(-1, keepdims=True)
        steps = np.concatenate([np.arange(1, count + 1) for count in self.points])
        return (directions[:, None] * steps[None, :, None]).ravel()

    @standard_promotion
    def __call__(
        self,
        query: ArrayLike,
        reference_points: ArrayLike,
        value: ArrayLike,
        mask: ArrayLike | None,
        spatial_shapes: SpatialShapes,
        linear: dict[str, Linear],
    ) -> jax.Array:
        levels = arguments.check_levels(_NAME, spatial_shapes, self.points)
        query, reference_points, value = self._checked(query, reference_points, value, levels)
        mask = arguments.check_mask(_NAME, mask, value)
        if self.layer.project:
            # A masked NaN must not reach the gradient of the projection.
            value = linear["value_proj"](
                value if mask is None else jnp.where(mask[..., None], value, 0)
            )
        elif self.layer.dtype is not None:
            value = value.astype(self.layer.dtype)

        shape = (*query.shape[:2], self.heads, sum(self.points))
        offsets = linear["sampling_offsets"](query).reshape(*shape, 2)
        y = deform_attention2d(
            value.reshape(*value.shape[:2], self.heads, self.value_features // self.heads),
            self._locations(reference_points, offsets, levels),
            jax.nn.softmax(linear["attention_weights"](query).reshape(shape)),
            mask,
            spatial_shapes=levels.shapes,
            num_points=levels.points,
        )
        y = jax.lax.collapse(y, 2)
        return linear["output_proj"](y) if self.layer.project else y

    def _checked(
        self, query: ArrayLike, reference_points: ArrayLike, value: ArrayLike, levels: Levels
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        query = checks.float_array(_NAME, "query", query)
        value = checks.float_array(_NAME, "value", value)
        references = checks.float_array(_NAME, "reference_points", reference_points)
        if query.ndim != 3 or query.shape[2] != self.features:
            checks.refuse_shape(_NAME, "query", f"(N, Q, {self.features})", query.shape)
        if value.ndim != 3 or value.shape[::2] != query.shape[::2]:
            expected = f"({query.shape[0]}, S, {self.features}), with the batch first"
            checks.refuse_shape(_NAME, "value", expected, value.shape)
        arguments.check_pixels(_NAME, value, levels)
        count = len(levels.shapes)
        allowed = [(*query.shape[:2], axis, last) for axis in (count, 1) for last in (2, 4)]
        if references.shape not in allowed:
            expected = f"({query.shape[0]}, {query.shape[1]}, {count} or 1, 2 or 4)"
            remedy = " For one reference on all levels, add [:, :, None]." * (references.ndim == 3)
            checks.refuse_shape(_NAME, "reference_points", expected, references.shape, remedy)
        return query, references, value

    def _locations(self, references: jax.Array, offsets: jax.Array, levels: Levels) -> jax.Array:
        """A point's offsets count pixels of its level, and a box's count parts of its sides."""
        dtype = checks.working_dtype(references, offsets)
        references = references.astype(dtype)[:, :, None]
        if references.shape[3] > 1:
            references = jnp.concatenate(
                [references[:, :, :, i : i + 1].repeat(n, 3) for i, n in enumerate(self.points)], 3
            )
        if references.shape[-1] == 2:
            sides = levels.table()[None, None, None, :, :0:-1].astype(dtype)
            return references + offsets / sides
        shares = (self.offset_scale / np.repeat(self.points, self.points)).astype(dtype)
        return (
            references[..., :2] + offsets * references[..., 2:] * shares[None, None, None, :, None]
        )
