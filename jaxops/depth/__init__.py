"""Depth and segmentation: cross-entropy, sampling, warping, and the losses of a warp."""
