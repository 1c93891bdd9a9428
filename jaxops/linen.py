"""Flax Linen layers. They need the `flax` extra."""

from jaxops.deform.linen import CondConv, DeformConv, DeformKernel
from jaxops.lattice.linen import BilateralFilter, DenseCRF
from jaxops.sparse.linen import (
    MinkUNet,
    SparseBatchNorm,
    SparseConv3d,
    SparseConvTranspose3d,
    SparseResNet21D,
)

__all__ = [
    "BilateralFilter",
    "CondConv",
    "DeformConv",
    "DeformKernel",
    "DenseCRF",
    "MinkUNet",
    "SparseBatchNorm",
    "SparseConv3d",
    "SparseConvTranspose3d",
    "SparseResNet21D",
]
