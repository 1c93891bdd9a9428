"""`deform_attention2d`: its values, its edge cases, and the faults reported of its originals."""

import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.deform.attention.cases import attention
from tests.helpers import (
    DTYPES,
    Case,
    abstract,
    assert_close,
    assert_matches_reference,
    assert_refused_while_tracing,
)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("channels", [5, 32])
def test_each_dtype(dtype, channels):
    case = attention(2, 140, 2, channels, ((7, 9), (4, 5), (1, 3)), (3, 6, 3), masked=True)
    assert_matches_reference(case, dtype, rounded=("value",))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_16_bit_locations_and_weights(dtype):
    assert_matches_reference(attention(shapes=((4, 8), (2, 1)), channels=8), dtype)


@pytest.mark.parametrize(("channels", "points"), [(1, 1), (20, 37), (72, 5), (300, 2), (33, 9)])
def test_any_number_of_channels_and_points(channels, points):
    assert_matches_reference(attention(1, 9, 3, channels, ((3, 5),), (points,)))


@hypothesis.settings(max_examples=6)
@hypothesis.given(st.lists(st.tuples(*[st.integers(1, 5)] * 3), min_size=1, max_size=4))
def test_it_is_a_weighted_sum_of_grid_samples(levels):
    shapes, points = [level[:2] for level in levels], [level[2] for level in levels]
    case = attention(heads=1, shapes=shapes, points=points)

    @jax.jit
    def by_levels(value, locations, weights):
        images = jnp.split(value[:, :, 0], np.cumsum(np.prod(shapes, 1))[:-1], 1)
        grids = jnp.split(2 * locations - 1, np.cumsum(points)[:-1], 3)
        samples = [
            jaxops.grid_sample(image.reshape(2, *shape, -1), grid)
            for image, shape, grid in zip(images, shapes, grids, strict=True)
        ]
        return (jnp.concatenate(samples, 3) * weights[..., None]).sum(3)

    assert_close(case.value(), by_levels(**case.arrays))


@pytest.mark.hostile
@pytest.mark.parametrize("place", [np.inf, -np.inf, 1e32, -1e32, -0.2, 1.125])
def test_a_far_point_adds_nothing_and_has_no_gradient(place):
    case = attention()
    locations, weights = case.arrays["locations"].copy(), case.arrays["weights"].copy()
    locations[..., 0, 0], weights[..., 0] = place, 0
    got, expected = case.replace(locations=locations).run(), case.replace(weights=weights).run()
    expected["weights"] = expected["weights"] * np.float32([0, 1, 1])
    assert_close(got, expected)


@pytest.mark.hostile
@pytest.mark.parametrize(
    ("name", "bad"), [("locations", np.nan), ("weights", np.nan), ("weights", -np.inf)]
)
@pytest.mark.parametrize("has_cotangent", [False, True])
def test_an_invalid_point_spoils_its_own_head_alone(name, bad, has_cotangent):
    case, point = attention(), (1, 2, 0, 1)
    case.arrays["locations"][point] = 5  # far away
    dy = case.cotangent()
    dy[point[:3]] *= np.float32([0, 0, 0, has_cotangent])
    expected = jax.tree.map(np.copy, case.run(dy))
    expected["y"][point[:3]] = np.nan
    expected["locations"][point] = expected["weights"][point] = np.nan if has_cotangent else 0
    case.arrays[name][(*point, 1)[: case.arrays[name].ndim]] = bad
    assert_close(case.run(dy), expected)


def on_a_row(value, positions, mask=None):
    """Each query reads one position in a level of 1 x 4 pixels."""
    locations = np.stack([(np.float32(positions) + 0.5) / 4, np.full(len(positions), 0.5)], -1)
    arrays = {
        "value": np.float32(value).reshape(1, 4, 1, 1),
        "locations": np.float32(locations).reshape(1, -1, 1, 1, 2),
        "weights": np.ones((1, len(positions), 1, 1), np.float32),
    } | ({} if mask is None else {"mask": np.bool_([mask])})
    case = Case("deform_attention2d", arrays, {"spatial_shapes": [(1, 4)], "num_points": [1]})
    return case.run(np.ones_like(case.cotangent()))


def test_a_whole_position_has_the_right_hand_slope():
    got = on_a_row([1, 3, 7, 15], [-1, 0, 2, 3, 4])
    assert got["y"].ravel().tolist() == [0, 1, 7, 15, 0]
    assert (got["locations"][..., 0].ravel() / 4).tolist() == [1, 2, 8, -15, 0]


