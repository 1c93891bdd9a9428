"""The sparse layers and backbones for Flax Linen."""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import linen as nn

from jaxops.sparse import backbones, layers
from jaxops.sparse.records import KernelMap, SparseTensor


class _Convolution(nn.Module):
    features: int
    kernel_size: Any
    _: dataclasses.KW_ONLY
    strides: Any = None
    padding: Any = None
    kernel_dilation: Any = None
    capacity: int | None = None
    feature_group_count: int = 1
    precision: Any = None
    use_bias: bool = True
    dtype: Any = None
    param_dtype: Any = jnp.float32
    kernel_init: nn.initializers.Initializer = nn.initializers.lecun_normal()
    bias_init: nn.initializers.Initializer = nn.initializers.zeros

    @nn.nowrap
    def _parameters(self, x: SparseTensor) -> tuple[Any, Any]:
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
        return layers.convolve(self, False, x, *self._parameters(x), kmap=kmap)


class SparseConvTranspose3d(_Convolution, kw_only=True):
    """`jaxops.sparse_conv3d_transpose`, as `SparseConv3d` is `jaxops.sparse_conv3d`."""

    output_shape: Any = None

    @nn.compact
    def __call__(
        self, x: SparseTensor, target: SparseTensor | None = None, kmap: KernelMap | None = None
    ) -> SparseTensor:
        return layers.convolve(self, True, x, *self._parameters(x), target=target, kmap=kmap)


class SparseBatchNorm(nn.Module, kw_only=True):
    """`flax.linen.BatchNorm` over the live rows. An empty batch leaves the statistics alone."""

    use_running_average: bool = False
    momentum: float = 0.99
    epsilon: float = 1e-5
    axis_name: Any = None
    param_dtype: Any = jnp.float32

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
        running = (mean.value, var.value)
        y, updated = layers.normalise(
            self, x, scale, bias, running, frozen, axis_name=axis_name, residual=residual, relu=relu
        )
        if not frozen and not self.is_initializing():
            mean.value, var.value = updated
        return y


class _Backbone(nn.Module, kw_only=True):
    _backbone: ClassVar[backbones.Backbone]
    capacities: Any = None
    width_multiplier: float = 1.0
    dtype: Any = None
    param_dtype: Any = jnp.float32
    precision: Any = None
    axis_name: Any = None

    @nn.compact
    def __call__(
        self, x: SparseTensor, use_running_average: bool | None = None, *, capacities: Any = None
    ) -> list[SparseTensor]:
        def apply(
            unit: backbones.Unit, x: SparseTensor, kmap: KernelMap, **after: Any
        ) -> SparseTensor:
            conv = (SparseConvTranspose3d if unit.transposed else SparseConv3d)(
                unit.features,
                unit.kernel_size,
                use_bias=False,
                dtype=self.dtype,
                param_dtype=self.param_dtype,
                precision=self.precision,
                name=f"convs_{unit.number}",
            )
            norm = SparseBatchNorm(
                momentum=backbones.MOMENTUM,
                axis_name=self.axis_name,
                param_dtype=self.param_dtype,
                name=f"norms_{unit.number}",
            )
            if not use_running_average:
                return norm(conv(x, kmap=kmap), **after)
            arrays = conv._kernel(x), *norm._stored(unit.features)
            return layers.frozen_unit(conv, norm, x, kmap, *arrays, **after)

        capacities = self.capacities if capacities is None else capacities
        return self._backbone.run(backbones.Pass(apply, self.width_multiplier), x, capacities)

    @nn.nowrap
    def required_capacities(self, x: SparseTensor) -> tuple[int, ...]:
        """The four capacities that `x` needs. Call it outside `jit`."""
        return self._backbone.required_capacities(x)


class SparseResNet21D(_Backbone):
    """The encoder of CenterPoint, as in TorchSparse. It returns its five stages.

    Their widths are 16, 32, 64, 128 and 128, times `width_multiplier`. `capacities` has the rows of
    the last four, and is required, here or in the call. A bounded grid needs sides of at least 15,
    31 and 15.
    """

    _backbone = backbones.RESNET21D


class MinkUNet(_Backbone):
    """The 42-layer U-Net of MinkowskiNet and TorchSparse. It returns nine tensors.

    They are the stem, four encoders and four decoders; the last has the input's sites and 96
    channels, times `width_multiplier`. `capacities` has the rows of the encoders. By default each
    has the input's, which cannot overflow but wastes time and memory.
    """

    _backbone = backbones.MINKUNET
