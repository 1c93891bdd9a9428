"""A primitive that is given its value, its JVP and its transpose as Python functions.

derivatives.py builds every derivative from it. `jax.custom_jvp` and `jax.custom_vjp` would not do.
They cannot be combined on one function, and inside a `scan` JAX 0.10 drops a custom JVP that is
applied to tangents, which makes second derivatives silently wrong.
"""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Protocol, TypeAlias

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import PartitionSpec

from jaxops._src.core.promotion import standard_promotion

Arrays: TypeAlias = Sequence[jax.Array]
# One entry for each operand or result. `None` is a tangent or a cotangent that is known to be 0.
Tangents: TypeAlias = Sequence[jax.Array | None]
Types: TypeAlias = tuple[jax.core.ShapedArray, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Rule:
    """What one use of the primitive means.

    Attributes:
        evaluate: From the operands to the results. JAX never differentiates it.
        jvp: From the operands and their tangents to the results' tangents.
        transpose: From the operands and the results' cotangents to the operands' cotangents. The
            operands that are being transposed are `None`.
    """

    evaluate: Callable[[Arrays], Arrays]
    jvp: Callable[[Arrays, Tangents], Tangents]
    transpose: Callable[[Tangents, Tangents], Tangents] | None = None

    def __repr__(self) -> str:
        return self.evaluate.__name__


def apply_rule(rule: Rule, operands: Arrays, *, like: Arrays) -> list[jax.Array]:
    """Returns results with the types of the arrays `like`."""
    types = tuple(jax.typeof(array).to_tangent_aval() for array in like)
    return list(rule_p.bind(*operands, rule=rule, types=types))


rule_p = Primitive("jaxops_derivative")
rule_p.multiple_results = True


@standard_promotion
def _evaluate(*operands: jax.Array, rule: Rule, types: Types) -> Arrays:
    return rule.evaluate(operands)


def _abstract_eval(*operands: object, rule: Rule, types: Types) -> Types:
    return types


def _without_zeros(tangents: Sequence[jax.Array | ad.Zero]) -> Tangents:
    return [None if isinstance(tangent, ad.Zero) else tangent for tangent in tangents]


@standard_promotion
def _jvp(
    operands: Arrays, tangents: Sequence[jax.Array | ad.Zero], *, rule: Rule, types: Types
) -> tuple[Arrays, list[jax.Array | ad.Zero]]:
    found = rule.jvp(operands, _without_zeros(tangents))
    return rule_p.bind(*operands, rule=rule, types=types), [
        ad.Zero(aval) if tangent is None else tangent
        for tangent, aval in zip(found, types, strict=True)
    ]


@standard_promotion
def _transpose(
    cotangents: Sequence[jax.Array | ad.Zero], *operands: jax.Array, rule: Rule, types: Types
) -> Tangents:
    assert rule.transpose is not None
    given = _without_zeros(cotangents)
    if all(cotangent is None for cotangent in given):
        return [None] * len(operands)
    known = [None if ad.is_undefined_primal(operand) else operand for operand in operands]
    found = rule.transpose(known, given)
    return [new if old is None else None for old, new in zip(known, found, strict=True)]


class _MappedAxis(Protocol):
    """What JAX tells a batching rule about the axis of a `vmap`."""

    name: Hashable
    size: int
    explicit_mesh_axis: tuple[str, ...] | None


def _batch(
    axis: _MappedAxis, operands: Arrays, dims: Sequence[int | None], *, rule: Rule, types: Types
) -> tuple[Arrays, Sequence[int | None]]:
    """Maps each function of the rule. The results have the new axis first."""
    if all(dim is None for dim in dims):
        return rule_p.bind(*operands, rule=rule, types=types), [None] * len(types)
    axes = list(dims)

    def evaluate(operands: Arrays) -> Arrays:
        return jax.vmap(rule.evaluate, (axes,), axis_size=axis.size)(list(operands))

    def jvp(operands: Arrays, tangents: Tangents) -> Tangents:
        return jax.vmap(rule.jvp, (axes, axes), axis_size=axis.size)(list(operands), list(tangents))

    def transpose(operands: Tangents, cotangents: Tangents) -> Tangents:
        assert rule.transpose is not None
        found = jax.vmap(rule.transpose, (axes, 0), axis_size=axis.size)(list(operands), cotangents)
        return [
            None if each is None else each.sum(0) if dim is None else jnp.moveaxis(each, 0, dim)
            for each, dim in zip(found, dims, strict=True)
        ]

    def with_axis(aval: jax.core.ShapedArray) -> jax.core.ShapedArray:
        spec = PartitionSpec(axis.explicit_mesh_axis, *aval.sharding.spec)
        return aval.update(shape=(axis.size, *aval.shape), sharding=aval.sharding.update(spec=spec))

    mapped = Rule(evaluate, jvp, transpose)
    return rule_p.bind(*operands, rule=mapped, types=tuple(map(with_axis, types))), [0] * len(types)


rule_p.def_impl(_evaluate)
rule_p.def_abstract_eval(_abstract_eval)
mlir.register_lowering(rule_p, mlir.lower_fun(_evaluate))
ad.primitive_jvps[rule_p] = _jvp
ad.primitive_transposes[rule_p] = _transpose
batching.fancy_primitive_batchers[rule_p] = _batch
