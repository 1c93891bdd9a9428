"""Random and degenerate shapes, and calls of every native geometry op."""

import numpy as np

from tests.helpers import Case

KINDS = ("generic", "repeated", "collinear", "lattice", "ulps", "tiny", "huge", "far", "border")


def sets(rng, *shape):
    """Point sets `(*shape, 2)`, of which many overlap."""
    centres = rng.normal(size=(*shape[:-1], 1, 2))
    return (centres + rng.normal(size=(*shape, 2))).astype(np.float32)


def boxes(rng, *shape, spread=1.0):
    parts = spread * rng.normal(size=(*shape, 2)), rng.uniform(1, 3, (*shape, 2))
    return np.concatenate([*parts, rng.uniform(-7, 7, (*shape, 1))], -1).astype(np.float32)


def boxes3d(rng, *shape, spread=1.0):
    x, y, dx, dy, yaw = np.moveaxis(boxes(rng, *shape, spread=spread), -1, 0)
    z, dz = 0.7 * rng.normal(size=shape), rng.uniform(1, 3, shape)
    return np.stack([x, y, z, dx, dy, dz, yaw], -1).astype(np.float32)


def upright_boxes(rng, *shape, spread=1.0):
    centres, sides, _ = np.split(boxes(rng, *shape, spread=spread), [2, 4], -1)
    return np.concatenate([centres - sides / 2, centres + sides / 2], -1)


def oblongs(rng, *shape, taper=0):
    """Sets with one least rectangle. A point on a rectangle's corner often makes it two."""
    outline = np.float32([[-2, -1], [2, -1], [3, 0], [2, 1], [-2, 1], [-3, 0], [0, 0]])
    outline[:, 1] *= 1 + taper * outline[:, 0]
    points = (outline + 0.15 * rng.normal(size=(*shape, 7, 2))) @ [1, 1j]
    points = (points + rng.normal(size=(*shape, 1))) * np.exp(7j * rng.random((*shape, 1)))
    return np.stack([points.real, points.imag], -1).astype(np.float32)


def degenerate(kind, rng, count, size, dtype=np.float32):
    """`(count, size, 2)`"""
    points = rng.normal(size=(count, size, 2))
    if kind == "repeated":
        points = np.take_along_axis(points, rng.integers(0, min(3, size), (count, size, 1)), 1)
    elif kind == "collinear":
        points = points[:, :1] + rng.normal(size=(count, size, 1)) * rng.normal(size=(count, 1, 2))
    elif kind == "lattice":
        points = rng.integers(-2, 3, points.shape)
    elif kind == "ulps":
        points = np.take_along_axis(points, rng.integers(0, min(4, size), (count, size, 1)), 1)
        points = points.astype(dtype)
        points = points + np.spacing(points) * rng.integers(-1, 2, points.shape)
    elif kind == "border":
        points = (512 + 900 * points).clip(0, 1024)
    scale, shift = {"tiny": (1e-20, 0), "huge": (1e32, 0), "far": (1, 1e6)}.get(kind, (1, 0))
    return (points * scale + shift).astype(dtype)


def calls(batch):
    """One call of each op, by name."""
    rng = np.random.default_rng(0)
    two = {"points1": sets(rng, batch, 6, 7), "points2": sets(rng, batch, 6, 4)}
    two_boxes = {"boxes1": boxes(rng, batch, 6), "boxes2": boxes(rng, batch, 3)}
    scores = rng.random((batch, 12), np.float32)
    nms = {"iou_threshold": 0.3, "max_output_size": 5}
    table = [
        Case("convex_hull", {"points": sets(rng, batch, 4, 9)}),
        Case("convex_iou", {**two, "points2": sets(rng, 3, 4)}, shared=("points2",)),
        Case("convex_giou", two),
        Case(
            "convex_giou_loss",
            {"points": two["points1"], "targets": sets(rng, 4)},
            shared=("targets",),
        ),
        Case("min_area_polygons", {"points": oblongs(rng, batch, 4)}),
        Case("polygons_to_rotated_boxes", {"points": oblongs(rng, batch, 4)}),
        Case("rotated_boxes_to_polygons", {"boxes": boxes(rng, batch, 4)}),
        Case("rotated_box_iou", two_boxes, {"mode": "iof"}),
        Case("points_in_polygons", {"points": sets(rng, batch, 6), "polygons": two["points1"]}),
        Case("polygon_nms", {"polygons": sets(rng, batch, 12, 5), "scores": scores}, nms),
        Case("rotated_box_nms", {"boxes": boxes(rng, batch, 12), "scores": scores}, nms),
        Case("rotated_box_giou", {"boxes1": boxes(rng, batch, 4), "boxes2": boxes(rng, batch, 4)}),
        Case("box3d_iou", {"boxes1": boxes3d(rng, batch, 4), "boxes2": boxes3d(rng, batch, 3)}),
        Case("box3d_giou", {"boxes1": boxes3d(rng, batch, 4), "boxes2": boxes3d(rng, batch, 4)}),
        Case("box_nms", {"boxes": upright_boxes(rng, batch, 12), "scores": scores}, nms),
        # So many that there is a grid of those kept.
        Case(
            "box3d_nms",
            {"boxes": boxes3d(rng, batch, 70), "scores": rng.random((batch, 70), np.float32)},
            nms,
        ),
        Case(
            "points_in_boxes3d",
            {
                "points": rng.standard_normal((batch, 10, 3), np.float32),
                "boxes": boxes3d(rng, batch, 4),
            },
        ),
        Case(
            "linear_sum_assignment",
            {"cost": rng.random((batch, 6, 4), np.float32), "row_mask": scores[:, :6] > 0.2},
        ),
    ]
    return {case.op: case for case in table}
