"""Weights from TorchSparse and spconv."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxops._core import weights
from jaxops._core.weights import Reader, Rule, StateDict, Variables
from jaxops.sparse import geometry, layers

Shape = tuple[int, ...]  # of our kernel


def _torchsparse_kernel(reader: Reader, key: str, shape: Shape) -> np.ndarray:
    taps = math.prod(shape[:3])
    kernel = reader.read(key, (taps, *shape[3:]), *[shape[3:]] * (taps == 1))
    if taps % 2 == 0:
        return kernel.reshape(shape)
    return kernel.reshape(*shape[2::-1], *shape[3:]).swapaxes(0, 2)


def _torchsparse_convolution(layer: Any, reader: Reader) -> np.ndarray:
    return _torchsparse_kernel(reader, "kernel", _kernel_shape(layer, reader, "kernel", -2))


def _spconv_convolution(layer: Any, reader: Reader) -> np.ndarray:
    shape = _kernel_shape(layer, reader, "weight", -1)
    weight = reader.read("weight", (shape[4], *shape[:4]))
    strides = layers.given_options(layer).get("strides", ())
    # It multiplies by such a weight's memory as (Cin, Cout), whatever the shape says.
    is_pointwise = math.prod((*shape[:3], *strides)) == 1
    return weight.reshape(shape) if is_pointwise else np.moveaxis(weight, 0, -1)


def _kernel_shape(layer: Any, reader: Reader, key: str, axis: int) -> Shape:
    in_features = reader.in_features(layer, key, axis, layer.feature_group_count)
    return layers.kernel_shape(layer, in_features, weights.features(layer))


def _norm(reader: Reader, module: str, channels: int) -> Variables:
    def read(name: str) -> np.ndarray:
        return reader.read(module + name, (channels,))

    reader.skip(f"{module}num_batches_tracked")
    return {
        "params": {"scale": read("weight"), "bias": read("bias")},
        "batch_stats": {"mean": read("running_mean"), "var": read("running_var")},
    }


def _rules(read_kernel: Callable[[Any, Reader], np.ndarray]) -> dict[str, Rule]:
    def convolution(layer: Any, reader: Reader) -> Variables:
        params = {"kernel": read_kernel(layer, reader)}
        if layer.use_bias:
            params["bias"] = reader.read("bias", params["kernel"].shape[-1:])
        return {"params": params}

    def norm(layer: Any, reader: Reader) -> Variables:
        return _norm(reader, "", reader.in_features(layer, "running_mean", 0))

    return {
        "SparseConv3d": convolution,
        "SparseConvTranspose3d": convolution,
        "SparseBatchNorm": norm,
    }


def _backbone(layer: Any, reader: Reader) -> Variables:
    convs = [key for key in reader.keys if key.rpartition(".")[2] == "kernel"]
    norms = [key.removesuffix("running_var") for key in reader.keys if key.endswith("running_var")]
    in_features = reader.in_features(layer, convs[0] if convs else "", -2)
    units = layer._backbone.units(in_features, layer.width_multiplier)
    if not len(convs) == len(norms) == len(units):
        raise ValueError(
            f"{reader.op}: {layer._backbone.name} has {len(units)} convolutions and as many norms, "
            f"but {len(convs)} keys end in 'kernel' and {len(norms)} in 'running_var'."
        )
    variables: Variables = {"params": {}, "batch_stats": {}}
    for unit, conv, norm in zip(units, convs, norms, strict=True):
        size = geometry.kernel_size(reader.op, "kernel_size", unit.kernel_size)
        kernel = _torchsparse_kernel(reader, conv, (*size, unit.in_features, unit.features))
        variables["params"][f"convs_{unit.number}"] = {"kernel": kernel}
        for collection, tree in _norm(reader, norm, unit.features).items():
            variables[collection][f"norms_{unit.number}"] = tree
    return variables


def from_torchsparse(layer: Any, state: StateDict, prefix: str = "") -> Variables:
    """Loads TorchSparse 2.1's `Conv3d`, `BatchNorm`, `SparseResNet21D` or `SparseResUNet42`.

    The last is our `MinkUNet`. A backbone's keys must be in the order that PyTorch gives them.
    """
    rules = _rules(_torchsparse_convolution) | {"SparseResNet21D": _backbone, "MinkUNet": _backbone}
    return weights.convert("from_torchsparse", rules, layer, state, prefix)


def from_spconv(layer: Any, state: StateDict, prefix: str = "") -> Variables:
    """Loads a 3-D convolution of spconv 2.3, or the `BatchNorm1d` that follows it.

    The kernel's axes are those of their coordinates, in the same order. A strided layer with a
    kernel of size 1 must be built with its `strides`, since they store its weight differently.
    """
    return weights.convert("from_spconv", _rules(_spconv_convolution), layer, state, prefix)
