"""Refines the user's rough labels or class probabilities, on a NIfTI volume or a photograph.

There is no truth to train on, so the CRF's parameters follow from the image.
"""

from pathlib import Path
from typing import NamedTuple

import numpy as np

import jaxops
from examples import writers
from examples.brain_crf.drawing import save_picture
from examples.command_line import read_or_stop
from examples.readers import pictures, volumes

_MOST_CLASSES = 150  # more values than this are those of a picture, or of a JPEG's noise
_ODDS = 4  # of a rough label, against any one other
_LEAST_PROBABILITY = 1e-4


class Rough(NamedTuple):
    logits: np.ndarray  # (*sides, classes)
    values: np.ndarray  # (classes, channels): what stands for each class in a file


def from_labels(stored: np.ndarray) -> Rough:
    """Each distinct value, or colour, is a class."""
    if not np.isfinite(stored).all():
        raise ValueError("some of its labels are not finite")
    values, index = np.unique(stored.reshape(-1, stored.shape[-1]), axis=0, return_inverse=True)
    if not 2 <= len(values) <= _MOST_CLASSES or (values != np.rint(values)).any():
        raise ValueError(
            f"it has {len(values)} distinct values, and labels need 2 to {_MOST_CLASSES} whole "
            "ones. Save a mask as PNG with hard edges, and pass probabilities as --probabilities"
        )
    classes = np.log(_ODDS, dtype=np.float32) * np.eye(len(values), dtype=np.float32)
    return Rough(classes[index.reshape(stored.shape[:-1])], values)


def from_probabilities(stored: np.ndarray) -> Rough:
    """What they leave of 1 is the probability of a class 0 before theirs."""
    shares = np.nan_to_num(stored.astype(np.float32))
    totals = shares.sum(-1, keepdims=True)
    usual = np.median(totals)
    if shares.min() >= 0 and shares.shape[-1] > 1 and np.ptp(totals) < 0.02 * usual:
        shares /= usual  # they are complete, perhaps as percentages or bytes
    elif shares.min() >= -1e-3 and totals.max() <= 1.02:
        shares = np.concatenate([1 - totals, shares], -1)
    else:
        raise ValueError(
            f"its values run from {shares.min():g} and add up to {totals.max():g}, so they are no "
            "probabilities. Apply a softmax to logits, and pass labels as --labels"
        )
    values = np.arange(shares.shape[-1], dtype=np.uint16)[:, None]
    return Rough(np.log(shares.clip(_LEAST_PROBABILITY)), values)


def _read_rough(path: Path, image: np.ndarray, grid: volumes.Volume | None, kind: str) -> Rough:
    if volumes.is_volume(path) != (grid is not None):
        raise ValueError("a NIfTI image needs NIfTI labels, and a photograph a picture")
    if grid:
        stored = volumes.read_on_grid(path, grid).values
        if kind == "labels" and stored.shape[-1] > 1:
            raise ValueError(f"it has {stored.shape[-1]} volumes; pass it as --probabilities")
    else:
        stored, white = pictures.read_picture(path)
        if stored.shape[:2] != image.shape[:2]:
            raise ValueError(f"it has shape {stored.shape[:2]}, but the image {image.shape[:2]}")
        if kind == "labels" and path.suffix.lower() in (".jpg", ".jpeg"):
            raise ValueError("JPEG blurs labels into many values. Save the mask as PNG")
        if kind == "probabilities":
            is_grey = (stored == stored[..., :1]).all()
            stored = (stored[..., :1] if is_grey else stored) / (white or 1)
    return from_labels(stored) if kind == "labels" else from_probabilities(stored)


def _spread_within_classes(image: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """For each channel: a robust deviation from a class's median, in the middle class."""
    spreads = []
    for label in np.unique(labels):
        own = image[labels == label]
        spreads.append(1.5 * np.nanmedian(np.abs(own - np.nanmedian(own, 0)), 0))
    least = 0.005 * (np.nanmax(image) - np.nanmin(image)) or 1
    return np.fmax(np.nanmedian(spreads, 0), least).astype(np.float32)


def refine(
    output: Path,
    image_path: Path,
    rough_path: Path,
    kind: str,
    spatial_sigma: float | None,
    color_sigma: float | None,
) -> Path:
    """`kind` is "labels" or "probabilities". Returns the file of the refined labels."""
    grid = read_or_stop(volumes.read_volume, image_path) if volumes.is_volume(image_path) else None
    image = grid.values if grid else read_or_stop(pictures.read_picture, image_path).values
    image = np.where(np.isfinite(image), image, np.nan).astype(np.float32)
    rough = read_or_stop(_read_rough, rough_path, image, grid, kind)
    before, is_known = rough.logits.argmax(-1), np.isfinite(image).all(-1)

    spacing = grid.spacing if grid else np.ones(2)
    voxel = float(np.prod(spacing) ** (1 / len(spacing)))
    # A photograph's objects, and the errors in its mask, grow with its size.
    reach = spatial_sigma or (5 * voxel if grid else 0.05 * np.hypot(*before.shape))
    colours = color_sigma or _spread_within_classes(image, before) / (1 if grid else 2)
    print(
        f"{rough.logits.shape[-1]} classes; sigmas of {reach:.3g} in space, and {colours} in value"
    )
    params = jaxops.CRFParams(6.0, 2.0, reach, colours, voxel)
    after = jaxops.dense_crf(
        rough.logits[None], image[None], params, spacing.astype(np.float32), is_known[None]
    )
    labels = np.asarray(after[0].argmax(-1))
    print(f"The CRF changed {np.mean(labels != before):.1%} of the labels")

    save_picture(output, image, {"Rough": before, "Refined": labels})
    if grid:
        dtype = np.promote_types(*(np.min_scalar_type(int(v)) for v in rough.values[[0, -1], 0]))
        return writers.write_volume(output, "labels", rough.values[labels, 0].astype(dtype), grid)
    return writers.write_picture(output, "labels", rough.values[labels])
