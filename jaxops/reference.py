"""Plain-JAX twins of the native ops: for forward mode, higher derivatives and other platforms."""

from jaxops.deform.reference import deform_aggregate2d, deform_conv2d, deform_kernel2d

__all__ = ["deform_aggregate2d", "deform_conv2d", "deform_kernel2d"]
