"""Batches of voxels, made from the two scans that the sparse cases use."""

from pathlib import Path

import numpy as np


def read_scan(file: Path, name: str) -> np.ndarray:
    """Integer millimetres `(P, 3)` of "lidar" or "room". See docs/performance.md."""
    with np.load(file) as scans:
        return scans[f"{name}_mm"].astype(np.int64)


def scene(points: np.ndarray, millimetres: int, copies: int = 8) -> tuple[np.ndarray, list[int]]:
    """The canonical coords of mirrored copies of a scan, and a spatial shape that holds them."""
    items = []
    for item in range(copies):
        copy = points * [-1 if item & 1 else 1, -1 if item & 2 else 1, 1]
        copy = copy[:, [1, 0, 2]] if item & 4 else copy
        cells = np.unique((copy - copy.min(0)) // millimetres, axis=0)
        items.append(np.pad(cells, ((0, 0), (1, 0)), constant_values=item))
    coords = np.concatenate(items).astype(np.int32)
    return coords, ((coords[:, 1:].max(0) // 32 + 1) * 32).tolist()
