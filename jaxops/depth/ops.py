"""The public depth ops that have kernels.

Images are channels-last, and float arguments may differ in dtype. Positions and sums use the
*working dtype*: float32, or float64 if an argument is. Results and gradients repeat bit for bit,
except the samplers' image gradient on a GPU.
"""

from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._core import checks
from jaxops._core.promotion import standard_promotion
from jaxops.depth import calls, cameras, shapes


@standard_promotion
def cross_entropy(
    logits: jax.Array,
    labels: jax.Array,
    class_weights: jax.Array | None = None,
    *,
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
    invalid_labels: str = "nan",
    axis_name: Hashable = None,
) -> jax.Array:
    """Softmax cross-entropy over the last axis, with a gradient for the logits.

    Args:
        logits: `(..., C)`. -inf is allowed.
        labels: Integers of any dtype, `(...)`.
        class_weights: `(C,)`, constants.
        ignore_index: A label whose loss and gradient are 0, whatever the logits hold.
        label_smoothing: The share of the target that is spread over all classes, in [0, 1].
        reduction: "none", "sum", or "mean", which divides by the summed weights of the labels
            that count, and gives 0 if there are none.
        invalid_labels: What any other label outside `[0, C)` gives: "nan" as its loss and gradient,
            or "ignore". `count_invalid_labels` counts them.
        axis_name: A mapped axis over which the sum and the divisor are each added first.

    Returns:
        A scalar, or `(...)` for "none"; float64 for float64 logits, and else float32.

    Results and gradients repeat bit for bit.

    Examples:
        >>> loss = jaxops.cross_entropy(jnp.zeros((2, 4)), jnp.array([3, 255]), ignore_index=255)
        >>> round(loss.item(), 3)
        1.386
    """
    logits, (labels, ignored), weights, smoothing = shapes.check_entropy(
        logits,
        labels,
        class_weights,
        ignore_index,
        label_smoothing,
        reduction,
        invalid_labels,
        axis_name,
    )
    op = calls.Entropy(
        "cross_entropy", reduction != "none", ignored, invalid_labels == "nan", smoothing
    )
    batch = (logits, labels) if labels.ndim else (logits[None], labels[None])
    result = calls.entropy(op, *batch, None if weights is None else weights[None])
    if not op.reduced:
        return result if labels.ndim else result[0]
    loss, divisor, invalid = result[0] if axis_name is None else jax.lax.psum(result[0], axis_name)
    if reduction == "mean":
        divisor = jax.lax.stop_gradient(divisor)
        loss /= jnp.where(divisor == 0, jnp.inf, divisor)
    return loss + invalid


@standard_promotion
def grid_sample(
    x: jax.Array,
    grid: jax.Array,
    *,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool = False,
    normalized: bool = True,
) -> jax.Array:
    """Reads an image or a volume at arbitrary points, with gradients for both arguments.

    Args:
        x: `(N, H, W, C)` or `(N, D, H, W, C)`. With "nearest" it may be integer or bool.
        grid: `(N, ..., 2)` as (x, y), or `(N, ..., 3)` as (x, y, z), indexing W, H and D.
        mode: "bilinear", "nearest", or in 2-D "bicubic".
        padding_mode: "zeros", "border" or "reflection".
        align_corners: Whether -1 and 1, and the mirrors, are the centres of the outer pixels
            rather than their outer edges.
        normalized: If false, `grid` is in pixels, whose centres are whole numbers.

    Returns:
        `(N, ..., C)`, with the dtype of `x`. A NaN coordinate gives NaN, or 0 in an integer image.

    It repeats bit for bit, but for the gradient of `x` on a GPU.

    Examples:
        >>> x = jnp.array([2.0, 4]).reshape(1, 1, 2, 1)
        >>> jaxops.grid_sample(x, jnp.array([[[0.5, 0]]]), normalized=False).item()
        3.0
    """
    x, grid, sampler = shapes.check_grid_sample(
        x, grid, mode, padding_mode, align_corners, normalized
    )
    return _sample("grid_sample", sampler, x, grid.astype(checks.working_dtype(x, grid)), None)[0]


