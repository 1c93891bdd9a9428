"""Real or generated scans for the point and sparse cases, and batches of their voxels."""

from pathlib import Path

import numpy as np

Scene = tuple[np.ndarray, list[int]]  # canonical coords, and a spatial shape that holds them


def scan(name: str, file: Path | None) -> np.ndarray:
    """Integer millimetres `(P, 3)` of "lidar" or "room". See docs/performance.md."""
    if file is None:
        return np.round(1000 * {"lidar": _street, "room": _room}[name]()).astype(np.int64)
    with np.load(file) as scans:
        return scans[f"{name}_mm"].astype(np.int64)


def _cast_rays(
    azimuths: np.ndarray, elevations: np.ndarray, walls: np.ndarray, boxes: np.ndarray
) -> np.ndarray:
    """What a scanner at 0 sees, from inside the box `walls`, of it and of some solid `boxes`.

    A box is its least and its greatest corner. Ranges get 5 mm of noise.
    """
    azimuth, elevation = (a.ravel() for a in np.meshgrid(azimuths, elevations))
    flat = np.cos(elevation)
    rays = np.stack([flat * np.cos(azimuth), flat * np.sin(azimuth), np.sin(elevation)], -1)
    ranges = (walls / rays[:, None]).max(1).min(1)
    for box in boxes:
        crossings = box / rays[:, None]
        entry, leaving = crossings.min(1).max(1), crossings.max(1).min(1)
        ranges = np.where((entry > 0) & (entry < leaving), np.minimum(ranges, entry), ranges)
    return rays * np.random.default_rng(0).normal(ranges, 0.005)[:, None]


def _boxes(count: int, floor: np.ndarray, size: list[float]) -> np.ndarray:
    """Boxes of about this size, whose least corners lie between the two points of `floor`."""
    rng = np.random.default_rng(1)
    low = rng.uniform(floor[0], floor[1], (count, 3))
    return np.stack([low, low + rng.uniform(0.5, 1.5, (count, 3)) * size], 1)


def _street() -> np.ndarray:
    """A sweep of a 32-beam lidar."""
    cars = _boxes(40, np.array([[-40, -15, -1.8], [40, 15, -1.8]]), [4, 1.8, 1.5])
    angles = np.linspace(0.001, 6.28, 1085), np.radians(np.linspace(-30.5, 10.5, 32))
    return _cast_rays(*angles, np.array([[-70, -18, -1.8], [70, 18, 30]]), cars)


def _room() -> np.ndarray:
    """A frame of a depth camera."""
    furniture = _boxes(12, np.array([[2, -2, -1.2], [4, 2, -1.2]]), [0.7, 0.7, 0.7])
    angles = np.linspace(-0.5, 0.5, 320), np.linspace(-0.6, 0.15, 240)
    return _cast_rays(*angles, np.array([[-1, -2.5, -1.2], [4.5, 2.5, 1.6]]), furniture)


def _batched(items: list[np.ndarray]) -> Scene:
    padded = [np.pad(cells, ((0, 0), (1, 0)), constant_values=i) for i, cells in enumerate(items)]
    coords = np.concatenate(padded).astype(np.int32)
    return coords, ((coords[:, 1:].max(0) // 32 + 1) * 32).tolist()


def mirror(points: np.ndarray, number: int) -> np.ndarray:
    """One of a scan's eight reflections about the vertical."""
    copy = points * [-1 if number & 1 else 1, -1 if number & 2 else 1, 1]
    return copy[:, [1, 0, 2]] if number & 4 else copy


def mirrored(points: np.ndarray, millimetres: int, copies: int = 8) -> Scene:
    """Mirrored copies of a scan, as voxels."""
    items = [mirror(points, number) for number in range(copies)]
    return _batched([np.unique((item - item.min(0)) // millimetres, axis=0) for item in items])


def shell(side: int) -> Scene:
    """The surface of a ball in a grid of this side, as a 3-D generative model holds a shape."""
    squares = np.square(np.arange(side) + 0.5 - side / 2)
    radii = np.sqrt(squares[:, None, None] + squares[:, None] + squares)
    return _batched([np.argwhere((side / 2 - 1.25 <= radii) & (radii <= side / 2))])
