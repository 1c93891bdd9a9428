"""Plain-JAX twins of the native ops: for forward mode, higher derivatives and other platforms."""

from jaxops.convex.reference import (
    convex_giou,
    convex_giou_loss,
    convex_hull,
    convex_iou,
    min_area_polygons,
    points_in_polygons,
    polygon_nms,
    polygons_to_rotated_boxes,
    rotated_box_iou,
    rotated_box_nms,
    rotated_boxes_to_polygons,
)
from jaxops.deform.reference import deform_aggregate2d, deform_conv2d, deform_kernel2d
from jaxops.depth.reference import (
    cross_entropy,
    grid_sample,
    photometric_loss,
    smoothness_loss,
    warp_by_depth,
)
from jaxops.lattice.reference import (
    bilateral_filter,
    dense_crf,
    dense_crf_num_vertices,
    permutohedral_filter,
    permutohedral_lattice,
)

__all__ = [
    "bilateral_filter",
    "convex_giou",
    "convex_giou_loss",
    "convex_hull",
    "convex_iou",
    "cross_entropy",
    "deform_aggregate2d",
    "deform_conv2d",
    "deform_kernel2d",
    "dense_crf",
    "dense_crf_num_vertices",
    "grid_sample",
    "min_area_polygons",
    "permutohedral_filter",
    "permutohedral_lattice",
    "photometric_loss",
    "points_in_polygons",
    "polygon_nms",
    "polygons_to_rotated_boxes",
    "rotated_box_iou",
    "rotated_box_nms",
    "rotated_boxes_to_polygons",
    "smoothness_loss",
    "warp_by_depth",
]