@standard_promotion
def warp_by_depth(
    source: jax.Array,
    depth: jax.Array,
    pose: jax.Array,
    intrinsics: jax.Array,
    source_intrinsics: jax.Array | None = None,
    *,
    mode: str = "bilinear",
    padding_mode: str = "border",
) -> tuple[jax.Array, jax.Array]:
    """Draws the target camera's view from the source image. Every argument has a gradient.

    A pixel is *lost* if its depth is at most 1e-7, or if it is not in front of the source camera:
    it gives 0 and no gradient. An infinite depth is a point at infinity.

    Args:
        source: `(N, Hs, Ws, C)`. With "nearest" it may be integer or bool.
        depth: `(N, H, W)`: z in the target camera.
        pose: `(N, 4, 4)` or `(N, 3, 4)`: [R | t], from the target camera to the source camera.
        intrinsics: `(N, 3, 3)`, in pixels, whose centres are whole numbers.
        source_intrinsics: The source camera's, if they differ.
        mode: As for `grid_sample`.
        padding_mode: As for `grid_sample` with aligned corners.

    Returns:
        The view `(N, H, W, C)`, with the dtype of `source`; and bool `(N, H, W)`, true where the
        pixel is not lost and lands on the source image.

    It repeats bit for bit, but for the gradient of `source` on a GPU.

    Examples:
        >>> source, camera = jnp.arange(3.0).reshape(1, 1, 3, 1), jnp.eye(3)[None]
        >>> pose = jnp.eye(4).at[0, 3].set(1)[None]
        >>> view, valid = jaxops.warp_by_depth(source, jnp.ones((1, 1, 3)), pose, camera)
        >>> view.ravel().tolist(), valid.ravel().tolist()
        ([1.0, 2.0, 2.0], [True, True, False])
    """
    source, depth, matrices, sampler = shapes.check_warp(
        source, depth, pose, intrinsics, source_intrinsics, mode, padding_mode
    )
    return _sample("warp_by_depth", sampler, source, depth, cameras.projection(None, *matrices))


@standard_promotion
def photometric_loss(
    x: jax.Array,
    y: jax.Array,
    mask: jax.Array | None = None,
    *,
    ssim_weight: float = 0.85,
    data_range: float = 1.0,
) -> jax.Array:
    """The channel mean of `ssim_weight (1 - SSIM) / 2 + (1 - ssim_weight) |x - y|` at each pixel.

    SSIM is over a 3x3 window, mirrored at the border. Both images have gradients.

    Args:
        x: `(N, H, W, C)`, at least 2 pixels high and wide.
        y: The same shape.
        mask: bool `(N, H, W)`, such as the `valid` of a warp. A window's means and variances are
            over its true pixels alone. A false pixel has loss and gradient 0, even if it is NaN.
        ssim_weight: In [0, 1].
        data_range: The span of the pixel values, which scales SSIM's constants.

    Returns:
        `(N, H, W)`, in the working dtype; exactly 0 where the windows agree.

    Results and gradients repeat bit for bit.

    Examples:
        >>> x = jnp.zeros((1, 2, 2, 1))
        >>> jaxops.photometric_loss(x, x + 0.5, ssim_weight=0).tolist()
        [[[0.5, 0.5], [0.5, 0.5]]]
    """
    x, y, mask, weight, span = shapes.check_photometric(x, y, mask, ssim_weight, data_range)
    dtype = x.dtype if x.dtype == y.dtype else checks.working_dtype(x, y)
    op = calls.Photometric("photometric_loss", weight, span)
    return calls.photometric(op, x.astype(dtype), y.astype(dtype), mask)


@standard_promotion
def smoothness_loss(disparity: jax.Array, image: jax.Array, *, normalize: bool = True) -> jax.Array:
    """How rough each disparity map is away from its image's edges. Both have gradients.

    It is the mean of |Δdisparity| exp(-channel mean of |Δimage|) over horizontal neighbours, plus
    that over vertical ones.

    Args:
        disparity: `(N, H, W)`.
        image: `(N, H, W, C)`.
        normalize: Divide each map by its mean + 1e-7 first.

    Returns:
        `(N,)`, in the working dtype.

    Results and gradients repeat bit for bit.

    Examples:
        >>> disparity = jnp.array([[[1.0, 3], [1, 3]]])
        >>> jaxops.smoothness_loss(disparity, jnp.zeros((1, 2, 2, 3)), normalize=False).tolist()
        [2.0]
    """
    disparity, image = shapes.check_smoothness(disparity, image, normalize)
    summary = calls.smoothness(
        calls.Smoothness("smoothness_loss"), disparity, _beside(image, disparity)
    )
    loss, mean = summary[:, 0], summary[:, 1]
    return loss / jnp.abs(mean + 1e-7) if normalize and disparity.shape[1:] != (1, 1) else loss


def _beside(image: jax.Array, working: jax.Array) -> jax.Array:
    """Only the kernels for float64 images compute in float64."""
    return image.astype(np.float64) if working.dtype == np.float64 else image


def _sample(op: str, sampler: shapes.Sampler, x: jax.Array, *points: Any) -> tuple[Any, Any]:
    if sampler.mode == "nearest":
        points = jax.lax.stop_gradient(points)
    pixels = x if x.dtype.kind in "iub" else _beside(x, points[0])
    y, valid = calls.sample(calls.Sample(op, sampler), pixels, *points)
    return y.astype(x.dtype), valid
