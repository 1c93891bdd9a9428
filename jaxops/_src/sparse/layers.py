"""What the Linen and NNX layers compute. Each framework adds only the keeping of parameters."""

import functools
from collections.abc import Hashable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from flax.linen.dtypes import promote_dtype
from jax.typing import DTypeLike

from jaxops._src.core import checks
from jaxops._src.core.per_axis import Ints
from jaxops._src.core.promotion import standard_promotion
from jaxops._src.core.types import PrecisionLike
from jaxops._src.sparse import arguments, map_plan, norm
from jaxops._src.sparse.conv import sparse_conv3d, sparse_conv3d_transpose
from jaxops._src.sparse.conv_norm import sparse_conv3d_norm
from jaxops._src.sparse.records import KernelMap, SparseTensor


class ConvLayer(Protocol):
    """The options of a sparse convolution, of either framework, apart from its geometry."""

    kernel_size: Ints
    feature_group_count: int
    use_bias: bool
    dtype: DTypeLike | None
    precision: PrecisionLike


class NormLayer(Protocol):
    """The options of a `SparseBatchNorm`, of either framework."""

    momentum: float
    epsilon: float


def given_options(layer: ConvLayer) -> dict[str, Any]:
    """The geometry that a layer was given, checked. It keeps `None` for the rest."""
    options = {name: getattr(layer, name, None) for name in map_plan.Options._fields}
    given = {name: value for name, value in options.items() if value is not None}
    checked = map_plan.normalised(type(layer).__name__, map_plan.Options(**given))
    return {name: getattr(checked, name) for name in given}


def input_features(layer: object, x: SparseTensor, expected: int | None = None) -> int:
    name = type(layer).__name__
    shape = arguments.tensor(name, x).features.shape
    if expected not in (None, shape[1]):
        checks.refuse_shape(name, "x.features", f"(N, {expected})", shape)
    return shape[1]


def kernel_shape(layer: ConvLayer, in_features: int, features: int) -> tuple[int, ...]:
    name, groups = type(layer).__name__, layer.feature_group_count
    for side, width in (("input", in_features), ("output", features)):
        checks.positive_int(name, f"the number of {side} features", width)
        checks.groups(name, "feature_group_count", groups, width, f"{side} features")
    size = map_plan.kernel_size(name, "kernel_size", layer.kernel_size)
    return (*size, in_features // groups, features)


@standard_promotion
def convolve(
    layer: ConvLayer,
    x: SparseTensor,
    kernel: jax.Array,
    bias: jax.Array | None,
    kmap: KernelMap | None,
) -> SparseTensor:
    features, kernel, bias = promote_dtype(x.features, kernel, bias, dtype=layer.dtype)
    options = _call_options(layer, kmap, upwards=False)
    return sparse_conv3d(x.replace(features=features), kernel, bias, kmap, **options)


@standard_promotion
def convolve_transposed(
    layer: ConvLayer,
    x: SparseTensor,
    kernel: jax.Array,
    bias: jax.Array | None,
    target: SparseTensor | None,
    kmap: KernelMap | None,
) -> SparseTensor:
    features, kernel, bias = promote_dtype(x.features, kernel, bias, dtype=layer.dtype)
    options = _call_options(layer, kmap, upwards=True)
    return sparse_conv3d_transpose(
        x.replace(features=features), kernel, bias, target, kmap, **options
    )


def _call_options(layer: ConvLayer, kmap: KernelMap | None, *, upwards: bool) -> dict[str, Any]:
    """A map brings its own geometry, which must agree with any that the layer was given."""
    options = given_options(layer)
    if kmap is not None:
        map_plan.check_agreement(type(layer).__name__, kmap, options, upwards=upwards)
        options = {}
    return options | {
        "feature_group_count": layer.feature_group_count,
        "precision": layer.precision,
    }


@standard_promotion
def frozen_unit(
    conv: ConvLayer,
    norm_layer: NormLayer,
    x: SparseTensor,
    kmap: KernelMap,
    kernel: jax.Array,
    scale: jax.Array | None,
    bias: jax.Array | None,
    mean: jax.Array,
    var: jax.Array,
    *,
    residual: jax.Array | None,
    relu: bool,
) -> SparseTensor:
    """A backbone's convolution and its norm at inference, as one call."""
    features, kernel = promote_dtype(x.features, kernel, dtype=conv.dtype)
    return sparse_conv3d_norm(
        x.replace(features=features),
        kernel,
        kmap,
        scale,
        bias,
        mean,
        var,
        precision=conv.precision,
        epsilon=norm_layer.epsilon,
        residual=residual,
        relu=relu,
    )


@standard_promotion
def normalise(
    layer: NormLayer,
    x: SparseTensor,
    scale: jax.Array | None,
    bias: jax.Array | None,
    running: list[jax.Array],
    *,
    frozen: bool,
    axis_name: Hashable,
    residual: jax.Array | None,
    relu: bool,
) -> tuple[SparseTensor, list[jax.Array]]:
    """Returns the result, and the new running mean and variance."""
    momentum = checks.real_number(type(layer).__name__, "momentum", layer.momentum, 0, 1)
    batch_norm = functools.partial(
        norm.sparse_batch_norm,
        epsilon=layer.epsilon,
        axis_name=axis_name,
        residual=residual,
        relu=relu,
    )
    if frozen:
        return batch_norm(x, scale, bias, *running)[0], running
    y, *statistics = batch_norm(x, scale, bias)
    has_rows = norm.live_rows(x, axis_name) > 0
    return y, [
        jnp.where(has_rows, momentum * old + (1 - momentum) * new, old).astype(old.dtype)
        for old, new in zip(running, jax.lax.stop_gradient(statistics), strict=True)
    ]
