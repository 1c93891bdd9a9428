"""The pieces of a self-supervised depth loss that are plain JAX, and need no kernel."""

import functools
import operator

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxops._src.core import checks
from jaxops._src.core.buffers import as_jax_arrays
from jaxops._src.core.promotion import standard_promotion
from jaxops._src.core.types import Tree


@standard_promotion
def min_reprojection(errors: ArrayLike, identity_errors: ArrayLike | None = None) -> jax.Array:
    """The least error over the sources, pixel by pixel.

    The first minimum takes the whole gradient, and the identity errors come first. A NaN wins.

    Args:
        errors: `(S, ...)`, of the warped sources.
        identity_errors: `(S2, ...)`, of the unwarped ones. They mask what moves with the camera.

    Returns:
        `(...)`.

    Examples:
        >>> jaxops.min_reprojection(jnp.array([[1.0, 4], [2, 3]])).tolist()
        [1.0, 3.0]
    """
    op = "min_reprojection"
    stacks = [checks.float_array(op, "errors", errors)]
    if identity_errors is not None:
        stacks.insert(0, checks.float_array(op, "identity_errors", identity_errors))
    given = [stack.shape for stack in stacks]
    if not all(given) or given[0][1:] != given[-1][1:] or not any(shape[0] for shape in given):
        raise ValueError(
            f"{op}: errors must be (S, ...) and identity_errors (S2, ...), with the same other "
            f"axes and at least one source; got {' and '.join(map(str, given[::-1]))}."
        )

    def lesser(least: jax.Array, error: jax.Array) -> jax.Array:
        return jnp.where((least <= error) | jnp.isnan(least), least, error)

    dtype = jnp.result_type(*stacks)
    return functools.reduce(
        lesser, (e for stack in stacks for e in jnp.unstack(stack.astype(dtype)))
    )


@standard_promotion
def moving_object_mask(
    labels: ArrayLike,
    warped_labels: ArrayLike,
    iou_threshold: ArrayLike,
    *,
    moving_classes: tuple[int, ...],
) -> tuple[jax.Array, jax.Array]:
    """Masks the objects that may move, in those images where they seem to have moved.

    Args:
        labels: Integers, `(N, H, W)`, of the target.
        warped_labels: `(S, N, H, W)`: the sources' labels, warped with mode "nearest".
        iou_threshold: A scalar. Images whose `iou` is below it are masked.
        moving_classes: The labels of what may move.

    Returns:
        `keep`, bool `(N, H, W)`, false on such objects in any view of a masked image; and `iou`,
        float32 `(N,)`, of the target's objects with the sources', which is NaN if there are none.

    Examples:
        >>> labels, warped = jnp.array([[[7, 0, 0]]]), jnp.array([[[[0, 7, 0]]]])
        >>> jaxops.moving_object_mask(labels, warped, 0.5, moving_classes=(7,))[0].tolist()
        [[[False, False, True]]]
    """
    op = "moving_object_mask"
    labels = checks.int_array(op, "labels", labels)
    warped_labels = checks.int_array(op, "warped_labels", warped_labels)
    if labels.ndim != 3 or warped_labels.shape[1:] != labels.shape:
        raise ValueError(
            f"{op}: labels must be (N, H, W) and warped_labels (S, N, H, W), got {labels.shape} "
            f"and {warped_labels.shape}."
        )
    if not isinstance(moving_classes, tuple | list | range) or not all(
        map(checks.is_int, moving_classes)
    ):
        raise ValueError(f"{op}: moving_classes must be a tuple of ints, got {moving_classes!r}.")
    threshold = _scalar(op, "iou_threshold", iou_threshold)

    def marked(labels: jax.Array) -> jax.Array:
        limits = jnp.iinfo(labels.dtype)
        classes = [labels.dtype.type(c) for c in moving_classes if limits.min <= c <= limits.max]
        return functools.reduce(operator.or_, (labels == c for c in classes), labels != labels)

    own, warped = marked(labels), marked(warped_labels)
    both, either = (m.sum((0, 2, 3), dtype=jnp.float32) for m in (own & warped, own | warped))
    iou, has_objects = both / jnp.maximum(either, 1), either > 0
    has_moved = has_objects & (iou < threshold)
    with jax.debug_nans(False):  # this NaN is an answer, and no fault
        iou = jnp.where(has_objects, iou, jnp.nan)
    return ~(has_moved[:, None, None] & (own | warped.any(0))), iou


@standard_promotion
def scale_gradient(x: Tree, scale: ArrayLike) -> Tree:
    """Returns the pytree `x`, with its derivative multiplied by the scalar `scale`.

    Examples:
        >>> jax.grad(jaxops.scale_gradient)(3.0, 0.25).item()
        0.25
    """
    scale = _scalar("scale_gradient", "scale", scale)

    def scaled(leaf: ArrayLike) -> ArrayLike:
        is_inexact = jnp.issubdtype(jnp.result_type(leaf), jnp.inexact)
        return _scaled(*as_jax_arrays((leaf, scale))) if is_inexact else leaf

    return jax.tree.map(scaled, x)


@jax.custom_jvp
def _scaled(x: jax.Array, scale: jax.Array) -> jax.Array:
    return x


@_scaled.defjvp
@standard_promotion
def _scaled_jvp(
    primals: tuple[jax.Array, jax.Array], tangents: tuple[jax.Array, jax.Array]
) -> tuple[jax.Array, jax.Array]:
    (x, scale), dx = primals, tangents[0]
    wide = dx.astype(jnp.promote_types(jnp.result_type(dx), np.float32))
    return _scaled(x, scale), (wide * jax.lax.stop_gradient(scale)).astype(dx.dtype)


def _scalar(op: str, name: str, value: ArrayLike) -> jax.Array:
    value = checks.array(op, name, jnp.asarray(value) if isinstance(value, int | float) else value)
    if value.dtype.kind == "c":
        raise TypeError(f"{op}: {name} must be real, got {value.dtype}.")
    if value.ndim:
        raise ValueError(f"{op}: {name} must be a scalar, got shape {value.shape}.")
    return value
