"""Whole NNX models. test_originals.py holds Flax's layers against PyTorch's own."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxops
from jaxops import convert
from tests.convert.helpers import normal
from tests.helpers import assert_close, build_layer
from tests.meshes import make_mesh


class Model(nnx.Module):
    def __init__(self, dtype=np.float32, **options):
        common = {"rngs": nnx.Rngs(0), "param_dtype": dtype}
        self.stem = nnx.Sequential(
            nnx.Conv(3, 4, (3, 2), use_bias=False, **common), nnx.relu, nnx.BatchNorm(4, **common)
        )
        self.blocks = nnx.List([nnx.Dropout(0.5, rngs=nnx.Rngs(0))])
        self.blocks.append(jaxops.nnx.DeformConv(4, 4, 1, use_bias=False, **common, **options))
        self.heads = nnx.Dict(box=nnx.Linear(4, 8, **common))
        self.gain = nnx.Param(jnp.zeros((2, 4), dtype))
        self.steps, self.cache = nnx.Variable(jnp.int32(0)), nnx.Variable(jnp.ones(2))


STATE = normal(
    stem__0__weight=(4, 3, 3, 2),
    **{f"stem__2__{name}": 4 for name in ("weight", "bias", "running_mean", "running_var")},
    blocks__1__weight=(4, 4, 1, 1),
    blocks__1__conv_offset__weight=(2, 4, 1, 1),
    blocks__1__conv_offset__bias=2,
    heads__box__weight=(8, 4),
    heads__box__bias=8,
    gain=(2, 4),
) | {"stem.2.num_batches_tracked": np.int64(9), "steps": np.int64(7)}


@pytest.mark.parametrize("build", [Model, lambda: nnx.eval_shape(Model)], ids=["real", "abstract"])
def test_every_part_is_found_by_its_name(build):
    model = build()
    convert.from_mmcv(model, {f"module.{key}": value for key, value in STATE.items()}, "module")
    conv, _, norm = model.stem.layers
    pairs = [
        (conv.kernel, np.einsum("oihw->hwio", STATE["stem.0.weight"])),
        (norm.scale, STATE["stem.2.weight"]),
        (norm.var, STATE["stem.2.running_var"]),
        (model.blocks[1].offset_predictor.bias, STATE["blocks.1.conv_offset.bias"]),
        (model.heads["box"].kernel, STATE["heads.box.weight"].T),
        (model.gain, STATE["gain"]),
        (model.steps, np.int32(7)),
    ]
    for variable, expected in pairs:
        np.testing.assert_array_equal(variable[...], expected, strict=True)


def test_arrays_keep_their_dtype_and_sharding():
    model, sharding = Model(jnp.bfloat16), NamedSharding(make_mesh(AxisType.Auto), P(None, "data"))
    model.heads["box"].kernel.set_value(jax.device_put(model.heads["box"].kernel[...], sharding))
    convert.from_mmcv(model, STATE)
    kernel = model.heads["box"].kernel.get_value()
    assert (kernel.dtype, kernel.sharding) == (jnp.bfloat16, sharding)
    assert model.stem.layers[2].var.dtype == np.float32 and not model.gain.get_value().committed


def test_one_error_lists_every_fault_and_the_model_stays_as_it_was():
    state, model = dict(STATE), Model()
    state["head.box.weight"] = state.pop("heads.box.weight")
    state["stem.2.bias"], state["heads.box.bias"] = state["heads.box.bias"], state["stem.2.bias"]
    before = jax.device_get(nnx.state(model, (nnx.Param, nnx.BatchStat)))
    with pytest.raises(ValueError, match="from_mmcv: the state dict does not fit") as error:
        convert.from_mmcv(model, state)
    assert sorted(line.strip() for line in str(error.value).splitlines()[1:]) == [
        "'head.box.weight' is extra; the model's nearest is 'heads.box.weight'",
        "'heads.box.bias' has shape (4,), not (8,); the nearest key of that shape is 'stem.2.bias'",
        "'heads.box.weight' is missing; the nearest key is 'head.box.weight'",
        "'stem.2.bias' has shape (8,), not (4,); the nearest key of that shape is 'heads.box.bias'",
    ]
    assert_close(nnx.state(model, (nnx.Param, nnx.BatchStat)), before, 0)


def test_a_refusal_says_where_the_layer_is():
    with pytest.raises(ValueError, match=r"from_mmcv: at 'blocks.1': .*mask_scale=1"):
        convert.from_mmcv(Model(modulated=True), STATE)
    with pytest.raises(TypeError, match=r"at 'blocks.1': .*no rule for DeformConv"):
        convert.from_spconv(Model(), STATE)


@pytest.mark.parametrize(
    ("kind", "message"), [(nnx.Conv, "padding=p"), (nnx.ConvTranspose, r"q \+ output_padding")]
)
def test_flax_s_same_padding_is_refused_where_pytorch_has_none_like_it(kind, message):
    layer = kind(2, 2, (3, 3), 2, use_bias=False, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match=message):
        convert.from_torchvision(layer, normal(weight=(2, 2, 3, 3)))


@pytest.mark.parametrize("transpose_kernel", [False, True])
def test_a_transposed_convolution_stamps_its_weight(transpose_kernel):
    """PyTorch's adds weight[i] times each input of channel i to the window at stride * place."""
    state, x = normal(weight=(2, 3, 2, 4)), normal(x=(1, 2, 2))["x"]
    layer = nnx.ConvTranspose(
        2, 3, (2, 4), (2, 4), use_bias=False, transpose_kernel=transpose_kernel, rngs=nnx.Rngs(0)
    )
    convert.from_torchvision(layer, state)
    assert_close(layer(x), np.einsum("pqi,iohw->phqwo", x, state["weight"]).reshape(2, 8, 3))


