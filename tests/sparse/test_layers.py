"""The layers and backbones, in both frameworks."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx

import jaxops
from tests.helpers import assert_close
from tests.sparse.cases import normal, random_sites, tensor


@pytest.fixture
def x():
    return tensor(
        random_sites(200, (16, 32, 16)), normal(200, 4) + 2, 210, spatial_shape=(16, 32, 16)
    )


def in_both(name, *arguments, **options):
    """The same layer twice, as functions of a call's arguments."""
    layer = getattr(jaxops.nnx, name)(4, *arguments, **options, rngs=nnx.Rngs(0))
    variables = {"params": nnx.to_pure_dict(nnx.state(layer, nnx.Param))}
    linen_layer = getattr(jaxops.linen, name)(*arguments, **options)
    return layer, lambda *a, **k: linen_layer.apply(variables, *a, **k)


def test_convolutions_call_the_functions(x):
    options = {"strides": [2, 1, 2], "padding": 1, "capacity": 2000, "feature_group_count": 2}
    for name, op, more in (
        ("SparseConv3d", jaxops.sparse_conv3d, {"sites": "window"}),
        ("SparseConvTranspose3d", jaxops.sparse_conv3d_transpose, {"output_shape": 9}),
    ):
        layer, linen_layer = in_both(
            name, 6, [3, 2, 1], **options, **more, bias_init=nn.initializers.ones
        )
        assert layer.kernel.shape == (3, 2, 1, 2, 6)
        expected = op(x, layer.kernel[...], layer.bias[...], **options, **more)
        assert_close([nnx.jit(lambda layer, x: layer(x))(layer, x), linen_layer(x)], [expected] * 2)


def test_a_map_supplies_the_geometry_unless_it_contradicts_the_layer(x):
    down = jaxops.sparse_kernel_map(x, kernel_size=2, strides=2)
    for options in ({}, {"strides": 2, "padding": [(0, 1)] * 3, "sites": "floor", "capacity": 210}):
        for layer in in_both("SparseConv3d", 4, 2, **options):
            coarse = layer(x, down)
            assert coarse.stride == (2, 2, 2)
    for layer in in_both("SparseConvTranspose3d", 3, 2, strides=2):
        assert_close(layer(coarse, kmap=down.T), layer(coarse, x))
    for options in (
        {"strides": 1},
        {"padding": 1},
        {"kernel_dilation": 2},
        {"sites": "window"},
        {"capacity": 9},
    ):
        for layer in in_both("SparseConv3d", 4, 2, **options):
            with pytest.raises(
                ValueError, match=f"SparseConv3d: the layer has {next(iter(options))}"
            ):
                layer(x, down)
    with pytest.raises(ValueError, match="in the other direction"):
        in_both("SparseConv3d", 4, 2, strides=2)[0](coarse, down.T)


@pytest.mark.parametrize(("dtype", "expected"), [(None, jnp.float32), (jnp.bfloat16, jnp.bfloat16)])
def test_dtypes_are_promoted_as_in_flax(x, dtype, expected):
    x = x.replace(features=x.features.astype(jnp.float16))
    for layer in in_both("SparseConv3d", 2, 3, dtype=dtype, use_bias=False):
        assert layer(x).features.dtype == expected
    assert jaxops.nnx.SparseBatchNorm(4)(x).features.dtype == jnp.float16


def test_batch_norm_follows_flax(x):
    ours, theirs = (
        kind(4, momentum=0.5, rngs=nnx.Rngs(0))
        for kind in (jaxops.nnx.SparseBatchNorm, nnx.BatchNorm)
    )
    linen_layer = jaxops.linen.SparseBatchNorm(momentum=0.5)
    y, variables = linen_layer.apply(linen_layer.init(jax.random.key(0), x), x, mutable=True)
    assert_close([ours(x).features[:200], y.features[:200]], [theirs(x.features[:200])] * 2)
    statistics = {"mean": theirs.mean[...], "var": theirs.var[...]}

    empty, frozen = x.replace(count=0), theirs(x.features[:200], use_running_average=True)
    assert not ours(empty).features.any()
    assert_close(linen_layer.apply(variables, empty, mutable=True)[1]["batch_stats"], statistics)
    assert_close(linen_layer.apply(variables, x, True).features[:200], frozen)
    assert_close(nnx.view(ours, use_running_average=True)(x).features[:200], frozen)
    ours.eval()
    assert_close(ours(x).features[:200], frozen)
    assert_close({"mean": ours.mean[...], "var": ours.var[...]}, statistics)
    ours.train()
    assert_close(ours(x), y)


def test_batch_norm_shares_its_statistics_over_a_named_axis(x):
    layer = jaxops.linen.SparseBatchNorm(momentum=0, axis_name="i")
    variables = layer.init(jax.random.key(0), x)
    update = jax.vmap(
        lambda n: layer.apply(variables, x.replace(count=n), mutable=True)[1], axis_name="i"
    )
    means = update(np.int32([0, 200]))["batch_stats"]["mean"]
    assert_close(means, np.stack([x.features[:200].mean(0)] * 2))


