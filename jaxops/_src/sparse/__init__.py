"""Sparse 3-D tensors, and the convolutions, pooling and normalisation on them.

Values and gradients repeat bit for bit on one device.
"""
