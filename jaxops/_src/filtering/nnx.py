"""The lattice layers for Flax NNX. They are documented in `jaxops.linen`; `rngs` is unused."""

from typing import Literal, overload

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike, DTypeLike

from jaxops._src.filtering import layers
from jaxops._src.filtering.records import CRFParams, Floats


class _Learnt(nnx.Module):
    def _declare(self, initial: layers.InitialValues, dtype: DTypeLike) -> None:
        self.param_dtype, self._names = dtype, tuple(initial)
        for name, value in initial.items():
            setattr(self, name, nnx.Param(jnp.array(value, dtype)))

    def _parameters(self) -> layers.Parameters:
        return {name: getattr(self, name)[...] for name in self._names}


class DenseCRF(_Learnt):
    """`jaxops.dense_crf`, with its `CRFParams` learnt."""

    def __init__(
        self,
        num_classes: int,
        *,
        initial_params: CRFParams = CRFParams(),
        num_iterations: int = 5,
        normalization: str = "row",
        capacity: int | tuple[int | None, int | None] | None = None,
        return_logits: bool = False,
        param_dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs | None = None,
    ) -> None:
        self.num_classes, self.num_iterations = num_classes, num_iterations
        self.normalization, self.return_logits = normalization, return_logits
        self.capacity = layers.hashable(capacity)
        self._declare(layers.crf_parameters(self, initial_params), param_dtype)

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
    def __call__(
        self,
        logits: ArrayLike,
        image: ArrayLike,
        spacing: Floats | None = None,
        mask: ArrayLike | None = None,
        *,
        return_overflow: bool = False,
    ) -> layers.Filtered:
        return layers.apply_crf(
            self, self._parameters(), logits, image, spacing, mask, return_overflow=return_overflow
        )


class BilateralFilter(_Learnt):
    """`jaxops.bilateral_filter`, with its sigmas learnt."""

    def __init__(
        self,
        spatial_sigma: Floats,
        color_sigma: Floats,
        *,
        method: str = "exact",
        kernel_size: int | tuple[int, ...] | None = None,
        padding: str = "SAME",
        capacity: int | None = None,
        param_dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs | None = None,
    ) -> None:
        self.spatial_sigma, self.color_sigma = map(layers.hashable, (spatial_sigma, color_sigma))
        self.method, self.padding, self.capacity = method, padding, capacity
        self.kernel_size = layers.hashable(kernel_size)
        self._declare(layers.bilateral_parameters(self), param_dtype)

    @overload
    def __call__(
        self, x: ArrayLike, guide: ArrayLike | None = ..., *, return_overflow: Literal[False] = ...
    ) -> jax.Array: ...
    @overload
    def __call__(
        self, x: ArrayLike, guide: ArrayLike | None = ..., *, return_overflow: Literal[True]
    ) -> tuple[jax.Array, jax.Array]: ...
    def __call__(
        self, x: ArrayLike, guide: ArrayLike | None = None, *, return_overflow: bool = False
    ) -> layers.Filtered:
        return layers.apply_bilateral(
            self, self._parameters(), x, guide, return_overflow=return_overflow
        )
