"""NIfTI volumes."""

from pathlib import Path
from typing import NamedTuple

import nibabel
import numpy as np
from nibabel import affines, orientations

from examples.readers.decoding import decoding


class Volume(NamedTuple):
    values: np.ndarray  # (X, Y, Z, channels), with the file's slope and intercept applied
    affine: np.ndarray
    header: object

    @property
    def spacing(self) -> np.ndarray:
        return affines.voxel_sizes(self.affine)


def is_volume(path: Path) -> bool:
    return path.name.lower().endswith((".nii", ".nii.gz"))


def read_volume(path: Path, like: np.ndarray | None = None) -> Volume:
    """Tools store the axes in any order and direction. Given an affine, they are turned like it."""
    with decoding("a NIfTI file"):
        image = nibabel.load(path)
        if like is not None:
            turns = map(orientations.io_orientation, (image.affine, like))
            image = image.as_reoriented(orientations.ornt_transform(*turns))
        values = np.asanyarray(image.dataobj)
    if values.dtype.kind not in "biuf":
        raise ValueError(f"its voxels are {values.dtype}, and not real numbers")
    return Volume(values.reshape(*(*values.shape, 1, 1)[:3], -1), image.affine, image.header)


def read_on_grid(path: Path, grid: Volume) -> Volume:
    """Reads a volume whose voxels must lie where those of `grid` do."""
    volume, sides = read_volume(path, grid.affine), grid.values.shape[:3]
    if volume.values.shape[:3] != sides:
        raise ValueError(f"it has {volume.values.shape[:3]} voxels, but the image has {sides}")
    corners = np.indices((2, 2, 2)).reshape(3, -1).T * sides
    shifts = affines.apply_affine(np.linalg.inv(grid.affine) @ volume.affine, corners) - corners
    if np.abs(shifts).max() > 0.25:
        raise ValueError(
            f"its affine puts it up to {np.abs(shifts).max():.1f} voxels away from the image. "
            "Resample it to the image, or give it the image's affine if it lost its own"
        )
    return volume
