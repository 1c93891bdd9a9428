"""The convex ops, on the shapes of an oriented detector for a 1024 x 1024 image."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from benchmarks.case import Arrays, Case, JaxContender, Problem, Size

Task = tuple[str, Arrays, dict[str, Any]]  # the name of an op, its arrays and its options
Build = Callable[[np.random.Generator, Size], Task]


def _count(usual: int, size: Size) -> int:
    count = (usual // 8 if size.small else usual) * size.growth
    return count * 3 // 4 | 1 if size.unaligned else count


def _placed(centres: np.ndarray, size: Size) -> np.ndarray:
    return 512 + (centres - 512) / 256 if size.contended else centres


def _grid(size: Size) -> tuple[np.ndarray, np.ndarray]:
    """The centres `(N, 2)` and strides `(N, 1)` of the cells of a feature pyramid."""
    strides = (32, 64, 128) if size.small else (8, 16, 32, 64, 128)
    cells = [
        ((x + 0.5) * stride, (y + 0.5) * stride, stride)
        for stride in strides
        for y, x in np.ndindex(1024 // stride, 1024 // stride)
    ]
    table = np.array(cells[: len(cells) * 3 // 4 | 1] if size.unaligned else cells)
    return _placed(table[:, :2], size), table[:, 2:] * (3 if size.unaligned else 1)


def _targets(rng: np.random.Generator, usual: int, size: Size) -> np.ndarray:
    count = _count(usual, size)
    width = np.exp(rng.uniform(np.log(16), np.log(128), count))
    height, angle = width / rng.uniform(1, 4, count), rng.uniform(-np.pi, np.pi, count)
    return np.stack([*_placed(rng.uniform(0, 1024, (2, count)), size), width, height, angle], -1)


def _corners(boxes: np.ndarray) -> jax.Array:
    return jaxops.rotated_boxes_to_polygons(jnp.asarray(boxes, jnp.float32))


def _point_sets(rng: np.random.Generator, size: Size) -> np.ndarray:
    centres, strides = _grid(size)
    return centres[:, None] + 1.5 * strides[:, None] * rng.normal(size=(len(centres), 9, 2))


def _assign(targets: int, rng: np.random.Generator, size: Size) -> Task:
    quads = _corners(_targets(rng, targets, size))
    return "convex_iou", {"points1": _point_sets(rng, size), "points2": quads}, {}


def _giou(rng: np.random.Generator, size: Size) -> Task:
    targets = _targets(rng, 4096, size)
    noise = 0.3 * rng.normal(size=(len(targets), 1, 2)) + 0.35 * rng.normal(
        size=(len(targets), 9, 2)
    )
    points = targets[:, None, :2] + targets[:, None, 2:3] * noise
    return "convex_giou", {"points1": points, "points2": _corners(targets)}, {}


def _rect(rng: np.random.Generator, size: Size) -> Task:
    return "min_area_polygons", {"points": _point_sets(rng, size)}, {}


def _box_iou(rng: np.random.Generator, size: Size, *, rotated: bool) -> Task:
    centres, strides = _grid(size)
    sides, angles = (
        strides * rng.uniform(2, 6, centres.shape),
        rng.uniform(-np.pi, np.pi, strides.shape),
    )
    boxes, targets = np.concatenate([centres, sides, angles], -1), _targets(rng, 512, size)
    if rotated:
        return "rotated_box_iou", {"boxes1": boxes, "boxes2": targets}, {}
    return "convex_iou", {"points1": _corners(boxes), "points2": _corners(targets)}, {}


def _nms(rng: np.random.Generator, size: Size, *, rotated: bool) -> Task:
    targets, count = _targets(rng, 512, size), _count(5344, size)
    drawn = rng.integers(len(targets), size=count)
    boxes, noise = targets[drawn], 0.1 * rng.normal(size=(count, 5))
    boxes += noise * np.concatenate([boxes[:, 3:4].repeat(4, 1), np.ones((count, 1))], 1)
    arrays = {
        "scores": rng.uniform(0.05, 1, count),
        "labels": rng.integers(15, size=len(targets))[drawn],
    }
    options = {"iou_threshold": 0.4, "max_output_size": 2000}
    if rotated:
        return "rotated_box_nms", {"boxes": boxes, **arrays}, options
    return "polygon_nms", {"polygons": _corners(boxes), **arrays}, options


def _area(corners: jax.Array) -> jax.Array:
    return jnp.linalg.norm(corners[..., 1:3, :] - corners[..., :2, :], axis=-1).prod(-1)


def _problem(build: Build, dtype: str, size: Size) -> Problem:
    op, given, options = build(np.random.default_rng(0), size)
    arrays = {k: jnp.asarray(v, None if k == "labels" else dtype) for k, v in given.items()}
    ours, reference = (
        JaxContender.of(getattr(module, op), arrays, options)
        for module in (jaxops, jaxops.reference)
    )
    # XLA's GPU autotuner takes very long over the reference's large fusions.
    reference = dataclasses.replace(reference, compiler_options={"xla_gpu_autotune_level": 0})
    elements = max(
        leaf.size for leaf in jax.tree.leaves((jax.eval_shape(ours.function, arrays), arrays))
    )
    # Many sets have two least rectangles, so only their area can be compared.
    return Problem(elements, ours, reference, {}, _area if op == "min_area_polygons" else None)


_WITH_GRADIENTS: dict[str, Build] = {
    "assign64": functools.partial(_assign, 64),
    "assign512": functools.partial(_assign, 512),
    "giou": _giou,
    "rect": _rect,
}
_FORWARD: dict[str, Build] = {
    "boxiou_rotated": functools.partial(_box_iou, rotated=True),
    "boxiou_quad": functools.partial(_box_iou, rotated=False),
    "nms_rotated": functools.partial(_nms, rotated=True),
    "nms_quad": functools.partial(_nms, rotated=False),
}

CASES = [
    Case(
        name,
        ("float32",),
        functools.partial(_problem, build),
        ("fwd",) if name in _FORWARD else ("fwd", "fwd+bwd"),
        can_contend=name not in ("giou", "rect"),
        can_grow=name in ("assign512", "giou"),
    )
    for name, build in (_WITH_GRADIENTS | _FORWARD).items()
]
