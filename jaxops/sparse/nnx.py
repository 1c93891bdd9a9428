"""The sparse layers and backbones for Flax NNX. They are documented in `jaxops.linen`."""

from typing import Any, ClassVar, TypedDict, Unpack

import jax
import jax.numpy as jnp
from flax import nnx

from jaxops._core import checks
from jaxops.sparse import backbones, layers
from jaxops.sparse.records import KernelMap, SparseTensor

_DEFAULT_KERNEL_INIT = nnx.initializers.lecun_normal()


class ConvOptions(TypedDict, total=False):
    """The keywords of both convolutions."""

    strides: Any
    padding: Any
    kernel_dilation: Any
    capacity: int | None
    feature_group_count: int
    precision: Any
    use_bias: bool
    dtype: Any
    param_dtype: Any
    kernel_init: nnx.Initializer
    bias_init: nnx.Initializer


class _Convolution(nnx.Module):
    def __init__(
        self,
        in_features: int,
        out_features: int,
        kernel_size: Any,
        rngs: nnx.Rngs,
        *,
        strides: Any = None,
        padding: Any = None,
        kernel_dilation: Any = None,
        capacity: int | None = None,
        feature_group_count: int = 1,
        precision: Any = None,
        use_bias: bool = True,
        dtype: Any = None,
        param_dtype: Any = jnp.float32,
        kernel_init: nnx.Initializer = _DEFAULT_KERNEL_INIT,
        bias_init: nnx.Initializer = nnx.initializers.zeros,
    ) -> None:
        self.in_features, self.out_features = in_features, out_features
        self.kernel_size, self.strides, self.padding = kernel_size, strides, padding
        self.kernel_dilation, self.capacity = kernel_dilation, capacity
        self.feature_group_count, self.precision = feature_group_count, precision
        self.use_bias, self.dtype, self.param_dtype = use_bias, dtype, param_dtype
        shape = layers.kernel_shape(self, in_features, out_features)
        # The graph's static attributes must hash, so lists give way to the checked tuples.
        for name, value in {"kernel_size": shape[:3], **layers.given_options(self)}.items():
            setattr(self, name, value)
        self.kernel = nnx.Param(kernel_init(rngs.params(), shape, param_dtype))
        self.bias = (
            nnx.Param(bias_init(rngs.params(), shape[-1:], param_dtype))
            if use_bias
            else nnx.data(None)
        )

    def _parameters(self, x: SparseTensor) -> tuple[Any, Any]:
        layers.input_features(self, x, self.in_features)
        return self.kernel[...], None if self.bias is None else self.bias[...]


class SparseConv3d(_Convolution):
    """`jaxops.sparse_conv3d`, with the parameters and the dtypes of `flax.nnx.Conv`."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        kernel_size: Any,
        *,
        sites: str | None = None,
        rngs: nnx.Rngs,
        **options: Unpack[ConvOptions],
    ) -> None:
        self.sites = sites
        super().__init__(in_features, out_features, kernel_size, rngs, **options)

    def __call__(self, x: SparseTensor, kmap: KernelMap | None = None) -> SparseTensor:
        return layers.convolve(self, False, x, *self._parameters(x), kmap=kmap)


class SparseConvTranspose3d(_Convolution):
    """`jaxops.sparse_conv3d_transpose`, with the parameters and the dtypes of `flax.nnx.Conv`."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        kernel_size: Any,
        *,
        output_shape: Any = None,
        rngs: nnx.Rngs,
        **options: Unpack[ConvOptions],
    ) -> None:
        self.output_shape = output_shape
        super().__init__(in_features, out_features, kernel_size, rngs, **options)

    def __call__(
        self, x: SparseTensor, target: SparseTensor | None = None, kmap: KernelMap | None = None
    ) -> SparseTensor:
        return layers.convolve(self, True, x, *self._parameters(x), target=target, kmap=kmap)


