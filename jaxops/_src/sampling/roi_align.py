"""Crops regions from feature maps. xla_ffi/sampling/roi_align/params.h has the formulas."""

import dataclasses
import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxops._src.core.autodiff import differentiable, gradients_of
from jaxops._src.core.batch_axes import with_any_batch_axes
from jaxops._src.core.checks import accumulator
from jaxops._src.core.derivatives import with_all_derivatives
from jaxops._src.core.op import NativeOp, gradient_types, item_type, real_attribute, widened
from jaxops._src.core.per_axis import Ints
from jaxops._src.core.primitive import call
from jaxops._src.core.promotion import standard_promotion
from jaxops._src.core.reductions import Scatter
from jaxops._src.core.scratch import ScratchParts, joined
from jaxops._src.core.types import Gradients, NeedsGrad, Platform, Shape
from jaxops._src.sampling import roi_arguments, roi_reference
from jaxops._src.sampling.roi_arguments import OP, Cropping, Features, Regions, Scales


@with_any_batch_axes("features", "boxes", "levels", "mask")
@standard_promotion
def roi_align(
    features: Features,
    boxes: ArrayLike,
    levels: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    output_size: Ints,
    spatial_scale: Scales = 1.0,
    sampling_ratio: int | None = None,
    aligned: bool = True,
    rotated: bool = False,
) -> jax.Array:
    """Crops each box from its image's features, and resamples it to OH x OW bins.

    A bin is the mean of a grid of bilinear samples. The batch axis N may be absent, or be several.

    Args:
        features: `(N, H, W, C)`, or a list of such for the levels of a pyramid.
        boxes: `(N, R, 4)` as (x1, y1, x2, y2), or if rotated `(N, R, 5)` as (cx, cy, w, h, angle).
        levels: For a pyramid, integers `(N, R)`: the level of each box.
        mask: bool `(N, R)`, true for real boxes. The others give zeros.
        output_size: An int, or `(OH, OW)`.
        spatial_scale: From the boxes' coordinates to feature pixels, such as 1 / 4 for a map of
            stride 4. A pyramid has one for each level.
        sampling_ratio: The samples along each side of a bin. `None` takes about one for each pixel.
        aligned: Whether a pixel's centre is at its index plus a half. False gives torchvision's
            default, which also makes each box at least one pixel wide and high.
        rotated: Whether the boxes have an angle, in radians from +x towards +y.

    Returns:
        `(N, R, OH, OW, C)`, in the features' dtype. A non-finite box, or a level that does not
        exist, gives a crop of NaN.

    The features and the boxes have gradients. It repeats bit for bit, but for the gradient of the
    features on a GPU.

    Examples:
        >>> features = jnp.arange(4.0).reshape(1, 1, 4, 1)
        >>> boxes = jnp.array([[[0.0, 0, 4, 1]]])
        >>> jaxops.roi_align(features, boxes, output_size=(1, 2)).ravel().tolist()
        [0.5, 2.5]
    """
    options = output_size, spatial_scale, sampling_ratio
    regions, cropping = roi_arguments.check(
        features, boxes, levels, mask, *options, aligned=aligned, rotated=rotated
    )
    crops = [
        _crop(*_part_of_pyramid(regions, cropping, first))
        for first in range(0, len(regions.features), _MAX_LEVELS)
    ]
    return functools.reduce(jnp.add, crops)


class _Pyramid(NamedTuple):
    level0: jax.Array
    level1: jax.Array | None = None
    level2: jax.Array | None = None
    level3: jax.Array | None = None
    level4: jax.Array | None = None
    level5: jax.Array | None = None
    level6: jax.Array | None = None
    level7: jax.Array | None = None

    def present(self) -> dict[str, jax.Array]:
        return {name: level for name, level in self._asdict().items() if level is not None}


_MAX_LEVELS = len(_Pyramid._fields)  # of one native call


class _Operands(NamedTuple):
    pyramid: _Pyramid
    boxes: jax.Array
    levels: jax.Array | None
    mask: jax.Array | None


def _part_of_pyramid(regions: Regions, cropping: Cropping, first: int) -> tuple["_Crop", _Operands]:
    """The call for the levels from `first` on. It masks the boxes that belong to other calls."""
    features, boxes, levels, mask = regions
    end = first + _MAX_LEVELS
    if levels is not None and len(features) > _MAX_LEVELS:
        is_own = jnp.clip(levels, 0, len(features) - 1) // _MAX_LEVELS == first // _MAX_LEVELS
        levels, mask = levels - first, is_own if mask is None else is_own & mask
    op = _Crop(OP, cropping._replace(scales=cropping.scales[first:end]))
    return op, _Operands(_Pyramid(*features[first:end]), boxes, levels, mask)


