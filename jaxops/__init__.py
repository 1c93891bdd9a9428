"""Fast, crash-proof CUDA operators for computer vision in JAX."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from jaxops._core.native import EXPORT_CHECKS, backends
from jaxops._core.rows import take_rows
from jaxops.convex.ops import (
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
from jaxops.convex.records import NMSResult
from jaxops.deform.ops import deform_aggregate2d, deform_conv2d, deform_kernel2d
from jaxops.depth.cameras import pose_matrix
from jaxops.depth.ops import (
    cross_entropy,
    grid_sample,
    photometric_loss,
    smoothness_loss,
    warp_by_depth,
)
from jaxops.depth.plain import (
    count_invalid_labels,
    min_reprojection,
    moving_object_mask,
    scale_gradient,
)
from jaxops.lattice.ops import (
    bilateral_filter,
    dense_crf,
    dense_crf_num_vertices,
    permutohedral_filter,
    permutohedral_lattice,
)
from jaxops.lattice.records import CRFParams, PermutohedralLattice
from jaxops.sparse.fused import sparse_conv3d_norm
from jaxops.sparse.norm import sparse_batch_norm
from jaxops.sparse.ops import (
    devoxelize,
    sparse_add,
    sparse_conv3d,
    sparse_conv3d_transpose,
    sparse_from_dense,
    sparse_global_pool,
    sparse_kernel_map,
    sparse_pool3d,
    sparse_prune,
    sparse_tensor,
    sparse_to_dense,
    voxelize,
)
from jaxops.sparse.records import KernelMap, SparseTensor

if TYPE_CHECKING:
    from jaxops import convert as convert
    from jaxops import linen as linen
    from jaxops import nnx as nnx
    from jaxops import reference as reference

__version__ = "0.1.0"

__all__ = [
    "EXPORT_CHECKS",
    "CRFParams",
    "KernelMap",
    "NMSResult",
    "PermutohedralLattice",
    "SparseTensor",
    "backends",
    "bilateral_filter",
    "convex_giou",
    "convex_giou_loss",
    "convex_hull",
    "convex_iou",
    "count_invalid_labels",
    "cross_entropy",
    "deform_aggregate2d",
    "deform_conv2d",
    "deform_kernel2d",
    "dense_crf",
    "dense_crf_num_vertices",
    "devoxelize",
    "grid_sample",
    "min_area_polygons",
    "min_reprojection",
    "moving_object_mask",
    "permutohedral_filter",
    "permutohedral_lattice",
    "photometric_loss",
    "points_in_polygons",
    "polygon_nms",
    "polygons_to_rotated_boxes",
    "pose_matrix",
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
