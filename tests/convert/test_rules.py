"""Converted layers compute what the originals are documented to, written here on their layouts."""

import itertools

import jax
import numpy as np
import pytest
from flax import nnx

import jaxops
from jaxops import convert, reference
from jaxops._src.models import backbones
from tests.convert.helpers import both_frameworks, loaded, normal
from tests.helpers import assert_close, build_layer

X = np.random.default_rng(1).standard_normal((2, 7, 6, 4), np.float32)


def conv2d(x, state, module, stride=1, padding=1, dilation=1):
    """PyTorch's `Conv2d`, on channels-last arrays."""
    y = jax.lax.conv_general_dilated(
        x,
        state[f"{module}.weight"],
        (stride, stride),
        [(padding, padding)] * 2,
        rhs_dilation=(dilation, dilation),
        dimension_numbers=("NHWC", "OIHW", "NHWC"),
    )
    return np.asarray(y) + state.get(f"{module}.bias", 0)


def hwio(weight):
    return np.einsum("oihw->hwio", weight)


@both_frameworks
def test_mmcv_s_modulated_pack(framework):
    state = normal(
        weight=(6, 2, 3, 3), bias=6, conv_offset__weight=(54, 4, 3, 3), conv_offset__bias=54
    )
    options = {"strides": 2, "padding": 1, "feature_group_count": 2, "offset_group_count": 2}
    layer = build_layer(framework, "DeformConv", 4, 6, 3, modulated=True, mask_scale=1, **options)
    offsets, logits = np.split(conv2d(X, state, "conv_offset", 2), [36], -1)
    mask = jax.nn.sigmoid(logits)
    expected = reference.deform_conv2d(X, offsets, hwio(state["weight"]), mask, **options)
    assert_close(loaded(convert.from_mmcv, layer, state)(X), np.asarray(expected) + state["bias"])


@both_frameworks
def test_mmcv_s_first_checkpoints_keep_the_predictor_beside_the_layer(framework):
    state = normal(weight=(6, 4, 3, 3), conv_offset__weight=(18, 4, 3, 3), conv_offset__bias=18)
    older = {"block.conv2.weight": state["weight"]}
    older |= {f"block.conv2_offset.{n}": state[f"conv_offset.{n}"] for n in ("weight", "bias")}
    layer = build_layer(framework, "DeformConv", 4, 6, 3, use_bias=False)
    expected = reference.deform_conv2d(X, conv2d(X, state, "conv_offset"), hwio(state["weight"]))
    assert_close(loaded(convert.from_mmcv, layer, older, prefix="block.conv2")(X), expected)


DEPTHWISE = {"feature_group_count": 4, "use_bias": False}


@both_frameworks
def test_deformable_kernels_offsets_count_in_dilations(framework):
    state = normal(
        inner_conv__weight=(4, 1, 3, 3), offset_conv__weight=(18, 4, 3, 3), offset_conv__bias=18
    )
    options = {"padding": 2, "kernel_dilation": 2}
    layer = build_layer(framework, "DeformConv", 4, 4, 3, max_offset=2, **DEPTHWISE, **options)
    offsets = 2 * conv2d(X, state, "offset_conv", 1, 2, 2).clip(-1, 1)
    kernel = hwio(state["inner_conv.weight"])
    expected = reference.deform_conv2d(X, offsets, kernel, feature_group_count=4, **options)
    assert_close(loaded(convert.from_deformable_kernels, layer, state)(X), expected)


@both_frameworks
def test_a_deformable_kernel_convolution_moves_only_its_input(framework):
    state = normal(
        inner_conv__weight=(4, 1, 4, 4), offset_conv__weight=(18, 4, 3, 3), offset_conv__bias=18
    )
    layer = build_layer(framework, "DeformKernel", 4, 4, 3, deform_input=True, **DEPTHWISE)
    # The taps of a 3x3 kernel lie halfway between those of its 4x4 scope.
    scope = np.lib.stride_tricks.sliding_window_view(state["inner_conv.weight"], (2, 2), (2, 3))
    offsets, kernel = conv2d(X, state, "offset_conv"), hwio(scope.mean((-2, -1)))
    expected = reference.deform_conv2d(X, offsets, kernel, feature_group_count=4)
    assert_close(loaded(convert.from_deformable_kernels, layer, state)(X), expected)