def test_a_layer_that_is_used_twice_needs_one_value():
    shared, state = nnx.Embed(3, 2, rngs=nnx.Rngs(0)), normal(a__weight=(3, 2), b__weight=(3, 2))
    with pytest.raises(ValueError, match=r"a\.embedding and b\.embedding are one variable"):
        convert.from_transformers(nnx.Dict(a=shared, b=shared), state)
    convert.from_transformers(nnx.Dict(a=shared, b=shared), state | {"b.weight": state["a.weight"]})
    np.testing.assert_array_equal(shared.embedding[...], state["a.weight"])


def test_a_subclass_of_a_layer_may_have_more_parts():
    class Normalised(nnx.Conv):
        def __init__(self):
            super().__init__(2, 4, 3, use_bias=False, feature_group_count=2, rngs=nnx.Rngs(0))
            self.norm = nnx.GroupNorm(4, 2, use_bias=False, rngs=nnx.Rngs(0))

    layer, state = Normalised(), normal(weight=(4, 1, 3), norm__weight=4)
    convert.from_torchvision(layer, state)
    np.testing.assert_array_equal(layer.norm.scale[...], state["norm.weight"])
    np.testing.assert_array_equal(layer.kernel[...], state["weight"].T)


def test_generative_applies_to_the_layers_that_generate():
    def layer(name, **options):
        return build_layer("nnx", name, 4, 5, 3, use_bias=False, **options)

    up = layer("SparseConvTranspose3d", strides=2, padding=1, capacity=9)
    model, kernel = nnx.Sequential(layer("SparseConv3d"), up), normal(k=(27, 4, 5))["k"]
    convert.from_torchsparse(model, {"0.kernel": kernel, "1.kernel": kernel}, generative=True)
    np.testing.assert_array_equal(up.kernel[...], model.layers[0].kernel[::-1, ::-1, ::-1])


def test_a_fault_in_an_attention_or_a_filter_is_listed_with_the_others():
    attention = build_layer("nnx", "DeformAttention", None, 4, 2, (1,))
    with pytest.raises(ValueError, match=r"(?s)'0.value_proj.bias' is missing.*'1.weight' is miss"):
        model = nnx.Sequential(attention, nnx.Linear(1, 1, rngs=nnx.Rngs(0)))
        convert.from_transformers(model, {"0.n_points_scale": np.ones(7)})
    bilateral = build_layer("nnx", "BilateralFilter", None, (1.0,), 1.0)
    with pytest.raises(ValueError, match=r"(?s)'0.sigma_x' is missing.*'1.sigma_x' is missing"):
        convert.from_monai(nnx.Sequential(bilateral, nnx.clone(bilateral)), {"0.sigma_y": 1.0})
