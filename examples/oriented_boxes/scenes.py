"""Pictures with oriented objects: scikit-image's coins, or the user's, with DOTA's label files."""

import sys
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from scipy import ndimage
from skimage import data, feature, measure
from skimage.morphology import disk

from examples.command_line import read_or_stop
from examples.readers.annotations import read_dota
from examples.readers.pictures import files_in, read_photograph

OBJECT_LENGTH = 24  # in pixels: what the head sees best, and pictures are scaled to
BACKGROUND = 0.2
_PATCH_SIDE, _PATCH_OBJECTS = 192, 64


class Scene(NamedTuple):
    name: str
    picture: np.ndarray  # (H, W, 3), in [0, 1]
    outlines: np.ndarray  # (M, points, 2), as (x, y)
    scale: float = 1  # of the picture, relative to its file


class Patch(NamedTuple):
    """A part of a scene, whose arrays have a fixed size."""

    picture: np.ndarray
    outlines: np.ndarray
    is_real: np.ndarray  # (M,): the other outlines are padding


def coins() -> Scene:
    """The photograph at half size, and 32 points on each outline that an edge detector finds."""
    photo = data.coins() / 255
    edges = ndimage.binary_closing(feature.canny(photo), disk(2))
    discs = ndimage.binary_opening(ndimage.binary_fill_holes(edges), disk(10))
    outlines = [
        c[np.linspace(0, len(c) - 1, 32, dtype=int), ::-1] for c in measure.find_contours(discs)
    ]
    picture = ndimage.gaussian_filter(photo, 1)[::2, ::2, None].repeat(3, 2)
    return Scene("coins", picture.astype(np.float32), np.stack(outlines) / 2, 0.5)


def _read_scene(picture_path: Path, corners: np.ndarray, scale: float) -> Scene:
    picture = read_photograph(picture_path)
    size, centres = np.array(picture.shape[1::-1]), corners.mean(1)
    if len(corners) and np.mean((np.abs(centres - size / 2) > size / 2).any(1)) > 0.25:
        raise ValueError(f"many of its objects lie outside its {size[0]} x {size[1]} pixels")
    # Padded first, so that a small picture keeps at least a pixel.
    picture = np.pad(
        picture, [(0, max(int(2 / scale) - side, 0)) for side in picture.shape[:2]] + [(0, 0)]
    )
    method = cv2.INTER_AREA if scale < 1 else cv2.INTER_LINEAR
    picture = cv2.resize(picture, None, fx=scale, fy=scale, interpolation=method)
    return Scene(
        picture_path.stem, picture.astype(np.float16), (corners + 0.5) * scale - 0.5, scale
    )


def read(images: Path, labels: Path, category: str | None) -> list[Scene]:
    """Each label file goes with the picture of the same name."""
    pictures = dict[str, list[Path]]()
    for path in files_in(images):
        if path.suffix.lower() not in (".txt", ".xml", ".json"):
            pictures.setdefault(path.stem, []).append(path)
    corners, categories = dict[Path, np.ndarray](), set[str]()
    for path in (path for path in files_in(labels) if path.suffix.lower() == ".txt"):
        if len(own := pictures.get(path.stem, [])) > 1 or (own and own[0] in corners):
            raise ValueError(f"several pictures or label files have the name {path.stem}")
        if not own:
            print(f"Skipping {path}: no picture has its name", file=sys.stderr)
            continue
        objects = read_or_stop(read_dota, path)
        corners[own[0]] = objects.corners[[category in (None, name) for name in objects.categories]]
        categories.update(objects.categories)
    if unlabelled := sorted(pictures.keys() - {path.stem for path in corners}):
        print(
            f"Skipping {len(unlabelled)} files without labels, such as {unlabelled[0]}",
            file=sys.stderr,
        )
    if not any(map(len, corners.values())):
        raise ValueError(
            f"it has no such objects; the categories in {labels} are {sorted(categories)}"
        )
    every = np.concatenate([*corners.values()])
    length = np.median(np.linalg.norm(every - np.roll(every, 1, 1), axis=-1).max(1))
    if length < 2:
        raise ValueError(f"its objects are {length:.2g} pixels long: DOTA's corners are in pixels")
    scale = float(min(OBJECT_LENGTH / length, 2))
    return [read_or_stop(_read_scene, path, own, scale) for path, own in corners.items()]


def whole(scene: Scene) -> Patch:
    return Patch(
        scene.picture, scene.outlines.astype(np.float32), np.ones(len(scene.outlines), bool)
    )


def random_patch(scenes: list[Scene], rng: np.random.Generator) -> Patch:
    """Mostly around an object, since a large picture may be nearly all background."""
    scene = scenes[rng.integers(len(scenes))]
    centres, middle = scene.outlines.mean(1), rng.uniform(0, scene.picture.shape[1::-1])
    middle = rng.choice(centres) if len(centres) and rng.random() < 0.8 else middle
    corner = np.rint(middle).astype(int) - _PATCH_SIDE // 2
    columns, rows = corner[:, None] + np.arange(_PATCH_SIDE)
    height, width = scene.picture.shape[:2]
    inside = ((rows >= 0) & (rows < height))[:, None] & (columns >= 0) & (columns < width)
    picture = scene.picture[rows.clip(0, height - 1)[:, None], columns.clip(0, width - 1)]
    nearest = np.argsort(np.abs(centres - middle).max(1))[:_PATCH_OBJECTS]
    outlines = np.zeros((_PATCH_OBJECTS, *scene.outlines.shape[1:]), np.float32)
    outlines[: len(nearest)] = scene.outlines[nearest] - corner
    is_real = (np.abs(outlines.mean(1) - _PATCH_SIDE / 2) < _PATCH_SIDE / 2).all(1)
    picture = np.where(inside[..., None], picture, BACKGROUND).astype(np.float32)
    return Patch(picture, outlines, is_real & (np.arange(_PATCH_OBJECTS) < len(nearest)))
