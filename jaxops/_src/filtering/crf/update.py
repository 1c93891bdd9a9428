"""The pointwise update of a mean-field iteration, for any number of classes.

xla_ffi/filtering/crf/update/params.h has the formulas.
"""

import dataclasses
from typing import NamedTuple

import jax

from jaxops._src.core.autodiff import differentiable, gradients_of
from jaxops._src.core.op import NativeOp, item_type
from jaxops._src.core.primitive import call
from jaxops._src.core.scratch import ceil_div
from jaxops._src.core.types import Gradients, NeedsGrad

# The most partial sums of the weights' gradient. Each is one warp's, so this many fill a GPU.
_MAX_PARTS = 8192


class UpdateOperands(NamedTuple):
    """The logits may be absent, or else the two filters and their weights."""

    logits: jax.Array | None
    bilateral: jax.Array | None = None
    gaussian: jax.Array | None = None
    weights: jax.Array | None = None


class _Results(NamedTuple):
    out: jax.Array


@dataclasses.dataclass(frozen=True)
class Update(NativeOp[UpdateOperands, _Results]):
    """The weighted sum of the operands, or its softmax."""

    target = "jaxops_lattice_update_fwd_v1"
    by_mass: bool
    softmax: bool

    def attributes(self) -> dict[str, int]:
        return {"by_mass": self.by_mass, "softmax": self.softmax}

    def result_types(self, operands: UpdateOperands) -> _Results:
        return _Results(next(field for field in operands if field is not None))


class _BackwardOperands(NamedTuple):
    forward: UpdateOperands
    cotangent: jax.Array


class _Gradients(NamedTuple):
    d_logits: jax.Array | None
    d_bilateral: jax.Array | None
    d_gaussian: jax.Array | None
    d_weights: jax.Array | None  # in parts, along a first axis


@dataclasses.dataclass(frozen=True)
class _UpdateBackward(NativeOp[_BackwardOperands, _Gradients]):
    target = "jaxops_lattice_update_bwd_v1"
    forward: Update

    def attributes(self) -> dict[str, int]:
        return self.forward.attributes()

    def result_types(self, operands: _BackwardOperands) -> _Gradients:
        logits, bilateral, gaussian, weights = operands.forward
        parts = min(ceil_div(operands.cotangent.shape[1], 32), _MAX_PARTS)
        d_weights = None if weights is None else item_type((parts, *weights.shape), weights.dtype)
        return _Gradients(logits, bilateral, gaussian, d_weights)


def _forward(op: Update, operands: UpdateOperands) -> jax.Array:
    return call(op, operands).out


def _backward(
    op: Update, _: NeedsGrad, cotangent: jax.Array, operands: UpdateOperands
) -> Gradients:
    results = call(_UpdateBackward(op.name, op), _BackwardOperands(operands, cotangent))
    return gradients_of(results) | {
        "weights": None if results.d_weights is None else results.d_weights.sum(1)
    }


apply_update = differentiable(_forward, _backward)