@both_frameworks
def test_interleaved_kernel_offset_groups(framework):
    x = np.concatenate([X, X[..., :2] ** 2], -1)
    state = normal(
        inner_conv__weight=(6, 1, 4, 4), rotation_conv__weight=(36, 6, 3, 3), rotation_conv__bias=36
    )
    options = {"feature_group_count": 6, "kernel_offset_group_count": 2, "use_bias": False}
    layer = build_layer(framework, "DeformKernel", 6, 6, 3, **options)
    rotations = np.split(conv2d(x, state, "rotation_conv"), 2, -1)
    scope = hwio(state["inner_conv.weight"])
    channels = [
        reference.deform_kernel2d(
            x[..., [c]], rotations[c % 2], scope[..., [c]], kernel_size=(3, 3)
        )
        for c in range(6)
    ]
    order = convert.channel_order(6, 2)
    got = loaded(convert.from_deformable_kernels, layer, state, permuted=True)(x[..., order])
    assert_close(got, np.concatenate(channels, -1)[..., order])
    with pytest.raises(ValueError, match="pass permuted=True"):
        convert.from_deformable_kernels(layer, state)


def conv2d_by_image(weights):
    pairs = zip(X, weights.astype(np.float32), strict=True)
    return np.concatenate([conv2d(x[None], {"own.weight": w}, "own") for x, w in pairs])


@both_frameworks
def test_a_global_deformable_kernel_clamps_its_taps_to_the_scope(framework):
    state = normal(weight=(5, 4, 4, 4), fc__weight=(18, 4), fc__bias=18)
    state["fc.bias"] *= 5
    moves = X.mean((1, 2)) @ state["fc.weight"].T + state["fc.bias"]
    places = moves.reshape(2, 3, 3, 2) + np.moveaxis(np.indices((3, 3)), 0, -1) + 0.5
    assert places.min() < 0 and places.max() > 3
    shares = np.maximum(1 - np.abs(places.clip(0, 3)[..., None] - np.arange(4)), 0)
    weights = np.einsum("oiab,nhwa,nhwb->noihw", state["weight"], *np.moveaxis(shares, -2, 0))

    options = {"local": False, "use_bias": False, "clip_to_scope": True}
    layer = build_layer(framework, "DeformKernel", 4, 5, 3, **options)
    assert_close(loaded(convert.from_deformable_kernels, layer, state)(X), conv2d_by_image(weights))


@both_frameworks
def test_a_conditional_convolution(framework):
    state = normal(weight=(15, 4, 3, 3), fc__weight=(3, 4), fc__bias=3)
    layer = build_layer(framework, "CondConv", 4, 5, 3, num_experts=3, use_bias=False)
    gates = jax.nn.sigmoid(X.mean((1, 2)) @ state["fc.weight"].T + state["fc.bias"])
    weights = np.tensordot(gates, state["weight"].reshape(3, 5, 4, 3, 3), 1)
    assert_close(loaded(convert.from_deformable_kernels, layer, state)(X), conv2d_by_image(weights))


@both_frameworks
def test_monai_s_trainable_filter(framework):
    state = dict(
        zip(["sigma_x", "sigma_y", "sigma_z", "sigma_color"], [1.3, 0.4, 0.01, -0.7], strict=True)
    )
    with pytest.raises(ValueError, match=r"needs kernel_size=\(7, 5\).* has \(5, 5\)"):
        convert.from_monai(build_layer(framework, "BilateralFilter", None, (1.0, 1.0), 1.0), state)
    layer = build_layer(framework, "BilateralFilter", None, (1.0, 1.0), 1.0, kernel_size=(7, 5))
    expected = reference.bilateral_filter(X, np.float32([1.3, 0.4]), 0.7, kernel_size=(7, 5))
    assert_close(loaded(convert.from_monai, layer, state)(X), expected)


@both_frameworks
@pytest.mark.parametrize("size", [(3, 3, 3), (1, 3, 5), (2, 2, 2), (3, 1, 2), (1, 1, 1)])
def test_torchsparse_s_taps(framework, size):
    taps = list(itertools.product(*map(range, size)))
    if len(taps) % 2:
        taps.sort(key=lambda tap: tap[::-1])  # x runs fastest
    state = normal(kernel=(len(taps), 4, 5) if len(taps) > 1 else (4, 5), bias=5)
    layer = build_layer(framework, "SparseConvTranspose3d", 4, 5, size)
    params = convert.from_torchsparse(layer, state)["params"]
    for tap, weight in zip(taps, state["kernel"].reshape(-1, 4, 5), strict=True):
        np.testing.assert_array_equal(params["kernel"][tap], weight)
    np.testing.assert_array_equal(params["bias"], state["bias"])


def test_torchsparse_s_generative_layer_mirrors_its_kernel():
    state, options = normal(kernel=(27, 4, 5)), {"strides": 2, "padding": 1, "use_bias": False}
    inverse, generative = (
        build_layer("linen", "SparseConvTranspose3d", 4, 5, 3, **options, **more)
        for more in ({}, {"capacity": 99})
    )
    plain = convert.from_torchsparse(inverse, state)["params"]["kernel"]
    mirrored = convert.from_torchsparse(generative, state, generative=True)["params"]["kernel"]
    np.testing.assert_array_equal(mirrored, plain[::-1, ::-1, ::-1])


