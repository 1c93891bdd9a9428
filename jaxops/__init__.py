"""Fast, crash-proof CUDA operators for computer vision in JAX."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from jaxops._src.core.native import EXPORT_CHECKS, backends
from jaxops._src.core.rows import take_rows
from jaxops._src.deform.attention.ops import deform_attention2d
from jaxops._src.deform.conv import (
    deform_aggregate2d,
    deform_aggregate3d,
    deform_conv2d,
    deform_conv3d,
    deform_kernel2d,
)
from jaxops._src.filtering.bilateral import bilateral_filter
from jaxops._src.filtering.crf.ops import dense_crf, dense_crf_num_vertices
from jaxops._src.filtering.permutohedral.ops import permutohedral_filter, permutohedral_lattice
from jaxops._src.filtering.records import CRFParams, PermutohedralLattice
from jaxops._src.geometry.assignment import linear_sum_assignment
from jaxops._src.geometry.boxes import (
    min_area_polygons,
    polygons_to_rotated_boxes,
    rotated_boxes_to_polygons,
)
from jaxops._src.geometry.containment import points_in_boxes3d
from jaxops._src.geometry.hull import convex_hull, points_in_polygons
from jaxops._src.geometry.nms import box3d_nms, box_nms, polygon_nms, rotated_box_nms
from jaxops._src.geometry.overlap import (
    box3d_giou,
    box3d_iou,
    convex_giou,
    convex_giou_loss,
    convex_iou,
    rotated_box_giou,
    rotated_box_iou,
)
from jaxops._src.geometry.records import Assignment, NMSResult
from jaxops._src.geometry.upright import box_ciou, box_diou, box_giou, box_iou
from jaxops._src.losses.cross_entropy import count_invalid_labels, cross_entropy
from jaxops._src.losses.photometric import photometric_loss
from jaxops._src.losses.self_supervision import min_reprojection, moving_object_mask, scale_gradient
from jaxops._src.losses.smoothness import smoothness_loss
from jaxops._src.points.farthest import farthest_point_sample
from jaxops._src.points.grouping import take_neighbors
from jaxops._src.points.neighbors import ball_query, chamfer_distance, knn, knn_interpolate
from jaxops._src.points.records import BallNeighbors, Neighbors
from jaxops._src.sampling.affine import affine_grid
from jaxops._src.sampling.cameras import pose_matrix
from jaxops._src.sampling.grid_sample import grid_sample
from jaxops._src.sampling.roi_align import roi_align
from jaxops._src.sampling.warp import warp_by_depth
from jaxops._src.sparse.conv import sparse_conv3d, sparse_conv3d_transpose
from jaxops._src.sparse.conv_norm import sparse_conv3d_norm
from jaxops._src.sparse.hard_voxelize import hard_voxelize
from jaxops._src.sparse.maps import sparse_kernel_map
from jaxops._src.sparse.norm import sparse_batch_norm
from jaxops._src.sparse.pool import sparse_global_pool, sparse_pool3d
from jaxops._src.sparse.records import KernelMap, SparseTensor, Voxels
from jaxops._src.sparse.select import sparse_from_dense, sparse_prune, sparse_to_dense
from jaxops._src.sparse.voxelize import devoxelize, sparse_add, sparse_tensor, voxelize

if TYPE_CHECKING:
    from jaxops import convert as convert
    from jaxops import linen as linen
    from jaxops import nnx as nnx
    from jaxops import reference as reference

__version__ = "0.2.0"

__all__ = [
    "EXPORT_CHECKS",
    "Assignment",
    "BallNeighbors",
    "CRFParams",
    "KernelMap",
    "NMSResult",
    "Neighbors",
    "PermutohedralLattice",
    "SparseTensor",
    "Voxels",
    "affine_grid",
    "backends",
    "ball_query",
    "bilateral_filter",
    "box3d_giou",
    "box3d_iou",
    "box3d_nms",
    "box_ciou",
    "box_diou",
    "box_giou",
    "box_iou",
    "box_nms",
    "chamfer_distance",
    "convex_giou",
    "convex_giou_loss",
    "convex_hull",
    "convex_iou",
    "count_invalid_labels",
    "cross_entropy",
    "deform_aggregate2d",
    "deform_aggregate3d",
    "deform_attention2d",
    "deform_conv2d",
    "deform_conv3d",
    "deform_kernel2d",
    "dense_crf",
    "dense_crf_num_vertices",
    "devoxelize",
    "farthest_point_sample",
    "grid_sample",
    "hard_voxelize",
    "knn",
    "knn_interpolate",
    "linear_sum_assignment",
    "min_area_polygons",
    "min_reprojection",
    "moving_object_mask",
    "permutohedral_filter",
    "permutohedral_lattice",
    "photometric_loss",
    "points_in_boxes3d",
    "points_in_polygons",
    "polygon_nms",
    "polygons_to_rotated_boxes",
    "pose_matrix",
    "roi_align",
    "rotated_box_giou",
    "rotated_box_iou",
    "rotated_box_nms",
    "rotated_boxes_to_polygons",
    "scale_gradient",
    "smoothness_loss",
    "sparse_add",
    "sparse_batch_norm",
    "sparse_conv3d",
    "sparse_conv3d_norm",
    "sparse_conv3d_transpose",
    "sparse_from_dense",
    "sparse_global_pool",
    "sparse_kernel_map",
    "sparse_pool3d",
    "sparse_prune",
    "sparse_tensor",
    "sparse_to_dense",
    "take_neighbors",
    "take_rows",
    "voxelize",
    "warp_by_depth",
]

_LAZY_MODULES = ("convert", "linen", "nnx", "reference")


def __getattr__(name: str) -> ModuleType:
    if name in _LAZY_MODULES:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, *_LAZY_MODULES]