class SparseBatchNorm(nnx.Module):
    """`flax.nnx.BatchNorm` over the live rows. An empty batch leaves the statistics alone."""

    def __init__(
        self,
        num_features: int,
        *,
        use_running_average: bool = False,
        momentum: float = 0.99,
        epsilon: float = 1e-5,
        axis_name: Any = None,
        param_dtype: Any = jnp.float32,
        rngs: nnx.Rngs | None = None,
    ) -> None:
        self.num_features = checks.positive_int("SparseBatchNorm", "num_features", num_features)
        self.use_running_average, self.momentum = use_running_average, momentum
        self.epsilon, self.axis_name, self.param_dtype = epsilon, axis_name, param_dtype
        self.scale = nnx.Param(jnp.ones(num_features, param_dtype))
        self.bias = nnx.Param(jnp.zeros(num_features, param_dtype))
        self.mean = nnx.BatchStat(jnp.zeros(num_features, jnp.float32))
        self.var = nnx.BatchStat(jnp.ones(num_features, jnp.float32))

    def __call__(
        self,
        x: SparseTensor,
        use_running_average: bool | None = None,
        *,
        residual: jax.Array | None = None,
        relu: bool = False,
    ) -> SparseTensor:
        """`residual` and `relu` are those of `jaxops.sparse_batch_norm`."""
        layers.input_features(self, x, self.num_features)
        frozen = self._is_frozen(use_running_average)
        running = (self.mean[...], self.var[...])
        y, updated = layers.normalise(
            self,
            x,
            self.scale[...],
            self.bias[...],
            running,
            frozen,
            axis_name=self.axis_name,
            residual=residual,
            relu=relu,
        )
        if not frozen:
            self.mean[...], self.var[...] = updated
        return y

    def _is_frozen(self, use_running_average: bool | None) -> bool:
        return self.use_running_average if use_running_average is None else use_running_average

    def set_view(self, use_running_average: bool | None = None) -> None:
        """For `nnx.view`.

        Args:
            use_running_average: Whether to use the stored statistics, and not the batch's.
        """
        if use_running_average is not None:
            self.use_running_average = use_running_average


def _can_fuse(conv: Any, norm: Any) -> bool:
    """A backbone's layers may have been replaced with others."""
    is_ours = type(conv) in (SparseConv3d, SparseConvTranspose3d) and type(norm) is SparseBatchNorm
    return is_ours and conv.bias is None and conv.feature_group_count == 1


class _Backbone(nnx.Module):
    _backbone: ClassVar[backbones.Backbone]

    def __init__(
        self,
        in_features: int = 4,
        *,
        capacities: Any = None,
        width_multiplier: float = 1.0,
        dtype: Any = None,
        param_dtype: Any = jnp.float32,
        precision: Any = None,
        axis_name: Any = None,
        rngs: nnx.Rngs,
    ) -> None:
        self.in_features, self.width_multiplier = in_features, width_multiplier
        self.param_dtype = param_dtype
        self.capacities = None if capacities is None else self._backbone.check(capacities)
        units = self._backbone.units(in_features, width_multiplier)
        self.convs = nnx.List(
            (SparseConvTranspose3d if unit.transposed else SparseConv3d)(
                unit.in_features,
                unit.features,
                unit.kernel_size,
                use_bias=False,
                dtype=dtype,
                param_dtype=param_dtype,
                precision=precision,
                rngs=rngs,
            )
            for unit in units
        )
        self.norms = nnx.List(
            SparseBatchNorm(
                unit.features,
                momentum=backbones.MOMENTUM,
                axis_name=axis_name,
                param_dtype=param_dtype,
            )
            for unit in units
        )

    def __call__(
        self, x: SparseTensor, use_running_average: bool | None = None, *, capacities: Any = None
    ) -> list[SparseTensor]:
        def apply(
            unit: backbones.Unit, x: SparseTensor, kmap: KernelMap, **after: Any
        ) -> SparseTensor:
            conv, norm = self.convs[unit.number], self.norms[unit.number]
            if not (_can_fuse(conv, norm) and norm._is_frozen(use_running_average)):
                return norm(conv(x, kmap=kmap), use_running_average, **after)
            stored = (variable[...] for variable in (norm.scale, norm.bias, norm.mean, norm.var))
            return layers.frozen_unit(conv, norm, x, kmap, conv._parameters(x)[0], *stored, **after)

        layers.input_features(self, x, self.in_features)
        capacities = self.capacities if capacities is None else capacities
        return self._backbone.run(backbones.Pass(apply, self.width_multiplier), x, capacities)

    def required_capacities(self, x: SparseTensor) -> tuple[int, ...]:
        """The four capacities that `x` needs. Call it outside `jit`."""
        return self._backbone.required_capacities(x)


class SparseResNet21D(_Backbone):
    """The encoder of CenterPoint, as in TorchSparse. It returns its five stages."""

    _backbone = backbones.RESNET21D


class MinkUNet(_Backbone):
    """The 42-layer U-Net of MinkowskiNet and TorchSparse. It returns nine tensors."""

    _backbone = backbones.MINKUNET
