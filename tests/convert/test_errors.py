import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jaxops import convert
from tests.convert.helpers import both_frameworks, normal
from tests.helpers import build_layer

PACK = normal(weight=(5, 4, 3, 3), bias=5, conv_offset__weight=(18, 4, 3, 3), conv_offset__bias=18)
MODEL = {f"stage.{n}.{key}": value for n in (1, 10) for key, value in PACK.items()}


@both_frameworks
def test_every_fault_is_named_at_once(framework):
    state = MODEL | {"stage.1.conv_offset.bias": np.zeros(27), "stage.1.gamma": np.zeros(5)}
    del state["stage.1.bias"]
    with pytest.raises(ValueError, match="from_mmcv: the state dict does not fit") as error:
        convert.from_mmcv(build_layer(framework, "DeformConv", 4, 5, 3), state, "stage.1")
    assert [line.strip() for line in str(error.value).splitlines()[1:]] == [
        "'stage.1.bias' is missing; the nearest key is 'stage.1.gamma'",
        "'stage.1.conv_offset.bias' has shape (27,), not (18,)",
        "'stage.1.gamma' is extra; the model's nearest is 'stage.1.bias'",
    ]


def test_a_fault_leaves_the_layer_alone():
    layer = build_layer("nnx", "DeformConv", 4, 5, 3)
    before = np.array(layer.kernel[...])
    with pytest.raises(ValueError, match="'more' is extra"):
        convert.from_mmcv(layer, PACK | {"more": 1.0})
    np.testing.assert_array_equal(layer.kernel[...], before)


@both_frameworks
@pytest.mark.parametrize("weight", [np.zeros(()), np.zeros((5, 0, 3, 3)), np.zeros((3, 3, 4, 5))])
def test_a_misshapen_kernel_is_named(framework, weight):
    with pytest.raises(ValueError, match="'weight' has shape"):
        convert.from_mmcv(build_layer(framework, "DeformConv", 4, 5, 3), PACK | {"weight": weight})


@both_frameworks
@pytest.mark.parametrize("prefix", ["stage.1", "stage.10."])
def test_parameters_take_the_layer_s_dtype(framework, prefix):
    layer = build_layer(framework, "DeformConv", 4, 5, 3, param_dtype=jnp.bfloat16)
    state = {key: value.astype(np.float16) for key, value in MODEL.items()}
    bias = convert.from_mmcv(layer, state, prefix)["params"]["offset_predictor"]["bias"]
    assert bias.dtype == jnp.bfloat16
    np.testing.assert_allclose(bias.astype(np.float32), PACK["conv_offset.bias"], rtol=5e-3)


def deform(**options):
    return build_layer("linen", "DeformConv", 4, 5, 3, **options)


def bilateral(spatial_sigma):
    return build_layer("linen", "BilateralFilter", None, spatial_sigma, 1.0)


def kernel(**options):
    return build_layer("linen", "DeformKernel", 4, 4, 3, use_bias=False, **options)


def sparse(size=3, name="SparseConv3d", **options):
    return build_layer("linen", name, 4, 5, size, use_bias=False, **options)


SPCONV, TORCHSPARSE = normal(weight=(5, 3, 3, 3, 4)), normal(kernel=(27, 4, 5))
GLOBAL = normal(weight=(4, 4, 4, 4), fc__weight=(18, 4), fc__bias=18)
LOCAL = normal(inner_conv__weight=(4, 1, 4, 4), rotation_conv__weight=(18, 4, 3, 3))
UP = {"name": "SparseConvTranspose3d", "strides": 2, "capacity": 9}
SIGMAS = dict.fromkeys(["sigma_x", "sigma_y", "sigma_z", "sigma_color"], 1.0)
REFUSED = {
    "no key starts with 'stage.2.'": (convert.from_mmcv, deform(), MODEL, "stage.2"),
    "pass mask_scale=1": (convert.from_mmcv, deform(modulated=True), PACK),
    "the original's padding=p": (convert.from_mmcv, deform(strides=2), PACK),
    "pass predict_offsets=False": (convert.from_torchvision, deform(), PACK),
    "have no bias": (convert.from_deformable_kernels, deform(), PACK),
    "is depthwise": (convert.from_deformable_kernels, kernel(), LOCAL),
    "pass clip_to_scope=True": (convert.from_deformable_kernels, kernel(local=False), GLOBAL),
    "needs a square scope_size": (
        convert.from_deformable_kernels,
        kernel(local=False, clip_to_scope=True, scope_size=(4, 5)),
        GLOBAL,
    ),
    "has no mask": (
        convert.from_deformable_kernels,
        kernel(deform_input=True, modulated=True, feature_group_count=4),
        LOCAL,
    ),
    'pass sites="window" and': (convert.from_spconv, sparse(strides=2, padding=1), SPCONV),
    "which is 0 by default": (convert.from_spconv, sparse(strides=2, sites="window"), SPCONV),
    "always centres its kernel": (convert.from_spconv, sparse(padding=0), SPCONV),
    "pass the output_shape": (convert.from_spconv, sparse(padding=1, **UP), SPCONV),
    "have no groups": (convert.from_spconv, sparse(feature_group_count=5), SPCONV),
    "ignores its dilation": (convert.from_torchsparse, sparse(kernel_dilation=2), TORCHSPARSE),
    "give the padding as numbers": (convert.from_torchsparse, sparse(strides=2), TORCHSPARSE),
    "their Minkowski mode": (convert.from_torchsparse, sparse(strides=2, padding=1), TORCHSPARSE),
    "centre an odd kernel": (convert.from_torchsparse, sparse(padding=0), TORCHSPARSE),
    "an even kernel at stride 1": (convert.from_torchsparse, sparse(4), TORCHSPARSE),
    "Pass generative=True": (convert.from_torchsparse, sparse(padding=1, **UP), TORCHSPARSE),
    "one spatial_sigma for each": (convert.from_monai, bilateral(1.0), SIGMAS),
    "finite and not 0": (convert.from_monai, bilateral((1.0,)), SIGMAS | {"sigma_x": np.nan}),
    "'bias' must be floating": (convert.from_mmcv, deform(), PACK | {"bias": np.arange(5)}),
    "expected a mapping": (convert.from_mmcv, deform(), list(PACK.items())),
    "instance of SparseConv3d or": (convert.from_spconv, deform(), PACK),
    "got flax.nnx.*Dropout": (convert.from_mmcv, nnx.Dropout(0.5), PACK),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_layer_that_would_compute_something_else_is_refused(message):
    function, *arguments = REFUSED[message]
    with pytest.raises((TypeError, ValueError), match=f"{function.__name__}: .*{message}"):
        function(*arguments)
