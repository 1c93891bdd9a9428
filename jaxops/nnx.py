"""Flax NNX layers. They need the `flax` extra."""

from jaxops._src.deform.attention.nnx import DeformAttention
from jaxops._src.deform.nnx import CondConv, DeformConv, DeformKernel
from jaxops._src.filtering.nnx import BilateralFilter, DenseCRF
from jaxops._src.models.nnx import MinkUNet, SparseResNet21D
from jaxops._src.sparse.nnx import (
    SparseBatchNorm,
    SparseConv3d,
    SparseConvTranspose3d,
)

__all__ = [
    "BilateralFilter",
    "CondConv",
    "DeformAttention",
    "DeformConv",
    "DeformKernel",
    "DenseCRF",
    "MinkUNet",
    "SparseBatchNorm",
    "SparseConv3d",
    "SparseConvTranspose3d",
    "SparseResNet21D",
]
