"""Point clouds with z up, and labels that a rule derives from their shape."""

from typing import Any, NamedTuple

import numpy as np

import jaxops
from examples.joint_depth import stereo

CLASSES, IGNORED = ("level", "upright", "rough"), 255
NEIGHBOURS = 24


class Cloud(NamedTuple):
    points: Any  # (P, 3)
    labels: Any
    mask: Any  # the points that exist: all clouds are padded to one length


def from_stereo_pair() -> np.ndarray:
    """The pixels of the left picture that have a depth, in metres."""
    pair = stereo.load()
    rows, columns = np.nonzero(np.isfinite(pair.depth[0]))
    rays = np.linalg.inv(pair.intrinsics[0]) @ [columns, rows, np.ones_like(rows)]
    right, down, ahead = rays * pair.depth[0, rows, columns]
    return np.stack([ahead, -right, -down], 1)


def distinct(points: np.ndarray) -> np.ndarray:
    """Sensors put all the beams that had no echo at one place."""
    points = np.unique(points, axis=0)
    if len(points) < NEIGHBOURS:
        raise ValueError(f"it has {len(points)} distinct finite points, and needs {NEIGHBOURS}")
    return points


def labelled(points: np.ndarray) -> tuple[Cloud, float]:
    """Labels each point by the plane through its neighbours. Also returns the points' spacing."""
    points = (points - np.median(points, 0)).astype(np.float32)
    nearest, squared_distances = map(np.asarray, jaxops.knn(points, points, k=NEIGHBOURS))
    around = points[nearest] - points[nearest].mean(1, keepdims=True)
    spreads, axes = np.linalg.eigh(around.mT @ around)
    is_rough, upness = spreads[:, 0] > 0.05 * spreads.sum(1), np.abs(axes[:, 2, 0])
    labels = np.select([is_rough, upness > 0.8, upness < 0.5], [2, 0, 1], IGNORED)
    spacing = float(np.sqrt(np.median(squared_distances[:, 4])))
    return Cloud(points, np.uint8(labels), np.ones(len(points), bool)), spacing


def random_part(cloud: Cloud, rng: np.random.Generator) -> Cloud:
    """Turns the cloud about the vertical, and cuts off up to half of it."""
    angle = rng.uniform(0, 2 * np.pi)
    cos, sin = np.cos(angle), np.sin(angle)
    points = cloud.points @ np.array([[cos, sin, 0], [-sin, cos, 0], [0, 0, 1]], np.float32)
    mask = points[:, 0] <= np.quantile(points[:, 0], rng.uniform(0.5, 1))
    return cloud._replace(points=points, mask=mask)
