"""A small Deformable DETR."""
