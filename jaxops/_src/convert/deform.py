"""Weights from torchvision, mmcv and Deformable Kernels."""

import functools
from typing import Any

import numpy as np

from jaxops._src.convert import loading, state_dict
from jaxops._src.convert.attention import read_attention
from jaxops._src.convert.state_dict import Layer, Reader, Rule, StateDict, Variables
from jaxops._src.core import checks
from jaxops._src.deform import layers

Parameters = dict[str, Any]


def _window(layer: layers.ConvLayer, reader: Reader, key: str) -> layers.Window:
    in_features = reader.in_features(layer, key, 1, layer.feature_group_count)
    window = layers.Window.of(layer, in_features, state_dict.features(layer))
    if window.padding == "SAME" and max(window.strides) > 1:
        raise ValueError(
            f'{reader.op}: with strides, "SAME" padding gives other values than PyTorch\'s. Build '
            "the layer with the original's padding=p."
        )
    return window


def _convolution(reader: Reader, module: str, shape: tuple[int, ...], *, bias: bool) -> Parameters:
    """`shape` is ours, `(*window, C / G, F)`."""
    kernel = {"kernel": state_dict.read_kernel(reader, f"{module}weight", shape)}
    return kernel | {"bias": reader.read(f"{module}bias", shape[-1:])} if bias else kernel


def _predictor(reader: Reader, module: str, window: layers.Window, features: int) -> Parameters:
    return _convolution(reader, module, (*window.size, window.in_features, features), bias=True)


def _linear(reader: Reader, module: str, window: layers.Window, features: int) -> Parameters:
    return {
        "kernel": reader.read(f"{module}weight", (features, window.in_features)).T,
        "bias": reader.read(f"{module}bias", (features,)),
    }


def _deform_conv(layer: layers.DeformConvLayer, reader: Reader) -> Variables:
    window = _window(layer, reader, "weight")
    offsets = layers.DeformConv.of(layer, window).input_offsets
    if offsets.modulated and offsets.mask_scale != 1:
        raise ValueError(f"{reader.op}: their mask is a plain sigmoid, so pass mask_scale=1.")
    params = _convolution(reader, "", window.kernel_shape(), bias=layer.use_bias)
    if layer.predict_offsets:
        count = offsets.predictor_features
        for name in ("weight", "bias"):  # mmcv's first checkpoints have conv2_offset.weight
            reader.adopt(f"conv_offset.{name}", f"_offset.{name}")
        params["offset_predictor"] = _predictor(reader, "conv_offset.", window, count)
    return {"params": params}


def _given_offsets(layer: layers.DeformConvLayer, reader: Reader) -> Variables:
    reader.require(
        not layer.predict_offsets,
        "their layer is given its offsets, so pass predict_offsets=False.",
    )
    return _deform_conv(layer, reader)


def from_torchvision(layer: Layer, state: StateDict, prefix: str = "") -> Variables:
    """Loads `torchvision.ops.DeformConv2d` into a `DeformConv` with `predict_offsets=False`.

    It is also the function for a model that has only Flax's layers.
    """
    return loading.convert("from_torchvision", {"DeformConv": _given_offsets}, layer, state, prefix)


def from_mmcv(layer: Layer, state: StateDict, prefix: str = "") -> Variables:
    """Loads mmcv's `DeformConv2d`, `ModulatedDeformConv2d` or their `Pack`s into a `DeformConv`.

    The first two need `predict_offsets=False`, and `ModulatedDeformConv2dPack` needs
    `modulated=True, mask_scale=1`. Their `deform_groups` is our `offset_group_count`. Older
    checkpoints, in which the predictor of `conv2` is `conv2_offset`, load too.

    It also loads `MultiScaleDeformableAttention` into a `DeformAttention`, whose `value_features`
    is their `embed_dims * value_proj_ratio`.
    """
    rules: dict[str, Rule] = {"DeformConv": _deform_conv, "DeformAttention": read_attention}
    return loading.convert("from_mmcv", rules, layer, state, prefix)


def channel_order(channels: int, groups: int) -> np.ndarray:
    """The channels of a Deformable Kernels layer with `rotation_groups=groups`, in our order.

    Their groups are interleaved and ours contiguous. Where theirs maps `x` to `y`, ours maps
    `x[..., order]` to `y[..., order]`.
    """
    channels = checks.positive_int("channel_order", "channels", channels)
    groups = checks.groups("channel_order", "groups", groups, channels, "channels")
    return np.arange(channels).reshape(-1, groups).T.ravel()


def _plain_window(layer: layers.ConvLayer, reader: Reader, key: str) -> layers.Window:
    reader.require(not layer.use_bias, "their layers have no bias, so pass use_bias=False.")
    return _window(layer, reader, key)


def _depthwise_window(layer: layers.ConvLayer, reader: Reader) -> layers.Window:
    window = _plain_window(layer, reader, "inner_conv.weight")
    reader.require(
        window.groups == window.in_features == window.features,
        f"this layer of theirs is depthwise, so pass feature_group_count={window.features}.",
    )
    return window


