"""RoIAlign, NMS, 3-D boxes and matching, on the shapes of two-stage, lidar and DETR detectors."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from benchmarks.case import Arrays, Case, JaxContender, Problem, Size

_IMAGE = np.array([1344, 800])  # width and height
_CAR = np.array([4.7, 2.1, 1.7])
_TARGETS = (1, 1, 2, 2, 3, 3, 4, 5, 6, 7, 9, 12, 15, 20, 30, 60)  # of a batch of COCO's images


class _Task(NamedTuple):
    """A call. Only its first array gets a gradient."""

    op: str
    arrays: Arrays
    options: dict[str, Any]


_Build = Callable[[np.random.Generator, Size], _Task]


def _count(usual: int, size: Size) -> int:
    count = (usual // 8 if size.small else usual) * size.growth
    return count * 3 // 4 | 1 if size.unaligned else count


def _proposals(rng: np.random.Generator, *shape: int) -> tuple[np.ndarray, np.ndarray]:
    """Centres and sides."""
    side = np.exp(rng.uniform(np.log(16), np.log(512), (*shape, 1)))
    aspect = np.exp2(rng.uniform(-1, 1, (*shape, 1)))
    return rng.uniform(0, _IMAGE, (*shape, 2)), side * aspect ** np.array([0.5, -0.5])


def _clipped(centres: np.ndarray, sides: np.ndarray) -> np.ndarray:
    return np.concatenate([(centres + sign * sides / 2).clip(0, _IMAGE) for sign in (-1, 1)], -1)


def _rois(
    rng: np.random.Generator, size: Size, *, count: int, rotated: bool = False, **options: object
) -> _Task:
    batch, channels = (1, 64) if size.small else (4, 256)
    centres, sides = _proposals(rng, batch, count - size.unaligned)
    if size.contended:
        centres = np.broadcast_to(_IMAGE / 2, centres.shape)
    if rotated:
        boxes = np.concatenate(
            [centres, sides, rng.uniform(-np.pi, np.pi, sides.shape)[..., :1]], -1
        )
    else:
        boxes = _clipped(centres, sides)
        sides = boxes[..., 2:] - boxes[..., :2]
    strides = (4, 8, 16, 32)
    shapes = [(batch, *_IMAGE[::-1] // stride, channels - 8 * size.unaligned) for stride in strides]
    arrays = {
        "features": [rng.standard_normal(shape, np.float32) for shape in shapes],
        "boxes": boxes,
        "levels": np.floor(2 + np.log2(np.sqrt(sides.prod(-1)) / 224)).clip(0, 3).astype(np.int32),
    }
    scales = tuple(1 / stride for stride in strides)
    return _Task("roi_align", arrays, {"spatial_scale": scales, "rotated": rotated, **options})


def _rpn(rng: np.random.Generator, size: Size) -> _Task:
    (centres, sides), shape = _proposals(rng, 4, 256), (4, _count(8192, size))
    drawn = np.arange(4)[:, None], rng.integers(256, size=shape)
    noise = 0.1 * rng.normal(size=(2, *shape, 2))
    arrays = {
        "boxes": _clipped(
            centres[drawn] + sides[drawn] * noise[0], sides[drawn] * np.exp(noise[1])
        ),
        "scores": rng.random(shape),
        "labels": rng.integers(5, size=(4, 256), dtype=np.int32)[drawn],
    }
    return _Task("box_nms", arrays, {"iou_threshold": 0.7, "max_output_size": 1000})


def _scattered(rng: np.random.Generator, size: Size, *, rotated: bool) -> _Task:
    """A scene whose area grows with its boxes, nearly all of which are kept."""
    count = 10_000 * size.growth - size.unaligned
    centres, sides = rng.uniform(0, 100 * count**0.5, (count, 2)), rng.uniform(16, 64, (count, 2))
    upright = centres - sides / 2, centres + sides / 2
    parts = (centres, sides, rng.uniform(-np.pi, np.pi, (count, 1))) if rotated else upright
    arrays = {"boxes": np.concatenate(parts, -1), "scores": rng.random(count)}
    options = {"iou_threshold": 0.7, "max_output_size": count}
    return _Task("rotated_box_nms" if rotated else "box_nms", arrays, options)


def _cars(rng: np.random.Generator, *shape: int) -> np.ndarray:
    places = rng.uniform(-75, 75, (*shape, 2)), rng.normal(0, 0.3, (*shape, 1))
    sides, yaws = _CAR * rng.uniform(0.8, 1.2, (*shape, 3)), rng.uniform(-np.pi, np.pi, (*shape, 1))
    return np.concatenate([*places, sides, yaws], -1)


def _jittered(rng: np.random.Generator, cars: np.ndarray) -> np.ndarray:
    return cars + rng.normal(0, 0.2, cars.shape)


def _anchors(rng: np.random.Generator, size: Size) -> _Task:
    line = 0.8 * (np.arange(188) - 93.5)
    anchors = np.array(
        [(x, y, 0, *_CAR, yaw) for y in line for x in line for yaw in (0, np.pi / 2)]
    )
    arrays = {"boxes1": anchors[: _count(len(anchors), size)], "boxes2": _cars(rng, 128)}
    return _Task("box3d_iou", arrays, {})


def _loss3d(rng: np.random.Generator, size: Size) -> _Task:
    cars = _cars(rng, _count(4096, size))
    return _Task("box3d_iou", {"boxes1": _jittered(rng, cars), "boxes2": cars}, {"aligned": True})


def _nms3d(rng: np.random.Generator, size: Size) -> _Task:
    count = _count(4096, size)
    boxes = _jittered(rng, _cars(rng, 128)[rng.integers(128, size=count)])
    options = {"iou_threshold": 0.7, "max_output_size": 500}
    return _Task("box3d_nms", {"boxes": boxes, "scores": rng.random(count)}, options)


def _points(rng: np.random.Generator, size: Size) -> _Task:
    points = rng.uniform(-1, 1, (4, _count(180_000, size), 3)) * [75, 75, 2]
    return _Task("points_in_boxes3d", {"points": points, "boxes": _cars(rng, 4, 128)}, {})


def _detr(rng: np.random.Generator, size: Size) -> _Task:
    shape = (1 if size.small else 7, 16, 900 - size.unaligned, 100)
    queries, targets = rng.random((*shape[:3], 1, 4)), rng.random((16, 1, 100, 4))
    cost = 5 * np.abs(queries - targets).sum(-1) + rng.uniform(0, 2, shape)
    is_target = np.arange(100) < np.array(_TARGETS)[:, None]
    return _Task("linear_sum_assignment", {"cost": cost, "column_mask": is_target}, {})


def _square(rng: np.random.Generator, size: Size) -> _Task:
    first, second = rng.normal(size=(2, 2 if size.small else 16, 256 - size.unaligned, 10))
    cost = np.square(first[:, :, None] - second[:, None]).sum(-1)
    return _Task("linear_sum_assignment", {"cost": cost}, {})


def _problem(build: _Build, dtype: str, size: Size) -> Problem:
    op, given, options = build(np.random.default_rng(0), size)
    first, *others = given
    arrays = jax.tree.map(jnp.asarray, given)
    arrays[first] = jax.tree.map(lambda array: array.astype(dtype), arrays[first])
    ours, reference = (
        dataclasses.replace(
            JaxContender.of(getattr(module, op), arrays, options), constants=tuple(others)
        )
        for module in (jaxops, jaxops.reference)
    )
    # XLA's GPU autotuner takes very long over the reference's large fusions.
    reference = dataclasses.replace(reference, compiler_options={"xla_gpu_autotune_level": 0})
    results = jax.eval_shape(ours.function, arrays)
    elements = max(leaf.size for leaf in jax.tree.leaves((results, arrays)))
    return Problem(elements, ours, reference, {}, has_kinks=op == "box3d_iou")


_CROPS: dict[str, _Build] = {
    "roi_box": functools.partial(_rois, count=512, output_size=7, sampling_ratio=2),
    "roi_mask": functools.partial(_rois, count=128, output_size=14),
    "roi_rotated": functools.partial(
        _rois, count=512, output_size=7, sampling_ratio=2, rotated=True
    ),
}
_OVERLAPS: dict[str, _Build] = {"iou3d": _anchors, "iou3d_loss": _loss3d}
_DISCRETE: dict[str, _Build] = {
    "nms_rpn": _rpn,
    "nms_scattered": functools.partial(_scattered, rotated=False),
    "nms_scattered_rotated": functools.partial(_scattered, rotated=True),
    "nms3d": _nms3d,
    "points3d": _points,
    "match_detr": _detr,
    "match_square": _square,
}
CASES = [
    Case(
        name,
        ("float32", "bfloat16") if name in _CROPS else ("float32",),
        functools.partial(_problem, build),
        ("fwd",) if name in _DISCRETE else ("fwd", "fwd+bwd"),
        can_contend=name == "roi_box",
        can_grow=name.startswith("nms_scattered"),
    )
    for name, build in (_CROPS | _OVERLAPS | _DISCRETE).items()
]
