"""The box ops, against results from torchvision, mmcv, OpenPCDet, GEOS and SciPy."""

import functools

import jax
import numpy as np
import pytest

import jaxops
from tests.helpers import Case, assert_close, recorded_under

FOOTPRINT = [0, 1, 3, 4, 6]


@pytest.fixture(scope="module")
def stored(shared):
    return dict(np.load(shared / "vectors" / "boxes.npz"))


@pytest.fixture(params=[jaxops, jaxops.reference], ids=["native", "reference"])
def module(request):
    return request.param


def check_overlap(op, arrays, name, dtype, module=jaxops, columns=slice(None), **options):
    given = {f"boxes{i}": arrays[f"in{i}"][:, columns] for i in (1, 2)}
    with jax.enable_x64(dtype == "float64"):
        case = Case(op, given, {"aligned": False, **options}).astype(dtype)
        got = case.run(arrays["ct"].astype(dtype), module)
    single = dtype == "float32"
    np.testing.assert_allclose(got.pop("y"), arrays[name], rtol=0, atol=2e-5 if single else 1e-12)
    expected = {f"boxes{i}": arrays[f"{name}_d{i}"][:, columns] for i in (1, 2)}
    assert_close(got, expected, 1e-3 if single else 1e-5)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", ["iou", "giou", "diou", "ciou"])
def test_axis_aligned_overlaps(stored, name, dtype):
    check_overlap(f"box_{name}", recorded_under(stored, "box"), name, dtype)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("name", "op", "options"),
    [
        ("iou", "box3d_iou", {}),
        ("iof", "box3d_iou", {"mode": "iof"}),
        ("giou", "box3d_giou", {}),
        ("bev_giou", "rotated_box_giou", {"columns": FOOTPRINT}),
    ],
)
def test_3d_and_rotated_overlaps(stored, name, op, options, dtype):
    check_overlap(op, recorded_under(stored, "box3d"), name, dtype, **options)


def test_nms(stored, module):
    def kept(op, threshold, *arrays):
        nms = functools.partial(op, iou_threshold=threshold, max_output_size=200)
        indices, count, _ = jax.jit(nms)(*arrays)
        return np.asarray(indices)[:count].tolist()

    flat, solid = recorded_under(stored, "nms"), recorded_under(stored, "nms3d")
    given = flat["boxes"], flat["scores"]
    assert kept(module.box_nms, 0.6, *given, flat["labels"]) == flat["keep"].tolist()
    assert kept(module.box_nms, 0.6, *given) == flat["keep_plain"].tolist()
    boxes, scores = solid["boxes"], solid["scores"]
    assert kept(module.box3d_nms, 0.4, boxes, scores) == solid["keep"].tolist()
    from_above = kept(module.rotated_box_nms, 0.4, boxes[:, FOOTPRINT], scores)
    assert from_above == solid["keep_bev"].tolist()


def test_points_in_boxes(stored, module):
    points, boxes, index = (stored[f"points/{key}"] for key in ("points", "boxes", "index"))
    np.testing.assert_array_equal(jax.jit(module.points_in_boxes3d)(points, boxes), index)


@pytest.mark.parametrize("name", ["match_tall", "match_wide", "match_square"])
def test_assignment(stored, module, name):
    arrays = recorded_under(stored, name)
    expected = arrays.pop("row_to_column")
    got = jax.jit(module.linear_sum_assignment)(**arrays)
    np.testing.assert_array_equal(got.row_to_column, expected)
    assert got.valid.all()
