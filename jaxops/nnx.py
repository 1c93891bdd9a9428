"""Flax NNX layers. They need the `flax` extra."""

from jaxops.deform.nnx import CondConv, DeformConv, DeformKernel
from jaxops.lattice.nnx import BilateralFilter, DenseCRF
from jaxops.sparse.nnx import (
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
