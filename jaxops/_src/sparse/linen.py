"""The sparse layers for Flax Linen."""

import dataclasses
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax.typing import DTypeLike

from jaxops._src.core.per_axis import Ints, PaddingLike
from jaxops._src.core.types import PrecisionLike
from jaxops._src.sparse import layers
from jaxops._src.sparse.records import KernelMap, SparseTensor


class _Convolution(nn.Module):
    features: int
    kernel_size: Ints
    _: dataclasses.KW_ONLY
    strides: Ints | None = None
    padding: PaddingLike | None = None
    kernel_dilation: Ints | None = None
    capacity: int | None = None
    feature_group_count: int = 1
    precision: PrecisionLike = None
    use_bias: bool = True
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    kernel_init: nn.initializers.Initializer = nn.initializers.lecun_normal()
    bias_init: nn.initializers.Initializer = nn.initializers.zeros

    @nn.nowrap
    def _parameters(self, x: SparseTensor) -> tuple[jax.Array, jax.Array | None]:
        shape = layers.kernel_shape(self, layers.input_features(self, x), self.features)
        kernel = self.param("kernel", self.kernel_init, shape, self.param_dtype)
        if not self.use_bias:
            return kernel, None
        return kernel, self.param("bias", self.bias_init, shape[-1:], self.param_dtype)

    @nn.compact
    def _kernel(self, x: SparseTensor) -> jax.Array:
        return self._parameters(x)[0]


class SparseConv3d(_Convolution, kw_only=True):
    """`jaxops.sparse_conv3d`, with the parameters and the dtypes of `flax.linen.Conv`.

    An option of the geometry that is `None` comes from the call's `kmap`, or without one has the
    function's default. A map that contradicts an option is refused.
    """

    sites: str | None = None

    @nn.compact
    def __call__(self, x: SparseTensor, kmap: KernelMap | None = None) -> SparseTensor:
        return layers.convolve(self, x, *self._parameters(x), kmap)


class SparseConvTranspose3d(_Convolution, kw_only=True):
    """`jaxops.sparse_conv3d_transpose`, as `SparseConv3d` is `jaxops.sparse_conv3d`."""

    output_shape: Ints | None = None

    @nn.compact
    def __call__(
        self, x: SparseTensor, target: SparseTensor | None = None, kmap: KernelMap | None = None
    ) -> SparseTensor:
        return layers.convolve_transposed(self, x, *self._parameters(x), target, kmap)


class SparseBatchNorm(nn.Module, kw_only=True):
    """`flax.linen.BatchNorm` over the live rows. An empty batch leaves the statistics alone."""

    use_running_average: bool = False
    momentum: float = 0.99
    epsilon: float = 1e-5
    axis_name: Hashable = None
    param_dtype: DTypeLike = jnp.float32

    @nn.nowrap
    def _declare(self, channels: int) -> tuple[Any, ...]:
        return (
            self.param("scale", nn.initializers.ones, (channels,), self.param_dtype),
            self.param("bias", nn.initializers.zeros, (channels,), self.param_dtype),
            self.variable("batch_stats", "mean", jnp.zeros, (channels,), jnp.float32),
            self.variable("batch_stats", "var", jnp.ones, (channels,), jnp.float32),
        )

    @nn.compact
    def _stored(self, channels: int) -> tuple[jax.Array, ...]:
        scale, bias, mean, var = self._declare(channels)
        return scale, bias, mean.value, var.value

    @nn.compact
    def __call__(
        self,
        x: SparseTensor,
        use_running_average: bool | None = None,
        *,
        residual: jax.Array | None = None,
        relu: bool = False,
    ) -> SparseTensor:
        """`residual` and `relu` are those of `jaxops.sparse_batch_norm`."""
        scale, bias, mean, var = self._declare(layers.input_features(self, x))
        frozen = self.use_running_average if use_running_average is None else use_running_average
        axis_name = None if self.is_initializing() else self.axis_name  # it may not be bound yet
        running = [mean.value, var.value]
        y, updated = layers.normalise(
            self,
            x,
            scale,
            bias,
            running,
            frozen=frozen,
            axis_name=axis_name,
            residual=residual,
            relu=relu,
        )
        if not frozen and not self.is_initializing():
            mean.value, var.value = updated
        return y
