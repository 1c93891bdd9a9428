"""Masks, bad values, flat and equal shapes, ties, and empty arrays."""

import jax
import numpy as np
import pytest

import jaxops
from tests.geometry import cases
from tests.helpers import Case, assert_close

SQUARE = np.float32([[0, 0], [4, 0], [4, 4], [0, 4]])
OVERLAPS = [
    (op, aligned)
    for op in ("convex_iou", "convex_giou", "rotated_box_iou")
    for aligned in (False, True)
]


def overlap_case(op, aligned, **options):
    rng = np.random.default_rng(0)
    if op == "rotated_box_iou":
        arrays = {"boxes1": cases.boxes(rng, 2, 5), "boxes2": cases.boxes(rng, 2, 5)}
    else:
        arrays = {"points1": cases.sets(rng, 2, 5, 9), "points2": cases.sets(rng, 2, 5, 4)}
    return Case(op, arrays, {"aligned": aligned, **options})


def spoil(case, value):
    """Puts `value` in shape [0, 3] of the second argument; returns which results depend on it."""
    name = list(case.arrays)[1]
    array = case.arrays[name].copy()
    array[0, 3].flat[1] = value
    touched = np.zeros(case.cotangent().shape, bool)
    touched[0, ..., 3] = True
    return case.replace(**{name: array}), touched


@pytest.mark.hostile
@pytest.mark.parametrize(("op", "aligned"), OVERLAPS)
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_bad_shape_spoils_only_its_own_pairs(op, aligned, value):
    clean = overlap_case(op, aligned)
    (case, touched), (first, second) = spoil(clean, value), clean.arrays
    got, expected = case.run(), jax.tree.map(np.array, clean.run())
    expected["y"][touched] = expected[second][0, 3] = np.nan
    expected[first][(0, 3) if aligned else 0] = np.nan
    assert_close(got, expected, 0)

    dy = np.where(touched, np.float32(0), clean.cotangent())
    assert_close({**case.run(dy), "y": 0}, {**clean.run(dy), "y": 0}, 0)


@pytest.mark.parametrize(("op", "aligned"), OVERLAPS)
def test_masked_pairs_have_a_set_value_and_no_gradient(op, aligned):
    clean = overlap_case(op, aligned)
    case, touched = spoil(clean, np.nan)
    case.options = {
        **clean.options,
        "mask1": np.array([[True], [False]]),
        "mask2": np.arange(5) != 3,
    }
    if op != "convex_giou":
        case.options["masked_value"] = -1
    touched[1] = True
    expected = clean.run(np.where(touched, np.float32(0), clean.cotangent()))
    assert_close(case.run(), {**expected, "y": np.where(touched, -1, expected["y"])})


def test_the_masks_of_the_loss_and_of_containment():
    mask = np.array([True, False])
    loss = jaxops.convex_giou_loss(
        SQUARE, np.stack([SQUARE + np.float32([2, 0]), SQUARE * np.nan]), mask
    )
    assert_close(loss, np.array([2 / 3, 0]))
    assert (
        jaxops.points_in_polygons(SQUARE, np.stack([SQUARE] * 2), mask).tolist()
        == [[True, False]] * 4
    )


@pytest.mark.hostile
@pytest.mark.parametrize(
    "op", ["min_area_polygons", "polygons_to_rotated_boxes", "rotated_boxes_to_polygons"]
)
def test_a_bad_shape_spoils_only_its_own_rectangle(op):
    clean = cases.calls(2)[op]
    ((name, array),) = clean.arrays.items()
    array = array.copy()
    array[0, 1].flat[4] = array[1, 2].flat[0] = np.inf
    dy = clean.cotangent()
    dy[1, 2] = 0
    expected = jax.tree.map(np.array, clean.run(dy))
    expected["y"][0, 1] = expected["y"][1, 2] = expected[name][0, 1] = np.nan
    assert_close(clean.replace(**{name: array}).run(dy), expected, 0)


