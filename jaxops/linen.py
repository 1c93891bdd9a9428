"""Flax Linen layers. They need the `flax` extra."""

from jaxops._src.deform.attention.linen import DeformAttention
from jaxops._src.deform.linen import CondConv, DeformConv, DeformKernel
from jaxops._src.filtering.linen import BilateralFilter, DenseCRF
from jaxops._src.models.linen import MinkUNet, SparseResNet21D
from jaxops._src.sparse.linen import (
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
