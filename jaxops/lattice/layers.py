"""What the Linen and NNX layers share: their parameters, and their calls."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._core import checks
from jaxops._core.promotion import standard_promotion
from jaxops.lattice import ops, shapes
from jaxops.lattice.records import CRFParams

Parameters = Mapping[str, Any]
_SIGMAS = CRFParams._fields[2:5]


def hashable(value: Any) -> Any:
    """An array or a sequence as nested tuples, for a static attribute."""
    plain = value.tolist() if hasattr(value, "tolist") else value
    return tuple(map(hashable, plain)) if isinstance(plain, tuple | list) else plain


def _logarithm(layer: str, name: str, sigma: Any) -> np.ndarray:
    sigma = np.asarray(sigma, np.float64)
    if sigma.ndim > 1 or not (np.isfinite(sigma) & (sigma > 0)).all():
        raise ValueError(
            f"{layer}: the initial {name} must be a finite, positive scalar or vector, got {sigma}."
        )
    return np.log(sigma)


def _exp(logarithm: jax.Array) -> jax.Array:
    return jnp.exp(logarithm.astype(checks.accumulator(logarithm.dtype)))


def crf_parameters(layer: Any, initial: CRFParams) -> Parameters:
    name, classes = "DenseCRF", layer.num_classes
    if not checks.is_int(classes) or classes < 2:
        raise ValueError(f"{name}: num_classes must be an int of 2 or more, got {classes!r}.")
    if not isinstance(initial, CRFParams):
        raise TypeError(
            f"{name}: initial_params must be a jaxops.CRFParams, got {type(initial).__name__}."
        )
    shapes.check_crf_options(name, layer.num_iterations, layer.normalization, layer.return_logits)
    shapes.check_couplings(name, initial, classes, np.float32)
    return {
        "bilateral_weight": initial.bilateral_weight,
        "gaussian_weight": initial.gaussian_weight,
        **{f"log_{field}": _logarithm(name, field, getattr(initial, field)) for field in _SIGMAS},
        "compatibility": np.eye(classes)
        if initial.compatibility is None
        else initial.compatibility,
    }


@standard_promotion
def crf(
    layer: Any,
    parameters: Parameters,
    logits: Any,
    image: Any,
    spacing: Any,
    mask: Any,
    return_overflow: bool,
) -> Any:
    shape = checks.array("DenseCRF", "logits", logits).shape
    if shape[-1:] != (layer.num_classes,):
        remedy = checks.channels_first("logits") if shape[1:2] == (layer.num_classes,) else ""
        checks.refuse_shape("DenseCRF", "logits", f"(B, *S, {layer.num_classes})", shape, remedy)
    params = CRFParams._make(
        _exp(parameters[f"log_{field}"]) if field in _SIGMAS else parameters[field]
        for field in CRFParams._fields
    )
    return ops.dense_crf(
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


def bilateral_parameters(layer: Any) -> Parameters:
    shapes.check_method(
        "BilateralFilter", layer.method, layer.kernel_size, layer.padding, layer.capacity
    )
    return {
        f"log_{name}": _logarithm("BilateralFilter", name, getattr(layer, name))
        for name in ("spatial_sigma", "color_sigma")
    }


def bilateral_window(layer: Any) -> Any:
    if layer.kernel_size is None and layer.method == "exact":
        return shapes.default_window("BilateralFilter", layer.spatial_sigma)
    return layer.kernel_size


@standard_promotion
def bilateral(layer: Any, parameters: Parameters, x: Any, guide: Any, return_overflow: bool) -> Any:
    return ops.bilateral_filter(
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