@pytest.mark.parametrize(
    ("name", "units", "parameters", "widths"),
    [
        ("SparseResNet21D", 21, 2_693_920, [16, 32, 64, 128, 128]),
        ("MinkUNet", 49, 21_721_472, [32, 32, 64, 128, 256, 256, 128, 96, 96]),
    ],
)
def test_backbones_have_their_published_sizes(x, name, units, parameters, widths):
    model = nnx.eval_shape(lambda: getattr(jaxops.nnx, name)(rngs=nnx.Rngs(0)))
    linen_layer = getattr(jaxops.linen, name)(capacities=(9, 8, 7, 6), dtype=jnp.float16)
    outputs, variables = jax.eval_shape(linen_layer.init_with_output, jax.random.key(0), x)
    assert len(model.convs) == len(model.norms) == units
    for params in (nnx.state(model, nnx.Param), variables["params"]):
        assert sum(leaf.size for leaf in jax.tree.leaves(params)) == parameters
    assert [y.features.shape[1] for y in outputs] == widths
    assert [y.capacity for y in outputs[1:5]] == [9, 8, 7, 6]
    assert outputs[-1].features.dtype == jnp.float16


def test_a_backbone_is_the_same_in_both_frameworks(x):
    model = jaxops.nnx.MinkUNet(width_multiplier=1 / 16, rngs=nnx.Rngs(0))

    def variables():
        kinds = {"params": nnx.Param, "batch_stats": nnx.BatchStat}
        states = {name: nnx.to_pure_dict(nnx.state(model, kind)) for name, kind in kinds.items()}
        return {
            name: {
                f"{part}_{i}": unit for part, units in state.items() for i, unit in units.items()
            }
            for name, state in states.items()
        }

    linen_layer = jaxops.linen.MinkUNet(width_multiplier=1 / 16)
    got = jax.jit(lambda variables: linen_layer.apply(variables, x, mutable=True))(variables())
    assert_close(got, (nnx.jit(lambda model: model(x))(model), variables()), 1e-3)
    assert linen_layer.required_capacities(x) == tuple(y.count for y in got[0][1:5])


def test_a_frozen_backbone_fuses_its_own_layers_and_calls_any_others(x):
    class Other(jaxops.nnx.SparseBatchNorm):
        pass

    options = {"width_multiplier": 1 / 8, "capacities": (999,) * 4}
    model = nnx.view(
        jaxops.nnx.SparseResNet21D(**options, rngs=nnx.Rngs(0)), use_running_average=True
    )
    run = nnx.jit(lambda model: model(x))
    linen_layer = jaxops.linen.SparseResNet21D(**options)
    variables = jax.eval_shape(lambda: linen_layer.init(jax.random.key(0), x, True))
    assert jax.tree.structure(variables) == jax.tree.structure(
        jax.eval_shape(linen_layer.init, jax.random.key(0), x)
    )
    for lowered in (
        run.lower(model),
        jax.jit(lambda v: linen_layer.apply(v, x, True)).lower(variables),
    ):
        assert "sparse_conv_v1" in lowered.as_text() and "norm_fwd" not in lowered.as_text()

    fused = run(model)
    model.norms = nnx.List(Other(n.num_features, use_running_average=True) for n in model.norms)
    assert "norm_fwd" in run.lower(model).as_text() and fused[-1].features.any()
    jax.tree.map(np.testing.assert_array_equal, run(model), fused)


def test_wrong_layers_say_why(x):
    rngs = nnx.Rngs(0)
    for build, error, message in (
        (lambda: jaxops.nnx.SparseConv3d(3, 2, 3, rngs=rngs)(x), ValueError, r"must be \(N, 3\)"),
        (
            lambda: jaxops.nnx.SparseConv3d(4, 2, 3, strides=0, rngs=rngs),
            ValueError,
            "strides must",
        ),
        (
            lambda: jaxops.nnx.SparseConv3d(4, 2, 3, feature_group_count=4, rngs=rngs),
            ValueError,
            "output features",
        ),
        (lambda: jaxops.nnx.SparseBatchNorm(4)(x.features), TypeError, "must be a SparseTensor"),
        (lambda: jaxops.nnx.MinkUNet(capacities=(1, 2), rngs=rngs), ValueError, "four static ints"),
        (
            lambda: jaxops.nnx.MinkUNet(width_multiplier=0.01, rngs=rngs),
            ValueError,
            "width_multiplier",
        ),
        (lambda: jaxops.linen.SparseResNet21D().init(rngs(), x), ValueError, "required_capacities"),
        (lambda: jax.jit(jaxops.linen.MinkUNet().required_capacities)(x), TypeError, "outside jit"),
    ):
        with pytest.raises(error, match=message):
            build()
