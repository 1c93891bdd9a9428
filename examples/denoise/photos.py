"""Reads photographs, and packs them as the four planes of a Bayer sensor."""

import sys
from collections.abc import Iterable
from pathlib import Path

import cv2
import numpy as np
import skimage.data
from skimage.util import img_as_float32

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


def files_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if not path.is_dir())


def read_planes(path: Path) -> np.ndarray:
    """Returns what an RGGB sensor would record: uint16 `(H / 2, W / 2, 4)`, rounding up."""
    data = np.fromfile(path, np.uint8)
    bgr = cv2.imdecode(data, cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH) if data.size else None
    if bgr is None:
        raise ValueError("not an image in a format that OpenCV reads")
    bgr = np.nan_to_num(img_as_float32(bgr)).clip(0, 1)
    bgr = np.pad(bgr, ((0, bgr.shape[0] % 2), (0, bgr.shape[1] % 2), (0, 0)), "edge")
    planes = [bgr[::2, ::2, 2], bgr[::2, 1::2, 1], bgr[1::2, ::2, 1], bgr[1::2, 1::2, 0]]
    return np.rint(np.stack(planes, -1) * _WHITE).astype(np.uint16)


def read_all(paths: Iterable[Path]) -> dict[Path, np.ndarray]:
    """Reads what it can, and names the rest."""
    photos = {}
    for path in paths:
        try:
            photos[path] = read_planes(path)
        except (OSError, ValueError, cv2.error) as error:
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
