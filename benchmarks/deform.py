"""The deformable ops: 3x3, stride 1, SAME, as many features as channels."""

import dataclasses
import functools
import math
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from benchmarks.case import (
    Arrays,
    Case,
    JaxContender,
    Problem,
    Size,
    Tensor,
    TorchContender,
)

_TAPS = 9


@dataclasses.dataclass(frozen=True)
class Layer:
    op: str
    shape: tuple[int, int, int, int]
    small_shape: tuple[int, int, int, int]
    inputs: tuple[str, ...]
    depthwise: bool = True
    offset_groups: int = 1

    def arrays(self, dtype: str, size: Size) -> Arrays:
        batch, height, width, channels = self.small_shape if size.small else self.shape
        if size.unaligned:
            batch, height, width = max(batch * 3 // 4 | 1, 1), height + 1 | 1, width - 3 | 1
            channels = channels * 3 // 4
        height *= size.growth
        pixels, per_group = (batch, height, width), 1 if self.depthwise else channels
        side = 4 if "kernel_offsets" in self.inputs else 3
        taps = self.offset_groups * _TAPS
        shapes_and_scales = {
            "x": ((*pixels, channels), 1.0),
            "offsets": ((*pixels, 2 * taps), 6.0 if size.unaligned else 2.0),
            "mask": ((*pixels, taps), 1.0),
            "kernel_offsets": ((*pixels, 2 * _TAPS), 1.5 if size.unaligned else 0.5),
            "kernel": ((side, side, per_group, channels), (_TAPS * per_group) ** -0.5),
        }
        arrays = {}
        for seed, name in enumerate(("x", *self.inputs)):
            shape, scale = shapes_and_scales[name]
            draw: Any = jax.random.uniform if name == "mask" else jax.random.normal
            arrays[name] = (scale * draw(jax.random.key(10 + seed), shape)).astype(dtype)
        if size.contended:
            taps_down_across = jnp.stack(jnp.indices((3, 3)), -1).reshape(_TAPS, 2) - 1
            places = jnp.stack(jnp.indices((height, width)), -1)[:, :, None] + taps_down_across
            aims = {
                "offsets": jnp.array([height, width]) // 2 + 0.25 - places,
                "kernel_offsets": -taps_down_across,
            }
            for name in aims.keys() & arrays.keys():
                groups = arrays[name].shape[-1] // (2 * _TAPS)
                aim = jnp.tile(aims[name].reshape(*aims[name].shape[:-2], -1), groups)
                arrays[name] = jnp.broadcast_to(aim, arrays[name].shape).astype(jnp.float32)
        return arrays

    def problem(self, dtype: str, size: Size) -> Problem:
        arrays = self.arrays(dtype, size)
        x = arrays["x"]
        groups = x.shape[-1] if self.depthwise else 1
        options: dict[str, Any] = {"offset_group_count": self.offset_groups}
        if "kernel" in arrays:
            options["feature_group_count"] = groups
        if self.op != "deform_conv2d":
            options["kernel_size"] = (3, 3)

        def contender(module: ModuleType) -> JaxContender:
            return JaxContender.of(getattr(module, self.op), arrays, options)

        kernel_shape = (3, 3, x.shape[-1] // groups, x.shape[-1])
        plain = {"x": x, "kernel": jax.random.normal(jax.random.key(0), kernel_shape, dtype)}
        peers: dict[str, Any] = {"conv": JaxContender(functools.partial(_conv, groups), plain)}
        if self.op == "deform_conv2d":
            peers["torchvision"] = TorchContender(functools.partial(_torchvision, arrays))
        return Problem(math.prod(x.shape), contender(jaxops), contender(jaxops.reference), peers)


def _conv(groups: int, arrays: Arrays) -> jax.Array:
    return jax.lax.conv_general_dilated(
        arrays["x"],
        arrays["kernel"],
        (1, 1),
        "SAME",
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        feature_group_count=groups,
    )


def _torchvision(arrays: Arrays) -> tuple[Any, list[Any]]:
    import torch
    from torchvision.ops import deform_conv2d

    def convert(name: str) -> Tensor:
        axes = (3, 2, 0, 1) if name == "kernel" else (0, 3, 1, 2)
        values = np.array(arrays[name].transpose(axes), np.float32)
        return torch.from_numpy(values).to(getattr(torch, arrays[name].dtype.name))

    def function(x: Tensor, offsets: Tensor, kernel: Tensor, mask: Tensor | None = None) -> Tensor:
        return deform_conv2d(x, offsets, kernel, padding=1, mask=mask)

    return function, [convert(n) for n in ("x", "offsets", "kernel", "mask") if n in arrays]


_UNET = ((4, 512, 512, 32), (2, 128, 128, 32))
_DCN2 = ("offsets", "mask", "kernel")
_LAYERS = {
    "unet_dw": (Layer("deform_conv2d", *_UNET, ("offsets", "kernel")), "bfloat16"),
    "unet_dk": (Layer("deform_kernel2d", *_UNET, ("kernel_offsets", "kernel")), None),
    "unet_dk_both": (
        Layer("deform_kernel2d", *_UNET, ("kernel_offsets", "kernel", "offsets")),
        None,
    ),
    "dcn4_56": (
        Layer(
            "deform_aggregate2d",
            (64, 56, 56, 128),
            (4, 56, 56, 128),
            ("offsets", "mask"),
            offset_groups=4,
        ),
        "float16",
    ),
    "dcn2_c3": (
        Layer("deform_conv2d", (8, 100, 168, 128), (1, 50, 84, 128), _DCN2, depthwise=False),
        "bfloat16",
    ),
    "dcn2_c5": (
        Layer("deform_conv2d", (8, 25, 42, 512), (1, 25, 42, 512), _DCN2, depthwise=False),
        "bfloat16",
    ),
    # Reported to take PyTorch 35 times as long when depthwise as when dense.
    **{
        f"wide_{name}": (
            Layer("deform_conv2d", (1, 64, 64, 512), (1, 32, 32, 512), _DCN2, name == "dw"),
            None,
        )
        for name in ("dw", "dense")
    },
}

CASES = [
    Case(
        name,
        ("float32", half) if half else ("float32",),
        layer.problem,
        can_contend=True,
        can_grow=name in ("unet_dw", "dcn2_c3"),
    )
    for name, (layer, half) in _LAYERS.items()
]
CASES = [case.with_penalty("x") if case.name == "unet_dw" else case for case in CASES]
