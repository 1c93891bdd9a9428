"""View synthesis from a depth map, on the kernels of grid_sample."""

import jax
from jax.typing import ArrayLike

from jaxops._src.core.batch_axes import with_any_batch_axes
from jaxops._src.core.derivatives import with_all_derivatives
from jaxops._src.core.promotion import standard_promotion
from jaxops._src.sampling import arguments, cameras, reference
from jaxops._src.sampling.arguments import PaddingMode, SampleMode
from jaxops._src.sampling.calls import sample


@with_any_batch_axes("source", "depth", "pose", "intrinsics", "source_intrinsics")
@with_all_derivatives(reference.warp_by_depth, linear_in=("source",))
@standard_promotion
def warp_by_depth(
    source: ArrayLike,
    depth: ArrayLike,
    pose: ArrayLike,
    intrinsics: ArrayLike,
    source_intrinsics: ArrayLike | None = None,
    *,
    mode: SampleMode = "bilinear",
    padding_mode: PaddingMode = "border",
) -> tuple[jax.Array, jax.Array]:
    """Draws the target camera's view from the source image. Every argument has a gradient.

    A pixel whose depth is at most 1e-7, or which is not in front of the source camera, gives 0 and
    has no gradient. An infinite depth is a point at infinity.

    The batch axis N may be absent, or be several axes.

    Args:
        source: `(N, Hs, Ws, C)`. With "nearest" it may be integer or bool.
        depth: `(N, H, W)`: z in the target camera.
        pose: `(N, 4, 4)` or `(N, 3, 4)`: [R | t], from the target camera to the source camera.
        intrinsics: `(N, 3, 3)`, in pixels, whose centres are whole numbers.
        source_intrinsics: The source camera's, if they differ.
        mode: As for `grid_sample`.
        padding_mode: As for `grid_sample` with aligned corners.

    Returns:
        The view `(N, H, W, C)`, with the dtype of `source`; and bool `(N, H, W)`, true where the
        pixel is not lost and lands on the source image.

    It repeats bit for bit, but for the gradient of `source` on a GPU.

    Examples:
        >>> source, camera = jnp.arange(3.0).reshape(1, 1, 3, 1), jnp.eye(3)[None]
        >>> pose = jnp.eye(4).at[0, 3].set(1)[None]
        >>> view, valid = jaxops.warp_by_depth(source, jnp.ones((1, 1, 3)), pose, camera)
        >>> view.ravel().tolist(), valid.ravel().tolist()
        ([1.0, 2.0, 2.0], [True, True, False])
    """
    source, depth, matrices, sampler = arguments.check_warp(
        source, depth, pose, intrinsics, source_intrinsics, mode, padding_mode
    )
    warped, valid = sample("warp_by_depth", sampler, source, depth, cameras.projection(*matrices))
    assert valid is not None
    return warped, valid
