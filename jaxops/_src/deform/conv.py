"""The public deformable ops: their arguments, and the choice of a path for each call."""

import jax
from jax.typing import ArrayLike

from jaxops._src.core.autodiff import named_for_checkpoints
from jaxops._src.core.batch_axes import with_any_batch_axes
from jaxops._src.core.derivatives import with_all_derivatives
from jaxops._src.core.per_axis import PaddingLike
from jaxops._src.core.precision import resolved_precision
from jaxops._src.core.promotion import standard_promotion
from jaxops._src.core.types import PrecisionLike
from jaxops._src.deform import arguments, reference, scope
from jaxops._src.deform.arguments import Operands, Pair, Plan, Triple
from jaxops._src.deform.calls import depthwise
from jaxops._src.deform.dense import DenseOptions, dense


@with_any_batch_axes("x", "offsets", "mask")
@with_all_derivatives(reference.deform_conv2d, linear_in=("x", "kernel", "mask"))
@standard_promotion
def deform_conv2d(
    x: ArrayLike,
    offsets: ArrayLike,
    kernel: ArrayLike,
    mask: ArrayLike | None = None,
    *,
    strides: int | Pair = 1,
    padding: PaddingLike = "SAME",
    kernel_dilation: int | Pair = 1,
    feature_group_count: int = 1,
    offset_group_count: int = 1,
    precision: PrecisionLike = None,
) -> jax.Array:
    """Deformable convolution (DCN, and with `mask` DCNv2).

    Each tap reads `x` bilinearly at its usual place plus its offset; `x` is zero outside. Sums are
    float32 (float64 for float64). The result is bitwise repeatable; on a GPU, gradients may differ
    in summation order. Every array has derivatives of any order.

    The batch axis N may be absent, or be several axes.

    Args:
        x: `(N, H, W, C)`; float32, bfloat16, float16 or float64.
        offsets: `(N, OH, OW, Go * KH * KW * 2)`, ordered (group, tap, (dy, dx)), in input pixels.
            Any floating dtype and any value: a tap far outside adds 0, and a NaN gives NaN.
        kernel: `(KH, KW, C // G, F)`, with the dtype of `x`.
        mask: `(N, OH, OW, Go * KH * KW)`, a factor for each tap; `None` means ones.
        strides: An int or a pair.
        padding: "SAME", "VALID", an int, or for each axis an int or `(low, high)`.
        kernel_dilation: An int or a pair. It does not scale the offsets.
        feature_group_count: G, which divides C and F. G = C = F is depthwise.
        offset_group_count: Go, which divides C. Each block of channels has its own offsets.
        precision: As in `jax.lax.conv_general_dilated`. It affects the contraction only.

    Returns:
        `(N, OH, OW, F)`, with the dtype of `x`.

    Examples:
        >>> x, offsets = jnp.ones((1, 4, 4, 2)), jnp.full((1, 2, 2, 18), 0.5)
        >>> y = jaxops.deform_conv2d(x, offsets, jnp.ones((3, 3, 2, 1)), padding="VALID")
        >>> y[0, :, :, 0].tolist()
        [[18.0, 15.0], [15.0, 12.5]]
    """
    plan, operands = arguments.check_conv(
        2, x, offsets, kernel, mask, strides, padding, kernel_dilation, feature_group_count,
        offset_group_count,
    )  # fmt: skip
    return _named(plan, _convolve(plan, precision, operands, operands.weights[None]))