@pytest.mark.parametrize(("size", "strides"), [((3, 1, 5), None), ((1, 1, 1), 2), ((1, 1, 1), 1)])
def test_spconv_s_taps(size, strides):
    state = normal(weight=(5, *size, 4))
    options = {"strides": 2, "sites": "window", "padding": 0} if strides == 2 else {}
    layer = build_layer("nnx", "SparseConv3d", 4, 5, size, use_bias=False, **options)
    convert.from_spconv(layer, state)
    expected = np.einsum("oxyzi->xyzio", state["weight"])
    if strides == 1:
        expected = state["weight"].reshape(expected.shape)
    np.testing.assert_array_equal(layer.kernel[...], expected)


def spconv_state(layout, **kernels):
    """From kernels of ours, `(x, y, z, inputs, outputs)`."""
    return {f"{name}.weight": np.einsum(f"xyzio->{layout}", k) for name, k in kernels.items()}


@pytest.mark.parametrize(
    ("layout", "version"), [("xyzio", "1.x"), ("xyzoi", "2.1-native"), ("oxyzi", "2.3")]
)
def test_spconv_s_layouts(layout, version):
    kernels = normal(wide=(3, 3, 3, 4, 5), square=(3, 3, 3, 3, 3))
    model = nnx.Dict(
        {
            name: build_layer("nnx", "SparseConv3d", *kernel.shape[3:], 3, use_bias=False)
            for name, kernel in kernels.items()
        }
    )
    state = spconv_state(layout, **kernels)
    with pytest.raises(ValueError, match=r"several of spconv's layouts.*version='2.3' or .*'1.x'"):
        convert.from_spconv(model["square"], state, "square")
    convert.from_spconv(model["square"], state, "square", version=version)
    np.testing.assert_array_equal(model["square"].kernel[...], kernels["square"])

    # In a whole model the other layer tells, except that 2.1 may mix two layouts.
    model["square"].kernel[...] *= 0
    convert.from_spconv(model, state, version=version if "native" in version else None)
    assert_close({name: model[name].kernel[...] for name in kernels}, kernels, 0)
    linen = build_layer("linen", "SparseConv3d", 4, 5, 3, use_bias=False)
    assert_close(
        convert.from_spconv(linen, state, "wide", version=version)["params"]["kernel"],
        kernels["wide"],
        0,
    )


def norm_state(channels):
    state = normal(weight=channels, bias=channels, running_mean=channels, running_var=channels)
    return state | {"running_var": 1 + state["running_var"] ** 2, "num_batches_tracked": 7}


@both_frameworks
def test_batch_norm(framework):
    state, (x, _) = norm_state(4), jaxops.voxelize(X[0, 0, :, :3], X[0, 0], voxel_size=0.01)
    layer = build_layer(framework, "SparseBatchNorm", 4, use_running_average=True)
    normalised = (np.asarray(x.features) - state["running_mean"]) / np.sqrt(
        state["running_var"] + 1e-5
    )
    expected = normalised * state["weight"] + state["bias"]
    assert_close(loaded(convert.from_spconv, layer, state)(x).features, expected)


@pytest.mark.parametrize(
    "backbone", [backbones.RESNET21D, backbones.MINKUNET], ids=lambda b: b.name
)
def test_a_backbone_takes_its_units_in_order(backbone):
    state, units = {}, backbone.units(3, 1 / 16)
    for unit in units:
        shape = (np.prod(unit.kernel_size), unit.in_features, unit.features)
        state[f"net.{99 - unit.number}.0.kernel"] = np.full(shape, unit.number, np.float32)
        norm = norm_state(unit.features) | {
            "running_mean": np.full(unit.features, -unit.number / 2)
        }
        state |= {f"net.{99 - unit.number}.1.{name}": value for name, value in norm.items()}
    linen = build_layer("linen", backbone.name, 3, width_multiplier=1 / 16, capacities=(8,) * 4)
    x = jax.eval_shape(lambda: jaxops.voxelize(X[0, 0, :, :3], X[0, 0, :, :3], voxel_size=1)[0])
    expected = jax.eval_shape(linen.init, jax.random.key(0), x)
    got = convert.from_torchsparse(linen, state, "net")
    assert jax.tree.map(np.shape, got) == jax.tree.map(np.shape, expected)

    layer = nnx.jit(lambda: build_layer("nnx", backbone.name, 3, width_multiplier=1 / 16))()
    convert.from_torchsparse(layer, state, "net")
    for number, (conv, norm) in enumerate(zip(layer.convs, layer.norms, strict=True)):
        assert set(np.ravel(conv.kernel[...])) == {number}
        assert set(np.ravel(norm.mean[...])) == {-number / 2}
    del state["net.99.0.kernel"]
    with pytest.raises(ValueError, match=f"but {len(units) - 1} keys end in 'kernel'"):
        convert.from_torchsparse(layer, state, "net")
