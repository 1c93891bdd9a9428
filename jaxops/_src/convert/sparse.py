"""Weights from TorchSparse and spconv."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxops._src.convert import loading, state_dict
from jaxops._src.convert.state_dict import Layer, Reader, Rule, StateDict, Variables
from jaxops._src.core import checks
from jaxops._src.core.types import Shape
from jaxops._src.models.backbones import BackboneLayer
from jaxops._src.sparse import layers, map_plan

# The layouts of spconv's weights: for each of their axes, that of our (Kx, Ky, Kz, Cin, Cout).
# In spconv's names for them, RS is the window, C the input channels and K the output channels.
_INPUTS = 3  # our axis Cin
_RSCK, _RSKC, _KRSC = (0, 1, 2, 3, 4), (0, 1, 2, 4, 3), (4, 0, 1, 2, 3)
# In 2.1 each algorithm has its own. Its native one serves the CPU, and kernels of over 32 taps.
_SPCONV_LAYOUTS = {
    "2.3": (_KRSC,),
    "2.1": (_KRSC, _RSKC),
    "2.1-native": (_RSKC,),
    "1.x": (_RSCK,),
}


def _torchsparse_kernel(reader: Reader, key: str, shape: Shape) -> np.ndarray:
    taps = math.prod(shape[:3])
    kernel = reader.read(key, (taps, *shape[3:]), *[shape[3:]] * (taps == 1))
    if taps % 2 == 0:
        return kernel.reshape(shape)
    return kernel.reshape(*shape[2::-1], *shape[3:]).swapaxes(0, 2)


class _Options(NamedTuple):
    """What a layer's own options say of its geometry. One that takes a map may have none."""

    given: dict[str, Any]
    size: Shape
    strides: Shape
    is_transposed: bool

    @classmethod
    def of(cls, layer: layers.ConvLayer, reader: Reader) -> "_Options":
        reader.require(
            layer.feature_group_count == 1, "they have no groups: leave feature_group_count."
        )
        given = layers.given_options(layer)
        size = map_plan.kernel_size(reader.op, "kernel_size", layer.kernel_size)
        return cls(given, size, given.get("strides", (1, 1, 1)), hasattr(layer, "output_shape"))

    @property
    def is_strided(self) -> bool:
        return self.strides != (1, 1, 1)

    @property
    def is_generative(self) -> bool:
        return self.is_transposed and "capacity" in self.given

    @property
    def has_numeric_padding(self) -> bool:
        return isinstance(self.given.get("padding"), tuple)

    def lows(self) -> Shape:
        """The padding before each axis, which must not be "SAME" with strides."""
        dilation, padding = self.given.get("kernel_dilation", (1, 1, 1)), self.given.get("padding")
        pairs = map_plan.padding_pairs("", padding, self.size, self.strides, dilation, None)
        return tuple(lo for lo, _ in pairs)

    def centres(self) -> Shape:
        dilation = self.given.get("kernel_dilation", (1, 1, 1))
        return tuple(d * (k - 1) // 2 for k, d in zip(self.size, dilation, strict=True))


def _check_torchsparse(own: _Options, reader: Reader, *, generative: bool) -> None:
    reader.require(
        own.given.get("kernel_dilation", (1, 1, 1)) == (1, 1, 1),
        "TorchSparse ignores its dilation, so leave kernel_dilation at 1.",
    )
    reader.require(
        generative == own.is_generative or (generative and own.is_transposed),
        "their generative layer mirrors its kernel. Pass generative=True for it, with a "
        "SparseConvTranspose3d; an inverse layer takes no capacity.",
    )
    if own.is_strided and not (own.size == own.strides and max(own.size) == 2):
        reader.require(
            own.has_numeric_padding,
            f"with strides, give the padding as numbers: that of their layer in version 2.1, where "
            f"it is 0 by default, and padding={own.centres()} in 1.4 and 2.0.",
        )
        reader.require(
            own.is_transposed or "sites" in own.given or own.size == own.strides,
            'with strides, pass sites="window", or sites="floor" for their Minkowski mode.',
        )
    elif own.is_strided:
        is_plain = own.given.get("padding") != "SAME"
        reader.require(is_plain, 'with strides, "SAME" is not their padding. Leave padding out.')
    elif not own.is_transposed:
        reader.require(
            own.given.get("sites") != "window",
            'at stride 1 their layers keep their sites, so leave sites="window" out.',
        )
    if generative:
        reader.require(
            math.prod(own.size) % 2 == 1,
            "their generative layer loses pairs with an even kernel, and ours cannot imitate that.",
        )
        reader.require(
            own.lows() == own.centres(), f"a generative layer needs padding={own.centres()}."
        )
    elif own.is_strided or math.prod(own.size) % 2 == 1:
        axes = zip(own.size, own.strides, own.lows(), own.centres(), strict=True)
        reader.require(
            all(lo == centre for k, stride, lo, centre in axes if stride == 1 and k % 2 == 1),
            "they centre an odd kernel on each axis of stride 1, whatever their padding says. "
            f"There, give the padding {own.centres()}, or leave it out.",
        )
    elif not own.is_transposed and (max(own.size) > 2 or own.has_numeric_padding):
        reader.require(
            own.has_numeric_padding and own.lows() in ((0, 0, 0), own.centres()),
            f"an even kernel at stride 1 needs padding=0 for version 2.1, and "
            f"padding={own.centres()} for 1.4 and 2.0.",
        )


def _torchsparse_convolution(
    layer: layers.ConvLayer, reader: Reader, *, generative: bool
) -> np.ndarray:
    own = _Options.of(layer, reader)
    generative = generative and (own.is_generative or not reader.is_nested)
    _check_torchsparse(own, reader, generative=generative)
    kernel = _torchsparse_kernel(reader, "kernel", _kernel_shape(layer, reader, "kernel", -2))
    return kernel[::-1, ::-1, ::-1] if generative else kernel


def _check_spconv(own: _Options, reader: Reader) -> None:
    is_window = own.given.get("sites") == "window"
    reader.require(
        is_window or own.is_transposed or not own.is_strided,
        'their strided layers make every site in reach, so pass sites="window" and their padding.',
    )
    if is_window or own.is_strided or own.is_generative:
        reader.require(
            own.has_numeric_padding and all(lo == hi for lo, hi in own.given["padding"]),
            "give the original's padding=p, which is 0 by default there. An inverse layer takes "
            "that of the way down.",
        )
    elif not own.is_transposed:
        reader.require(
            own.lows() == own.centres(),
            "their submanifold layer prints a padding but always centres its kernel, so leave "
            'padding out. For their SparseConv3d at stride 1, pass sites="window".',
        )
    reader.require(
        not own.is_generative or "output_shape" in own.given,
        "pass the output_shape of their SparseConvTranspose3d: on each axis, (n - 1) * stride - "
        "2 * padding + kernel_size + output_padding.",
    )


def _spconv_convolution(layer: layers.ConvLayer, reader: Reader, *, version: str) -> np.ndarray:
    own = _Options.of(layer, reader)
    _check_spconv(own, reader)
    reader.skip("max_num_voxels_during_training")
    # For each layout, the likeliest first: our kernel's shape, as the weight would give it.
    layouts = _SPCONV_LAYOUTS[version][:: -1 if math.prod(own.size) > 32 else 1]
    shapes = {x: _kernel_shape(layer, reader, "weight", x.index(_INPUTS)) for x in layouts}
    stored = {x: tuple(shapes[x][axis] for axis in x) for x in layouts}
    layout = next((x for x in layouts if stored[x] == reader.shape("weight")), layouts[0])
    weight = reader.read("weight", stored[layout])
    if math.prod(own.size) > 1:
        return weight.transpose(np.argsort(layout).tolist())
    if not own.is_strided:
        # It multiplies by such a weight's memory as (Cin, Cout), whatever the shape says.
        return weight.reshape(shapes[layout])
    reader.require(
        version != "1.x" or not reader.is_intact,
        "spconv 1.x ignores the stride of a kernel of size 1, so leave strides out. For another "
        "release, pass version=.",
    )
    return weight.transpose(np.argsort(layout).tolist())


def _kernel_shape(layer: layers.ConvLayer, reader: Reader, key: str, axis: int) -> Shape:
    in_features = reader.in_features(layer, key, axis, layer.feature_group_count)
    return layers.kernel_shape(layer, in_features, state_dict.features(layer))


def _norm(reader: Reader, module: str, channels: int) -> Variables:
    def read(name: str) -> np.ndarray:
        return reader.read(module + name, (channels,))

    return {
        "params": {"scale": read("weight"), "bias": read("bias")},
        "batch_stats": {"mean": read("running_mean"), "var": read("running_var")},
    }


def _rules(read_kernel: Callable[[layers.ConvLayer, Reader], np.ndarray]) -> dict[str, Rule]:
    def convolution(layer: layers.ConvLayer, reader: Reader) -> Variables:
        params = {"kernel": read_kernel(layer, reader)}
        if layer.use_bias:
            params["bias"] = reader.read("bias", params["kernel"].shape[-1:])
        return {"params": params}

    def norm(layer: layers.NormLayer, reader: Reader) -> Variables:
        return _norm(reader, "", reader.in_features(layer, "running_mean", 0))

    return {
        "SparseConv3d": convolution,
        "SparseConvTranspose3d": convolution,
        "SparseBatchNorm": norm,
    }


def _backbone(layer: BackboneLayer, reader: Reader) -> Variables:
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
        size = map_plan.kernel_size(reader.op, "kernel_size", unit.kernel_size)
        kernel = _torchsparse_kernel(reader, conv, (*size, unit.in_features, unit.features))
        variables["params"][f"convs_{unit.number}"] = {"kernel": kernel}
        for collection, tree in _norm(reader, norm, unit.features).items():
            variables[collection][f"norms_{unit.number}"] = tree
    return variables


def from_torchsparse(
    layer: Layer, state: StateDict, prefix: str = "", *, generative: bool = False
) -> Variables:
    """Loads TorchSparse 2.1's `Conv3d`, `BatchNorm`, `SparseResNet21D` or `SparseResUNet42`.

    The last is our `MinkUNet`. A backbone's keys must be in the order that PyTorch gives them.

    Args:
        generative: Whether their layer has `generative=True`. It mirrors its kernel, which is
            therefore flipped here. In a whole model it applies to each transposed layer that has a
            `capacity`.
    """
    rules = _rules(functools.partial(_torchsparse_convolution, generative=generative))
    rules |= {"SparseResNet21D": _backbone, "MinkUNet": _backbone}
    return loading.convert("from_torchsparse", rules, layer, state, prefix)


def from_spconv(
    layer: Layer, state: StateDict, prefix: str = "", *, version: str | None = None
) -> Variables:
    """Loads a 3-D convolution of spconv or mmcv, or the `BatchNorm1d` that follows it.

    The kernel's axes are those of their coordinates, in the same order. A strided layer with a
    kernel of size 1 must be built with its `strides`, since they store its weight differently.

    Args:
        version: The spconv that saved the weights, since their layouts differ: "1.x", which is
            also mmcv's; "2.1"; "2.1-native", for its CPU build or `ConvAlgo.Native`; or "2.3",
            which is also 2.2's. By default the shapes decide, and if they cannot, an error asks.
    """
    op, versions = "from_spconv", tuple(_SPCONV_LAYOUTS)
    fits, misfits = dict[str, loading.Loaded](), list[state_dict.MisfitError]()
    for tried in versions if version is None else [checks.choice(op, "version", version, versions)]:
        rules = _rules(functools.partial(_spconv_convolution, version=tried))
        try:
            fits[tried] = loading.read(op, rules, layer, state, prefix)
        except state_dict.MisfitError as error:
            misfits.append(error)
    if not fits:
        raise min(misfits, key=lambda error: error.faults)
    first, *others = fits.values()
    if not all(map(first.equals, others)):
        raise ValueError(
            f"{op}: the shapes fit several of spconv's layouts, which give different kernels. Pass "
            f"the one that saved these weights, as version={' or '.join(map(repr, fits))}."
        )
    return first.store()
