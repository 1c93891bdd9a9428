"""Against Shapely, exact rationals and the reference, on ordinary and degenerate shapes."""

import jax
import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st

import jaxops
from tests.geometry import cases, exact
from tests.helpers import DTYPES, TOLERANCE, assert_close

DIFFERENTIABLE = {
    name: case
    for name, case in cases.calls(3).items()
    if not name.endswith(("hull", "nms", "assignment")) and not name.startswith("points_in")
}


def all_measures(first, second, aligned=True):
    values = {m: jaxops.convex_iou(first, second, mode=m, aligned=aligned) for m in ("iou", "iof")}
    return {**values, "giou": jaxops.convex_giou(first, second, aligned=aligned)}


@pytest.mark.parametrize(("p", "q"), [(3, 4), (9, 4), (12, 13), (32, 32)])
def test_overlaps_equal_shapely(p, q):
    rng = np.random.default_rng(p)
    first, second = cases.sets(rng, 2, 150, p), cases.sets(rng, 2, 37, q)
    a, b = (shapely.convex_hull(shapely.multipoints(np.float64(s))) for s in (first, second))
    a, b = a[:, :, None], b[:, None]
    shared = shapely.area(shapely.intersection(a, b))
    either = shapely.area(a) + shapely.area(b) - shared
    joint = shapely.area(shapely.convex_hull(shapely.union(a, b)))
    got = all_measures(first, second, aligned=False)
    np.testing.assert_allclose(got["iou"], shared / either, rtol=0, atol=2e-5)
    np.testing.assert_allclose(got["iof"], shared / shapely.area(a), rtol=0, atol=2e-5)
    np.testing.assert_allclose(got["giou"], shared / either + either / joint - 1, rtol=0, atol=2e-5)
    np.testing.assert_array_equal(np.asarray(got["iou"])[shapely.distance(a, b) > 1e-5], 0)


@pytest.mark.parametrize("size", [3, 9, 32])
def test_rectangles_equal_shapely(size):
    points = cases.sets(np.random.default_rng(size), 300, size)
    sets = shapely.multipoints(np.float64(points))
    rectangles = shapely.polygons(np.float64(jaxops.min_area_polygons(points)))
    expected = shapely.area(shapely.minimum_rotated_rectangle(sets))
    np.testing.assert_allclose(shapely.area(rectangles), expected, atol=2e-5)
    assert shapely.covers(shapely.buffer(rectangles, 1e-5), sets).all()