@with_any_batch_axes("x", "offsets", "mask", item_axes=4)
@with_all_derivatives(reference.deform_conv3d, linear_in=("x", "kernel", "mask"))
@standard_promotion
def deform_conv3d(
    x: ArrayLike,
    offsets: ArrayLike,
    kernel: ArrayLike,
    mask: ArrayLike | None = None,
    *,
    strides: int | Triple = 1,
    padding: PaddingLike = "SAME",
    kernel_dilation: int | Triple = 1,
    feature_group_count: int = 1,
    offset_group_count: int = 1,
    precision: PrecisionLike = None,
) -> jax.Array:
    """Deformable convolution of a volume or a video: `deform_conv2d` with one more axis.

    Each tap reads `x` trilinearly. Arguments not listed here, accuracy and gradients are as in
    `deform_conv2d`. The batch axis N may be absent, or be several axes.

    Args:
        x: `(N, D, H, W, C)`.
        offsets: `(N, OD, OH, OW, Go * KD * KH * KW * 3)`, ordered (group, tap, (dz, dy, dx)), in
            input voxels. dz runs along D.
        kernel: `(KD, KH, KW, C // G, F)`, with the dtype of `x`.
        mask: `(N, OD, OH, OW, Go * KD * KH * KW)`.
        strides: One int, or three.
        kernel_dilation: One int, or three.

    Returns:
        `(N, OD, OH, OW, F)`, with the dtype of `x`.

    Examples:
        >>> x = jnp.array([2.0, 4]).reshape(1, 2, 1, 1, 1)
        >>> offsets = jnp.zeros((1, 2, 1, 1, 3)).at[..., 0].set(0.5)
        >>> jaxops.deform_conv3d(x, offsets, jnp.ones((1, 1, 1, 1, 1))).ravel().tolist()
        [3.0, 2.0]
    """
    plan, operands = arguments.check_conv(
        3, x, offsets, kernel, mask, strides, padding, kernel_dilation, feature_group_count,
        offset_group_count,
    )  # fmt: skip
    return _named(plan, _convolve(plan, precision, operands, operands.weights[None]))


@with_any_batch_axes("x", "kernel_offsets", "offsets", "mask")
@with_all_derivatives(reference.deform_kernel2d, linear_in=("x", "kernel", "mask"))
@standard_promotion
def deform_kernel2d(
    x: ArrayLike,
    kernel_offsets: ArrayLike,
    kernel: ArrayLike,
    offsets: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    kernel_size: Pair,
    strides: int | Pair = 1,
    padding: PaddingLike = "SAME",
    kernel_dilation: int | Pair = 1,
    feature_group_count: int = 1,
    kernel_offset_group_count: int = 1,
    offset_group_count: int = 1,
    precision: PrecisionLike = None,
) -> jax.Array:
    """Convolution with a deformable kernel: each tap's weight is interpolated in a larger scope.

    Arguments not listed here, accuracy and gradients are as in `deform_conv2d`.

    The batch axis N may be absent, or be several axes.

    Args:
        x: `(N, H, W, C)`.
        kernel_offsets: `(N, OH, OW, Gk * KH * KW * 2)`, or `(N, 1, 1, ...)` for one set an image;
            ordered (group, tap, (dy, dx)), in scope cells, from a window centred in the scope.
        kernel: The scope, `(SH, SW, C // G, F)`, which is zero outside.
        offsets: Offsets into `x`, as in `deform_conv2d`; `None` reads each tap's own pixel.
        kernel_size: `(KH, KW)`.
        kernel_offset_group_count: Gk, which divides C. It groups the *input* channels.

    Returns:
        `(N, OH, OW, F)`, with the dtype of `x`.

    Examples:
        >>> scope, left = jnp.array([0.0, 4]).reshape(1, 2, 1, 1), jnp.array([[[[0, -0.25]]]])
        >>> jaxops.deform_kernel2d(jnp.ones((1, 1, 1, 1)), left, scope, kernel_size=(1, 1)).item()
        1.0
    """
    plan, operands = arguments.check_scoped(
        x, kernel_offsets, kernel, offsets, mask, kernel_size, strides, padding, kernel_dilation,
        feature_group_count, kernel_offset_group_count, offset_group_count,
    )  # fmt: skip
    assert operands.kernel_offsets is not None and operands.kernel is not None
    if operands.kernel_offsets.shape[1:3] == plan.out_size:
        return _named(plan, _convolve(plan, precision, operands, operands.kernel[None]))
    # Kernel offsets that a whole image shares make one ordinary kernel for each image.
    kernels = scope.per_image_kernels(plan, operands.kernel_offsets, operands.kernel)
    y = _convolve(plan, precision, operands._replace(kernel_offsets=None), kernels)
    return _named(plan, scope.mark_nans(plan, y, operands.kernel_offsets))


