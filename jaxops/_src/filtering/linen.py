"""The lattice layers for Flax Linen. Leave their parameters out of weight decay."""

import dataclasses
from typing import Literal, overload

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax.typing import ArrayLike, DTypeLike

from jaxops._src.filtering import layers
from jaxops._src.filtering.records import CRFParams, Floats


def _declare(
    layer: "DenseCRF | BilateralFilter", initial: layers.InitialValues
) -> layers.Parameters:
    return {
        name: layer.param(name, lambda _, value=value: jnp.asarray(value, layer.param_dtype))
        for name, value in initial.items()
    }


class DenseCRF(nn.Module):
    """`jaxops.dense_crf`, with its `CRFParams` learnt.

    The parameters are shaped as their initial values: `bilateral_weight`, `gaussian_weight`,
    `log_bilateral_spatial_sigma`, `log_bilateral_color_sigma`, `log_gaussian_spatial_sigma` and
    `compatibility`. The other attributes are the function's options.
    """

    num_classes: int
    _: dataclasses.KW_ONLY
    initial_params: CRFParams = CRFParams()
    num_iterations: int = 5
    normalization: str = "row"
    capacity: int | tuple[int | None, int | None] | None = None
    return_logits: bool = False
    param_dtype: DTypeLike = jnp.float32

    @overload
    def __call__(
        self,
        logits: ArrayLike,
        image: ArrayLike,
        spacing: Floats | None = ...,
        mask: ArrayLike | None = ...,
        *,
        return_overflow: Literal[False] = ...,
    ) -> jax.Array: ...
    @overload
    def __call__(
        self,
        logits: ArrayLike,
        image: ArrayLike,
        spacing: Floats | None = ...,
        mask: ArrayLike | None = ...,
        *,
        return_overflow: Literal[True],
    ) -> tuple[jax.Array, jax.Array]: ...
    @nn.compact
    def __call__(
        self,
        logits: ArrayLike,
        image: ArrayLike,
        spacing: Floats | None = None,
        mask: ArrayLike | None = None,
        *,
        return_overflow: bool = False,
    ) -> layers.Filtered:
        parameters = _declare(self, layers.crf_parameters(self, self.initial_params))
        return layers.apply_crf(
            self, parameters, logits, image, spacing, mask, return_overflow=return_overflow
        )


class BilateralFilter(nn.Module):
    """`jaxops.bilateral_filter`, with `log_spatial_sigma` and `log_color_sigma` learnt.

    The default window is that of the initial `spatial_sigma`, and stays so.
    """

    spatial_sigma: Floats
    color_sigma: Floats
    _: dataclasses.KW_ONLY
    method: str = "exact"
    kernel_size: int | tuple[int, ...] | None = None
    padding: str = "SAME"
    capacity: int | None = None
    param_dtype: DTypeLike = jnp.float32

    @overload
    def __call__(
        self, x: ArrayLike, guide: ArrayLike | None = ..., *, return_overflow: Literal[False] = ...
    ) -> jax.Array: ...
    @overload
    def __call__(
        self, x: ArrayLike, guide: ArrayLike | None = ..., *, return_overflow: Literal[True]
    ) -> tuple[jax.Array, jax.Array]: ...
    @nn.compact
    def __call__(
        self, x: ArrayLike, guide: ArrayLike | None = None, *, return_overflow: bool = False
    ) -> layers.Filtered:
        return layers.apply_bilateral(
            self,
            _declare(self, layers.bilateral_parameters(self)),
            x,
            guide,
            return_overflow=return_overflow,
        )