def test_a_nan_pixel_reaches_the_cells_that_hold_it_unless_it_is_masked():
    value, positions = [1, 2, np.nan, 4], [0.5, 1, 2.5, 3]
    assert_close(on_a_row(value, positions)["y"].ravel(), np.float32([1.5, np.nan, np.nan, 4]))
    masked = on_a_row(value, positions, [1, 1, 0, 1])
    assert masked["y"].ravel().tolist() == [1.5, 2, 2, 4]
    assert masked["value"].ravel().tolist() == [0.5, 1.5, 0, 1.5]
    assert np.isfinite(masked["locations"]).all()


@pytest.mark.parametrize(("batch", "queries"), [(0, 3), (2, 0)])
def test_no_images_or_no_queries(batch, queries):
    got = attention(batch, queries).run()
    assert got["y"].shape == (batch, queries, 2, 4) and not got["value"].any()


@pytest.mark.parametrize("channels", [1, 4])
def test_millions_of_points_on_one_pixel(channels):
    def mean(value, locations, weights):
        levels = {"spatial_shapes": [(2, 2)], "num_points": [7]}
        return jaxops.deform_attention2d(value, locations, weights, **levels).mean()

    rows = (1, 300_000, 1, 7)
    arrays = jnp.ones((1, 4, 1, channels)), jnp.full((*rows, 2), 0.25), jnp.full(rows, 1 / 7)
    got = jax.jit(jax.grad(mean))(*arrays)
    assert_close(got, jnp.zeros_like(got).at[0, 0].set(1 / channels), 1e-4)


@pytest.mark.parametrize(
    "sizes",
    [(154, 5, 2, 32, ((44, 44), (22, 22), (11, 11)), (4,) * 3), (4, 900, 8, 32, ((9, 9),), (4,))],
    ids=["a video of 154 frames", "blocks of queries that span images"],
)
def test_each_image_equals_itself_taken_singly(sizes):
    case = attention(*sizes)
    dy, function = case.cotangent(), case._both_passes(jaxops)
    singly = [
        function({name: a[i : i + 1] for name, a in case.arrays.items()}, dy[i : i + 1])
        for i in range(len(dy))
    ]
    assert_close(case.run(dy), jax.tree.map(lambda *parts: np.concatenate(parts), *singly))


def test_every_device():
    case = attention()
    for device in jax.devices():
        got = jax.jit(case.function())(jax.device_put(case.arrays, device))
        assert got.devices() == {device}
        assert_close(got, case.value(), 0)


@pytest.mark.large
def test_over_2_to_the_31_elements():
    shape = (4100, 2048)
    value = jnp.zeros((1, shape[0] * shape[1], 8, 32), jnp.bfloat16).at[0, -1].set(2)
    last = jnp.broadcast_to(1 - 0.5 / jnp.float32(shape[::-1]), (1, 1, 8, 1, 2))

    def total(value):
        levels = {"spatial_shapes": [shape], "num_points": [1]}
        return jaxops.deform_attention2d(value, last, jnp.ones((1, 1, 8, 1)), **levels).sum()

    y, gradient = jax.jit(jax.value_and_grad(total))(value)
    assert_close((y, gradient[0, -1]), (np.float32(512), np.ones((8, 32))), 1e-2)


GOOD = {
    "value": abstract(2, 14, 2, 4),
    "locations": abstract(2, 3, 2, 3, 2),
    "weights": abstract(2, 3, 2, 3),
    "spatial_shapes": ((3, 4), (2, 1)),
    "num_points": (2, 1),
}


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"spatial_shapes": ((3, 4), (2, 2))}, ValueError, "add up to 16 pixels"),
        ({"spatial_shapes": abstract(2, 2, dtype=np.int32)}, ValueError, "static, but is traced"),
        ({"spatial_shapes": (14, 1)}, ValueError, r"pairs \(H, W\)"),
        ({"num_points": 4}, ValueError, r"pass \(4,\) \* L"),
        ({"num_points": (3,)}, ValueError, "2 levels, but num_points has 1"),
        ({"num_points": (3, 0)}, ValueError, "positive ints"),
        ({"locations": abstract(2, 3, 2, 1, 3, 2)}, ValueError, "Merge the axes"),
        ({"locations": abstract(1, 3, 2, 3, 2)}, ValueError, r"\(2, Q, 2, 3, 2\)"),
        ({"weights": abstract(2, 3, 2, 1)}, ValueError, "weights must be"),
        ({"value": abstract(2, 14, 2, 0)}, ValueError, "from 1 to"),
        ({"value": abstract(2, 14, 2, 4, dtype=np.int32)}, TypeError, "value must be float32"),
        ({"mask": abstract(2, 14)}, TypeError, "mask must be bool"),
        ({"mask": abstract(14, dtype=bool)}, ValueError, r"mask must be \(N, S\)"),
    ],
)
def test_wrong_calls(changes, error, message):
    modules = jaxops, jaxops.reference
    assert_refused_while_tracing("deform_attention2d", GOOD | changes, error, message, modules)
