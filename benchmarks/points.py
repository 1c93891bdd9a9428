"""Neighbours, sampling, chamfer distance, interpolation and hard voxelisation, on scans."""

from collections.abc import Callable
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from benchmarks import scenes
from benchmarks.case import Arrays, Case, JaxContender, Pass, Problem, PyTree, Size

_MOST_REFERENCE_PAIRS = 3e10  # it measures every pair, which beyond this takes minutes


def _scan(name: str, size: Size, most_on_cpu: int = 8000) -> np.ndarray:
    """In metres. It grows by copies of itself, each moved by a few millimetres."""
    points = scenes.scan(name, size.scans)[: 50_000 if name == "room" else None]
    points = points[:: -(-len(points) // most_on_cpu)] if size.small else points
    points = points[: len(points) * 3 // 4 | 1] if size.unaligned else points
    points = np.concatenate([points + copy * np.array([3, 5, 1]) for copy in range(size.growth)])
    return (points * (0 if size.contended else 1e-3)).astype(np.float32)


def _copies(name: str, size: Size) -> np.ndarray:
    points, copies = _scan(name, size), 2 if size.small else 8
    return np.stack([scenes.mirror(points, number) for number in range(copies)], dtype=np.float32)


def _drive(size: Size) -> np.ndarray:
    """32 sweeps of a moving lidar, as one cloud."""
    sweep = _scan("lidar", size, most_on_cpu=1000)
    return np.concatenate([sweep + step * np.array([0.037, 0.5, 0.003], "f") for step in range(32)])


def _normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def _problem(
    call: Callable[..., PyTree], arrays: Arrays, elements: int, pairs: int, **options: PyTree
) -> Problem:
    """`call(module, **arrays)` is what is timed, and the reference measures so many `pairs`."""
    arrays, constants = jax.tree.map(jnp.asarray, arrays), options.pop("constants", ())

    def contender(module: ModuleType) -> JaxContender:
        return JaxContender(lambda arrays: call(module, **arrays), arrays, constants)

    ours, reference = contender(jaxops), contender(jaxops.reference)
    return Problem(
        elements, ours, reference if pairs <= _MOST_REFERENCE_PAIRS else None, {}, **options
    )


def _search(op: str, points: np.ndarray, queries: int | None = None, **options: object) -> Problem:
    """The first `queries` of each cloud against the whole.

    The reference may round a tie otherwise, so only the distances are compared, by their norm.
    """

    def distances_first(module: ModuleType, x: jax.Array) -> PyTree:
        indices, distances, *flags = getattr(module, op)(x[..., :queries, :], x, **options)
        return distances, indices, *flags

    rows = points[..., :queries, 0].size
    return _problem(
        distances_first,
        {"x": points},
        rows,
        rows * points.shape[-2],
        invariant=lambda results: jnp.where(results[0] == np.inf, 0, results[0]),
        has_ties=True,
    )


def _features(size: Size) -> np.ndarray:
    shape = (2 if size.small else 32, 1024 - 3 * size.unaligned, 64 - 15 * size.unaligned)
    return np.maximum(_normal(*shape), 0)


def _sample(points: np.ndarray, samples: int) -> Problem:
    """One pick that rounds otherwise changes all later ones, so the first few are compared."""
    return _problem(
        lambda module, x: module.farthest_point_sample(x, num_samples=samples),
        {"x": points},
        points[..., 0].size,
        points[..., 0].size * samples,
        invariant=lambda picks: picks[..., :32],
    )


def _small_clouds(size: Size) -> np.ndarray:
    clouds, count = 4 if size.small else 32, 1024 - 3 * size.unaligned
    return _scan("room", size)[: clouds * count].reshape(clouds, count, 3)


def _chamfer(size: Size) -> Problem:
    room, pairs = _scan("room", size), 2 if size.small else 32
    half = min(16_384 * size.growth, len(room) // 2) - 3 * size.unaligned
    both = room.take(1000 * np.arange(pairs)[:, None] + np.arange(2 * half), 0, mode="wrap")
    arrays = {"points1": both[:, :half] + 0.02 * _normal(pairs, half, 3), "points2": both[:, half:]}
    return _problem(
        lambda module, **clouds: module.chamfer_distance(**clouds),
        arrays,
        pairs * half,
        2 * pairs * half**2,
        has_ties=True,
    )


def _interpolate(size: Size) -> Problem:
    queries = _copies("room", size)
    points = queries[:, : queries.shape[1] // 4]
    features = _normal(*points.shape[:2], 64 - 16 * size.unaligned)
    return _problem(
        lambda module, **arrays: module.knn_interpolate(**arrays),
        {"queries": queries, "points": points, "features": features},
        4 * features.size,
        queries[..., 0].size * points.shape[1],
        constants=("queries", "points"),
        has_ties=True,
    )


def _voxels(size: Size, max_voxels: int, **grid: object) -> Problem:
    """On a GPU the reference's division may move a point on a face, so the totals are compared."""
    points = _drive(size)
    arrays = {
        "points": points,
        "features": np.concatenate([points, _normal(len(points), 2)], 1),
        "batch_index": np.arange(4, dtype=np.int32).repeat(len(points) // 4),
    }
    grid |= {"batch_size": 4, "max_voxels": max_voxels // (32 if size.small else 1) * size.growth}
    return _problem(
        lambda module, **arrays: module.hard_voxelize(**arrays, **grid),
        arrays,
        len(points),
        0,
        invariant=lambda voxels: jnp.append(voxels.required, voxels.counts.sum()).astype(
            np.float32
        ),
    )


_PILLARS = {
    "voxel_size": (0.2, 0.2, 8),
    "origin": (-51.2, -51.2, -5),
    "spatial_shape": (512, 512, 1),
}
_FINE = {
    "voxel_size": (0.075, 0.075, 0.2),
    "origin": (-54, -54, -5),
    "spatial_shape": (1440, 1440, 40),
}
_BUILDERS: dict[str, Callable[[Size], Problem]] = {
    "knn_room": lambda size: _search("knn", _copies("room", size), k=16),
    "knn_lidar": lambda size: _search("knn", _copies("lidar", size), k=16),
    "knn_drive": lambda size: _search("knn", _drive(size), k=16),
    "knn_features": lambda size: _search("knn", _features(size), k=20),
    "ball_room": lambda size: _search("ball_query", _copies("room", size), 2048, radius=0.2, k=64),
    "ball_lidar": lambda size: _search(
        "ball_query", _copies("lidar", size), radius=0.5, k=32, keep="nearest"
    ),
    "fps_small": lambda size: _sample(_small_clouds(size), 512),
    "fps_room": lambda size: _sample(_copies("room", size), 2048),
    "fps_drive": lambda size: _sample(_drive(size), 4096),
    "chamfer": _chamfer,
    "interpolate": _interpolate,
    "voxels_pillar": lambda size: _voxels(size, 30_000, max_points=20, **_PILLARS),
    "voxels_fine": lambda size: _voxels(size, 120_000, max_points=10, **_FINE),
}


def _case(name: str) -> Case:
    has_backward = name in ("knn_room", "chamfer", "interpolate")
    passes: tuple[Pass, ...] = ("fwd", "fwd+bwd") if has_backward else ("fwd",)
    return Case(
        name,
        ("float32",),
        lambda _, size: _BUILDERS[name](size),
        passes,
        uses_scans=name != "knn_features",
        can_contend=name in ("knn_room", "ball_room", "fps_room", "voxels_pillar"),
        can_grow=name in ("knn_room", "ball_lidar", "chamfer", "voxels_fine"),
    )


CASES = [*map(_case, _BUILDERS)]
