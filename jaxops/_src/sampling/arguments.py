"""Checks the arguments of the samplers, for the native ops and the reference alike."""

from collections.abc import Mapping
from typing import Literal, NamedTuple, TypeAlias, get_args

import jax
from jax.typing import ArrayLike

from jaxops._src.core import checks
from jaxops._src.core.sharding import whole_items
from jaxops._src.core.types import Shape

# In the order of the enums in xla_ffi/sampling/grid_sample/stencil.h.
SampleMode: TypeAlias = Literal["bilinear", "nearest", "bicubic"]
PaddingMode: TypeAlias = Literal["zeros", "border", "reflection"]
MODES, PADDINGS = get_args(SampleMode), get_args(PaddingMode)


class Sampler(NamedTuple):
    mode: str
    padding: str
    align_corners: bool
    normalized: bool


def check_grid_sample(
    x: ArrayLike,
    grid: ArrayLike,
    mode: str,
    padding_mode: str,
    *,
    align_corners: bool,
    normalized: bool,
) -> tuple[jax.Array, jax.Array, Sampler]:
    op = "grid_sample"
    sampler = _check_sampler(
        op, mode, padding_mode, align_corners=align_corners, normalized=normalized
    )
    x, grid = _check_pixels(op, "x", x, mode), checks.float_array(op, "grid", grid)
    if x.ndim not in (4, 5):
        checks.refuse_shape(op, "x", "(N, H, W, C) or (N, D, H, W, C)", x.shape)
    axes = x.ndim - 2
    if grid.ndim < 2 or grid.shape[-1] != axes or grid.shape[0] != x.shape[0]:
        first = grid.ndim > 2 and grid.shape[-1] != axes and grid.shape[1] == axes
        expected = f"({x.shape[0]}, ..., {axes}) for x of shape {x.shape}"
        checks.refuse_shape(
            op, "grid", expected, grid.shape, checks.channels_first("grid") if first else ""
        )
    if _looks_channels_first(x.shape, grid.shape[:-1]):
        remedy = f"{checks.channels_first('x')} If it is not, flatten the grid's points."
        checks.refuse_shape(op, "x", f"channels-last for a grid of {grid.shape}", x.shape, remedy)
    checks.sides(op, "every axis of x but the first", x.shape[1:])
    checks.point_count(op, "grid", grid.shape[1:-1])
    return x, grid, sampler


def check_warp(
    source: ArrayLike,
    depth: ArrayLike,
    pose: ArrayLike,
    intrinsics: ArrayLike,
    source_intrinsics: ArrayLike | None,
    mode: str,
    padding_mode: str,
) -> tuple[jax.Array, jax.Array, list[jax.Array], Sampler]:
    """The depth and the three matrices come in the working dtype, and the pose as (N, 3, 4)."""
    op = "warp_by_depth"
    sampler = _check_sampler(op, mode, padding_mode, align_corners=True, normalized=False)
    source, depth = (
        _check_pixels(op, "source", source, mode),
        checks.float_array(op, "depth", depth),
    )
    if source.ndim != 4:
        checks.refuse_shape(op, "source", "(N, H, W, C)", source.shape)
    batch = source.shape[0]
    checks.planes(op, "depth", depth, batch)
    if _looks_channels_first(source.shape, depth.shape):
        expected = f"(N, H, W, C) for a depth of shape {depth.shape}"
        checks.refuse_shape(op, "source", expected, source.shape, checks.channels_first("source"))
    checks.sides(op, "every axis of source but the first", source.shape[1:])

    pose = checks.float_array(op, "pose", pose)
    if pose.shape not in ((batch, 4, 4), (batch, 3, 4)):
        checks.refuse_shape(op, "pose", f"({batch}, 4, 4) or ({batch}, 3, 4)", pose.shape)
    matrices = [whole_items(pose)[:, :3]]
    cameras = {"intrinsics": intrinsics}
    if source_intrinsics is not None:
        cameras["source_intrinsics"] = source_intrinsics
    for name, given in cameras.items():
        matrices.append(matrix := checks.float_array(op, name, given))
        if matrix.shape != (batch, 3, 3):
            remedy = f" Use {name}[:, :3, :3]." if matrix.shape == (batch, 4, 4) else ""
            checks.refuse_shape(op, name, f"({batch}, 3, 3)", matrix.shape, remedy)
    dtype = checks.working_dtype(source, depth, *matrices)
    # One cast for a camera in both roles, whose two gradients nearly cancel and must be added wide.
    pose, *wide = (matrix.astype(dtype) for matrix in matrices)
    return source, depth.astype(dtype), [pose, wide[0], wide[-1]], sampler


def _looks_channels_first(image: Shape, plane: Shape) -> bool:
    """An image may have any size, so only one with at most four rows is under suspicion."""
    static = all(isinstance(size, int) for size in image[1:])
    return (
        static and checks.without_axis_1(image) == plane != image[:-1] and image[1] <= 4 < image[-1]
    )


def _check_sampler(
    op: str, mode: str, padding: str, *, align_corners: bool, normalized: bool
) -> Sampler:
    return Sampler(
        checks.choice(op, "mode", mode, MODES),
        checks.choice(op, "padding_mode", padding, PADDINGS),
        bool(checks.choice(op, "align_corners", align_corners, (False, True))),
        bool(checks.choice(op, "normalized", normalized, (False, True))),
    )


def _check_pixels(op: str, name: str, value: ArrayLike, mode: str) -> jax.Array:
    pixels = checks.array(op, name, value)
    if pixels.dtype.kind not in "iub":
        return checks.float_array(op, name, pixels)
    if mode != "nearest":
        raise TypeError(
            f'{op}: {name} is {pixels.dtype}, which only mode="nearest" takes. To blend it, use '
            f"{name}.astype(jnp.float32)."
        )
    return pixels


def sampled_item_axes(given: Mapping[str, object]) -> int | None:
    """The rank of one image of `grid_sample`, which has an axis for each coordinate of a point."""
    coordinates = getattr(given.get("grid"), "shape", ())[-1:]
    return coordinates[0] + 1 if coordinates in ((2,), (3,)) else None
