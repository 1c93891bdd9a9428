"""The pairs of images or volumes to register."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import scipy.ndimage
import skimage.data
import skimage.transform

from examples import writers
from examples.command_line import beside
from examples.readers import pictures, volumes
from examples.readers.decoding import decoding

_LUMA = np.array([0.299, 0.587, 0.114], np.float32)


class Image(NamedTuple):
    values: np.ndarray  # float32, with two or three axes
    dtype: np.dtype  # of the file
    volume: volumes.Volume | None  # if it is a NIfTI file


def read(path: Path) -> Image:
    """A picture as it is shown, in grey, or a NIfTI or NumPy array of two or three axes."""
    volume = None
    if volumes.is_volume(path):
        volume = volumes.read_volume(path, like=np.eye(4))
        stored = array = volume.values
    elif path.suffix.lower() == ".npy":
        with decoding("a NumPy array"):
            stored = array = np.load(path)
    else:
        stored = pictures.read_picture(path).values
        array = stored @ _LUMA if stored.shape[2] == len(_LUMA) else stored
    array = array.squeeze().astype(np.float32)
    if array.ndim not in (2, 3) or min(array.shape) < 8:
        raise ValueError(f"expected 2 or 3 axes of 8 or more grey values, got shape {array.shape}")
    is_known = np.isfinite(array)
    if not is_known.any() or np.ptp(array[is_known]) == 0:
        raise ValueError("it has no contrast")
    # Masked scans have NaN for their background.
    return Image(np.where(is_known, array, array[is_known].min()), stored.dtype, volume)


def write(output: Path, values: np.ndarray, fixed: Image, moving: Image) -> Path:
    """The registered image, on the fixed one's grid and in the moving one's units."""
    if fixed.volume:
        values = values.reshape(fixed.volume.values.shape[:3])
        return writers.write_volume(output, "registered", values, fixed.volume)
    if values.ndim == 2:
        values = writers.as_dtype(values[..., None], moving.dtype)
        return writers.write_picture(output, "registered", values)
    np.save(path := beside(output, "registered.npy"), values)
    return path


def standardised(image: np.ndarray, longest_side: int) -> np.ndarray:
    """Shrunk if it is too large, with a mean of 0 and a deviation of 1."""
    if max(image.shape) > longest_side:
        sides = [max(round(side * longest_side / max(image.shape)), 2) for side in image.shape]
        image = skimage.transform.resize(image, sides)
    return ((image - image.mean()) / image.std()).astype(np.float32)


def example_pair(axes: int) -> tuple[np.ndarray, np.ndarray]:
    """A photograph or the MNI brain template, and a copy that a smooth random field has bent."""
    if axes == 2:
        fixed = skimage.data.camera().astype(np.float32)
    else:
        from nilearn.datasets import load_mni152_template  # late, since it is slow to import

        fixed = load_mni152_template(resolution=2).get_fdata(dtype=np.float32)
    coarse = np.random.default_rng(0).normal(size=(axes, *[4] * axes))
    shifts = [
        0.025 * side * skimage.transform.resize(field, fixed.shape, order=3)
        for side, field in zip(fixed.shape, coarse, strict=True)
    ]
    places = np.indices(fixed.shape) + np.stack(shifts)
    return fixed, scipy.ndimage.map_coordinates(fixed, places, order=1, mode="nearest")
