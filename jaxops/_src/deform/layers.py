"""What the Linen and NNX layers compute. Each framework adds only the keeping of parameters."""

import dataclasses
import functools
import math
import numbers
from collections.abc import Callable
from typing import Any, ClassVar, Literal, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxops._src.core import checks, per_axis
from jaxops._src.core.per_axis import Ints, PaddingLike, Pads
from jaxops._src.core.promotion import standard_promotion
from jaxops._src.core.types import PrecisionLike, Shape
from jaxops._src.deform import arguments
from jaxops._src.deform.conv import deform_conv2d, deform_conv3d, deform_kernel2d

# A Conv or a Dense of either framework, which predicts offsets or gates from the input.
Predictor = Callable[[jax.Array], jax.Array]


class ConvLayer(Protocol):
    """The options that the layers of either framework share with Flax's Conv."""

    takes_volumes: ClassVar[bool]  # whether `kernel_size` may have three numbers
    kernel_size: Ints
    strides: Ints
    padding: PaddingLike
    kernel_dilation: Ints
    feature_group_count: int
    use_bias: bool
    dtype: DTypeLike | None
    precision: PrecisionLike


class _InputOffsetOptions(ConvLayer, Protocol):
    offset_group_count: int
    modulated: bool
    max_offset: float | None


class DeformConvLayer(_InputOffsetOptions, Protocol):
    mask_scale: float
    predict_offsets: bool


class DeformKernelLayer(_InputOffsetOptions, Protocol):
    scope_size: Ints | None
    kernel_offset_group_count: int
    local: bool
    clip_to_scope: bool
    deform_input: bool


class CondConvLayer(ConvLayer, Protocol):
    num_experts: int


def _clip(value: jax.Array, low: ArrayLike, high: ArrayLike) -> jax.Array:
    """Unlike `jnp.clip`, passes the whole gradient at the ends, where a fresh layer can sit."""
    low, high = jnp.asarray(low, value.dtype), jnp.asarray(high, value.dtype)
    return jnp.where(value < low, low, jnp.where(value > high, high, value))


def _widened(x: jax.Array) -> jax.Array:
    """Predictors work in float32: bfloat16 would move a 16-pixel offset in steps of an eighth."""
    return x.astype(checks.accumulator(x.dtype))


@standard_promotion
def widen_parameters(
    x: jax.Array, *parameters: jax.Array, dtype: DTypeLike | None = None
) -> tuple[jax.Array, ...]:
    """A predictor's `promote_dtype`. It leaves the input to `_on_widened_input`."""
    dtype = jnp.result_type(checks.accumulator(x.dtype), *parameters) if dtype is None else dtype
    return x, *(parameter.astype(dtype) for parameter in parameters)


def _on_widened_input(
    product: Callable[..., jax.Array],
    x: jax.Array,
    kernel: jax.Array,
    *rest: object,
    **options: object,
) -> jax.Array:
    """A predictor's product. It saves a 16-bit `x` for the backward pass, and no wider copy."""

    def apply(x: jax.Array, kernel: jax.Array) -> jax.Array:
        return product(x.astype(kernel.dtype), kernel, *rest, **options)

    return (apply if x.dtype == kernel.dtype else jax.checkpoint(apply))(x, kernel)


convolve_widened = functools.partial(_on_widened_input, jax.lax.conv_general_dilated)
multiply_widened = functools.partial(_on_widened_input, jax.lax.dot_general)


