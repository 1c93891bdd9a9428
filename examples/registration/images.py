"""The pairs of images or volumes to register."""

from pathlib import Path

import nibabel
import numpy as np
import scipy.ndimage
import skimage.data
import skimage.transform
from PIL import Image, ImageOps


def read(path: Path) -> np.ndarray:
    """A picture as it is shown, in grey, or a NIfTI or NumPy array of two or three axes."""
    if path.name.lower().endswith((".nii", ".nii.gz")):
        # Scanners store their axes in different orders and directions.
        array = np.asanyarray(nibabel.as_closest_canonical(nibabel.load(path)).dataobj)
    elif path.suffix.lower() == ".npy":
        array = np.load(path)
    else:
        with Image.open(path) as picture:
            if getattr(picture, "n_frames", 1) > 1 and picture.format != "MPO":
                raise ValueError("it has several pages; save a volume as NIfTI or .npy")
            array = np.asarray(ImageOps.exif_transpose(picture).convert("F"))
    array = array.squeeze().astype(np.float32)
    if array.ndim not in (2, 3) or min(array.shape) < 8:
        raise ValueError(f"expected 2 or 3 axes of 8 or more grey values, got shape {array.shape}")
    is_known = np.isfinite(array)
    if not is_known.any() or np.ptp(array[is_known]) == 0:
        raise ValueError("it has no contrast")
    return np.where(is_known, array, array[is_known].min())  # masked scans have NaN for background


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
