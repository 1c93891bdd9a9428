"""Masks, wild features and values, full tables, and lattices made by hand."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.filtering import cases
from tests.filtering.test_values import BACKWARD
from tests.helpers import assert_close

pytestmark = pytest.mark.hostile
INF, NAN = np.inf, np.nan
ORDER = 1e-4  # what the order of a GPU's sums may change, in a gradient


@pytest.mark.parametrize("normalization", ["row", "symmetric", "none"])
def test_points_that_are_left_out(normalization):
    case = cases.filtering((1, 40, 3), 2, normalization=normalization)
    values, features = case.arrays.values()
    dy, mask = case.cotangent(), np.arange(40)[None] > 0
    dy[0, 4] = 0
    expected = case.replace(values=values[:, 5:].copy(), features=features[:, 5:].copy()).run(
        dy[:, 5:]
    )
    values[0, 0], features[0, :5, 0] = NAN, [NAN, 1e32, 2**20 + 1, -INF, NAN]
    got = case.replace(mask=mask).run(dy)

    assert_close({key: array[:, 5:] for key, array in got.items()}, expected, ORDER)
    zero, nan = np.zeros(3), np.full(3, NAN)
    assert_close(got["y"][0, :5], np.stack([zero, *values[0, 1:3], nan, nan]))
    assert_close(got["values"][0, :5], np.stack([zero, *dy[0, 1:3], nan, zero]))
    np.testing.assert_array_equal(got["features"][0, :5], [[0, 0]] * 3 + [[NAN, NAN], [0, 0]])
    assert jaxops.permutohedral_lattice(features, mask).num_out_of_range == 4


def test_any_byte_of_a_mask_but_0_is_true():
    case = cases.filtering((1, 256, 3), 2)
    raw = np.arange(256, dtype=np.uint8)[None]
    assert_close(case.replace(mask=raw.view(bool)).run(), case.replace(mask=raw > 0).run(), ORDER)


@pytest.mark.parametrize("dims", [1, 4, 9])
def test_keys_do_not_wrap(dims):
    """Clusters a power of two apart stay apart, up to the greatest feature."""
    places = np.float32([0, *(sign * 2**k for k in range(6, 21) for sign in (1, -1))])
    features = (places[:, None, None] * np.eye(dims, dtype=np.float32)).reshape(1, -1, dims)[
        :, dims - 1 :
    ]
    values = np.arange(features.shape[1], dtype=np.float32)[None, :, None]
    lattice = jaxops.permutohedral_lattice(np.repeat(features, 3, 1))
    assert lattice.num_vertices == features.shape[1] * (dims + 1) and lattice.num_out_of_range == 0
    assert_close(
        jaxops.permutohedral_filter(np.repeat(values, 3, 1), lattice), np.repeat(values, 3, 1)
    )


def test_a_bad_value_stays_in_its_channel_and_its_reach():
    case = cases.filtering((2, 600, 2), 1)
    case.arrays["features"][:] = np.arange(600)[:, None] / 7
    clean = case.value()
    case.arrays["values"][0, 300, 1] = NAN
    got = case.value()
    spoilt = np.isnan(got)
    assert spoilt[0, 300, 1] and spoilt.sum() == spoilt[0, 250:350, 1].sum()
    assert_close(got[~spoilt], clean[~spoilt])


def test_a_bad_value_under_a_good_guide_stays_in_its_window():
    case = cases.bilateral((1, 9, 9, 1), colours=1)
    case.arrays["x"][0, 4, 5] = NAN
    expected = np.zeros((9, 9), bool)
    expected[3:6, 4:7] = True
    np.testing.assert_array_equal(np.isnan(case.value())[0, ..., 0], expected)


@pytest.mark.parametrize("hole", [NAN, INF])
@pytest.mark.parametrize(
    "options", [{}, {"padding": "REFLECT"}, {"padding": "EDGE"}, {"method": "lattice"}]
)
def test_holes_in_a_depth_map_do_not_spread(hole, options):
    is_hole = np.random.default_rng(0).random((1, 120, 160, 1)) < 0.02
    depth = np.where(is_hole, hole, 2).astype(np.float32)
    assert_close(jaxops.bilateral_filter(depth, 3.0, 0.1, **options), np.where(is_hole, NAN, 2))


@pytest.mark.parametrize("colours", [None, 2])
def test_holes_take_no_part_in_the_gradient_unless_they_are_used(colours):
    case = cases.bilateral((1, 9, 10, 3), colours)
    is_hole = np.random.default_rng(0).random((1, 9, 10)) < 0.2
    case.arrays["guide" if colours else "x"][is_hole, 1] = NAN
    dy = case.cotangent() * ~is_hole[..., None]
    got = case.run(dy)
    assert all(np.isfinite(got[name]).all() for name in case.arrays)
    assert_close(got, case.expected(dy), BACKWARD)
    assert np.isnan(case.run()["color_sigma"]).all()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_features_in_map_coordinates(dtype):
    """In float64 they are finer than float32 could hold there."""
    rng, step = np.random.default_rng(0), 1 if dtype == np.float32 else 0.01
    values, near = (
        rng.random((2, 200, 1), np.float32),
        step * rng.integers(5 / step, size=(2, 200, 2)),
    )
    near[:, 0] = 0
    far = (near * [1, -1] + [701362, -4485513]).astype(dtype)
    expected = jaxops.permutohedral_filter(values, np.float32(near * [1, -1]))
    assert_close(jaxops.permutohedral_filter(values, far), expected)
    assert_close(jaxops.permutohedral_filter(values, jaxops.permutohedral_lattice(far)), expected)


@pytest.mark.parametrize("slack", [-1, 0, 1])
def test_capacities_round_the_need(slack):
    case = cases.filtering((2, 900, 2), 3, spread=5)
    case.arrays["features"][0] /= 2
    needs = jaxops.permutohedral_lattice(case.arrays["features"]).num_vertices
    np.testing.assert_array_equal(
        needs, jax.jit(jaxops.reference.permutohedral_lattice)(case.arrays["features"]).num_vertices
    )
    expected, dy = case.run(), case.cotangent()
    case.options = {"capacity": int(needs[1]) + slack, "return_overflow": True}
    got = case.run(dy)
    assert got.pop("flags")[0].tolist() == [False, slack < 0]
    if slack < 0:
        expected = {key: np.stack([array[0], array[1] * NAN]) for key, array in expected.items()}
        dy[1] = 0
        assert not any(case.run(dy)[name][1].any() for name in case.arrays)
    assert_close(got, expected, ORDER)


@pytest.mark.parametrize("capacity", [1, 1000])
def test_a_table_that_is_far_too_small_fills_quickly(capacity):
    features = 1000 * np.random.default_rng(0).random((1, 100_000, 5), np.float32)
    lattice = jaxops.permutohedral_lattice(features, capacity=capacity)
    assert lattice.overflow and lattice.num_vertices > lattice.capacity == capacity
    assert np.isnan(jaxops.permutohedral_filter(features, lattice)).all()


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("short", [0, 1])
def test_either_lattice_of_a_crf_may_overflow(short, classes):
    case = cases.crf((2, 9, 11, classes), return_overflow=True)
    mask = np.stack([np.tri(9, 11, -5, dtype=bool), np.ones((9, 11), bool)])
    case = case.replace(mask=mask)
    scene = {name: array for name, array in case.arrays.items() if name != "logits"}
    needs = cases.CrfCase("dense_crf_num_vertices", scene).value()[1].tolist()
    case.options["capacity"] = tuple(needs)
    dy = case.cotangent() * np.float32([1, 0])[:, None, None, None]
    expected = case.run(dy)
    assert not expected.pop("flags")[0].any()

    needs[short] -= 1
    case.options["capacity"] = tuple(needs)
    got = case.run(dy)
    assert got.pop("flags")[0].tolist() == [False, True]
    assert_close(got, expected | {"y": np.stack([expected["y"][0], expected["y"][1] * NAN])}, ORDER)
    assert np.isnan(case.run()["logits"][1]).all()


@pytest.mark.parametrize("classes", [2, 3])
def test_a_crf_treats_a_bad_voxel_as_masked_for_the_others(classes):
    case = cases.crf((1, 7, 8, classes))
    mask = np.ones((1, 7, 8), bool)
    mask[0, 3, 4] = False
    dy = case.cotangent() * mask[..., None]
    expected = case.replace(mask=mask).run(dy)
    assert_close(expected["y"][~mask], jax.nn.softmax(case.arrays["logits"][~mask]))
    case.arrays["image"][~mask] = INF
    assert_close(
        case.run(dy), expected | {"y": np.where(mask[..., None], expected["y"], NAN)}, ORDER
    )

    case.arrays["logits"][~mask] = NAN
    case, wanted = case.replace(mask=mask), [expected[name] for name in cases.PARAMS]
    for got, tolerance in ((case.run(dy), ORDER), (case.expected(dy), BACKWARD)):
        assert_close([got[name] for name in cases.PARAMS], wanted, tolerance)


@pytest.mark.parametrize("classes", [2, 6])
def test_infinite_logits(classes):
    case = cases.crf((3, 9, classes))
    logits = case.arrays["logits"]
    logits[0, ::2, 1], logits[1, 4], logits[2, 4, 0] = -INF, -INF, INF
    got = case.run()
    assert not got["y"][0, ::2, 1].any() and np.isfinite(got["logits"][0]).all()
    assert np.isnan(got["y"][1:, 4]).all()


@pytest.mark.parametrize("sigma", [0, -1, NAN])
def test_a_traced_sigma_that_is_not_positive_acts_as_nan(sigma):
    for case, name in (
        (cases.crf((1, 6, 2)), "gaussian_spatial_sigma"),
        (cases.crf((1, 6, 2)), "spacing"),
        (cases.crf((1, 2, 3, 2)), "bilateral_color_sigma"),
        (cases.bilateral((1, 6, 1)), "color_sigma"),
        (cases.bilateral((1, 6, 1), method="lattice"), "spatial_sigma"),
    ):
        assert np.isnan(case.replace(**{name: np.float32(sigma)}).value()).all()


def test_an_infinite_sigma_switches_its_feature_off():
    case = cases.crf((1, 6, 7, 2))
    flat = case.replace(image=np.zeros((1, 6, 7, 1), np.float32)).run()
    assert_close(case.replace(bilateral_color_sigma=np.float32(INF)).run()["y"], flat["y"])


@pytest.mark.parametrize("shape", [(0, 5, 2), (2, 0, 2), (2, 3, 0, 2), (2, 5, 0)])
def test_empty_arrays(shape):
    made = [
        cases.filtering(shape, 2),
        cases.bilateral(shape, padding="EDGE"),
        cases.bilateral(shape, method="lattice"),
    ]
    for case in made + ([cases.crf(shape)] if shape[-1] else []):
        got = case.run()
        assert got["y"].shape == shape and not any(array.any() for array in got.values())


def test_all_masked():
    got = cases.filtering((1, 9, 2), 3).replace(mask=np.zeros((1, 9), bool)).run()
    assert not any(array.any() for array in got.values())


def test_integer_images_are_converted():
    case = cases.crf((1, 6, 7, 2))
    image = (9 * case.arrays["image"]).astype(np.uint8)
    assert_close(case.replace(image=image).value(), case.replace(image=np.float32(image)).value())


def test_a_built_lattice_keeps_its_precision_and_serves_many_values(x64):
    values, features = cases.filtering((2, 30, 3), 2).astype(np.float64, ["values"]).arrays.values()
    lattice = jaxops.permutohedral_lattice(features)
    stack = np.stack([values, 2 * values])
    got = jax.vmap(jaxops.permutohedral_filter, (0, None))(stack, lattice)
    assert got.dtype == np.float64
    np.testing.assert_array_equal(got, got.astype(np.float32))
    _, scanned = jax.lax.scan(
        lambda held, v: (held, jaxops.permutohedral_filter(v, held)), lattice, stack
    )
    assert_close(scanned, got)
    assert_close(got[0], jaxops.permutohedral_filter(values, features))


def test_a_lattice_can_be_exported_and_moved_to_the_cpu():
    values, features = cases.filtering((2, 30, 3), 2).arrays.values()
    exported = jax.export.export(
        jax.jit(jaxops.permutohedral_lattice), disabled_checks=jaxops.EXPORT_CHECKS
    )(features)
    lattice = jax.export.deserialize(exported.serialize()).call(features)
    moved = jax.device_put((values, lattice), jax.devices("cpu")[-1])
    assert_close(jaxops.permutohedral_filter(*moved), jaxops.permutohedral_filter(values, features))


@pytest.mark.parametrize("dims", [3, 8])
@pytest.mark.parametrize("name", ["order", "starts", "vertices", "neighbours", "counts"])
def test_an_altered_lattice_harms_only_its_item(name, dims):
    values, features = cases.filtering((2, 700, 5), dims).arrays.values()
    lattice, rng = jaxops.permutohedral_lattice(features), np.random.default_rng(0)

    @jax.jit
    def both(lattice):
        y, pull_back = jax.vjp(lambda v: jaxops.permutohedral_filter(v, lattice), values)
        return y[0], pull_back(jnp.ones_like(y))[0][0]

    expected, array = both(lattice), lattice._arrays[name]
    for low, high in ((-(2**31), 2**31), (-5, 2 * lattice.capacity)):
        altered = array.at[1].set(rng.integers(low, high, array.shape[1:]).astype(array.dtype))
        assert_close(
            both(dataclasses.replace(lattice, _arrays=lattice._arrays | {name: altered})), expected
        )
