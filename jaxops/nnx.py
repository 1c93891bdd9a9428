"""Flax NNX layers. They need the `flax` extra."""

from jaxops.deform.nnx import CondConv, DeformConv, DeformKernel

__all__ = ["CondConv", "DeformConv", "DeformKernel"]
