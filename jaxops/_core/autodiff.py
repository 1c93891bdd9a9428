"""Joins a forward and a backward function into one differentiable function."""

from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp

from jaxops._core.primitive import Arrays, vary_alike
from jaxops._core.promotion import standard_promotion


def _like_primal(gradient: jax.Array, primal: jax.Array) -> jax.Array:
    shared = [axis for axis, size in enumerate(primal.shape) if gradient.shape[axis] != size]
    gradient = (gradient.sum(shared, keepdims=True) if shared else gradient).astype(primal.dtype)
    sharding = jax.typeof(primal).sharding
    if jax.typeof(gradient).sharding.mesh.explicit_axes:
        return jax.reshard(gradient, sharding.spec if sharding.mesh.empty else sharding)
    return gradient


def differentiable(
    forward: Callable[..., Any],
    backward: Callable[..., Arrays],
    saves: bool = False,
    in_steps: Callable[..., Any] | None = None,
) -> Callable[..., Any]:
    """Returns `f(options, *operands)`, where `options` is static and operands may be `None`.

    Args:
        forward: `(options, *operands) -> result`, or a tuple of that and of flags or indices.
        backward: `(options, wanted, cotangent, *operands) -> gradients`. `wanted` has a bool for
            each operand; the gradient of one that is not wanted is `None`. Gradients may come in
            any dtype, and are cast to their operands' after a sum over the axes that those share.
        saves: Whether the further results of `forward` follow the operands into `backward`.
        in_steps: What replaces `forward` under differentiation. It returns the result, and a tuple
            of further arrays for `backward`.
    """
    function = jax.custom_vjp(forward, nondiff_argnums=(0,))

    @standard_promotion
    def forward_rule(options: Hashable, *primals: Any) -> tuple[Any, Any]:
        operands = [primal and primal.value for primal in primals]
        # This rides in the shape of an empty array. The residuals' tree would not do: JAX reuses a
        # trace of this rule, but with the tree of whichever trace came last.
        wanted = jnp.zeros((0, *(int(bool(primal and primal.perturbed)) for primal in primals)))
        if in_steps:
            result, saved = in_steps(options, *operands)
            return result, (operands, wanted, saved)
        results = forward(options, *operands)
        return results, (operands, wanted, results[1:] if saves else ())

    @standard_promotion
    def backward_rule(options: Hashable, residuals: Any, cotangent: Any) -> tuple[Any, ...]:
        operands, marks, saved = residuals
        wanted = tuple(map(bool, marks.shape[1:]))
        cotangent = cotangent[0] if isinstance(cotangent, tuple) else cotangent
        if isinstance(cotangent, jax.custom_derivatives.SymbolicZero) or not any(wanted):
            return (None,) * len(operands)
        gradients = backward(options, wanted, cotangent, *operands, *saved)
        return tuple(
            None if gradient is None else _like_primal(gradient, operand)
            for gradient, operand in zip(gradients, operands, strict=True)
        )

    function.defvjp(forward_rule, backward_rule, symbolic_zeros=True)

    def apply(options: Hashable, *operands: jax.Array | None) -> Any:
        # Outside the rule, so that the cast's transpose sums a replicated operand's gradient.
        arrays, tree = jax.tree.flatten(operands)
        return function(options, *jax.tree.unflatten(tree, vary_alike(*arrays)))

    jitted = jax.jit(apply, static_argnums=0, inline=True)
    # Under vmap, JAX 0.12 does not look for the NaN inside a jitted custom_vjp.
    return lambda *arguments: (apply if jax.debug_nans.value else jitted)(*arguments)
