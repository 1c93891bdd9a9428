"""scikit-image's stereo pair of a motorcycle, from the Middlebury 2014 stereo benchmark."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from skimage import color, data

from examples.joint_depth.losses import View

FOCAL_LENGTH, CENTRE, CENTRE_SHIFT = 994.978, (311.193, 254.877), 31.086  # in pixels
BASELINE = 0.193001  # in metres
CLASSES, IGNORED = ("red", "dark", "other"), 255


class Pair(NamedTuple):
    """A batch of one."""

    left: jax.Array
    intrinsics: jax.Array
    right: View
    depth: Any  # of the left picture, in metres; NaN where it is unknown


def load(size: tuple[int, int] | None = None) -> Pair:
    left, right, disparity = data.stereo_motorcycle()
    depth = np.where(
        np.isfinite(disparity), FOCAL_LENGTH * BASELINE / (disparity + CENTRE_SHIFT), np.nan
    )
    height, width = size or depth.shape
    scale = np.array([width, height]) / depth.shape[::-1]

    def camera(shift: float) -> jax.Array:
        matrix = np.diag([*FOCAL_LENGTH * scale, 1])
        matrix[:2, 2] = (np.add(CENTRE, (shift, 0)) + 0.5) * scale - 0.5
        return jnp.asarray(matrix[None], jnp.float32)

    def resized(image: np.ndarray) -> jax.Array:
        return jax.image.resize(np.float32(image[None] / 255), (1, height, width, 3), "bilinear")

    pose = jnp.eye(4).at[0, 3].set(-BASELINE)[None]
    depth = np.asarray(jax.image.resize(depth[None], (1, height, width), "nearest"))
    return Pair(resized(left), camera(0), View(resized(right), pose, camera(CENTRE_SHIFT)), depth)


def derive_labels(images: jax.Array) -> jax.Array:
    """The pair has no class labels, so a rule on colour makes some, and ignores unclear pixels."""
    hue, saturation, value = np.moveaxis(color.rgb2hsv(np.asarray(images)), -1, 0)
    red = (np.minimum(hue, 1 - hue) < 0.03) & (saturation > 0.6)
    labels = np.select([value < 0.18, value < 0.25, red], [1, IGNORED, 0], 2)
    return jnp.asarray(labels, jnp.uint8)
