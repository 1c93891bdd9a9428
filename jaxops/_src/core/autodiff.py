"""Joins a forward and a backward function into one differentiable function, by `custom_vjp`."""

from collections.abc import Callable
from typing import Any, Protocol, TypeVar, cast

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from jaxops._src.core.promotion import standard_promotion
from jaxops._src.core.sharding import vary_alike
from jaxops._src.core.types import Gradients, NeedsGrad

Options = TypeVar("Options")  # static, and therefore hashable
Result = TypeVar("Result")
Residuals = TypeVar("Residuals")


class NamedRecord(Protocol):
    def _asdict(self) -> dict[str, Any]: ...


Arguments = TypeVar("Arguments", bound=NamedRecord)


def differentiable(
    forward: Callable[[Options, Arguments], Result],
    backward: Callable[[Options, NeedsGrad, jax.Array, Arguments], Gradients],
) -> Callable[[Options, Arguments], Result]:
    """Gives `forward(options, operands)` a reverse-mode rule that saves only its operands.

    Args:
        forward: Takes static options and a record of arrays. It returns an array, or a tuple whose
            first element is an array and whose others are flags or indices, with no gradient.
        backward: `(options, needs_grad, cotangent, operands) -> gradients`, by the operands' names.
            Where nested records repeat a name, it is qualified, as in "gaussian.scales".
            A gradient may have any dtype, and the whole batch where its operand is shared. It is
            summed over the shared axes, and cast to its operand's dtype.
    """

    def forward_with_residuals(options: Options, operands: Arguments) -> tuple[Result, None]:
        return forward(options, operands), None

    def backward_with_residuals(
        options: Options, needs_grad: NeedsGrad, cotangent: jax.Array, operands: Arguments, _: None
    ) -> Gradients:
        return backward(options, needs_grad, cotangent, operands)

    return differentiable_with_residuals(forward, forward_with_residuals, backward_with_residuals)


def differentiable_with_residuals(
    forward: Callable[[Options, Arguments], Result],
    forward_with_residuals: Callable[[Options, Arguments], tuple[Result, Residuals]],
    backward: Callable[[Options, NeedsGrad, jax.Array, Arguments, Residuals], Gradients],
) -> Callable[[Options, Arguments], Result]:
    """As `differentiable`, for a backward pass that needs more than the operands.

    Under differentiation, `forward_with_residuals` replaces `forward`. It also returns a tree of
    arrays, which becomes the last argument of `backward`.
    """
    # The lambda hides any further parameters of `forward`, whose defaults JAX would pass on.
    function = jax.custom_vjp(
        lambda options, operands: forward(options, operands), nondiff_argnums=(0,)
    )

    @standard_promotion
    def forward_rule(
        options: Options, primals: Arguments
    ) -> tuple[Result, tuple[Arguments, jax.Array, Residuals]]:
        operands = jax.tree.map(lambda primal: primal.value, primals)
        perturbed = [primal.perturbed for primal in jax.tree.leaves(primals)]
        # These flags ride in the shape of an empty array. The residuals' tree would not do: JAX
        # reuses a trace of this rule, but with the tree of whichever trace came last.
        flags = jnp.zeros((0, *map(int, perturbed)))
        result, residuals = forward_with_residuals(options, operands)
        return result, (operands, flags, residuals)

    @standard_promotion
    def backward_rule(
        options: Options, saved: tuple[Arguments, jax.Array, Residuals], cotangents: object
    ) -> tuple[Arguments]:
        operands, flags, residuals = saved
        leaves, tree = jax.tree.flatten_with_path(operands)
        paths = [jax.tree_util.keystr(path, simple=True, separator=".") for path, _ in leaves]
        needed = [path for path, flag in zip(paths, flags.shape[1:], strict=True) if flag]
        cotangent = cotangents[0] if isinstance(cotangents, tuple) else cotangents
        found: Gradients = {}
        if needed and not isinstance(cotangent, jax.custom_derivatives.SymbolicZero):
            needs_grad = tuple(path.rpartition(".")[2] for path in needed)
            found = backward(options, needs_grad, cast(jax.Array, cotangent), operands, residuals)

        def gradient_of(path: str, primal: jax.Array) -> jax.Array | None:
            gradient = next(
                (g for name, g in found.items() if f".{path}".endswith(f".{name}")), None
            )
            return (
                None if gradient is None or path not in needed else _like_primal(gradient, primal)
            )

        return (
            jax.tree.unflatten(
                tree,
                [gradient_of(path, leaf) for path, (_, leaf) in zip(paths, leaves, strict=True)],
            ),
        )

    function.defvjp(forward_rule, backward_rule, symbolic_zeros=True)

    def apply(options: Options, operands: Arguments) -> Result:
        # Outside the rule, so that the cast's transpose sums a replicated operand's gradient.
        return function(options, vary_alike(operands))

    jitted = jax.jit(apply, static_argnums=0, inline=True)
    # Under vmap, JAX 0.12 does not look for the NaN inside a jitted custom_vjp.
    return lambda options, operands: (apply if jax.debug_nans.value else jitted)(options, operands)


def named_for_checkpoints(op: str, result: jax.Array) -> jax.Array:
    """Lets a policy of `jax.checkpoint` keep an op's result, by the name "jaxops.OP"."""
    return checkpoint_name(result, f"jaxops.{op}")


def gradients_of(results: NamedRecord) -> dict[str, jax.Array | None]:
    """The fields `d_NAME` of a backward op's results, by NAME."""
    fields = results._asdict().items()
    return {name.removeprefix("d_"): array for name, array in fields if name.startswith("d_")}


def _like_primal(gradient: jax.Array, primal: jax.Array) -> jax.Array:
    """Sums a gradient over the axes that its primal shares, and gives it the primal's type."""
    shared = [axis for axis, size in enumerate(primal.shape) if gradient.shape[axis] != size]
    gradient = (gradient.sum(shared, keepdims=True) if shared else gradient).astype(primal.dtype)
    sharding = jax.typeof(primal).sharding
    if jax.typeof(gradient).sharding.mesh.explicit_axes:
        return jax.reshard(gradient, sharding.spec if sharding.mesh.empty else sharding)
    return gradient
