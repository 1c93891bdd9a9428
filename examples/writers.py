"""Writes the examples' results in formats that other tools open."""

from pathlib import Path

import cv2
import nibabel
import numpy as np
import plyfile
import tifffile

from examples.command_line import beside
from examples.readers.volumes import Volume


def write_picture(output: Path, name: str, values: np.ndarray) -> Path:
    """`(H, W, 1 or 3)` beside `output`: as PNG if it has 8 or 16 bits, and otherwise as TIFF."""
    if values.dtype in (np.uint8, np.uint16):
        path = beside(output, f"{name}.png")
        cv2.imencode(".png", values[..., ::-1])[1].tofile(path)
    else:
        path, is_grey = beside(output, f"{name}.tif"), values.shape[2] == 1
        photometric = "minisblack" if is_grey else "rgb"
        tifffile.imwrite(path, values[..., 0] if is_grey else values, photometric=photometric)
    return path


def as_dtype(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if dtype.kind in "iu":
        values = np.rint(values).clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
    return values.astype(dtype)


def write_volume(output: Path, name: str, values: np.ndarray, grid: Volume) -> Path:
    """`(X, Y, Z)` beside `output`, with the affine and the units of `grid`."""
    image = nibabel.Nifti1Image(values, grid.affine, grid.header, dtype=values.dtype)
    image.header["cal_min"] = image.header["cal_max"] = 0  # the scan's window would hide labels
    nibabel.save(image, path := beside(output, f"{name}.nii.gz"))
    return path


def write_labelled_cloud(output: Path, points: np.ndarray, labels: np.ndarray) -> Path:
    """In double precision, for map coordinates."""
    table = np.rec.fromarrays([*points.T, labels], formats="f8,f8,f8,u1", names="x,y,z,label")
    plyfile.PlyData([plyfile.PlyElement.describe(table, "vertex")]).write(
        path := beside(output, "labels.ply")
    )
    return path
