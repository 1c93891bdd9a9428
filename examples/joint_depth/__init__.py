"""Joint self-supervised depth and segmentation, in the form of SGDepth."""
