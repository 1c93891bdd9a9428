"""`DeformAttention` in both frameworks, and its converters."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxops
from jaxops import convert
from tests.convert.helpers import both_frameworks, loaded, normal
from tests.helpers import TOLERANCE, assert_close, build_layer

SHAPES = ((3, 8), (2, 4), (1, 2))


def build(framework, *arguments, **options):
    return build_layer(framework, "DeformAttention", None, *arguments, **options)


def inputs(reference=(3, 2)):
    drawn = normal(query=(2, 5, 8), value=(2, 34, 8), reference=(2, 5, *reference))
    return drawn["query"], 0.5 + drawn["reference"] / 2, drawn["value"]


def state(samples=24):
    widths = {"sampling_offsets": 2 * samples, "attention_weights": samples}
    widths |= {"value_proj": 8, "output_proj": 8}
    return normal(
        **{f"{name}__weight": (width, 8) for name, width in widths.items()},
        **{f"{name}__bias": (width,) for name, width in widths.items()},
    )


def trained(framework, **options):
    layer = loaded(convert.from_transformers, build(framework, 8, 2, (3, 6, 3), **options), state())
    return functools.partial(layer, spatial_shapes=SHAPES)


@pytest.mark.parametrize("reference", [(3, 2), (3, 4)], ids=["points", "boxes"])
def test_the_frameworks_agree_and_one_reference_serves_all_levels(reference):
    query, references, value = inputs(reference)
    one = references[:, :, :1]
    expected = jax.jit(trained("linen"))(query, one.repeat(3, 2), value)
    assert_close(jax.jit(trained("nnx"))(query, one, value), expected)


@both_frameworks
def test_an_offset_of_one_in_x_moves_one_column(framework):
    weights = {
        "sampling_offsets.weight": np.zeros((2, 1)),
        "sampling_offsets.bias": np.float32([1, 0]),
        "attention_weights.weight": np.zeros((1, 1)),
        "attention_weights.bias": np.zeros(1),
    }
    layer = loaded(convert.from_transformers, build(framework, 1, 1, (1,), project=False), weights)
    value, at_pixel_10 = jnp.arange(24.0).reshape(1, 24, 1), jnp.array([[[[2.5 / 8, 0.5]]]])
    assert layer(value[:, :1], at_pixel_10, value, spatial_shapes=[(3, 8)]).item() == 11


def test_a_masked_nan_reaches_no_gradient():
    query, references, value = inputs()
    mask = np.arange(68).reshape(2, 34) % 5 > 0
    layer = build("linen", 8, 2, (3, 6, 3))

    @jax.jit
    @functools.partial(jax.value_and_grad, argnums=(0, 1))
    def total(variables, value):
        return layer.apply(variables, query, references, value, mask, spatial_shapes=SHAPES).sum()

    variables = convert.from_mmcv(layer, state())
    got = total(variables, np.where(mask[..., None], value, np.nan))
    assert_close(got, total(variables, value))
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(got))


@both_frameworks
def test_bfloat16_keeps_its_locations_in_float32_and_saves_no_wide_query(framework):
    query, references, value = inputs()
    layer, narrow = trained(framework, dtype=jnp.bfloat16), query.astype(jnp.bfloat16)
    y, pull_back = jax.jit(lambda q: jax.vjp(lambda q: layer(q, references, value), q))(narrow)
    assert y.dtype == jnp.bfloat16
    assert_close(y, jax.jit(trained(framework))(query, references, value), TOLERANCE["bfloat16"])
    saved = {(leaf.shape, leaf.dtype.name) for leaf in jax.tree.leaves(pull_back)}
    assert ((2, 5, 2, 12, 2), "float32") in saved and (query.shape, "float32") not in saved


def test_a_fresh_layer():
    layer = jaxops.nnx.DeformAttention(8, 4, [2, 1], value_features=12, rngs=nnx.Rngs(0))
    directions = np.float32([[1, 0], [0, 1], [-1, 0], [0, -1]])
    expected = directions[:, None] * np.float32([1, 2, 1])[:, None]
    assert_close(layer.sampling_offsets.bias[...], expected.ravel())
    assert not layer.sampling_offsets.kernel[...].any()
    assert not layer.attention_weights.kernel[...].any()
    assert layer.value_proj.kernel.shape == (8, 12) and layer.output_proj.kernel.shape == (12, 8)


@both_frameworks
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_heads": 3}, "num_heads=3 does not divide"),
        ({"num_points": 4}, "an entry for each level"),
        ({"project": False, "value_features": 8}, "value_features needs project=True"),
    ],
)
def test_wrong_options(framework, options, message):
    with pytest.raises(ValueError, match=message):
        convert.from_mmcv(build(framework, 8, **options), state())


def test_wrong_inputs():
    layer, (query, references, value) = trained("linen"), inputs()
    with pytest.raises(ValueError, match=r"reference_points must be .* add \[:, :, None\]"):
        layer(query, references[:, :, 0], value)
    with pytest.raises(ValueError, match="with the batch first"):
        layer(query, references, value.swapaxes(0, 1))


@both_frameworks
@pytest.mark.parametrize("key", ["n_points_scale", "num_points_scale"])
def test_a_stored_scale_must_agree_with_the_points(framework, key):
    scales = {key: 1 / np.float32([3] * 3 + [6] * 6 + [3] * 3)}
    variables = convert.from_transformers(build(framework, 8, 2, (3, 6, 3)), state() | scales)
    assert len(jax.tree.leaves(variables)) == 8
    with pytest.raises(ValueError, match=rf"{key} is .* num_points=\(4, 4, 4\)"):
        convert.from_transformers(build(framework, 8, 2, (4, 4, 4)), state() | scales)


def test_keys_that_do_not_fit_are_named():
    layer = build("linen", 8, 2, (4, 4), project=False)
    with pytest.raises(ValueError, match=r"(?s)has shape \(48, 8\).*'value_proj.weight' is extra"):
        convert.from_deformable_detr(layer, state())
