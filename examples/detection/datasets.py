"""Images with boxes, in COCO's format: generated scenes of shapes, or a user's own."""

import contextlib
import io
import json
import math
import unicodedata
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
from pycocotools.coco import COCO

from examples.readers.pictures import read_photograph

Entry = dict[str, Any]  # an image, an annotation or a category, as in COCO's JSON
_SHAPES = ("disc", "square", "triangle")


class Dataset(NamedTuple):
    coco: COCO
    images: np.ndarray  # uint8 (N, size, size, 3), in the order of `coco.imgs`
    boxes: np.ndarray  # (N, most objects, 4) as (cx, cy, w, h), in shares of the image
    labels: np.ndarray  # (N, most objects): places in `coco.cats`, and -1 for padding


def indexed(images: list[Entry], annotations: list[Entry], categories: list[Entry]) -> COCO:
    """The annotations are numbered anew, since pycocotools never matches one whose id is 0."""
    coco = COCO()
    annotations = [
        {"iscrowd": 0, "area": entry["bbox"][2] * entry["bbox"][3]} | entry | {"id": number}
        for number, entry in enumerate(annotations, 1)
    ]
    coco.dataset = {"images": images, "annotations": annotations, "categories": categories}
    with contextlib.redirect_stdout(io.StringIO()):
        coco.createIndex()
    return coco


def _with_targets(coco: COCO, images: list[np.ndarray]) -> Dataset:
    """Crowds and empty boxes count in the evaluation, but are not trained on."""
    objects = [
        [
            entry
            for entry in coco.imgToAnns[key]
            if not entry["iscrowd"] and min(entry["bbox"][2:]) > 0
        ]
        for key in coco.imgs
    ]
    if not any(objects):
        raise ValueError("it has no annotation with a box")
    labels = np.full((len(images), max(map(len, objects))), -1, np.int32)
    boxes, places = np.zeros((*labels.shape, 4), np.float32), list(coco.cats)
    for row, image in enumerate(coco.imgs.values()):
        for column, entry in enumerate(objects[row]):
            x, y, width, height = np.divide(entry["bbox"], [image["width"], image["height"]] * 2)
            boxes[row, column] = x + width / 2, y + height / 2, width, height
            labels[row, column] = places.index(entry["category_id"])
    return Dataset(coco, np.stack(images), boxes, labels)


def generated(count: int, size: int) -> Dataset:
    """One to five shapes, of any colour, on a blotchy ground."""
    rng, pictures, annotations = np.random.default_rng(0), [], []
    for number in range(count):
        ground = rng.integers(0, 90, (5, 5, 3), np.uint8)
        picture = cv2.resize(ground, (size, size))
        for cell in rng.choice(9, rng.integers(1, 6), replace=False):
            radius, kind = int(size * rng.uniform(0.07, 0.17)), int(rng.integers(len(_SHAPES)))
            centre = size * (np.array(divmod(cell, 3)) + rng.uniform(0.25, 0.75, 2)) / 3
            x, y = map(int, centre.clip(radius, size - 1 - radius))
            colour = rng.integers(110, 256, 3).tolist()
            if _SHAPES[kind] == "disc":
                cv2.circle(picture, (x, y), radius, colour, cv2.FILLED)
            else:
                top = [[-1, -1], [1, -1]] if _SHAPES[kind] == "square" else [[0, -1]]
                cv2.fillPoly(picture, [radius * np.array([*top, [1, 1], [-1, 1]]) + [x, y]], colour)
            box = [x - radius, y - radius, 2 * radius + 1, 2 * radius + 1]
            annotations.append({"image_id": number, "category_id": kind, "bbox": box})
        pictures.append(picture)
    images = [{"id": number, "width": size, "height": size} for number in range(count)]
    categories = [{"id": number, "name": name} for number, name in enumerate(_SHAPES)]
    return _with_targets(indexed(images, annotations, categories), pictures)


def _check_entries(content: object) -> None:
    needed = {
        "images": ("id", "file_name", "width", "height"),
        "categories": ("id", "name"),
        "annotations": ("image_id", "category_id", "bbox"),
    }
    if not isinstance(content, dict) or not all(isinstance(content.get(k), list) for k in needed):
        raise ValueError(f"it is not COCO's format, which has the lists {', '.join(needed)}")
    for name, keys in needed.items():
        for entry in content[name]:
            if not isinstance(entry, dict) or not entry.keys() >= set(keys):
                raise ValueError(f"each of the {name} needs {', '.join(keys)}, but one is {entry}")
    ids = {name: {entry["id"] for entry in content[name]} for name in ("images", "categories")}
    for name, distinct in ids.items():
        if len(distinct) < len(content[name]):
            raise ValueError(f"two of the {name} have the same id")
    for entry in content["annotations"]:
        box = entry["bbox"]
        is_box = isinstance(box, list) and [isinstance(n, int | float) for n in box] == [True] * 4
        if not is_box or not all(map(math.isfinite, box)):
            raise ValueError(f"a bbox must be the numbers [x, y, width, height], but one is {box}")
        for key, name in (("image_id", "images"), ("category_id", "categories")):
            if entry[key] not in ids[name]:
                raise ValueError(
                    f"an annotation has the {key} {entry[key]!r}, but none of the {name}"
                )


def _read_picture(folder: Path, image: Entry, size: int) -> np.ndarray:
    """As it is shown, with any turn that its EXIF data asks for."""
    # Names that were written on Windows have backslashes, and on macOS their accents come apart.
    name = image["file_name"].replace("\\", "/")
    spellings = [folder / name, *(folder / unicodedata.normalize(f, name) for f in ("NFC", "NFD"))]
    path = next(filter(Path.exists, spellings), spellings[0])
    try:
        picture = np.rint(255 * read_photograph(path)).astype(np.uint8)
    except ValueError as error:
        raise ValueError(f"of {path}, {error}") from None
    if picture.shape[:2] != (image["height"], image["width"]):
        raise ValueError(
            f"{path} shows as {picture.shape[1]} x {picture.shape[0]}, but was annotated at "
            f"{image['width']!r} x {image['height']!r}. Was it resized, or turned by EXIF data?"
        )
    return cv2.resize(picture, (size, size), interpolation=cv2.INTER_AREA)


def read(annotations: Path, folder: Path, size: int) -> Dataset:
    content = json.loads(annotations.read_bytes())
    _check_entries(content)
    coco = indexed(content["images"], content["annotations"], content["categories"])
    return _with_targets(coco, [_read_picture(folder, image, size) for image in coco.imgs.values()])
