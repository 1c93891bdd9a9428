import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx

import jaxops
from tests.helpers import assert_close

KEY = jax.random.key(0)
X = np.random.default_rng(0).normal(size=(2, 6, 7, 4)).astype(np.float32)
LAYERS = {
    "conv": ("DeformConv", {}),
    "conv_modulated": ("DeformConv", {"modulated": True, "offset_group_count": 2, "strides": 2}),
    "conv_depthwise": ("DeformConv", {"feature_group_count": 4, "use_bias": False, "padding": 2}),
    "kernel": ("DeformKernel", {"kernel_offset_group_count": 2, "scope_size": [5, 4]}),
    "kernel_global": ("DeformKernel", {"local": False, "clip_to_scope": True}),
    "kernel_both": ("DeformKernel", {"deform_input": True, "modulated": True, "max_offset": 1}),
    "cond": ("CondConv", {"num_experts": 3, "kernel_dilation": 2, "feature_group_count": 2}),
}


def linen_layer(name, **more):
    kind, options = LAYERS[name]
    return getattr(jaxops.linen, kind)(4, 3, **options, **more)


def nnx_layer(name, **more):
    kind, options = LAYERS[name]
    return getattr(jaxops.nnx, kind)(4, 4, 3, **options, **more, rngs=nnx.Rngs(0))


def shaken(tree, scale=0.3):
    rng = np.random.default_rng(1)
    return jax.tree.map(lambda a: (a + scale * rng.normal(size=a.shape)).astype(a.dtype), tree)


def with_bias(variables, predictor, value):
    params = variables["params"]
    bias = jnp.broadcast_to(value, params[predictor]["bias"].shape)
    return {"params": {**params, predictor: {**params[predictor], "bias": bias}}}


def test_parameter_names_and_shapes():
    """Checkpoints store these."""

    def shapes(name):
        return jax.tree.map(jnp.shape, jax.eval_shape(linen_layer(name).init, KEY, X))

    def conv(features):
        return {"kernel": (3, 3, 4, features), "bias": (features,)}

    assert shapes("conv_modulated") == {"params": {**conv(4), "offset_predictor": conv(54)}}
    assert shapes("conv_depthwise") == {
        "params": {"kernel": (3, 3, 1, 4), "offset_predictor": conv(18)}
    }
    scope = {"kernel": (4, 4, 4, 4), "bias": (4,)}
    assert shapes("kernel_both") == {
        "params": {**scope, "kernel_offset_predictor": conv(18), "offset_predictor": conv(27)}
    }
    assert shapes("kernel_global") == {
        "params": {**scope, "kernel_offset_predictor": {"kernel": (4, 18), "bias": (18,)}}
    }
    assert shapes("cond") == {
        "params": {
            "kernel": (3, 3, 3, 2, 4),
            "bias": (4,),
            "gate": {"kernel": (4, 3), "bias": (3,)},
        }
    }


@pytest.mark.parametrize("name", LAYERS)
def test_nnx_equals_linen_and_every_parameter_learns(name):
    layer, module = linen_layer(name), nnx_layer(name)
    graph, state = nnx.split(module)
    fresh = nnx.to_pure_dict(state)
    for predictor in fresh.keys() - {"kernel", "bias"}:
        assert not any(leaf.any() for leaf in jax.tree.leaves(fresh[predictor]))
    params = shaken(layer.init(KEY, X)["params"])
    assert jax.tree.map(jnp.shape, fresh) == jax.tree.map(jnp.shape, params)
    nnx.replace_by_pure_dict(state, params)

    expected = jax.jit(jax.value_and_grad(lambda p: (layer.apply({"params": p}, X) ** 2).sum()))
    loss, gradients = nnx.jit(nnx.value_and_grad(lambda m: (m(X) ** 2).sum()))(
        nnx.merge(graph, state)
    )
    assert_close((loss, nnx.to_pure_dict(gradients)), expected(params))
    assert all(leaf.any() for leaf in jax.tree.leaves(gradients))


@pytest.mark.parametrize("name", ["conv", "conv_modulated", "conv_depthwise"])
def test_a_fresh_deform_conv_equals_flax_conv(name):
    layer = linen_layer(name, bias_init=nn.initializers.normal(1.0))
    variables = layer.init(KEY, X)
    shared = ("strides", "padding", "feature_group_count", "use_bias")
    conv = nn.Conv(4, (3, 3), **{option: getattr(layer, option) for option in shared})
    assert_close(layer.apply(variables, X), conv.apply(variables, X))


