"""The depth loss of Monodepth2 and SGDepth, from jaxops' pieces."""

from collections.abc import Iterable, Sequence
from types import ModuleType
from typing import NamedTuple

import jax
import jax.numpy as jnp

import jaxops


class View(NamedTuple):
    """Another picture of the target's scene."""

    image: jax.Array
    pose: jax.Array  # from the target camera to this one
    intrinsics: jax.Array

    def seen_from(
        self,
        depth: jax.Array,
        intrinsics: jax.Array,
        ops: ModuleType = jaxops,
        **options: bool | str,
    ) -> jax.Array:
        return ops.warp_by_depth(
            self.image, depth, self.pose, intrinsics, self.intrinsics, **options
        )[0]

    def error(
        self,
        target: jax.Array,
        depth: jax.Array,
        intrinsics: jax.Array,
        ops: ModuleType,
        *,
        masked: bool,
    ) -> jax.Array:
        """Of the warped picture. If `masked`, it is infinite where this camera sees nothing."""
        warped, valid = ops.warp_by_depth(self.image, depth, self.pose, intrinsics, self.intrinsics)
        if not masked:
            return ops.photometric_loss(warped, target)
        return jnp.where(valid, ops.photometric_loss(warped, target, valid), jnp.inf)


def to_depth(disparity: jax.Array) -> jax.Array:
    """From (0, 1) to between 100 and 0.1."""
    return 1 / (0.01 + 9.99 * disparity)


def shrunk(image: jax.Array, height: int, width: int, ops: ModuleType = jaxops) -> jax.Array:
    """Bilinear, without antialiasing. `jax.image.resize` would multiply by dense matrices."""
    if image.shape[1:3] == (height, width):
        return image
    identity = jnp.tile(jnp.eye(2, 3, dtype=image.dtype), (len(image), 1, 1))
    return ops.grid_sample(
        image, jaxops.affine_grid(identity, size=(height, width)), padding_mode="border"
    )


def static_pixels(
    disparity: jax.Array,
    intrinsics: jax.Array,
    views: Sequence[View],
    labels: jax.Array,
    view_labels: Iterable[jax.Array],
    iou_threshold: jax.Array | float,
    moving_classes: Sequence[int],
) -> tuple[jax.Array, jax.Array]:
    """`jaxops.moving_object_mask`, with each view's labels warped to the target."""
    warped = [
        view._replace(image=own[..., None]).seen_from(
            to_depth(disparity), intrinsics, mode="nearest"
        )
        for view, own in zip(views, view_labels, strict=True)
    ]
    return jaxops.moving_object_mask(
        labels, jnp.stack(warped)[..., 0], iou_threshold, moving_classes=tuple(moving_classes)
    )


def depth_loss(
    disparities: Sequence[jax.Array],
    target: jax.Array,
    intrinsics: jax.Array,
    views: Sequence[View],
    keep: jax.Array | None = None,
    ops: ModuleType = jaxops,
    *,
    masked: bool = True,
) -> jax.Array:
    """The mean over the maps, of which map k has 1 / 2^k of the target's height and width.

    `ops` may be `jaxops.reference`. With `masked=False`, as in Monodepth2, pixels that a view does
    not see are compared with its border.
    """
    unwarped = jnp.stack([ops.photometric_loss(view.image, target) for view in views])
    losses = []
    for k, disparity in enumerate(disparities):
        depth = to_depth(jax.image.resize(disparity, target.shape[:3], "bilinear"))
        errors = [view.error(target, depth, intrinsics, ops, masked=masked) for view in views]
        least = jaxops.min_reprojection(jnp.stack(errors), unwarped)
        _, height, width = disparity.shape
        roughness = ops.smoothness_loss(disparity, shrunk(target, height, width, ops)).mean()
        losses.append(
            (least if keep is None else jnp.where(keep, least, 0)).mean() + 0.001 / 2**k * roughness
        )
    return jnp.stack(losses).mean()
