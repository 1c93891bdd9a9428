"""Sparse convolution, and its transpose."""

from jax.typing import ArrayLike

from jaxops._src.core.per_axis import Ints, PaddingLike
from jaxops._src.core.promotion import standard_promotion
from jaxops._src.core.types import PrecisionLike
from jaxops._src.sparse import arguments, conv_calls, map_plan, maps
from jaxops._src.sparse.records import KernelMap, SparseTensor


@standard_promotion
def sparse_conv3d(
    x: SparseTensor,
    kernel: ArrayLike,
    bias: ArrayLike | None = None,
    kmap: KernelMap | None = None,
    *,
    strides: Ints = 1,
    padding: PaddingLike | None = None,
    kernel_dilation: Ints = 1,
    sites: str = "floor",
    capacity: int | None = None,
    feature_group_count: int = 1,
    precision: PrecisionLike = None,
) -> SparseTensor:
    """`lax.conv_general_dilated` on the zero-filled grid, read at the output sites.

    Args:
        x: The tensor.
        kernel: `(Kx, Ky, Kz, Cin // groups, Cout)`, with the dtype of the features.
        bias: `(Cout,)`, likewise.
        kmap: From `sparse_kernel_map`. It sets the next five options, which must be left alone.
        strides: One int or three.
        padding: `None` centres the kernel as far as it can while it covers its own stride. Or
            "VALID", "SAME", an int, three, or three (lo, hi).
        kernel_dilation: One int or three.
        sites: "floor" makes the sites `coords // strides`, and so at stride 1 keeps those of `x`: a
            submanifold convolution. "window" makes every site that the kernel reaches.
        capacity: The rows of the result; by default those of `x`. It is required with "window" if
            windows overlap. If it is too small, the result's `overflow` is set.
        feature_group_count: As in `lax`.
        precision: As in `lax.dot`: on a GPU, float32 is multiplied as TF32 unless it is "highest".

    The result has the features' dtype. Features, kernel and bias have gradients. Results and
    gradients repeat bit for bit.

    Examples:
        >>> x = jaxops.sparse_from_dense(jnp.arange(1.0, 5).reshape(1, 4, 1, 1, 1), capacity=4)
        >>> jaxops.sparse_conv3d(x, jnp.ones((3, 1, 1, 1, 1))).features.ravel().tolist()
        [3.0, 6.0, 9.0, 7.0]
    """
    op = "sparse_conv3d"
    x = arguments.tensor(op, x)
    weights = arguments.weights(op, x, kernel, bias, feature_group_count)
    options = map_plan.Options(strides, padding, kernel_dilation, sites, capacity)
    kmap = maps.builder.resolve(op, x, kmap, weights.size, options)
    return conv_calls.convolve(op, x, weights, kmap, precision)


@standard_promotion
def sparse_conv3d_transpose(
    x: SparseTensor,
    kernel: ArrayLike,
    bias: ArrayLike | None = None,
    target: SparseTensor | None = None,
    kmap: KernelMap | None = None,
    *,
    strides: Ints = 1,
    padding: PaddingLike | None = None,
    kernel_dilation: Ints = 1,
    capacity: int | None = None,
    output_shape: Ints | None = None,
    feature_group_count: int = 1,
    precision: PrecisionLike = None,
) -> SparseTensor:
    """The pairs of `sparse_conv3d` in reverse, from coarse sites to fine. Taps are not flipped.

    With a `target`, or with `kmap=down.T`, the result has the sites of a finer tensor: the inverse
    convolution of a U-Net. Otherwise it is generative: it makes every site that has a pair, inside
    `output_shape` (by default `x.spatial_shape * strides`), and `capacity` is required. The other
    arguments are as in `sparse_conv3d`.

    The result has the features' dtype. Features, kernel and bias have gradients. Results and
    gradients repeat bit for bit.

    Examples:
        >>> x = jaxops.sparse_from_dense(jnp.arange(1.0, 5).reshape(1, 4, 1, 1, 1), capacity=4)
        >>> y = jaxops.sparse_conv3d_transpose(x, jnp.ones((2, 1, 1, 1, 1)), strides=2, capacity=8)
        >>> y.features.ravel().tolist()
        [1.0, 1.0, 2.0, 2.0, 3.0, 3.0, 4.0, 4.0]
    """
    op = "sparse_conv3d_transpose"
    x = arguments.tensor(op, x)
    weights = arguments.weights(op, x, kernel, bias, feature_group_count)
    options = map_plan.Options(strides, padding, kernel_dilation, "floor", capacity, output_shape)
    kmap = maps.builder.resolve(op, x, kmap, weights.size, options, target, upwards=True)
    return conv_calls.convolve(op, x, weights, kmap, precision)
