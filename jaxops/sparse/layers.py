"""What the Linen and NNX layers compute. Each framework adds only the keeping of parameters."""

from typing import Any

import jax
import jax.numpy as jnp
from flax.linen.dtypes import promote_dtype

from jaxops._core import checks
from jaxops._core.promotion import standard_promotion
from jaxops.sparse import fused, geometry, norm, ops, shapes
from jaxops.sparse.records import KernelMap, SparseTensor


def given_options(layer: Any) -> dict[str, Any]:
    """The geometry that a layer was given, checked. It keeps `None` for the rest."""
    options = {name: getattr(layer, name, None) for name in geometry.Options._fields}
    given = {name: value for name, value in options.items() if value is not None}
    checked = geometry.normalised(type(layer).__name__, geometry.Options(**given))
    return {name: getattr(checked, name) for name in given}


def input_features(layer: Any, x: Any, expected: int | None = None) -> int:
    name = type(layer).__name__
    shape = shapes.tensor(name, x).features.shape
    if expected not in (None, shape[1]):
        checks.refuse_shape(name, "x.features", f"(N, {expected})", shape)
    return shape[1]


def kernel_shape(layer: Any, in_features: Any, features: Any) -> tuple[int, ...]:
    name, groups = type(layer).__name__, layer.feature_group_count
    for side, width in (("input", in_features), ("output", features)):
        checks.positive_int(name, f"the number of {side} features", width)
        checks.groups(name, "feature_group_count", groups, width, f"{side} features")
    size = geometry.kernel_size(name, "kernel_size", layer.kernel_size)
    return (*size, in_features // groups, features)


@standard_promotion
def convolve(
    layer: Any, transposed: bool, x: SparseTensor, kernel: Any, bias: Any, **sites: Any
) -> SparseTensor:
    """`sites` has the call's `kmap`, and its `target` if it is transposed."""
    options = given_options(layer)
    if sites["kmap"] is not None:
        geometry.check_agreement(type(layer).__name__, sites["kmap"], options, transposed)
        options = {}
    features, kernel, bias = promote_dtype(x.features, kernel, bias, dtype=layer.dtype)
    op: Any = ops.sparse_conv3d_transpose if transposed else ops.sparse_conv3d
    options |= {"feature_group_count": layer.feature_group_count, "precision": layer.precision}
    return op(x.replace(features=features), kernel, bias, **sites, **options)


@standard_promotion
def frozen_unit(
    conv: Any,
    norm_layer: Any,
    x: SparseTensor,
    kmap: KernelMap,
    kernel: Any,
    *stored: Any,
    **after: Any,
) -> SparseTensor:
    """A backbone's two layers at inference. `stored` has the norm's scale, bias, mean and var."""
    features, kernel = promote_dtype(x.features, kernel, dtype=conv.dtype)
    after |= {"precision": conv.precision, "epsilon": norm_layer.epsilon}
    return fused.sparse_conv3d_norm(x.replace(features=features), kernel, kmap, *stored, **after)


@standard_promotion
def normalise(
    layer: Any, x: SparseTensor, scale: Any, bias: Any, running: Any, frozen: bool, **options: Any
) -> tuple[SparseTensor, list[jax.Array]]:
    """Returns the result, and the new running mean and variance."""
    momentum = checks.real_number(type(layer).__name__, "momentum", layer.momentum, 0, 1)
    options["epsilon"] = layer.epsilon
    if frozen:
        return norm.sparse_batch_norm(x, scale, bias, *running, **options)[0], running
    y, *statistics = norm.sparse_batch_norm(x, scale, bias, **options)
    has_rows = norm.live_rows(x, options["axis_name"]) > 0
    return y, [
        jnp.where(has_rows, momentum * old + (1 - momentum) * new, old).astype(old.dtype)
        for old, new in zip(running, jax.lax.stop_gradient(statistics), strict=True)
    ]