@pytest.mark.parametrize("name", ["conv_modulated", "kernel_global", "cond"])
def test_any_number_of_leading_axes(name):
    layer = linen_layer(name)
    variables = shaken(layer.init(KEY, X[0]))
    y = layer.apply(variables, X)
    assert_close(layer.apply(variables, X[1]), y[1])
    assert_close(layer.apply(variables, X[:, None, None]), y[:, None, None])
    assert layer.apply(variables, X[:0]).shape == y[:0].shape


@pytest.mark.parametrize("name", ["conv", "kernel_both", "cond"])
@pytest.mark.parametrize(
    ("x_dtype", "options"),
    [
        ("bfloat16", {}),
        ("uint8", {}),
        ("float32", {"dtype": jnp.bfloat16}),
        ("float16", {"param_dtype": jnp.float16}),
    ],
)
def test_dtypes_are_promoted_as_in_flax(name, x_dtype, options):
    x = jax.ShapeDtypeStruct(X.shape, x_dtype)
    with jax.numpy_dtype_promotion("standard"):
        expected, plain = jax.eval_shape(nn.Conv(4, (3, 3), **options).init_with_output, KEY, x)
    got, variables = jax.eval_shape(linen_layer(name, **options).init_with_output, KEY, x)
    assert got.dtype == jax.eval_shape(nnx_layer(name, **options), x).dtype == expected.dtype
    assert {leaf.dtype for leaf in jax.tree.leaves(variables)} == {plain["params"]["kernel"].dtype}


def test_predicted_offsets_are_not_rounded_to_16_bits():
    layer = jaxops.linen.DeformConv(1, 1, dtype=jnp.bfloat16, kernel_init=nn.initializers.ones)
    x = (np.arange(20) == 17).astype(np.float32).reshape(1, 20, 1)
    variables = with_bias(layer.init(KEY, x), "offset_predictor", jnp.array([0, 16 + 1 / 32]))
    assert layer.apply(variables, x)[0, 0, 0] == 1 / 32


def test_the_mask_is_a_scaled_sigmoid_after_the_offsets():
    layer = jaxops.linen.DeformConv(4, 3, modulated=True, mask_scale=1.0)
    values = np.random.default_rng(0).normal(size=27).astype(np.float32)
    variables = with_bias(layer.init(KEY, X), "offset_predictor", values)
    offsets, logits = np.split(np.broadcast_to(values, (2, 6, 7, 27)), [18], -1)
    kernel = variables["params"]["kernel"]
    expected = jaxops.reference.deform_conv2d(X, offsets, kernel, jax.nn.sigmoid(logits))
    assert_close(layer.apply(variables, X), expected)


def test_supplied_offsets_are_clipped_with_the_whole_gradient_at_the_ends():
    layer = jaxops.nnx.DeformConv(4, 4, 3, predict_offsets=False, max_offset=1.5, rngs=nnx.Rngs(0))
    assert set(nnx.state(layer)) == {"kernel", "bias"}
    rng = np.random.default_rng(0)
    offsets = rng.choice(np.float32([-9, -1.5, 0.3, 1.5, np.inf]), (2, 6, 7, 18))
    mask = rng.random((2, 6, 7, 9), np.float32)
    got = jax.value_and_grad(lambda o: layer(X, o, mask).sum())(offsets)
    plain = lambda o: jaxops.deform_conv2d(X, o, layer.kernel[...], mask).sum()  # noqa: E731
    value, gradient = jax.value_and_grad(plain)(offsets.clip(-1.5, 1.5))
    assert_close(got, (value, np.where(np.abs(offsets) <= 1.5, gradient, 0)))
    offsets[0, 0, 0, 0] = np.nan
    assert np.isnan(layer(X[0], offsets[0])[0, 0]).all()


def test_clip_to_scope():
    def loss(bias, clip):
        layer = jaxops.linen.DeformKernel(4, 3, scope_size=(3, 5), clip_to_scope=clip)
        return layer.apply(with_bias(layer.init(KEY, X), "kernel_offset_predictor", bias), X).sum()

    # A fresh layer's first and last rows of taps sit on the ends of this scope.
    zeros = jnp.zeros(18)
    assert_close(jax.grad(loss)(zeros, True), jax.grad(loss)(zeros, False))
    to_corner = np.float32([(2 - i, -1 - j) for i in range(3) for j in range(3)]).ravel()
    assert_close(loss(jnp.tile(jnp.array([50.0, -50.0]), 9), True), loss(to_corner, False))
    assert np.isnan(loss(zeros.at[3].set(np.nan), True))


