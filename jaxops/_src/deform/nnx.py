"""The deformable layers for Flax NNX. Their options are documented in `jaxops.linen`."""

from typing import Any, ClassVar, TypedDict, Unpack

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike, DTypeLike

from jaxops._src.core.per_axis import Ints, PaddingLike
from jaxops._src.core.types import PrecisionLike
from jaxops._src.deform import layers

_DEFAULT_KERNEL_INIT = nnx.initializers.lecun_normal()


def widen_parameters(
    arrays: tuple[jax.Array, ...], *, dtype: DTypeLike | None = None
) -> tuple[jax.Array, ...]:
    """NNX passes the arrays as one tuple."""
    return layers.widen_parameters(*arrays, dtype=dtype)


class ConvOptions(TypedDict, total=False):
    """The keywords that all three layers share with `flax.nnx.Conv`, with its defaults."""

    padding: PaddingLike
    kernel_dilation: Ints
    feature_group_count: int
    use_bias: bool
    dtype: DTypeLike | None
    param_dtype: DTypeLike
    precision: PrecisionLike
    kernel_init: nnx.Initializer
    bias_init: nnx.Initializer


class _Convolution(nnx.Module):
    takes_volumes: ClassVar[bool] = False
    kernel: nnx.Param[jax.Array]

    def __init__(
        self,
        in_features: int,
        out_features: int,
        kernel_size: Ints,
        strides: Ints,
        *,
        padding: PaddingLike = "SAME",
        kernel_dilation: Ints = 1,
        feature_group_count: int = 1,
        use_bias: bool = True,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        precision: PrecisionLike = None,
        kernel_init: nnx.Initializer = _DEFAULT_KERNEL_INIT,
        bias_init: nnx.Initializer = nnx.initializers.zeros,
    ) -> None:
        self.in_features, self.out_features = in_features, out_features
        self.kernel_size, self.strides, self.padding = kernel_size, strides, padding
        self.kernel_dilation, self.feature_group_count = kernel_dilation, feature_group_count
        self.use_bias, self.dtype, self.param_dtype = use_bias, dtype, param_dtype
        self.precision = precision
        # The graph's static attributes must hash, so lists give way to the checked tuples.
        window = self._window()
        self.kernel_size, self.strides = window.size, window.strides
        self.padding, self.kernel_dilation = window.padding, window.dilation
        self.kernel_init, self.bias_init = kernel_init, bias_init

    def _window(self) -> layers.Window:
        return layers.Window.of(self, self.in_features, self.out_features)

    def _create(self, kernel: jax.Array, rngs: nnx.Rngs) -> None:
        self.kernel = nnx.Param(kernel)
        shape = (self.out_features,)
        self.bias = (
            nnx.Param(self.bias_init(rngs.params(), shape, self.param_dtype))
            if self.use_bias
            else nnx.data(None)
        )

    def _parameters(self) -> tuple[jax.Array, jax.Array | None]:
        return self.kernel[...], None if self.bias is None else self.bias[...]

    def _predictor(
        self, features: int, window: layers.Window | None, rngs: nnx.Rngs
    ) -> layers.Predictor:
        """A zero-initialised Conv over `window`, or without one a Linear."""
        common: dict[str, Any] = {
            "kernel_init": nnx.initializers.zeros,
            "param_dtype": self.param_dtype,
        }
        if window is None:
            common["precision"] = self.precision
            return nnx.Linear(self.in_features, features, rngs=rngs, **common)
        common |= {
            "promote_dtype": widen_parameters,
            "conv_general_dilated": layers.convolve_widened,
        }
        return nnx.Conv(
            self.in_features,
            features,
            window.size,
            rngs=rngs,
            **window.geometry(),
            **common,
        )


class DeformConv(_Convolution):
    """A convolution whose taps move by learned offsets: see `jaxops.linen.DeformConv`."""

    takes_volumes: ClassVar[bool] = True

    def __init__(
        self,
        in_features: int,
        out_features: int,
        kernel_size: Ints,
        strides: Ints = 1,
        *,
        offset_group_count: int = 1,
        modulated: bool = False,
        max_offset: float | None = None,
        mask_scale: float = 2.0,
        predict_offsets: bool = True,
        rngs: nnx.Rngs,
        **options: Unpack[ConvOptions],
    ) -> None:
        super().__init__(in_features, out_features, kernel_size, strides, **options)
        self.offset_group_count, self.modulated = offset_group_count, modulated
        self.max_offset, self.mask_scale = max_offset, mask_scale
        self.predict_offsets = predict_offsets
        window = self._window()
        features = layers.DeformConv.of(self, window).input_offsets.predictor_features
        self._create(self.kernel_init(rngs.params(), window.kernel_shape(), self.param_dtype), rngs)
        self.offset_predictor = (
            self._predictor(features, window, rngs) if predict_offsets else nnx.data(None)
        )

    def __call__(
        self, x: ArrayLike, offsets: ArrayLike | None = None, mask: ArrayLike | None = None
    ) -> jax.Array:
        layer = layers.DeformConv.of(self, self._window())
        return layer(x, offsets, mask, *self._parameters(), self.offset_predictor)


class DeformKernel(_Convolution):
    """A convolution with weights interpolated in a scope: see `jaxops.linen.DeformKernel`."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        kernel_size: Ints,
        strides: Ints = 1,
        *,
        scope_size: Ints | None = None,
        kernel_offset_group_count: int = 1,
        local: bool = True,
        clip_to_scope: bool = False,
        deform_input: bool = False,
        offset_group_count: int = 1,
        modulated: bool = False,
        max_offset: float | None = None,
        rngs: nnx.Rngs,
        **options: Unpack[ConvOptions],
    ) -> None:
        super().__init__(in_features, out_features, kernel_size, strides, **options)
        self.scope_size, self.kernel_offset_group_count = scope_size, kernel_offset_group_count
        self.local, self.clip_to_scope, self.deform_input = local, clip_to_scope, deform_input
        self.offset_group_count, self.modulated = offset_group_count, modulated
        self.max_offset = max_offset
        window = self._window()
        layer = layers.DeformKernel.of(self, window)
        self.scope_size = layer.scope_size
        shape = window.kernel_shape(layer.scope_size)
        self._create(self.kernel_init(rngs.params(), shape, self.param_dtype), rngs)
        self.kernel_offset_predictor = self._predictor(
            layer.predictor_features, window if local else None, rngs
        )
        features = layer.input_offsets.predictor_features
        self.offset_predictor = (
            self._predictor(features, window, rngs) if deform_input else nnx.data(None)
        )

    def __call__(self, x: ArrayLike) -> jax.Array:
        layer = layers.DeformKernel.of(self, self._window())
        return layer(x, *self._parameters(), self.kernel_offset_predictor, self.offset_predictor)


class CondConv(_Convolution):
    """A convolution with a gated sum of expert kernels: see `jaxops.linen.CondConv`."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        kernel_size: Ints,
        strides: Ints = 1,
        *,
        num_experts: int = 4,
        rngs: nnx.Rngs,
        **options: Unpack[ConvOptions],
    ) -> None:
        super().__init__(in_features, out_features, kernel_size, strides, **options)
        self.num_experts = num_experts
        layer = layers.CondConv.of(self, self._window())
        self._create(layer.initial_kernel(rngs.params(), self.kernel_init, self.param_dtype), rngs)
        self.gate = self._predictor(layer.experts, None, rngs)

    def __call__(self, x: ArrayLike) -> jax.Array:
        return layers.CondConv.of(self, self._window())(x, *self._parameters(), self.gate)