def test_a_bad_shape_has_no_hull_and_holds_nothing():
    bad = np.where(np.eye(4, 2, -2, bool), np.inf, SQUARE).astype(np.float32)
    assert jax.tree.map(lambda a: a.tolist(), jaxops.convex_hull(bad)) == ([-1] * 4, -1)
    points = np.float32([[1, 1], [np.nan, 1], [-np.inf, 1]])
    inside = jaxops.points_in_polygons(points, np.stack([SQUARE, bad]))
    assert inside.tolist() == [[True, False], [False, False], [False, False]]


def test_equal_hulls_give_exactly_one_and_no_gradient():
    points = cases.sets(np.random.default_rng(0), 50, 7)
    shuffled = np.concatenate([points[:, ::-1], points.mean(1, keepdims=True)], 1)
    box = cases.boxes(np.random.default_rng(0), 50)
    for case in (
        Case("convex_iou", {"points1": points, "points2": shuffled}, {"aligned": True}),
        Case("convex_giou", {"points1": points, "points2": shuffled}),
        Case(
            "rotated_box_iou",
            {"boxes1": box, "boxes2": box * np.float32([1, 1, -1, 1, 1])},
            {"aligned": True},
        ),
    ):
        for name, value in case.run().items():
            np.testing.assert_array_equal(value, name == "y")


def test_flat_and_tiny_sets_under_giou():
    value_and_gradient = jax.value_and_grad(jaxops.convex_giou)
    segment = np.float32([[1, 1], [2, 3]])
    assert (
        jaxops.convex_giou(segment, segment) == jaxops.convex_giou(segment, segment[:, ::-1]) == -1
    )
    value, gradient = value_and_gradient(segment, SQUARE)
    assert value == 0 and not gradient.any()
    assert value_and_gradient(segment + np.float32([9, 0]), SQUARE)[1][:, 0].sum() < 0
    for swapped in (False, True):
        tiny, large = (SQUARE - 2) * np.float32(1e-25), SQUARE - 1
        gradient = jax.grad(jaxops.convex_giou, int(swapped))(
            *(tiny, large)[:: -1 if swapped else 1]
        )
        np.testing.assert_array_equal(np.sign(gradient), np.sign(tiny))


def test_far_boxes_lose_nothing():
    near = np.float32([[0, 0, 1e-3, 2e-3, 0.3], [0, 0, 2e-3, 1e-3, 1.0]])
    far = near + np.float32([1e7, -1e7, 0, 0, 0])
    assert 0.3 < jaxops.rotated_box_iou(near, near)[0, 1] < 1
    np.testing.assert_array_equal(
        jaxops.rotated_box_iou(far, far), jaxops.rotated_box_iou(near, near)
    )


@pytest.mark.parametrize("scale", [2.0**-1000, 2.0**1000])
def test_float64_does_not_depend_on_scale(scale, x64):
    points = np.float64(cases.sets(np.random.default_rng(0), 20, 9))
    for function in (jaxops.convex_hull, lambda p: jaxops.convex_giou(p, p[::-1])):
        assert_close(function(points * scale), function(points), 0)


QUARTER = np.pi / 2


@pytest.mark.parametrize(
    ("points", "le90", "le135", "oc"),
    [
        ([[3, 5]] * 2, *[(3, 5, 0, 0, 0)] * 3),
        ([[1, 0], [1, 4]], (1, 2, 4, 0, -QUARTER), (1, 2, 4, 0, QUARTER), (1, 2, 0, 4, 0)),
        (SQUARE, *[(2, 2, 4, 4, 0)] * 3),
        (SQUARE * [1, 2], (2, 4, 8, 4, -QUARTER), (2, 4, 8, 4, QUARTER), (2, 4, 4, 8, 0)),
        (
            [[1, 0], [0, 1], [-1, 0], [0, -1]],
            *[(0, 0, 2**0.5, 2**0.5, a * np.pi / 4) for a in (-1, -1, 1)],
        ),
        (
            [[0, 0], [3, 4], [-1, 7], [-4, 3]],
            *[(-0.5, 3.5, 5, 5, np.arctan(t)) for t in (-0.75, -0.75, 4 / 3)],
        ),
    ],
)
def test_the_angle_ranges_at_their_ends(points, le90, le135, oc):
    for name, box in {"le90": le90, "le135": le135, "oc": oc}.items():
        got = jaxops.polygons_to_rotated_boxes(np.float32(points), angle_range=name)
        np.testing.assert_allclose(got, box, atol=2e-6, err_msg=name)


