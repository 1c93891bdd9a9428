"""Text files that go with pictures: DOTA's labels, and the calibration of a stereo pair."""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

_SEPARATORS = re.compile(r"[\s,;]+")


def _lines(path: Path) -> list[tuple[int, str]]:
    """With their numbers, and without empty lines and comments."""
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError("it is not UTF-8 text; save it in that encoding") from None
    lines = enumerate((line.partition("#")[0].strip(" \t,;") for line in text.splitlines()), 1)
    return [(number, line.strip()) for number, line in lines if line.strip()]


def _numbers(words: list[str]) -> np.ndarray | None:
    try:
        numbers = np.array([float(word) for word in words])
    except ValueError:
        return None
    return numbers if np.isfinite(numbers).all() else None


class Objects(NamedTuple):
    corners: np.ndarray  # (M, 4, 2), as (x, y) in pixels
    categories: list[str]


def read_dota(path: Path) -> Objects:
    """Lines of `x1 y1 ... x4 y4 category [difficult]`, perhaps after `imagesource:` and `gsd:`."""
    corners, categories = [], []
    for number, line in _lines(path):
        if line.lower().startswith(("imagesource", "gsd")):
            continue
        words = _SEPARATORS.split(line)
        numbers, rest = _numbers(words[:8]), words[8:]
        name = rest[:-1] if len(rest) > 1 and rest[-1].isdigit() else rest
        # A decimal comma would leave more numbers, and YOLO's format starts with its class.
        if (
            numbers is None
            or not name
            or _numbers(name[:1]) is not None
            or any(map(str.isdigit, name))
        ):
            raise ValueError(
                f"line {number} is {line!r}, and not eight numbers with decimal points, a "
                "category's name, and perhaps its difficulty"
            )
        corners.append(numbers.reshape(4, 2))
        categories.append(" ".join(name).strip("\"'"))
    return Objects(np.reshape(corners, (-1, 4, 2)), categories)


class Calibration(NamedTuple):
    """Of a rectified pair."""

    left: np.ndarray  # the cameras' matrices, (3, 3)
    right: np.ndarray
    baseline: float  # in metres
    size: tuple[float, float] | None  # the pictures' (height, width), if the file says


def read_calibration(path: Path) -> Calibration:
    """Middlebury's calib.txt, or KITTI's file for its colour cameras, 2 and 3."""
    entries = dict[str, tuple[int, list[str]]]()
    for number, line in _lines(path):
        name, *words = _SEPARATORS.split(re.sub(r"[=:\[\]]", " ", line).strip())
        if entries.setdefault(name.lower(), (number, words))[1] != words:
            raise ValueError(f"line {number} gives {name} a second value")

    def entry(name: str, *shape: int) -> np.ndarray:
        if name not in entries:
            raise ValueError(f"it has no entry {name}")
        numbers = _numbers(entries[name][1])
        if numbers is None or numbers.size != np.prod(shape):
            raise ValueError(
                f"line {entries[name][0]} must give {name} as {int(np.prod(shape))} numbers with "
                f"decimal points, but has {' '.join(entries[name][1])!r}"
            )
        return numbers.reshape(shape)

    if "cam0" in entries:
        has_size = entries.keys() >= {"height", "width"}
        size = (float(entry("height")), float(entry("width"))) if has_size else None
        baseline = float(entry("baseline")) / 1000
        found = Calibration(entry("cam0", 3, 3), entry("cam1", 3, 3), baseline, size)
    elif names := next(
        (n for n in (("p2", "p3"), ("p_rect_02", "p_rect_03")) if n[0] in entries), None
    ):
        left, right = (entry(name, 3, 4) for name in names)
        width, height = entry("s_rect_02", 2) if "s_rect_02" in entries else (0, 0)
        baseline = (left[0, 3] - right[0, 3]) / (left[0, 0] or np.inf)
        found = Calibration(left[:, :3], right[:, :3], baseline, (height, width) if width else None)
    else:
        raise ValueError("it has neither Middlebury's cam0 and cam1, nor KITTI's P2 and P3")
    for camera in (found.left, found.right):
        if min(camera[0, 0], camera[1, 1]) <= 0 or camera[2].tolist() != [0, 0, 1]:
            raise ValueError(f"{camera.tolist()} is no camera matrix")
    if found.baseline <= 0:
        raise ValueError(f"its baseline is {found.baseline:g} m, and must be positive")
    return found
