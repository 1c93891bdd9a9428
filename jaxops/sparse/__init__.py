"""Sparse 3-D tensors, their convolutions, and two backbones."""
