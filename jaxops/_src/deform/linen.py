"""The deformable layers for Flax Linen."""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax.typing import ArrayLike, DTypeLike

from jaxops._src.core.per_axis import Ints, PaddingLike
from jaxops._src.core.types import PrecisionLike
from jaxops._src.deform import layers


class _Convolution(nn.Module):
    """The fields that all three layers share with `flax.linen.Conv`."""

    takes_volumes: ClassVar[bool] = False
    features: int
    kernel_size: Ints
    strides: Ints = 1
    padding: PaddingLike = "SAME"
    _: dataclasses.KW_ONLY
    kernel_dilation: Ints = 1
    feature_group_count: int = 1
    use_bias: bool = True
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    precision: PrecisionLike = None
    kernel_init: nn.initializers.Initializer = nn.initializers.lecun_normal()
    bias_init: nn.initializers.Initializer = nn.initializers.zeros

    @nn.nowrap
    def _window(self, x: ArrayLike) -> layers.Window:
        in_features = layers.input_features(type(self).__name__, x, layers.spatial_axes(self))
        return layers.Window.of(self, in_features, self.features)

    @nn.nowrap
    def _kernel(self, shape: tuple[int, ...]) -> jax.Array:
        return self.param("kernel", self.kernel_init, shape, self.param_dtype)

    @nn.nowrap
    def _bias(self) -> jax.Array | None:
        if not self.use_bias:
            return None
        return self.param("bias", self.bias_init, (self.features,), self.param_dtype)

    @nn.nowrap
    def _predictor(
        self, name: str, features: int, window: layers.Window | None
    ) -> layers.Predictor:
        """A zero-initialised Conv over `window`, or without one a Dense."""
        common: dict[str, Any] = {
            "kernel_init": nn.initializers.zeros,
            "param_dtype": self.param_dtype,
        }
        if window is None:
            common["precision"] = self.precision
            return nn.Dense(features, name=name, **common)
        common |= {
            "promote_dtype": layers.widen_parameters,
            "conv_general_dilated": layers.convolve_widened,
        }
        return nn.Conv(
            features,
            window.size,
            name=name,
            **window.geometry(),
            **common,
        )


class DeformConv(_Convolution, kw_only=True):
    """A convolution whose taps move by learned offsets. A fresh one equals `flax.linen.Conv`.

    It takes Conv's arguments, and is called on `x` of shape `(..., H, W, C)`. If `kernel_size` has
    three numbers it is a 3-D layer, and takes `(..., D, H, W, C)`. An int always means a square.

    Attributes:
        offset_group_count: How many blocks of input channels have offsets of their own.
        modulated: Also predict a mask, `mask_scale * sigmoid(logit)`, as in DCNv2.
        max_offset: Clip offsets to this many pixels.
        mask_scale: 2 starts the mask at 1; mmcv's checkpoints need 1.
        predict_offsets: If false there is no `offset_predictor`, and the call takes `offsets`
            and perhaps `mask`, laid out as for `jaxops.deform_conv2d` or `deform_conv3d`.
    """

    takes_volumes: ClassVar[bool] = True

    offset_group_count: int = 1
    modulated: bool = False
    max_offset: float | None = None
    mask_scale: float = 2.0
    predict_offsets: bool = True

    @nn.compact
    def __call__(
        self, x: ArrayLike, offsets: ArrayLike | None = None, mask: ArrayLike | None = None
    ) -> jax.Array:
        window = self._window(x)
        layer = layers.DeformConv.of(self, window)
        kernel, bias, predictor = self._kernel(window.kernel_shape()), self._bias(), None
        if self.predict_offsets:
            features = layer.input_offsets.predictor_features
            predictor = self._predictor("offset_predictor", features, window)
        return layer(x, offsets, mask, kernel, bias, predictor)


class DeformKernel(_Convolution, kw_only=True):
    """A convolution whose weights are interpolated in a larger scope, at learned offsets.

    It takes Conv's arguments, and is called on `x` of shape `(..., H, W, C)`.

    Attributes:
        scope_size: The size of `kernel`; by default one more than `kernel_size`.
        kernel_offset_group_count: How many blocks of input channels have kernel offsets of their
            own.
        local: Predict kernel offsets for each pixel, or else once for each image.
        clip_to_scope: Keep every tap inside the scope.
        deform_input: Also move the taps in the input, as `DeformConv` does. Only then may
            `offset_group_count`, `modulated` and `max_offset` be set.
    """

    scope_size: Ints | None = None
    kernel_offset_group_count: int = 1
    local: bool = True
    clip_to_scope: bool = False
    deform_input: bool = False
    offset_group_count: int = 1
    modulated: bool = False
    max_offset: float | None = None

    @nn.compact
    def __call__(self, x: ArrayLike) -> jax.Array:
        window = self._window(x)
        layer = layers.DeformKernel.of(self, window)
        kernel, bias = self._kernel(window.kernel_shape(layer.scope_size)), self._bias()
        kernel_offset_predictor = self._predictor(
            "kernel_offset_predictor", layer.predictor_features, window if self.local else None
        )
        offset_predictor = None
        if self.deform_input:
            features = layer.input_offsets.predictor_features
            offset_predictor = self._predictor("offset_predictor", features, window)
        return layer(x, kernel, bias, kernel_offset_predictor, offset_predictor)


class CondConv(_Convolution, kw_only=True):
    """A convolution whose kernel is, for each image, a gated sum of experts. Plain JAX.

    It takes Conv's arguments, and is called on `x` of shape `(..., H, W, C)`.

    Attributes:
        num_experts: How many kernels there are to mix.
    """

    num_experts: int = 4

    @nn.compact
    def __call__(self, x: ArrayLike) -> jax.Array:
        layer = layers.CondConv.of(self, self._window(x))
        kernel = self.param("kernel", layer.initial_kernel, self.kernel_init, self.param_dtype)
        return layer(x, kernel, self._bias(), self._predictor("gate", layer.experts, None))
