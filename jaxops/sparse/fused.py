"""A convolution and the batch norm after it, as one call where no gradient is wanted."""

from typing import Any

import jax

from jaxops._core.autodiff import differentiable
from jaxops._core.primitive import Arrays
from jaxops._core.promotion import standard_promotion
from jaxops.sparse import calls, convolution, geometry, maps, norm, shapes
from jaxops.sparse.records import KernelMap, SparseTensor

_Options = tuple[convolution.Options, calls.Normalise]
_COUNT = 5  # the convolution's last operand. The norm's others follow it


def _forward(options: _Options, *operands: Any) -> jax.Array:
    return convolution.forward(options[0], *operands, norm=options[1])


def _in_steps(options: _Options, *operands: Any) -> tuple[jax.Array, tuple[jax.Array]]:
    sums = convolution.forward(options[0], *operands[: _COUNT + 1])
    return calls.call(options[1], sums, *operands[_COUNT:])[0], (sums,)


def _backward(options: _Options, wanted: tuple[bool, ...], dy: jax.Array, *saved: Any) -> Arrays:
    *operands, sums = saved
    of_norm = (any(wanted[:_COUNT]), *wanted[_COUNT:])
    d_sums, _, *rest = norm.backward(options[1], of_norm, dy, sums, *operands[_COUNT:])
    if d_sums is None:
        return [*[None] * (_COUNT + 1), *rest]
    return [*convolution.backward(options[0], wanted, d_sums, *operands[: _COUNT + 1]), *rest]


_convolve = differentiable(_forward, _backward, in_steps=_in_steps)


@standard_promotion
def sparse_conv3d_norm(
    x: SparseTensor,
    kernel: jax.Array,
    kmap: KernelMap,
    scale: jax.Array | None,
    bias: jax.Array | None,
    mean: jax.Array,
    var: jax.Array,
    *,
    feature_group_count: int = 1,
    precision: Any = None,
    epsilon: float = 1e-5,
    residual: jax.Array | None = None,
    relu: bool = False,
) -> SparseTensor:
    """`sparse_conv3d` over a map, then `sparse_batch_norm` with stored statistics: for inference.

    The arguments and the result are theirs, and `bias` is the norm's. The map may go either way.
    On tensor cores this saves a pass over the features, if there are at most 1,024 output channels
    and each group of them fills whole 16-byte vectors.

    The result has the features' dtype. Every float argument has a gradient, at the cost of the two
    calls. Results and gradients repeat bit for bit.

    Examples:
        >>> x = jaxops.sparse_from_dense(jnp.arange(1.0, 5).reshape(1, 4, 1, 1, 1), capacity=4)
        >>> kmap = jaxops.sparse_kernel_map(x, kernel_size=(3, 1, 1))
        >>> kernel, mean, var = jnp.ones((3, 1, 1, 1, 1)), jnp.array([5.0]), jnp.array([4.0])
        >>> y = jaxops.sparse_conv3d_norm(x, kernel, kmap, None, None, mean, var, relu=True)
        >>> [round(value, 3) for value in y.features.ravel().tolist()]
        [0.0, 0.5, 2.0, 1.0]
    """
    op = "sparse_conv3d_norm"
    x = shapes.tensor(op, x)
    weights = shapes.weights(op, x, kernel, None, feature_group_count)
    kmap = geometry.given_map(op, x, kmap, None, weights.size, geometry.Options())
    n = shapes.after_convolution(op, weights, kmap, scale, bias, mean, var, epsilon, residual, relu)
    options, *operands = convolution.arguments(op, x, weights, kmap, precision)
    operands += [*(n.moments or ()), *norm.last_operands(n, x.features.dtype)]
    y = _convolve((options, calls.Normalise(op, n.epsilon, n.relu, False)), *operands)
    return maps.output(x, kmap, y)
