"""Generated lidar sweeps of cars among poles and bushes, with the ground at z = 0."""

from typing import Any, NamedTuple

import numpy as np

REACH = 12.8  # in metres, from the sensor to each side of a scene
CAR = np.array([4.2, 1.8, 1.55])
MOST_CARS, POINTS = 8, 4096


class Scene(NamedTuple):
    points: Any  # (P, 3)
    boxes: Any  # (MOST_CARS, 7), as (x, y, z, length, width, height, yaw)
    is_real: Any  # (MOST_CARS,): the other boxes are padding


def _visible_surface(box: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Points on the roof of a box, and on those of its sides that face the sensor."""
    cos, sin = np.cos(box[6]), np.sin(box[6])
    turn = np.array([[cos, sin, 0], [-sin, cos, 0], [0, 0, 1]])
    facing = np.append(np.sign(turn[:2] @ -box[:3]), 1)
    local, axis = rng.uniform(-0.5, 0.5, (count, 3)), rng.choice(3, count, p=[0.25, 0.55, 0.2])
    local[np.arange(count), axis] = facing[axis] / 2
    return (local * box[3:6]) @ turn + box[:3]


def generate(rng: np.random.Generator) -> Scene:
    """Objects stand in the cells of a coarse grid, so that none overlap."""
    cells = rng.permutation(np.indices((4, 4)).reshape(2, -1).T)
    places = (cells + rng.uniform(0.38, 0.62, cells.shape)) * REACH / 2 - REACH
    cars = rng.integers(1, MOST_CARS + 1)
    sizes = np.where(
        np.arange(len(cells))[:, None] < cars,
        CAR * rng.uniform(0.85, 1.15, (len(cells), 3)),
        rng.uniform([0.1, 0.1, 0.5], [1.8, 1.2, 3.5], (len(cells), 3)),
    )
    boxes = np.column_stack([places, sizes[:, 2] / 2, sizes, rng.uniform(0, np.pi, len(cells))])
    objects = np.concatenate(
        [_visible_surface(box, int(rng.integers(40, 220)), rng) for box in boxes[:12]]
    )
    ground = rng.uniform(-REACH, REACH, (POINTS - len(objects), 3)) * [1, 1, 0]
    points = rng.permutation(np.concatenate([objects, ground])) + rng.normal(0, 0.02, (POINTS, 3))
    is_real = np.arange(MOST_CARS) < cars
    return Scene(points.astype(np.float32), boxes[:MOST_CARS].astype(np.float32), is_real)


def batch(count: int, rng: np.random.Generator) -> Scene:
    return Scene._make(map(np.stack, zip(*(generate(rng) for _ in range(count)), strict=True)))