@with_any_batch_axes("x", "offsets", "mask")
@with_all_derivatives(reference.deform_aggregate2d, linear_in=("x", "mask"))
@standard_promotion
def deform_aggregate2d(
    x: ArrayLike,
    offsets: ArrayLike,
    mask: ArrayLike | None,
    *,
    kernel_size: Pair,
    strides: int | Pair = 1,
    padding: PaddingLike = "SAME",
    kernel_dilation: int | Pair = 1,
    offset_group_count: int = 1,
) -> jax.Array:
    """Deformable aggregation (the core of DCNv3 and DCNv4): the sum of the masked samples.

    Arguments not listed here, accuracy and gradients are as in `deform_conv2d`.

    The batch axis N may be absent, or be several axes.

    Args:
        x: `(N, H, W, C)`.
        offsets: `(N, OH, OW, Go * KH * KW * 2)`.
        mask: `(N, OH, OW, Go * KH * KW)`, the taps' weights. No softmax is applied.
        kernel_size: `(KH, KW)`.

    Returns:
        `(N, OH, OW, C)`, with the dtype of `x`.

    Examples:
        >>> x, offsets = jnp.array([2.0, 4]).reshape(1, 1, 2, 1), jnp.zeros((1, 1, 2, 2))
        >>> offsets = offsets.at[..., 1].set(0.5)
        >>> jaxops.deform_aggregate2d(x, offsets, None, kernel_size=(1, 1)).ravel().tolist()
        [3.0, 2.0]
    """
    plan, operands = arguments.check_aggregate(
        2, x, offsets, mask, kernel_size, strides, padding, kernel_dilation, offset_group_count
    )
    return _named(plan, depthwise(plan, operands))


@with_any_batch_axes("x", "offsets", "mask", item_axes=4)
@with_all_derivatives(reference.deform_aggregate3d, linear_in=("x", "mask"))
@standard_promotion
def deform_aggregate3d(
    x: ArrayLike,
    offsets: ArrayLike,
    mask: ArrayLike | None,
    *,
    kernel_size: Triple,
    strides: int | Triple = 1,
    padding: PaddingLike = "SAME",
    kernel_dilation: int | Triple = 1,
    offset_group_count: int = 1,
) -> jax.Array:
    """Deformable aggregation of a volume or a video: `deform_aggregate2d` with one more axis.

    Arguments not listed here are as in `deform_conv3d`.

    Args:
        mask: `(N, OD, OH, OW, Go * KD * KH * KW)`, the taps' weights. No softmax is applied.
        kernel_size: `(KD, KH, KW)`.

    Returns:
        `(N, OD, OH, OW, C)`, with the dtype of `x`.

    Examples:
        >>> x, offsets = jnp.ones((1, 2, 1, 1, 1)), jnp.zeros((1, 2, 1, 1, 9))
        >>> jaxops.deform_aggregate3d(x, offsets, None, kernel_size=(3, 1, 1)).ravel().tolist()
        [2.0, 2.0]
    """
    plan, operands = arguments.check_aggregate(
        3, x, offsets, mask, kernel_size, strides, padding, kernel_dilation, offset_group_count
    )
    return _named(plan, depthwise(plan, operands))


def _named(plan: Plan, y: jax.Array) -> jax.Array:
    """Lets a policy of `jax.checkpoint` keep this result."""
    return named_for_checkpoints(plan.op, y)


def _convolve(
    plan: Plan, precision: PrecisionLike, operands: Operands, kernels: jax.Array
) -> jax.Array:
    """`kernels` has a leading axis: of size 1, or with one kernel for each image."""
    precision = resolved_precision(plan.op, precision)
    if plan.feature_groups == operands.x.shape[-1] == kernels.shape[-1]:
        return depthwise(plan, operands._replace(kernel=kernels.squeeze(-2)))
    y = dense(DenseOptions(plan, precision), operands._replace(kernel=kernels))
    if operands.kernel_offsets is None:
        return y
    return scope.mark_nans(plan, y, operands.kernel_offsets)
