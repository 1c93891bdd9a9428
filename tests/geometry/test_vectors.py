"""Against values from exact rationals and GEOS, and gradients from central differences."""

import functools

import jax
import numpy as np
import pytest

import jaxops
from tests.helpers import assert_close


@pytest.fixture(scope="module")
def vectors(shared):
    return dict(np.load(shared / "vectors" / "convex.npz"))


@pytest.fixture(params=["float32", "float64", "reference"])
def run(request, vectors):
    """The module, the vectors with inputs in its dtype, and whether that is float32."""
    single = request.param == "float32"
    cast = {k: v if single or v.dtype != np.float32 else np.float64(v) for k, v in vectors.items()}
    with jax.enable_x64(not single):
        yield jaxops.reference if request.param == "reference" else jaxops, cast, single


def value_and_gradients(function, cotangent, *arrays):
    def both(*arrays):
        y, pull_back = jax.vjp(function, *arrays)
        return y, pull_back(cotangent)

    return jax.jit(both)(*arrays)


def measure_function(module, group, measure, **options):
    if measure == "giou":
        return functools.partial(module.convex_giou, **options)
    function = module.rotated_box_iou if group == "box" else module.convex_iou
    return functools.partial(function, mode=measure, **options)


@pytest.mark.parametrize(
    ("group", "measure"),
    [
        (g, m)
        for g in ("pair", "aligned", "box")
        for m in ("iou", "iof", "giou")
        if g + m != "boxgiou"
    ],
)
def test_overlaps(run, group, measure):
    module, v, single = run
    masks = {name: v.get(f"{group}_{name}") for name in ("mask1", "mask2")}
    function = measure_function(module, group, measure, aligned=group == "aligned", **masks)
    y, gradients = value_and_gradients(function, *(v[f"{group}_{k}"] for k in ("ct", "in1", "in2")))
    name = f"{group}_{measure}"
    np.testing.assert_allclose(y, v[name], rtol=0, atol=2e-5 if single else 1e-12)
    assert_close(gradients, (v[f"{name}_d1"], v[f"{name}_d2"]), 1e-3 if single else 1e-5)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_hard_cases(vectors, dtype, x64):
    first, second = (vectors[f"hard_in{i}"].astype(dtype) for i in (1, 2))
    np.testing.assert_array_equal(jaxops.convex_hull(first)[0], vectors["hard_hull"])
    eps = np.finfo(dtype).eps
    for measure in ("iou", "iof", "giou"):
        function = measure_function(jaxops, "hard", measure, aligned=True)
        y, gradients = value_and_gradients(function, np.ones(1000, dtype), first, second)
        bound = 32 * eps * np.maximum(1, vectors[f"hard_{measure}_kappa"])
        np.testing.assert_array_less(np.abs(np.float64(y) - vectors[f"hard_{measure}"]), bound)
        assert all(np.isfinite(gradient).all() for gradient in gradients)
    width, height = np.float64(jaxops.polygons_to_rotated_boxes(first))[:, 2:4].T
    side = np.ptp(np.float64(first), axis=1).max(-1)
    assert (np.abs(width * height - vectors["hard_rect_area"]) <= 32 * eps * side**2).all()


def test_rectangles(run):
    module, v, single = run
    for form in ("polygons", "le90", "le135", "oc"):
        function = functools.partial(module.polygons_to_rotated_boxes, angle_range=form)
        function = module.min_area_polygons if form == "polygons" else function
        np.testing.assert_allclose(
            jax.jit(function)(v["rect_in"]), v[f"rect_{form}"], rtol=0, atol=3e-4
        )
        if f"rect_{form}_d" in v:
            _, (gradient,) = value_and_gradients(function, v[f"rect_{form}_ct"], v["rect_in"])
            assert_close(gradient, v[f"rect_{form}_d"], 1e-3 if single else 1e-5)
    corners = module.rotated_boxes_to_polygons(v["box_in1"])
    np.testing.assert_allclose(corners, v["box_polygons1"], rtol=0, atol=3e-4)


def test_containment(run):
    module, v, _ = run
    inside = jax.jit(module.points_in_polygons)(v["pip_points"], v["pip_polygons"])
    np.testing.assert_array_equal(inside, v["pip_inside"])


@pytest.mark.parametrize("kind", ["boxes", "polygons"])
@pytest.mark.parametrize("plain", [False, True])
def test_nms(run, kind, plain):
    module, v, _ = run
    extras = {"labels": v["nms_labels"], "mask": v["nms_mask"]}
    extras["score_threshold"] = float(v["nms_score_threshold"])
    result = (module.rotated_box_nms if kind == "boxes" else module.polygon_nms)(
        v[f"nms_{kind}"],
        v["nms_scores"],
        iou_threshold=float(v["nms_iou_threshold"]),
        max_output_size=60,
        **({} if plain else extras),
    )
    keep = v[f"nms_{kind}_keep{'_plain' * plain}"]
    np.testing.assert_array_equal(result.indices, [*keep, *[-1] * (60 - len(keep))])
    assert (result.count, result.overflow) == (len(keep), False)