def test_cond_conv_mixes_experts_for_each_image():
    layer = linen_layer("cond")
    experts = layer.init(KEY, X)["params"]["kernel"]
    assert not np.allclose(experts[0], experts[1])
    assert 0.8 < experts.std() * np.sqrt(3 * 3 * 2) < 1.2
    params = shaken(layer.init(KEY, X))["params"]
    gates = jax.nn.sigmoid(X.mean((1, 2)) @ params["gate"]["kernel"] + params["gate"]["bias"][None])
    conv = nn.Conv(4, (3, 3), kernel_dilation=2, feature_group_count=2)
    for image, gate, y in zip(X, gates, layer.apply({"params": params}, X), strict=True):
        mixed = {"kernel": jnp.tensordot(gate, params["kernel"], 1), "bias": params["bias"]}
        assert_close(y, conv.apply({"params": mixed}, image))


OFFSETS = np.zeros((2, 6, 7, 18), np.float32)


@pytest.mark.parametrize(
    ("kind", "options", "arguments", "message"),
    [
        ("DeformConv", {}, (X, OFFSETS), "predict_offsets=False"),
        ("DeformConv", {}, (X, None, OFFSETS[..., :9]), "predict_offsets=False"),
        ("DeformConv", {"predict_offsets": False}, (X,), "pass offsets"),
        ("DeformConv", {"predict_offsets": False}, (X, OFFSETS[0]), "leading axes of x"),
        ("DeformConv", {"predict_offsets": False, "modulated": True}, (X, OFFSETS), "modulated"),
        ("DeformConv", {"max_offset": -1}, (X,), "max_offset must be"),
        ("DeformConv", {"offset_group_count": 3}, (X,), "offset_group_count=3"),
        ("DeformKernel", {"modulated": True}, (X,), "deform_input=True"),
        ("DeformKernel", {"max_offset": 2.0}, (X,), "deform_input=True"),
        ("DeformKernel", {"offset_group_count": 2}, (X,), "deform_input=True"),
        ("DeformKernel", {"scope_size": 0}, (X,), "scope_size must be"),
        ("CondConv", {"num_experts": 0}, (X,), "num_experts must be"),
        ("CondConv", {"feature_group_count": 3}, (X,), "feature_group_count=3"),
        ("CondConv", {"padding": "CAUSAL"}, (X,), "padding must be"),
        ("CondConv", {}, (X[0, 0],), r"x must have shape \(\.\.\., H, W, C\)"),
    ],
)
def test_wrong_uses(kind, options, arguments, message):
    with pytest.raises(ValueError, match=f"^{kind}: .*{message}"):
        getattr(jaxops.linen, kind)(4, 3, **options).init(KEY, *arguments)
    with pytest.raises(ValueError, match=f"^{kind}: .*{message}"):
        getattr(jaxops.nnx, kind)(4, 4, 3, **options, rngs=nnx.Rngs(0))(*arguments)


def test_channels_first_input_is_named():
    with pytest.raises(ValueError, match="channels-first"):
        nnx_layer("conv")(X.transpose(0, 3, 1, 2))


@pytest.mark.parametrize("name", LAYERS)
def test_a_16_bit_layer_saves_no_wider_copy_of_its_input(name):
    x = jax.ShapeDtypeStruct((2, 12, 14, 4), jnp.bfloat16)
    layer = linen_layer(name, dtype=jnp.bfloat16)
    variables = jax.eval_shape(layer.init, KEY, x)
    saved = jax.eval_shape(lambda *given: jax.vjp(layer.apply, *given)[1], variables, x)
    copies = [array for array in jax.tree.leaves(saved) if array.size == x.size]
    assert copies and all(array.dtype == x.dtype for array in copies)


def test_a_16_bit_layer_predicts_its_offsets_in_float32():
    layer = nnx_layer("conv", dtype=jnp.bfloat16, param_dtype=jnp.bfloat16)
    layer.offset_predictor.kernel[...] = jnp.full((3, 3, 4, 18), 0.3, jnp.bfloat16)
    x = X.astype(jnp.bfloat16)
    assert_close(layer.offset_predictor(x), layer.offset_predictor(x.astype(np.float32)), 0)
