"""The photometric loss of self-supervised depth: SSIM and L1, at each pixel."""

import dataclasses
from typing import NamedTuple

import jax
from jax.typing import ArrayLike

from jaxops._src.core import checks
from jaxops._src.core.autodiff import differentiable, gradients_of
from jaxops._src.core.batch_axes import with_any_batch_axes
from jaxops._src.core.checks import accumulator
from jaxops._src.core.derivatives import with_all_derivatives
from jaxops._src.core.op import NativeOp, gradient_types, item_type, real_attribute
from jaxops._src.core.primitive import call
from jaxops._src.core.promotion import standard_promotion
from jaxops._src.core.types import Gradients, NeedsGrad
from jaxops._src.losses import arguments, reference


@with_any_batch_axes("x", "y", "mask")
@with_all_derivatives(reference.photometric_loss)
@standard_promotion
def photometric_loss(
    x: ArrayLike,
    y: ArrayLike,
    mask: ArrayLike | None = None,
    *,
    ssim_weight: float = 0.85,
    data_range: float = 1.0,
) -> jax.Array:
    """The channel mean of `ssim_weight (1 - SSIM) / 2 + (1 - ssim_weight) |x - y|` at each pixel.

    SSIM is over a 3x3 window, mirrored at the border. Both images have gradients.

    The batch axis N may be absent, or be several axes.

    Args:
        x: `(N, H, W, C)`, at least 2 pixels high and wide.
        y: The same shape.
        mask: bool `(N, H, W)`, such as the `valid` of a warp. A window's means and variances are
            over its true pixels alone. A false pixel has loss and gradient 0, even if it is NaN.
        ssim_weight: In [0, 1].
        data_range: The span of the pixel values, which scales SSIM's constants.

    Returns:
        `(N, H, W)`, in the working dtype; exactly 0 where the windows agree.

    Results and gradients repeat bit for bit.

    Examples:
        >>> x = jnp.zeros((1, 2, 2, 1))
        >>> jaxops.photometric_loss(x, x + 0.5, ssim_weight=0).tolist()
        [[[0.5, 0.5], [0.5, 0.5]]]
    """
    x, y, mask, weight, span = arguments.check_photometric(x, y, mask, ssim_weight, data_range)
    dtype = x.dtype if x.dtype == y.dtype else checks.working_dtype(x, y)
    op = _Photometric("photometric_loss", ssim_weight=weight, data_range=span)
    return _differentiable_loss(op, _Operands(x.astype(dtype), y.astype(dtype), mask))


class _Operands(NamedTuple):
    x: jax.Array
    y: jax.Array
    mask: jax.Array | None


class _Loss(NamedTuple):
    loss: jax.Array


@dataclasses.dataclass(frozen=True)
class _Photometric(NativeOp[_Operands, _Loss]):
    target = "jaxops_depth_photometric_fwd_v2"
    ssim_weight: float
    data_range: float

    def attributes(self) -> dict[str, int]:
        return {
            "ssim_weight": real_attribute(self.ssim_weight),
            "data_range": real_attribute(self.data_range),
        }

    def result_types(self, operands: _Operands) -> _Loss:
        return _Loss(item_type(operands.x.shape[:2], accumulator(operands.x.dtype)))


class _BackwardOperands(NamedTuple):
    x: jax.Array
    y: jax.Array
    cotangent: jax.Array
    mask: jax.Array | None


class _Gradients(NamedTuple):
    d_x: jax.Array | None
    d_y: jax.Array | None


@dataclasses.dataclass(frozen=True)
class _PhotometricBackward(NativeOp[_BackwardOperands, _Gradients]):
    target = "jaxops_depth_photometric_bwd_v2"
    forward: _Photometric
    needs_grad: NeedsGrad

    def attributes(self) -> dict[str, int]:
        return self.forward.attributes()

    def result_types(self, operands: _BackwardOperands) -> _Gradients:
        return _Gradients(**gradient_types(self.needs_grad, x=operands.x, y=operands.y))


def _forward(op: _Photometric, operands: _Operands) -> jax.Array:
    return call(op, operands).loss


def _backward(
    op: _Photometric, needs_grad: NeedsGrad, cotangent: jax.Array, operands: _Operands
) -> Gradients:
    given = _BackwardOperands(operands.x, operands.y, cotangent, operands.mask)
    return gradients_of(call(_PhotometricBackward(op.name, op, needs_grad), given))


_differentiable_loss = differentiable(_forward, _backward)