@pytest.mark.parametrize(("n", "m"), [(0, 3), (3, 0)])
def test_empty_pairwise_calls_have_zero_gradients(n, m):
    rng = np.random.default_rng(0)
    case = Case(
        "convex_iou", {"points1": cases.sets(rng, 2, n, 9), "points2": cases.sets(rng, m, 4)}
    )
    assert_close(case.run(), {"y": np.zeros((2, n, m)), **jax.tree.map(np.zeros_like, case.arrays)})
    assert jaxops.points_in_polygons(
        np.zeros((n, 2), np.float32), case.arrays["points2"]
    ).shape == (n, m)


def test_dtypes_promote_together():
    case = overlap_case("convex_iou", False).astype("float16", ["points1"])
    got = case.run()
    assert [got[name].dtype.name for name in ("y", *case.arrays)] == [
        "float32",
        "float16",
        "float32",
    ]


def test_take_rows_that_a_batch_shares():
    x, index = np.arange(6.0).reshape(3, 2), np.array([[2, -1], [1, 2]])
    assert jaxops.take_rows(x[None], index).tolist() == [[[4, 5], [0, 0]], [[2, 3], [4, 5]]]
    assert jaxops.take_rows(x[:, 1], index).tolist() == [[5, 0], [3, 5]]
    gradient = jax.grad(lambda x: jaxops.take_rows(x[None], index).sum())(x)
    assert gradient[:, 0].tolist() == [0, 1, 2]
    with pytest.raises(ValueError, match=r"x\[None\]"):
        jaxops.take_rows(x, index)


def test_take_rows():
    x = np.arange(12.0).reshape(2, 3, 2)
    index = np.array([[2, -1], [3, 0]], np.int8)
    assert jaxops.take_rows(x, index, fill_value=-7).tolist() == [
        [[4, 5], [-7, -7]],
        [[-7, -7], [6, 7]],
    ]
    gradient = jax.grad(lambda x: jaxops.take_rows(x, index).sum())(x)
    assert gradient[..., 0].tolist() == [[0, 0, 1], [1, 0, 0]]
    assert jaxops.take_rows(x[:, :0], index).tolist() == [[[0, 0]] * 2] * 2
    with pytest.raises(ValueError, match="the same leading axes"):
        jaxops.take_rows(x, index[:1])
    with pytest.raises(TypeError, match="index must be integers"):
        jaxops.take_rows(x, x)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize(("name", "low", "high"), [("le90", -2, 2), ("le135", -1, 3), ("oc", 0, 2)])
def test_rounding_never_takes_an_angle_out_of_its_range(name, low, high, dtype):
    angles = np.add.outer(np.arange(-4, 5) * np.pi / 4, [0, -1e-8, -1e-7, 1e-7, -1e-4]).ravel()
    boxes = np.float32([(0, 0, 4, 2, angle) for angle in angles])
    corners = jaxops.rotated_boxes_to_polygons(boxes).astype(dtype)
    got = np.float64(jaxops.polygons_to_rotated_boxes(corners, angle_range=name)[:, 4])
    assert (low * np.pi / 4 <= got).all() and (got < high * np.pi / 4).all()


@pytest.mark.parametrize("corners", [1, 2])
def test_upright_boxes_are_not_taken_for_polygons(corners):
    with pytest.raises(ValueError, match="polygon_nms: "):
        jaxops.polygon_nms(
            np.ones((5, corners, 2)), np.ones(5), iou_threshold=0.5, max_output_size=5
        )
