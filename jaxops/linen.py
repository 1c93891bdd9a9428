"""Flax Linen layers. They need the `flax` extra."""

from jaxops.deform.linen import CondConv, DeformConv, DeformKernel
from jaxops.lattice.linen import BilateralFilter, DenseCRF

__all__ = ["BilateralFilter", "CondConv", "DeformConv", "DeformKernel", "DenseCRF"]
