"""Weights from torchvision, mmcv and Deformable Kernels."""

import functools
from typing import Any

import numpy as np

from jaxops._core import checks, weights
from jaxops._core.weights import Reader, StateDict, Variables
from jaxops.deform import layers

Parameters = dict[str, Any]


def _window(layer: Any, reader: Reader, key: str) -> layers.Window:
    in_features = reader.in_features(layer, key, -3, layer.feature_group_count)
    window = layers.Window.of(layer, in_features, weights.features(layer))
    if window.padding == "SAME" and window.strides != (1, 1):
        raise ValueError(
            f'{reader.op}: with strides, "SAME" padding gives other values than PyTorch\'s. Build '
            "the layer with the original's padding=p."
        )
    return window


def _convolution(reader: Reader, module: str, shape: tuple[int, ...], bias: bool) -> Parameters:
    """`shape` is ours, `(KH, KW, C / G, F)`."""
    weight = reader.read(f"{module}weight", (shape[3], shape[2], *shape[:2]))
    kernel = {"kernel": weight.transpose(2, 3, 1, 0)}
    return kernel | {"bias": reader.read(f"{module}bias", shape[3:])} if bias else kernel


def _predictor(reader: Reader, module: str, window: layers.Window, features: int) -> Parameters:
    return _convolution(reader, module, (*window.size, window.in_features, features), True)


def _linear(reader: Reader, module: str, window: layers.Window, features: int) -> Parameters:
    return {
        "kernel": reader.read(f"{module}weight", (features, window.in_features)).T,
        "bias": reader.read(f"{module}bias", (features,)),
    }


def _deform_conv(layer: Any, reader: Reader) -> Variables:
    window = _window(layer, reader, "weight")
    offsets = layers.DeformConv.of(layer, window).input_offsets
    if offsets.modulated and offsets.mask_scale != 1:
        raise ValueError(f"{reader.op}: their mask is a plain sigmoid, so pass mask_scale=1.")
    params = _convolution(reader, "", window.kernel_shape(), layer.use_bias)
    if layer.predict_offsets:
        count = offsets.predictor_features
        params["offset_predictor"] = _predictor(reader, "conv_offset.", window, count)
    return {"params": params}


def from_torchvision(layer: Any, state: StateDict, prefix: str = "") -> Variables:
    """Loads `torchvision.ops.DeformConv2d` into a `DeformConv` with `predict_offsets=False`."""
    op = "from_torchvision"
    if getattr(layer, "predict_offsets", False):
        raise ValueError(f"{op}: their layer is given its offsets, so pass predict_offsets=False.")
    return weights.convert(op, {"DeformConv": _deform_conv}, layer, state, prefix)


def from_mmcv(layer: Any, state: StateDict, prefix: str = "") -> Variables:
    """Loads mmcv's `DeformConv2d`, `ModulatedDeformConv2d` or their `Pack`s into a `DeformConv`.

    The first two need `predict_offsets=False`, and `ModulatedDeformConv2dPack` needs
    `modulated=True, mask_scale=1`. Their `deform_groups` is our `offset_group_count`.
    """
    return weights.convert("from_mmcv", {"DeformConv": _deform_conv}, layer, state, prefix)


def channel_order(channels: int, groups: int) -> np.ndarray:
    """The channels of a Deformable Kernels layer with `rotation_groups=groups`, in our order.

    Their groups are interleaved and ours contiguous. Where theirs maps `x` to `y`, ours maps
    `x[..., order]` to `y[..., order]`.
    """
    channels = checks.positive_int("channel_order", "channels", channels)
    groups = checks.groups("channel_order", "groups", groups, channels, "channels")
    return np.arange(channels).reshape(-1, groups).T.ravel()


def _module(reader: Reader, *names: str) -> str:
    """The first of these sub-modules that is there, or else the first."""
    return next((name for name in names if f"{name}weight" in reader.keys), names[0])


def _depthwise_deform_conv(layer: Any, reader: Reader) -> Variables:
    inner = _module(reader, "", "inner_conv.")
    window = _window(layer, reader, f"{inner}weight")
    count = layers.DeformConv.of(layer, window).input_offsets.predictor_features
    if layer.modulated or not layer.predict_offsets:
        raise ValueError(f"{reader.op}: their DeformConv2d predicts its offsets, and has no mask.")
    # Their offsets are in steps of the dilation.
    steps = np.resize(window.dilation, count)
    predictor = _predictor(reader, _module(reader, "offset_conv.", "fc."), window, count)
    params = _convolution(reader, inner, window.kernel_shape(), layer.use_bias)
    return {"params": params | {"offset_predictor": {k: a * steps for k, a in predictor.items()}}}


def _deform_kernel(layer: Any, reader: Reader, permuted: bool) -> Variables:
    inner = _module(reader, "", "inner_conv.")
    window = _window(layer, reader, f"{inner}weight")
    own = layers.DeformKernel.of(layer, window)
    params = _convolution(reader, inner, window.kernel_shape(own.scope_size), layer.use_bias)
    predictors = {
        "kernel_offset_predictor": (_predictor if own.local else _linear)(
            reader, _module(reader, "rotation_conv.", "fc."), window, own.predictor_features
        )
    }
    if layer.deform_input:
        if layer.modulated or (own.input_offsets.groups, *window.dilation) != (1, 1, 1):
            raise ValueError(
                f"{reader.op}: with deform_input, the layer must have no mask, no dilation and one "
                "group of offsets."
            )
        count = own.input_offsets.predictor_features
        predictors["offset_predictor"] = _predictor(reader, "offset_conv.", window, count)
    if own.groups > 1:
        if not (permuted and window.groups == window.in_features == window.features):
            raise ValueError(
                f"{reader.op}: their kernel offset groups are interleaved. Build a depthwise "
                "layer, give it x[..., channel_order(C, groups)], and pass permuted=True."
            )
        order = channel_order(window.in_features, own.groups)
        params = {name: array[..., order] for name, array in params.items()}
        for predictor in predictors.values():
            predictor["kernel"] = predictor["kernel"][..., order, :]
    return {"params": params | predictors}


def _cond_conv(layer: Any, reader: Reader) -> Variables:
    window = _window(layer, reader, "weight")
    experts, (*size, ins, outs) = layers.CondConv.of(layer, window).experts, window.kernel_shape()
    weight = reader.read("weight", (experts, outs, ins, *size), (experts * outs, ins, *size))
    params: Parameters = {"kernel": weight.transpose(0, 3, 4, 2, 1)}
    if layer.use_bias:
        params["bias"] = reader.read("bias", (outs,))
    return {"params": params | {"gate": _linear(reader, "fc.", window, experts)}}


def from_deformable_kernels(
    layer: Any, state: StateDict, prefix: str = "", *, permuted: bool = False
) -> Variables:
    """Loads a layer of Deformable Kernels into a `DeformConv`, `DeformKernel` or `CondConv`.

    A `DeformConv`'s `max_offset` must be their `offset_clip` times the dilation.

    Args:
        permuted: Required with several kernel offset groups. It says that you will give the layer
            its channels in `channel_order`, and expect them back so.
    """
    rules: dict[str, weights.Rule] = {
        "DeformConv": _depthwise_deform_conv,
        "DeformKernel": functools.partial(_deform_kernel, permuted=permuted),
        "CondConv": _cond_conv,
    }
    return weights.convert("from_deformable_kernels", rules, layer, state, prefix)
