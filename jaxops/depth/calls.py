"""The native calls of the depth ops. Each takes arrays whose first axis is the batch."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np

from jaxops._core.autodiff import differentiable
from jaxops._core.checks import accumulator
from jaxops._core.primitive import (
    Arrays,
    Item,
    Items,
    NativeOp,
    Shape,
    Size,
    call,
    if_wanted,
    real_attribute,
)
from jaxops._core.sums import Scatter, sums_bytes
from jaxops.depth.shapes import MODES, PADDINGS, Sampler


@dataclasses.dataclass(frozen=True)
class Entropy(NativeOp):
    """(logits, labels, weights?) -> the losses, or `Total` in xla_ffi/depth/entropy.h."""

    target = "jaxops_depth_cross_entropy_fwd_v1"
    reduced: bool
    ignored: int | None
    invalid_is_nan: bool
    smoothing: float

    def attributes(self) -> dict[str, int]:
        ignored = self.ignored or 0
        return {
            "reduced": self.reduced,
            "has_ignored": self.ignored is not None,
            "ignored": ignored - 2**64 if ignored >= 2**63 else ignored,
            "invalid_is_nan": self.invalid_is_nan,
            "smoothing": real_attribute(self.smoothing),
        }

    def _loss(self, logits: Item) -> Item:
        shape = (3,) if self.reduced else logits.shape[:-1]
        return Item(shape, accumulator(logits.dtype), summed=self.reduced)

    def results(self, *operands: Any) -> Items:
        return [self._loss(operands[0])]

    def scratch_bytes(self, platform: str, batch: Shape, *operands: Any) -> Size | None:
        rows = batch[-1] * math.prod(operands[1].shape)
        return (
            sums_bytes(math.prod(batch[:-1]), rows, self._loss(operands[0]))
            if self.reduced
            else None
        )


@dataclasses.dataclass(frozen=True)
class _EntropyBackward(Entropy):
    target = "jaxops_depth_cross_entropy_bwd_v1"

    def results(self, *operands: Any) -> Items:
        return [operands[0]]

    def scratch_bytes(self, platform: str, batch: Shape, *operands: Any) -> None:
        return None


def _entropy_backward(op: Entropy, _: tuple[bool, ...], dy: jax.Array, *operands: Any) -> Arrays:
    return [*call(_EntropyBackward(**vars(op)), *operands, dy), None, None]


entropy = differentiable(lambda op, *operands: call(op, *operands)[0], _entropy_backward)


@dataclasses.dataclass(frozen=True)
class Sample(NativeOp):
    """(x, grid, None) -> (y, None), or (x, depth, camera) -> (y, valid)."""

    target = "jaxops_depth_sample_fwd_v1"
    sampler: Sampler

    def attributes(self) -> dict[str, int]:
        return {
            "mode": MODES.index(self.sampler.mode),
            "padding": PADDINGS.index(self.sampler.padding),
            "align_corners": self.sampler.align_corners,
            "normalized": self.sampler.normalized,
        }

    def results(self, *operands: Any) -> Items:
        x, coordinates, camera = operands
        box = coordinates.shape if camera else coordinates.shape[:-1]
        return [Item((*box, x.shape[-1]), x.dtype), camera and Item(box, np.bool_)]


@dataclasses.dataclass(frozen=True)
class _SampleBackward(Sample):
    target = "jaxops_depth_sample_bwd_v2"
    wanted: tuple[bool, ...]
    has_long_sums: bool

    def attributes(self) -> dict[str, int]:
        return super().attributes() | {"long_sums": self.has_long_sums}

    def results(self, *operands: Any) -> Items:
        return if_wanted([operands[0].widened(), *operands[1:3]], self.wanted)

    def scratch_bytes(self, platform: str, batch: Shape, *operands: Any) -> Size | None:
        x, coordinates, camera, dy = operands
        parts = []
        if self.has_long_sums:
            parts.append(_scatter(self.sampler, x, dy).scratch_bytes(batch))
        if self.wanted[2]:
            parts.append(sums_bytes(math.prod(batch), math.prod(coordinates.shape), camera))
        return sum(parts) if parts else None


def _scatter(sampler: Sampler, x: Item, dy: Item) -> Scatter:
    taps = {"nearest": 1, "bilinear": 2, "bicubic": 4}[sampler.mode] ** (len(x.shape) - 1)
    return Scatter(x.widened(), math.prod(dy.shape[:-1]), taps)


def _sample_backward(op: Sample, wanted: tuple[bool, ...], dy: jax.Array, *operands: Any) -> Arrays:
    scatter = _scatter(op.sampler, *(Item(a.shape[1:], a.dtype) for a in (operands[0], dy)))
    backward = _SampleBackward(op.name, op.sampler, wanted, wanted[0] and scatter.has_long_sums)
    return call(backward, *operands, dy)


sample = differentiable(lambda op, *operands: tuple(call(op, *operands)), _sample_backward)


@dataclasses.dataclass(frozen=True)
class Photometric(NativeOp):
    """(x, y, mask?) -> the loss of each pixel."""

    target = "jaxops_depth_photometric_fwd_v2"
    ssim_weight: float
    data_range: float

    def attributes(self) -> dict[str, int]:
        return {name: real_attribute(getattr(self, name)) for name in ("ssim_weight", "data_range")}

    def results(self, *operands: Any) -> Items:
        return [Item(operands[0].shape[:2], accumulator(operands[0].dtype))]


@dataclasses.dataclass(frozen=True)
class _PhotometricBackward(Photometric):
    target = "jaxops_depth_photometric_bwd_v2"
    wanted: tuple[bool, ...]

    def results(self, *operands: Any) -> Items:
        return if_wanted(operands[:2], self.wanted)


def _photometric_backward(
    op: Photometric, wanted: tuple[bool, ...], dy: jax.Array, *operands: Any
) -> Arrays:
    x, y, mask = operands
    return [*call(_PhotometricBackward(**vars(op), wanted=wanted[:2]), x, y, dy, mask), None]


photometric = differentiable(lambda op, *operands: call(op, *operands)[0], _photometric_backward)


@dataclasses.dataclass(frozen=True)
class Smoothness(NativeOp):
    """(disparity, image) -> the loss before normalising, and the mean disparity."""

    target = "jaxops_depth_smoothness_fwd_v1"

    def results(self, *operands: Any) -> Items:
        return [Item((2,), operands[0].dtype)]

    def scratch_bytes(self, platform: str, batch: Shape, *operands: Any) -> Size | None:
        disparity = operands[0]
        return sums_bytes(math.prod(batch), math.prod(disparity.shape), Item((2,), disparity.dtype))


@dataclasses.dataclass(frozen=True)
class _SmoothnessBackward(NativeOp):
    target = "jaxops_depth_smoothness_bwd_v1"
    wanted: tuple[bool, ...]

    def results(self, *operands: Any) -> Items:
        return if_wanted(operands[:2], self.wanted)


def _smoothness_backward(
    op: Smoothness, wanted: tuple[bool, ...], dy: jax.Array, *operands: Any
) -> Arrays:
    return call(_SmoothnessBackward(op.name, wanted), *operands, dy)


smoothness = differentiable(lambda op, *operands: call(op, *operands)[0], _smoothness_backward)
