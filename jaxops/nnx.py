"""Flax NNX layers. They need the `flax` extra."""

from jaxops.deform.nnx import CondConv, DeformConv, DeformKernel
from jaxops.lattice.nnx import BilateralFilter, DenseCRF

__all__ = ["BilateralFilter", "CondConv", "DeformConv", "DeformKernel", "DenseCRF"]