@dataclasses.dataclass(frozen=True)
class Window:
    """The options of a plain convolution, checked."""

    layer: str
    in_features: int
    features: int
    size: Shape
    strides: Shape
    padding: Literal["SAME"] | Pads
    dilation: Shape
    groups: int
    dtype: DTypeLike | None
    precision: PrecisionLike

    @classmethod
    def of(cls, layer: ConvLayer, in_features: int, features: int) -> "Window":
        """Reads the options from the attributes of `layer`, which are named as in Flax's Conv."""
        name = type(layer).__name__
        in_features = checks.positive_int(name, "the number of input features", in_features)
        features = checks.positive_int(name, "the number of output features", features)
        groups = layer.feature_group_count
        checks.groups(name, "feature_group_count", groups, in_features, "input features")
        checks.groups(name, "feature_group_count", groups, features, "output features")
        strides, dilation = (1 if v is None else v for v in (layer.strides, layer.kernel_dilation))
        axes = spatial_axes(layer)
        return cls(
            name,
            in_features,
            features,
            arguments.sides(name, "kernel_size", layer.kernel_size, axes),
            arguments.sides(name, "strides", strides, axes),
            per_axis.padding(name, layer.padding, axes=axes),
            arguments.sides(name, "kernel_dilation", dilation, axes),
            int(groups),
            layer.dtype,
            layer.precision,
        )

    @property
    def axes(self) -> int:
        return len(self.size)

    @property
    def taps(self) -> int:
        return math.prod(self.size)

    def batch_shape(self, array: ArrayLike) -> Shape:
        return np.shape(array)[: -1 - self.axes]

    def with_one_batch_axis(self, array: jax.Array) -> jax.Array:
        return array.reshape(math.prod(self.batch_shape(array)), *array.shape[-1 - self.axes :])

    def kernel_shape(self, size: Shape | None = None) -> Shape:
        return (*(size or self.size), self.in_features // self.groups, self.features)

    def geometry(self) -> dict[str, Any]:
        """The keywords that the ops and Flax's Conv have in common."""
        return {
            "strides": self.strides,
            "padding": self.padding,
            "kernel_dilation": self.dilation,
            "precision": self.precision,
        }

    @standard_promotion
    def apply(
        self,
        convolve: Callable[[jax.Array, jax.Array], jax.Array],
        x: ArrayLike,
        kernel: jax.Array,
        bias: jax.Array | None,
    ) -> jax.Array:
        """Promotes as Flax does, and calls `convolve(x, kernel)` with one batch axis."""
        x = jnp.asarray(x)
        if input_features(self.layer, x, self.axes) != self.in_features:
            hint = " It looks channels-first." * (x.shape[-1 - self.axes] == self.in_features)
            raise ValueError(
                f"{self.layer}: x must have shape (..., {arguments.axis_list(self.axes)}, "
                f"{self.in_features}), with its channels last, got {x.shape}.{hint}"
            )
        dtype = self.dtype
        if dtype is None:
            dtype = jnp.result_type(x, kernel, *([] if bias is None else [bias]))
        y = convolve(self.with_one_batch_axis(x).astype(dtype), kernel.astype(dtype))
        y = y if bias is None else y + bias.astype(dtype)
        return y.reshape(*self.batch_shape(x), *y.shape[1:])


def spatial_axes(layer: ConvLayer) -> int:
    """An int for `kernel_size` means a square."""
    return 3 if layer.takes_volumes and len(per_axis.spread(layer.kernel_size, 2)) == 3 else 2


def input_features(layer: str, x: ArrayLike, axes: int) -> int:
    if np.ndim(x) <= axes:
        raise ValueError(
            f"{layer}: x must have shape (..., {arguments.axis_list(axes)}, C), got {np.shape(x)}."
        )
    return np.shape(x)[-1]


@dataclasses.dataclass(frozen=True)
class InputOffsets:
    """How a layer gets its offsets into x, and its mask."""

    window: Window
    groups: int
    modulated: bool
    max_offset: float | None
    mask_scale: float = 2.0

    def __post_init__(self) -> None:
        name, limit = self.window.layer, self.max_offset
        checks.groups(name, "offset_group_count", self.groups, self.window.in_features)
        if limit is not None and not (isinstance(limit, numbers.Real) and limit >= 0):
            raise ValueError(f"{name}: max_offset must be None or a number >= 0, got {limit!r}.")

    @property
    def predictor_features(self) -> int:
        return self.groups * self.window.taps * (self.window.axes + self.modulated)

    def clip(self, offsets: jax.Array) -> jax.Array:
        limit = self.max_offset
        return offsets if limit is None else _clip(offsets, -limit, limit)

    def predict(self, predictor: Predictor, x: jax.Array) -> tuple[jax.Array, jax.Array | None]:
        predicted, count = predictor(x), self.groups * self.window.taps * self.window.axes
        mask = self.mask_scale * jax.nn.sigmoid(predicted[..., count:]) if self.modulated else None
        return self.clip(predicted[..., :count]), mask


@dataclasses.dataclass(frozen=True)
class DeformConv:
    window: Window
    input_offsets: InputOffsets

    @classmethod
    def of(cls, layer: DeformConvLayer, window: Window) -> "DeformConv":
        if layer.modulated and not layer.predict_offsets:
            raise ValueError(
                f"{window.layer}: modulated=True predicts the mask, so it needs "
                "predict_offsets=True. To supply your own mask, leave modulated False."
            )
        options = (layer.offset_group_count, layer.modulated, layer.max_offset, layer.mask_scale)
        return cls(window, InputOffsets(window, *options))

    def __call__(
        self,
        x: ArrayLike,
        offsets: ArrayLike | None,
        mask: ArrayLike | None,
        kernel: jax.Array,
        bias: jax.Array | None,
        predictor: Predictor | None,
    ) -> jax.Array:
        name = self.window.layer
        if predictor is None and offsets is None:
            raise ValueError(f"{name}: with predict_offsets=False, pass offsets to the call.")
        if predictor is not None and (offsets is not None or mask is not None):
            raise ValueError(
                f"{name}: this layer predicts its offsets and mask. To pass your own, build it "
                "with predict_offsets=False."
            )

        def supplied(argument: str, value: ArrayLike | None) -> jax.Array:
            array = checks.float_array(name, argument, value)
            batch = self.window.batch_shape(x)
            if array.ndim != np.ndim(x) or self.window.batch_shape(array) != batch:
                raise ValueError(
                    f"{name}: {argument} must have the leading axes of x, {batch}, and "
                    f"{'three' if self.window.axes == 2 else 'four'} more, got {array.shape}."
                )
            return self.window.with_one_batch_axis(array)

        def convolve(x: jax.Array, kernel: jax.Array) -> jax.Array:
            if predictor is not None:
                used_offsets, used_mask = self.input_offsets.predict(predictor, x)
            else:
                used_offsets = self.input_offsets.clip(supplied("offsets", offsets))
                used_mask = None if mask is None else supplied("mask", mask)
            return (deform_conv2d if self.window.axes == 2 else deform_conv3d)(
                x,
                used_offsets,
                kernel,
                used_mask,
                feature_group_count=self.window.groups,
                offset_group_count=self.input_offsets.groups,
                **self.window.geometry(),
            )

        return self.window.apply(convolve, x, kernel, bias)


@dataclasses.dataclass(frozen=True)
class DeformKernel:
    window: Window
    input_offsets: InputOffsets
    scope_size: Shape
    groups: int
    local: bool
    clip_to_scope: bool

    @classmethod
    def of(cls, layer: DeformKernelLayer, window: Window) -> "DeformKernel":
        name, options = window.layer, (layer.offset_group_count, layer.modulated, layer.max_offset)
        if not layer.deform_input and options != (1, False, None):
            raise ValueError(
                f"{name}: offset_group_count, modulated and max_offset describe offsets into the "
                "input. Pass deform_input=True, or leave them at their defaults."
            )
        scope_size = layer.scope_size
        if scope_size is None:
            scope_size = (window.size[0] + 1, window.size[1] + 1)
        groups = layer.kernel_offset_group_count
        return cls(
            window,
            InputOffsets(window, *options),
            arguments.sides(name, "scope_size", scope_size, 2),
            checks.groups(name, "kernel_offset_group_count", groups, window.in_features),
            layer.local,
            layer.clip_to_scope,
        )

    @property
    def predictor_features(self) -> int:
        return self.groups * self.window.taps * 2

    def _predict(self, predictor: Predictor, x: jax.Array) -> jax.Array:
        offsets = predictor(x if self.local else _widened(x).mean((1, 2), keepdims=True))
        if not self.clip_to_scope:
            return offsets
        size, scope = np.array(self.window.size), np.array(self.scope_size)
        at_rest = np.indices(self.window.size).reshape(2, -1).T + (scope - size) / 2
        low, high = (np.tile(v.ravel(), self.groups) for v in (-at_rest, scope - 1 - at_rest))
        return _clip(offsets, low[None, None, None], high[None, None, None])

    def __call__(
        self,
        x: ArrayLike,
        kernel: jax.Array,
        bias: jax.Array | None,
        kernel_offset_predictor: Predictor,
        offset_predictor: Predictor | None,
    ) -> jax.Array:
        def convolve(x: jax.Array, kernel: jax.Array) -> jax.Array:
            offsets = mask = None
            if offset_predictor is not None:
                offsets, mask = self.input_offsets.predict(offset_predictor, x)
            return deform_kernel2d(
                x,
                self._predict(kernel_offset_predictor, x),
                kernel,
                offsets,
                mask,
                kernel_size=(self.window.size[0], self.window.size[1]),
                feature_group_count=self.window.groups,
                kernel_offset_group_count=self.groups,
                offset_group_count=self.input_offsets.groups,
                **self.window.geometry(),
            )

        return self.window.apply(convolve, x, kernel, bias)


@dataclasses.dataclass(frozen=True)
class CondConv:
    window: Window
    experts: int

    @classmethod
    def of(cls, layer: CondConvLayer, window: Window) -> "CondConv":
        return cls(window, checks.positive_int(window.layer, "num_experts", layer.num_experts))

    def initial_kernel(
        self, key: jax.Array, init: jax.nn.initializers.Initializer, dtype: DTypeLike
    ) -> jax.Array:
        """Each expert on its own, so that the initialiser sees the fan-in of one kernel."""
        keys = jax.random.split(key, self.experts)
        return jnp.stack([init(key, self.window.kernel_shape(), dtype) for key in keys])

    def __call__(
        self, x: ArrayLike, kernel: jax.Array, bias: jax.Array | None, gate: Predictor
    ) -> jax.Array:
        window = self.window

        def convolve_one(image: jax.Array, kernel: jax.Array) -> jax.Array:
            return jax.lax.conv_general_dilated(
                image[None],
                kernel,
                window.strides,
                window.padding,
                rhs_dilation=window.dilation,
                dimension_numbers=("NHWC", "HWIO", "NHWC"),
                feature_group_count=window.groups,
                precision=window.precision,
            )[0]

        def convolve(x: jax.Array, experts: jax.Array) -> jax.Array:
            weights = jax.nn.sigmoid(gate(_widened(x).mean((1, 2))))
            kernels = jnp.tensordot(weights, experts, 1, precision=window.precision)
            # vmap makes one group of each image, and a convolution cannot have none.
            if x.shape[0] == 0:
                y = jax.eval_shape(
                    convolve_one, jax.ShapeDtypeStruct(x.shape[1:], x.dtype), experts[0]
                )
                return jnp.zeros((0, *y.shape), y.dtype)
            return jax.vmap(convolve_one)(x, kernels.astype(x.dtype))

        return window.apply(convolve, x, kernel, bias)
