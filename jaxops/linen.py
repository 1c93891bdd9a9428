"""Flax Linen layers. They need the `flax` extra."""

from jaxops.deform.linen import CondConv, DeformConv, DeformKernel

__all__ = ["CondConv", "DeformConv", "DeformKernel"]