@pytest.mark.hostile
@pytest.mark.parametrize("kind", cases.KINDS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_degenerate_sets_equal_exact_rationals(kind, dtype, x64):
    points = cases.degenerate(kind, np.random.default_rng(0), 40, 14, dtype)
    first, second = points[:, :9], points[:, 9:]
    indices, counts = jax.device_get(jaxops.convex_hull(first))
    inside = np.asarray(jaxops.points_in_polygons(second, first[:, None]))[..., 0]
    measures = jax.device_get(all_measures(first, second))
    for n, (a, b) in enumerate(
        zip(map(exact.rational, first), map(exact.rational, second), strict=True)
    ):
        hull = exact.hull(a)
        assert (indices[n].tolist(), counts[n]) == (hull + [-1] * (9 - len(hull)), len(hull))
        assert inside[n].tolist() == [exact.contains(a, point) for point in b]
        for name, (value, condition) in exact.overlaps(a, b).items():
            assert abs(measures[name][n] - value) <= 32 * np.finfo(dtype).eps * max(1, condition)


COORDINATES = st.sampled_from([0, 1, 1 + 2**-23, 0.1, 0.3, 1024]) | st.floats(
    2**-40, 2**40, width=32
)
SIGNED = st.builds(lambda size, sign: size * sign, COORDINATES, st.sampled_from([1, -1]))


@given(st.lists(st.tuples(SIGNED, SIGNED), min_size=1, max_size=32))
def test_hulls_and_containment_are_exact_over_any_mix_of_magnitudes(points):
    points = np.float32(points + points[:1] * (32 - len(points)))
    rational, (indices, count) = exact.rational(points), jaxops.convex_hull(points)
    assert indices[:count].tolist() == exact.hull(rational)
    inside = jaxops.points_in_polygons(points, points[:5], aligned=True)
    assert inside.tolist() == [exact.contains(rational[:5], point) for point in rational]


@pytest.mark.parametrize("op", DIFFERENTIABLE)
@pytest.mark.parametrize("dtype", DTYPES)
def test_values_and_gradients_equal_the_reference(op, dtype):
    case = DIFFERENTIABLE[op].astype(dtype)
    with jax.enable_x64(dtype == "float64"):
        got = case.run()
        assert {value.dtype.name for value in got.values()} == {dtype}
        assert_close(got, case.expected(), TOLERANCE[dtype])


@pytest.mark.parametrize("op", DIFFERENTIABLE)
def test_finite_differences(op, x64):
    case, rng, step = DIFFERENTIABLE[op].astype(np.float64), np.random.default_rng(0), 1e-7
    gradients = case.run()
    for name, array in case.arrays.items():
        direction = rng.normal(size=array.shape)
        up, down = (case.replace(**{name: array + s * direction}).value() for s in (step, -step))
        slope = np.vdot(up - down, case.cotangent()) / (2 * step)
        np.testing.assert_allclose(np.vdot(gradients[name], direction), slope, rtol=1e-5)


@pytest.mark.parametrize(("n", "m", "points"), [(2500, 3, 4), (3, 2500, 13), (300, 70, 9)])
@pytest.mark.parametrize("op", ["convex_iou", "convex_giou"])
def test_pairwise_equals_aligned_and_repeats(op, n, m, points):
    rng = np.random.default_rng(0)
    first, second = cases.sets(rng, 2, n, points), cases.sets(rng, 2, m, 4)
    case = cases.Case(op, {"points1": first, "points2": second}, {"aligned": False})
    got = case.run()
    spread = {"points1": first[:, :, None], "points2": second[:, None]}
    expected = cases.Case(op, spread, {"aligned": True}).run()
    assert_close(got, {name: value.reshape(got[name].shape) for name, value in expected.items()})
    assert_close(case.run(), got, 0)


@pytest.mark.large
def test_over_two_to_the_31_pairs():
    boxes = cases.boxes(np.random.default_rng(0), 47_001, spread=30).astype(np.float16)
    rows = np.array([0, 22_845, 45_690, 47_000])  # the middle two lie across launches
    got = jax.jit(lambda boxes: jaxops.rotated_box_iou(boxes, boxes))(boxes)
    expected = jaxops.rotated_box_iou(boxes[rows], boxes)
    np.testing.assert_array_equal([got[int(row)] for row in rows], expected)


@pytest.mark.hostile
@pytest.mark.parametrize("kind", [*cases.KINDS, "bits"])
def test_every_op_survives_many_degenerate_sets(kind):
    """Over all kinds, a million sets on a GPU."""
    count, rng = 100_000 if jax.default_backend() == "gpu" else 4_000, np.random.default_rng(1)
    if kind == "bits":
        points = rng.integers(0, 2**32, (count, 13, 2), np.uint32).view(np.float32)
    else:
        points = cases.degenerate(kind, rng, count, 13)
    finite = np.isfinite(points).all((1, 2))
    overlaps, gradients, others = jax.device_get(_every_op(points[:, :9], points[:, 9:]))
    for name, values in overlaps.items():
        values = values[finite & np.isfinite(others["boxes"]).all(-1)]
        assert ((-1 if name == "giou" else 0) <= values).all() and (values <= 1).all(), name
    assert (others["hull"][1][finite] >= 1).all() and (others["hull"][0] < 9).all()
    assert all((result.count >= 1).all() for result in others["nms"])
    if kind != "bits":
        assert all(np.isfinite(value).all() for value in (*gradients, others["boxes"]))


@jax.jit
def _every_op(first, second):
    def differentiable(first, second):
        boxes = [jaxops.polygons_to_rotated_boxes(points) for points in (first, second)]
        groups = first.reshape(-1, 10, 9, 2), second.reshape(-1, 10, 4, 2)
        overlaps = {
            **all_measures(first, second),
            "pairwise": jaxops.convex_iou(*groups).diagonal(0, 1, 2).ravel(),
            "boxes": jaxops.rotated_box_iou(boxes[0], boxes[0] * 0.99, aligned=True),
        }
        corners = jaxops.min_area_polygons(first) - jaxops.rotated_boxes_to_polygons(boxes[1])
        total = sum(overlaps[name].sum() for name in ("iou", "iof", "giou", "pairwise"))
        return total + jaxops.convex_giou_loss(second, first).sum() + corners.sum(), (
            overlaps,
            boxes[0],
        )

    gradients, (overlaps, boxes) = jax.grad(differentiable, (0, 1), has_aux=True)(first, second)
    scores, options = first[:, 0, 0].reshape(-1, 100), {"iou_threshold": 0.5, "max_output_size": 50}
    nms = [
        jaxops.polygon_nms(first.reshape(-1, 100, 9, 2), scores, **options),
        jaxops.rotated_box_nms(boxes.reshape(-1, 100, 5), scores, **options),
    ]
    inside = jaxops.points_in_polygons(second, first[:, None], aligned=True)
    others = {"hull": jaxops.convex_hull(first), "boxes": boxes, "inside": inside, "nms": nms}
    return overlaps, gradients, others


@pytest.mark.gpu
@pytest.mark.parametrize("size", [1, 4, 9, 12])
def test_a_hull_on_several_lanes_is_that_of_one_thread(size):
    """A small batch gets the lanes. On so coarse a grid, many points repeat or are collinear."""
    points = np.random.default_rng(size).integers(4, size=(80_000, size, 2)).astype(np.float32)

    def results(points):
        giou = jaxops.convex_giou(points, points[:, ::-1] / 2 + 1, aligned=True)
        return jax.tree.map(lambda a: a[:2000], (jaxops.convex_hull(points), giou))

    assert_close(results(points[:2000]), results(points), 1e-6)
