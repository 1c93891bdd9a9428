"""The sparse layers for Flax NNX. They are documented in `jaxops.linen`."""

from collections.abc import Hashable
from typing import TypedDict, Unpack

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jaxops._src.core import checks
from jaxops._src.core.per_axis import Ints, PaddingLike
from jaxops._src.core.types import PrecisionLike
from jaxops._src.sparse import layers
from jaxops._src.sparse.records import KernelMap, SparseTensor

_DEFAULT_KERNEL_INIT = nnx.initializers.lecun_normal()


class ConvOptions(TypedDict, total=False):
    """The keywords of both convolutions."""

    strides: Ints | None
    padding: PaddingLike | None
    kernel_dilation: Ints | None
    capacity: int | None
    feature_group_count: int
    precision: PrecisionLike
    use_bias: bool
    dtype: DTypeLike | None
    param_dtype: DTypeLike
    kernel_init: nnx.Initializer
    bias_init: nnx.Initializer


class _Convolution(nnx.Module):
    def __init__(
        self,
        in_features: int,
        out_features: int,
        kernel_size: Ints,
        rngs: nnx.Rngs,
        *,
        strides: Ints | None = None,
        padding: PaddingLike | None = None,
        kernel_dilation: Ints | None = None,
        capacity: int | None = None,
        feature_group_count: int = 1,
        precision: PrecisionLike = None,
        use_bias: bool = True,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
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

    def _parameters(self, x: SparseTensor) -> tuple[jax.Array, jax.Array | None]:
        layers.input_features(self, x, self.in_features)
        return self.kernel[...], None if self.bias is None else self.bias[...]


class SparseConv3d(_Convolution):
    """`jaxops.sparse_conv3d`, with the parameters and the dtypes of `flax.nnx.Conv`."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        kernel_size: Ints,
        *,
        sites: str | None = None,
        rngs: nnx.Rngs,
        **options: Unpack[ConvOptions],
    ) -> None:
        self.sites = sites
        super().__init__(in_features, out_features, kernel_size, rngs, **options)

    def __call__(self, x: SparseTensor, kmap: KernelMap | None = None) -> SparseTensor:
        return layers.convolve(self, x, *self._parameters(x), kmap)


class SparseConvTranspose3d(_Convolution):
    """`jaxops.sparse_conv3d_transpose`, with the parameters and the dtypes of `flax.nnx.Conv`."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        kernel_size: Ints,
        *,
        output_shape: Ints | None = None,
        rngs: nnx.Rngs,
        **options: Unpack[ConvOptions],
    ) -> None:
        self.output_shape = output_shape
        super().__init__(in_features, out_features, kernel_size, rngs, **options)

    def __call__(
        self, x: SparseTensor, target: SparseTensor | None = None, kmap: KernelMap | None = None
    ) -> SparseTensor:
        return layers.convolve_transposed(self, x, *self._parameters(x), target, kmap)


class SparseBatchNorm(nnx.Module):
    """`flax.nnx.BatchNorm` over the live rows. An empty batch leaves the statistics alone."""

    def __init__(
        self,
        num_features: int,
        *,
        use_running_average: bool = False,
        momentum: float = 0.99,
        epsilon: float = 1e-5,
        axis_name: Hashable = None,
        param_dtype: DTypeLike = jnp.float32,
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
        frozen = self._is_frozen(use_running_average=use_running_average)
        running = [self.mean[...], self.var[...]]
        y, updated = layers.normalise(
            self,
            x,
            self.scale[...],
            self.bias[...],
            running,
            frozen=frozen,
            axis_name=self.axis_name,
            residual=residual,
            relu=relu,
        )
        if not frozen:
            self.mean[...], self.var[...] = updated
        return y

    def _is_frozen(self, *, use_running_average: bool | None) -> bool:
        return self.use_running_average if use_running_average is None else use_running_average

    def set_view(self, use_running_average: bool | None = None) -> None:
        """For `nnx.view`.

        Args:
            use_running_average: Whether to use the stored statistics, and not the batch's.
        """
        if use_running_average is not None:
            self.use_running_average = use_running_average
