"""The rules by which Flax's own layers take the weights of PyTorch's."""

import numpy as np
from flax import nnx

from jaxops._src.convert.state_dict import Reader, Rule, Variables, read_kernel
from jaxops._src.core.per_axis import spread


def _with_bias(layer: nnx.Module, reader: Reader, **params: np.ndarray) -> Variables:
    if (bias := getattr(layer, "bias", None)) is not None:
        params["bias"] = reader.read("bias", bias.shape)
    return {"params": params}


def _axes(layer: nnx.Conv | nnx.ConvTranspose) -> list[tuple[int, int]]:
    """The stride of each axis, and the span of its dilated kernel."""
    sizes = layer.kernel.shape[:-2]
    strides, dilations = (
        spread(v or 1, len(sizes)) for v in (layer.strides, layer.kernel_dilation)
    )
    return [(s, d * (k - 1) + 1) for s, d, k in zip(strides, dilations, sizes, strict=True)]


def _conv(layer: nnx.Conv, reader: Reader) -> Variables:
    reader.require(
        layer.padding != "SAME" or all(1 in axis for axis in _axes(layer)),
        'with strides, "SAME" padding gives other values than PyTorch\'s. Build the layer with the '
        "original's padding=p, which is 0 by default there.",
    )
    return _with_bias(layer, reader, kernel=read_kernel(reader, "weight", layer.kernel.shape))


def _conv_transpose(layer: nnx.ConvTranspose, reader: Reader) -> Variables:
    """Their weight is (inputs, outputs, *window), and is that of the convolution it transposes."""
    reader.require(
        layer.padding != "SAME"
        or all(stride >= span or (span + stride) % 2 == 0 for stride, span in _axes(layer)),
        'with this kernel and stride, "SAME" is no padding that PyTorch has. For their padding p, '
        "give each axis (q, q + output_padding), where q = dilation * (kernel_size - 1) - p.",
    )
    window = tuple(layer.kernel.shape[:-2])
    kernel = read_kernel(reader, "weight", (*window, layer.out_features, layer.in_features))
    if not layer.transpose_kernel:
        kernel = np.flip(kernel, tuple(range(len(window)))).swapaxes(-1, -2)
    return _with_bias(layer, reader, kernel=kernel)


def _linear(layer: nnx.Linear, reader: Reader) -> Variables:
    return _with_bias(layer, reader, kernel=read_kernel(reader, "weight", layer.kernel.shape))


def _embed(layer: nnx.Embed, reader: Reader) -> Variables:
    return {"params": {"embedding": reader.read("weight", layer.embedding.shape)}}


def _norm(layer: nnx.LayerNorm | nnx.GroupNorm | nnx.BatchNorm, reader: Reader) -> Variables:
    if layer.scale is None:
        return _with_bias(layer, reader)
    return _with_bias(layer, reader, scale=reader.read("weight", layer.scale.shape))


def _batch_norm(layer: nnx.BatchNorm, reader: Reader) -> Variables:
    moments = {name: reader.read(f"running_{name}", layer.mean.shape) for name in ("mean", "var")}
    return _norm(layer, reader) | {"batch_stats": moments}


_RULES: dict[type, Rule] = {
    nnx.Conv: _conv,
    nnx.ConvTranspose: _conv_transpose,
    nnx.Linear: _linear,
    nnx.Embed: _embed,
    nnx.BatchNorm: _batch_norm,
    nnx.LayerNorm: _norm,
    nnx.GroupNorm: _norm,
    nnx.InstanceNorm: _norm,
    nnx.RMSNorm: _norm,
}


def find_flax_rule(layer: object) -> Rule | None:
    return next((rule for kind, rule in _RULES.items() if isinstance(layer, kind)), None)
