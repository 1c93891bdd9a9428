"""Rectified stereo pairs: the user's, or scikit-image's motorcycle from Middlebury's 2014 data."""

from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from skimage import color, data, transform

from examples.command_line import read_or_stop
from examples.joint_depth.losses import View
from examples.readers.annotations import Calibration, read_calibration
from examples.readers.pictures import read_photograph

FOCAL_LENGTH, CENTRE, CENTRE_SHIFT = 994.978, (311.193, 254.877), 31.086  # in pixels
BASELINE = 0.193001  # in metres
CLASSES, IGNORED = ("red", "dark", "other"), 255


class Pair(NamedTuple):
    """A batch of one."""

    left: jax.Array
    intrinsics: jax.Array
    right: View
    depth: Any  # of the left picture, in metres; NaN where it is unknown


def _resized_camera(matrix: np.ndarray, old: tuple[float, ...], new: tuple[int, ...]) -> np.ndarray:
    """For pictures of another (height, width). Pixel centres are whole numbers."""
    across, down = new[1] / old[1], new[0] / old[0]
    return np.array([[across, 0, across / 2 - 0.5], [0, down, down / 2 - 0.5], [0, 0, 1]]) @ matrix


class Scene(NamedTuple):
    """At the size of its files."""

    left: np.ndarray  # (H, W, 3), in [0, 1]
    right: np.ndarray
    calibration: Calibration
    depth: np.ndarray | None = None

    def resized(self, height: int, width: int, unit: float = 1) -> Pair:
        """Its baseline, and so the depths learnt from it, count in units of so many metres."""
        old, new = self.left.shape[:2], (height, width)
        left, right = (
            jax.image.resize(np.float32(image[None]), (1, *new, 3), "bilinear")
            for image in (self.left, self.right)
        )
        cameras = [
            jnp.asarray(_resized_camera(matrix, old, new)[None], jnp.float32)
            for matrix in (self.calibration.left, self.calibration.right)
        ]
        pose = jnp.eye(4).at[0, 3].set(-self.calibration.baseline / unit)[None]
        depth = self.depth
        if depth is not None:
            depth = np.asarray(jax.image.resize(depth[None], (1, *new), "nearest"))
        return Pair(left, cameras[0], View(right, pose, cameras[1]), depth)

    def usual_depth(self) -> float:
        """That at which the whole right picture best matches the left one."""
        width = 256
        left, right = (transform.resize(image, (64, width)) for image in (self.left, self.right))
        margin = width // 4
        shifts = np.arange(-margin, margin + 1)
        errors = [np.abs(left - np.roll(right, s, 1))[:, margin:-margin].mean() for s in shifts]
        cameras, pixel = self.calibration, self.left.shape[1] / width
        disparity = shifts[np.argmin(errors)] * pixel + cameras.right[0, 2] - cameras.left[0, 2]
        if disparity < -pixel:
            raise ValueError("its objects lie further left than in the right picture: swap the two")
        return cameras.left[0, 0] * cameras.baseline / max(disparity, pixel)


def motorcycle() -> Scene:
    left, right, disparity = data.stereo_motorcycle()
    depth = FOCAL_LENGTH * BASELINE / (disparity + CENTRE_SHIFT)
    cameras = [
        np.array([[FOCAL_LENGTH, 0, CENTRE[0] + shift], [0, FOCAL_LENGTH, CENTRE[1]], [0, 0, 1]])
        for shift in (0, CENTRE_SHIFT)
    ]
    calibration = Calibration(cameras[0], cameras[1], BASELINE, None)
    return Scene(
        left / 255, right / 255, calibration, np.where(np.isfinite(disparity), depth, np.nan)
    )


def load() -> Pair:
    scene = motorcycle()
    return scene.resized(*scene.left.shape[:2])


def _calibration_for(path: Path, size: tuple[int, ...]) -> Calibration:
    """Pictures may have been scaled since they were calibrated, but not cropped."""
    found = read_calibration(path)
    if found.size:
        if abs(size[0] * found.size[1] - size[1] * found.size[0]) > 0.01 * size[0] * found.size[1]:
            raise ValueError(f"it is for pictures of (height, width) {found.size}, and not {size}")
        left, right = (_resized_camera(matrix, found.size, size) for matrix in found[:2])
        return found._replace(left=left, right=right)
    if np.abs(found.left[1::-1, 2] / size - 0.5).max() > 0.2:
        raise ValueError(
            f"its principal point {found.left[:2, 2].tolist()} is far from the middle of pictures "
            f"of {size[1]} x {size[0]}. Were they resized or cropped?"
        )
    return found


def read(left: Path, right: Path, calibration: Path) -> Scene:
    first, second = (read_or_stop(read_photograph, path) for path in (left, right))
    if first.shape != second.shape:
        raise ValueError(f"it has shape {first.shape}, but {right} has {second.shape}")
    return Scene(first, second, read_or_stop(_calibration_for, calibration, first.shape[:2]))


def derive_labels(images: jax.Array) -> jax.Array:
    """The pair has no class labels, so a rule on colour makes some, and ignores unclear pixels."""
    hue, saturation, value = np.moveaxis(color.rgb2hsv(np.asarray(images)), -1, 0)
    red = (np.minimum(hue, 1 - hue) < 0.03) & (saturation > 0.6)
    labels = np.select([value < 0.18, value < 0.25, red], [1, IGNORED, 0], 2)
    return jnp.asarray(labels, jnp.uint8)