def _offset_predictor(reader: Reader, offsets: layers.InputOffsets) -> Parameters:
    reader.require(
        not offsets.modulated and offsets.groups == 1,
        "their layer has no mask and one group of offsets: leave modulated and offset_group_count.",
    )
    count = offsets.predictor_features
    steps = np.resize(offsets.window.dilation, count)  # their offsets count in dilations
    predictor = _predictor(reader, "offset_conv.", offsets.window, count)
    return {name: array * steps for name, array in predictor.items()}


def _depthwise_deform_conv(layer: layers.DeformConvLayer, reader: Reader) -> Variables:
    """Their `DeformConv2d`."""
    reader.require(
        layer.predict_offsets, "their layer predicts its offsets: leave predict_offsets."
    )
    window = _depthwise_window(layer, reader)
    predictor = _offset_predictor(reader, layers.DeformConv.of(layer, window).input_offsets)
    params = _convolution(reader, "inner_conv.", window.kernel_shape(), bias=False)
    return {"params": params | {"offset_predictor": predictor}}


def _check_clip(reader: Reader, own: layers.DeformKernel) -> None:
    reader.require(
        not own.clip_to_scope or own.scope_size[0] == own.scope_size[1],
        "they clip both axes to the scope's height, so clip_to_scope needs a square scope_size.",
    )


def _global_kernel(layer: layers.DeformKernelLayer, reader: Reader) -> Parameters:
    """Their `GlobalDeformKernel2d`."""
    window = _plain_window(layer, reader, "weight")
    own = layers.DeformKernel.of(layer, window)
    reader.require(own.clip_to_scope, "their global layer always clips: pass clip_to_scope=True.")
    reader.require(own.groups == 1, "their global layer needs kernel_offset_group_count=1.")
    _check_clip(reader, own)
    params = _convolution(reader, "", window.kernel_shape(own.scope_size), bias=False)
    return params | {
        "kernel_offset_predictor": _linear(reader, "fc.", window, own.predictor_features)
    }


def _local_kernel(layer: layers.DeformKernelLayer, reader: Reader, *, permuted: bool) -> Parameters:
    """Their `LocalDeformKernel2d`, which is also `DeformKernel2d`."""
    window = _depthwise_window(layer, reader)
    own = layers.DeformKernel.of(layer, window)
    reader.require(
        permuted or own.groups == 1,
        "their kernel offset groups are interleaved. Give the layer "
        "x[..., channel_order(C, groups)], and pass permuted=True.",
    )
    _check_clip(reader, own)
    order = channel_order(window.in_features, own.groups)
    scope = _convolution(reader, "inner_conv.", window.kernel_shape(own.scope_size), bias=False)
    predictor = _predictor(reader, "rotation_conv.", window, own.predictor_features)
    predictor["kernel"] = predictor["kernel"][..., order, :]
    return {"kernel": scope["kernel"][..., order], "kernel_offset_predictor": predictor}


def _kernel_conv(layer: layers.DeformKernelLayer, reader: Reader) -> Parameters:
    """Their `DeformKernelConv2d`, which predicts no kernel offsets: ours are made 0."""
    window = _depthwise_window(layer, reader)
    own = layers.DeformKernel.of(layer, window)
    reader.require(not own.clip_to_scope, "their DeformKernelConv2d needs clip_to_scope=False.")
    sides, count = window.size if own.local else (), own.predictor_features
    zeros = {"kernel": np.zeros((*sides, window.in_features, count)), "bias": np.zeros(count)}
    params = _convolution(reader, "inner_conv.", window.kernel_shape(own.scope_size), bias=False)
    predictor = _offset_predictor(reader, own.input_offsets)
    return params | {"kernel_offset_predictor": zeros, "offset_predictor": predictor}


def _deform_kernel(layer: layers.DeformKernelLayer, reader: Reader, *, permuted: bool) -> Variables:
    if layer.deform_input:
        return {"params": _kernel_conv(layer, reader)}
    if layer.local:
        return {"params": _local_kernel(layer, reader, permuted=permuted)}
    return {"params": _global_kernel(layer, reader)}


def _cond_conv(layer: layers.CondConvLayer, reader: Reader) -> Variables:
    """Their `CondConv2d`."""
    window = _plain_window(layer, reader, "weight")
    experts, (*size, ins, outs) = layers.CondConv.of(layer, window).experts, window.kernel_shape()
    weight = reader.read("weight", (experts * outs, ins, *size))
    kernel = weight.reshape(experts, outs, ins, *size).transpose(0, 3, 4, 2, 1)
    return {"params": {"kernel": kernel, "gate": _linear(reader, "fc.", window, experts)}}


def from_deformable_kernels(
    layer: Layer, state: StateDict, prefix: str = "", *, permuted: bool = False
) -> Variables:
    """Loads a layer of Deformable Kernels into a `DeformConv`, `DeformKernel` or `CondConv`.

    The layer needs `use_bias=False`. Its `max_offset` must be their `offset_clip` times the
    dilation. Their `DeformKernelConv2d` has no kernel offsets, so our predictor is set to 0.

    Args:
        permuted: Required with several kernel offset groups. It says that you will give the layer
            its channels in `channel_order`, and expect them back so.
    """
    rules: dict[str, state_dict.Rule] = {
        "DeformConv": _depthwise_deform_conv,
        "DeformKernel": functools.partial(_deform_kernel, permuted=permuted),
        "CondConv": _cond_conv,
    }
    return loading.convert("from_deformable_kernels", rules, layer, state, prefix)
