"""A convolution and the batch norm after it, as one call where no gradient is needed."""

from typing import NamedTuple

import jax
from jax.typing import ArrayLike

from jaxops._src.core.autodiff import differentiable_with_residuals
from jaxops._src.core.derivatives import with_all_derivatives
from jaxops._src.core.promotion import standard_promotion
from jaxops._src.core.types import Gradients, NeedsGrad, PrecisionLike
from jaxops._src.sparse import arguments, conv_calls, map_builder, map_plan, norm
from jaxops._src.sparse.conv_calls import ConvArguments
from jaxops._src.sparse.norm import LiveRows, Normalise, NormaliseOperands, NormOperands
from jaxops._src.sparse.records import KernelMap, SparseTensor


@standard_promotion
def sparse_conv3d_norm(
    x: SparseTensor,
    kernel: ArrayLike,
    kmap: KernelMap,
    scale: ArrayLike | None,
    bias: ArrayLike | None,
    mean: ArrayLike,
    var: ArrayLike,
    *,
    feature_group_count: int = 1,
    precision: PrecisionLike = None,
    epsilon: float = 1e-5,
    residual: ArrayLike | None = None,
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
    x = arguments.tensor(op, x)
    weights = arguments.weights(op, x, kernel, None, feature_group_count)
    kmap = map_plan.given_map(op, x, kmap, None, weights.size, map_plan.Options())
    n = arguments.after_convolution(
        op, weights, kmap, scale, bias, mean, var, epsilon=epsilon, residual=residual, relu=relu
    )
    options, conv = conv_calls.prepare(op, x, weights, kmap, precision)
    y = _convolve(
        _Options(options, Normalise(op, n.epsilon, relu=n.relu, has_own_moments=False)),
        _Arguments(conv, NormOperands.of(n, n.moments or (), x.features.dtype)),
    )
    return map_builder.output(x, kmap, y)


class _Options(NamedTuple):
    conv: conv_calls.Options
    norm: Normalise


class _Arguments(NamedTuple):
    conv: ConvArguments
    norm: NormOperands

    def after(self, convolved: jax.Array) -> NormaliseOperands:
        return NormaliseOperands(LiveRows(convolved, self.conv.out_count), self.norm)


def _forward(options: _Options, given: _Arguments) -> jax.Array:
    return conv_calls.forward(options.conv, given.conv, epilogue=(options.norm, given.norm))


def _forward_with_residuals(options: _Options, given: _Arguments) -> tuple[jax.Array, jax.Array]:
    """The norm's backward pass needs its input, so here the two are separate calls."""
    convolved = conv_calls.forward(options.conv, given.conv)
    return norm.forward(options.norm, given.after(convolved)), convolved


def _backward(
    options: _Options,
    needs_grad: NeedsGrad,
    cotangent: jax.Array,
    given: _Arguments,
    convolved: jax.Array,
) -> Gradients:
    of_norm = (*needs_grad, "x") if "kernel" in needs_grad else needs_grad
    gradients = dict(norm.backward(options.norm, of_norm, cotangent, given.after(convolved)))
    if (d_convolved := gradients.pop("x")) is not None:
        gradients |= conv_calls.backward(options.conv, needs_grad, d_convolved, given.conv)
    return gradients


def _in_two_calls(options: _Options, given: _Arguments) -> jax.Array:
    """The same result, from the two ops that have all derivatives."""
    convolved = conv_calls.differentiable_conv(options.conv, given.conv)
    return norm.normalise(options.norm, given.after(convolved))


_convolve = with_all_derivatives(_in_two_calls)(
    differentiable_with_residuals(_forward, _forward_with_residuals, _backward)
)
