"""Reads photographs, and packs them as the four planes of a Bayer sensor."""

import sys
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import skimage.data

from examples.readers.pictures import read_photograph

_BUNDLED = (
    "astronaut.png",
    "coffee.png",
    "hubble_deep_field.jpg",
    "ihc.png",
    "motorcycle_left.png",
    "rocket.jpg",
    "camera.png",
    "chelsea.png",
)
_WHITE = 65535  # planes are kept as uint16, to fit large folders in memory


def bundled_files() -> list[Path]:
    return [Path(skimage.data.data_dir) / name for name in _BUNDLED]


def read_planes(path: Path, white: float | None = None) -> np.ndarray:
    """Returns what an RGGB sensor would record: uint16 `(H / 2, W / 2, 4)`, rounding up."""
    rgb = read_photograph(path, white)
    rgb = np.pad(rgb, ((0, rgb.shape[0] % 2), (0, rgb.shape[1] % 2), (0, 0)), "edge")
    planes = [rgb[::2, ::2, 0], rgb[::2, 1::2, 1], rgb[1::2, ::2, 1], rgb[1::2, 1::2, 2]]
    return np.rint(np.stack(planes, -1) * _WHITE).astype(np.uint16)


def read_all(paths: Iterable[Path], white: float | None) -> dict[Path, np.ndarray]:
    """Reads what it can, and names the rest."""
    photos = {}
    for path in paths:
        try:
            photos[path] = read_planes(path, white)
        except (OSError, ValueError) as error:
            print(f"Skipping {path}: {error}", file=sys.stderr)
    return photos


def to_float(planes: np.ndarray) -> np.ndarray:
    return planes.astype(np.float32) / _WHITE


def to_rgb(planes: np.ndarray) -> np.ndarray:
    red, green, other_green, blue = np.moveaxis(planes, -1, 0)
    return np.stack([red, (green + other_green) / 2, blue], -1).clip(0, 1)


def random_crop(photos: list[np.ndarray], side: int, rng: np.random.Generator) -> np.ndarray:
    """`(side, side, 4)` in [0, 1]. A small photograph is mirrored to fill its crop."""

    def span(size: int) -> np.ndarray:
        start = rng.integers(size - side + 1 if size >= side else 2 * size)
        index = (start + np.arange(side)) % (2 * size)
        return np.minimum(index, 2 * size - 1 - index)

    photo = photos[rng.integers(len(photos))]
    return to_float(photo.take(span(photo.shape[0]), 0).take(span(photo.shape[1]), 1))
