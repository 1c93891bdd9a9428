"""What the Linen and NNX layers share: their parameters, and their calls."""

from collections.abc import Mapping
from typing import Protocol, TypeAlias, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxops._src.core import checks
from jaxops._src.core.promotion import standard_promotion
from jaxops._src.core.types import Tree
from jaxops._src.filtering import arguments
from jaxops._src.filtering.bilateral import bilateral_filter
from jaxops._src.filtering.crf.ops import dense_crf
from jaxops._src.filtering.records import CRFParams, Floats

InitialValues: TypeAlias = Mapping[str, Floats]
Parameters: TypeAlias = Mapping[str, jax.Array]

# The result, or with `return_overflow` a pair of it and the overflow flags.
Filtered: TypeAlias = jax.Array | tuple[jax.Array, jax.Array]


class CRFLayer(Protocol):
    """The options of a `DenseCRF`, of either framework."""

    num_classes: int
    num_iterations: int
    normalization: str
    capacity: int | tuple[int | None, int | None] | None
    return_logits: bool


class BilateralLayer(Protocol):
    """The options of a `BilateralFilter`, of either framework."""

    spatial_sigma: Floats
    color_sigma: Floats
    method: str
    kernel_size: int | tuple[int, ...] | None
    padding: str
    capacity: int | None


_SIGMAS = CRFParams._fields[2:5]


def hashable(value: Tree) -> Tree:
    """An array or a sequence as nested tuples, for a static attribute."""
    plain = value.tolist() if hasattr(value, "tolist") else value
    return cast(Tree, tuple(map(hashable, plain)) if isinstance(plain, tuple | list) else plain)


def _logarithm(layer: str, name: str, sigma: Floats) -> np.ndarray:
    sigma = np.asarray(sigma, np.float64)
    if sigma.ndim > 1 or not (np.isfinite(sigma) & (sigma > 0)).all():
        raise ValueError(
            f"{layer}: the initial {name} must be a finite, positive scalar or vector, got {sigma}."
        )
    return np.log(sigma)


def _exp(logarithm: jax.Array) -> jax.Array:
    return jnp.exp(logarithm.astype(checks.accumulator(logarithm.dtype)))


def crf_parameters(layer: CRFLayer, initial: CRFParams) -> InitialValues:
    name, classes = "DenseCRF", layer.num_classes
    if not checks.is_int(classes) or classes < 2:
        raise ValueError(f"{name}: num_classes must be an int of 2 or more, got {classes!r}.")
    if not isinstance(initial, CRFParams):
        raise TypeError(
            f"{name}: initial_params must be a jaxops.CRFParams, got {type(initial).__name__}."
        )
    arguments.check_crf_options(
        name, layer.num_iterations, layer.normalization, return_logits=layer.return_logits
    )
    arguments.check_couplings(name, initial, classes, np.float32)
    return {
        "bilateral_weight": initial.bilateral_weight,
        "gaussian_weight": initial.gaussian_weight,
        **{f"log_{field}": _logarithm(name, field, getattr(initial, field)) for field in _SIGMAS},
        "compatibility": np.eye(classes)
        if initial.compatibility is None
        else initial.compatibility,
    }


@standard_promotion
def apply_crf(
    layer: CRFLayer,
    parameters: Parameters,
    logits: ArrayLike,
    image: ArrayLike,
    spacing: Floats | None,
    mask: ArrayLike | None,
    *,
    return_overflow: bool,
) -> Filtered:
    shape = checks.array("DenseCRF", "logits", logits).shape
    if shape[-1:] != (layer.num_classes,):
        remedy = checks.channels_first("logits") if shape[1:2] == (layer.num_classes,) else ""
        checks.refuse_shape("DenseCRF", "logits", f"(B, *S, {layer.num_classes})", shape, remedy)
    params = CRFParams._make(
        _exp(parameters[f"log_{field}"]) if field in _SIGMAS else parameters[field]
        for field in CRFParams._fields
    )
    return dense_crf(
        logits,
        image,
        params,
        spacing,
        mask,
        num_iterations=layer.num_iterations,
        normalization=layer.normalization,
        capacity=layer.capacity,
        return_logits=layer.return_logits,
        return_overflow=return_overflow,
    )


def bilateral_parameters(layer: BilateralLayer) -> InitialValues:
    arguments.check_method(
        "BilateralFilter", layer.method, layer.kernel_size, layer.padding, layer.capacity
    )
    return {
        f"log_{name}": _logarithm("BilateralFilter", name, getattr(layer, name))
        for name in ("spatial_sigma", "color_sigma")
    }


def bilateral_window(layer: BilateralLayer) -> int | tuple[int, ...] | None:
    if layer.kernel_size is None and layer.method == "exact":
        return arguments.default_window("BilateralFilter", layer.spatial_sigma)
    return layer.kernel_size


@standard_promotion
def apply_bilateral(
    layer: BilateralLayer,
    parameters: Parameters,
    x: ArrayLike,
    guide: ArrayLike | None,
    *,
    return_overflow: bool,
) -> Filtered:
    return bilateral_filter(
        x,
        _exp(parameters["log_spatial_sigma"]),
        _exp(parameters["log_color_sigma"]),
        guide,
        method=layer.method,
        kernel_size=bilateral_window(layer),
        padding=layer.padding,
        capacity=layer.capacity,
        return_overflow=return_overflow,
    )