class _Results(NamedTuple):
    y: jax.Array


@dataclasses.dataclass(frozen=True)
class _Crop(NativeOp[_Operands, _Results]):
    target = "jaxops_roi_align_fwd_v1"
    cropping: Cropping

    def attributes(self) -> dict[str, int]:
        _, scales, sampling_ratio, aligned, rotated = self.cropping
        options = {"sampling_ratio": sampling_ratio or 0, "aligned": aligned, "rotated": rotated}
        return options | {f"scale{i}": real_attribute(scale) for i, scale in enumerate(scales)}

    def result_types(self, operands: _Operands) -> _Results:
        features, rois = operands.pyramid.level0, operands.boxes.shape[0]
        return _Results(item_type((rois, *self.cropping.bins, features.shape[-1]), features.dtype))


class _BackwardOperands(NamedTuple):
    forward: _Operands
    cotangent: jax.Array


class _Gradients(NamedTuple):
    d_level0: jax.Array | None
    d_level1: jax.Array | None = None
    d_level2: jax.Array | None = None
    d_level3: jax.Array | None = None
    d_level4: jax.Array | None = None
    d_level5: jax.Array | None = None
    d_level6: jax.Array | None = None
    d_level7: jax.Array | None = None
    d_boxes: jax.Array | None = None


@dataclasses.dataclass(frozen=True)
class _CropBackward(NativeOp[_BackwardOperands, _Gradients]):
    target = "jaxops_roi_align_bwd_v1"
    forward: _Crop
    needs_grad: NeedsGrad
    resums: tuple[Scatter, ...]  # of the levels, if contended pixels are summed again in float64

    def attributes(self) -> dict[str, int]:
        return self.forward.attributes() | {"resum": bool(self.resums)}

    def result_types(self, operands: _BackwardOperands) -> _Gradients:
        pyramid, boxes, _, _ = operands.forward
        levels = {name: widened(level) for name, level in pyramid.present().items()}
        return _Gradients(**gradient_types(self.needs_grad, boxes=boxes, **levels))

    def scratch_parts(
        self, platform: Platform, batch: Shape, operands: _BackwardOperands
    ) -> ScratchParts:
        return joined([scatter.resum_scratch(math.prod(batch)) for scatter in self.resums])


def _forward(op: _Crop, operands: _Operands) -> jax.Array:
    return call(op, operands).y


def _backward(
    op: _Crop, needs_grad: NeedsGrad, cotangent: jax.Array, operands: _Operands
) -> Gradients:
    # As in resum_portable.cc, a point is a sample, or with an adaptive ratio a bin.
    points = math.prod(cotangent.shape[1:-1]) * (op.cropping.sampling_ratio or 1) ** 2
    scatters = (
        Scatter(level.shape[1:], accumulator(level.dtype), points, pixels_per_point=4)
        for name, level in operands.pyramid.present().items()
        if name in needs_grad
    )
    resums = tuple(scatter for scatter in scatters if scatter.needs_resum)
    backward = _CropBackward(op.name, op, needs_grad, resums)
    return gradients_of(call(backward, _BackwardOperands(operands, cotangent)))


def _by_reference(op: _Crop, operands: _Operands) -> jax.Array:
    features = tuple(operands.pyramid.present().values())
    return roi_reference.crop(Regions(features, *operands[1:]), op.cropping)


def _level_tangent(index: int, tangent: jax.Array, op: _Crop, operands: _Operands) -> jax.Array:
    """The crops are a sum over the levels, and each level's part is linear in its features."""
    _, boxes, levels, mask = operands
    if levels is not None:
        mask = levels == index if mask is None else mask & (levels == index)
    cropping = op.cropping._replace(scales=(op.cropping.scales[index],))
    return _crop(_Crop(op.name, cropping), _Operands(_Pyramid(tangent), boxes, None, mask))


@with_all_derivatives(
    _by_reference,
    tangents={
        name: functools.partial(_level_tangent, i) for i, name in enumerate(_Pyramid._fields)
    },
)
def _crop(op: _Crop, operands: _Operands) -> jax.Array:
    return _differentiable_crop(op, operands)


_differentiable_crop = differentiable(_forward, _backward)
