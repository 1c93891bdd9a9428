"""Forward mode and derivatives of any order, for an op that has only a reverse-mode rule.

Write the op as y = f(x), where x is all its traced arrays, and J for its Jacobian. Its kernels give
y, and the *pullback* Jᵀ c of a cotangent c. This file adds the *pushforward* J v of a tangent v:

  J v = (the sum of f(x with v_i in place of x_i), over the arguments i in which f is linear)
        + (the terms for which the op has a tangent kernel)
        + (the JVP of the op's reference, along the other arguments).

That is ordinary JAX code, which can be differentiated again, and whose first two parts run on the
op's own kernels. Every higher derivative follows from it. With H v = ∇ₓ <J v, c>, which is the
product of a symmetric Hessian with v,

  the transpose of  v -> J v   is  c -> Jᵀ c,
  the JVP of        Jᵀ c       is  Jᵀ dc + H dx,
  the transpose of  v -> H v   is  itself.

Each of these maps is one `Rule`, and is expanded only when it is run or differentiated. A plain
`jax.grad` transposes the pushforward without running it, so it never traces the reference, and runs
exactly the kernels of the op's `custom_vjp`.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, ParamSpec, TypeAlias, TypeVar, cast

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero, zero_from_primal

from jaxops._src.core.buffers import as_jax_arrays
from jaxops._src.core.promotion import standard_promotion
from jaxops._src.core.rule_primitive import Arrays, Rule, Tangents, apply_rule
from jaxops._src.core.sharding import vary_alike
from jaxops._src.core.traced_call import TracedCall

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Function: TypeAlias = Callable[..., object]
# A tangent or a gradient for some of a call's arrays, by their position among all of them.
Directions: TypeAlias = Mapping[int, jax.Array]


def with_all_derivatives(
    reference: Function | None,
    *,
    linear_in: Collection[str] | Callable[..., Collection[str]] = (),
    linear_part: Function | None = None,
    tangents: Mapping[str, Function] | None = None,
) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """Decorates an op whose first result has a `custom_vjp`. Any further results are constants.

    The op must hold no sums over named axes. Put those around it.

    Args:
        reference: The op in differentiable JAX, with the same signature. It may be `None` if the op
            is linear in each of its floating arguments.
        linear_in: The parameters, or the fields of records, in each of which the op is linear. Or a
            function with the op's signature that returns them.
        linear_part: The op without its bias, if it has one. `reference` then need compute no more
            than that bias.
        tangents: For some other parameters, the result's tangent along that one. Each takes the
            parameter's tangent and then the op's arguments, and must have all derivatives itself.
    """

    def decorate(op: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        parameters = dict(enumerate(inspect.signature(op).parameters))

        @functools.wraps(op)
        def differentiable_op(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
            if not any(map(_is_floating_tracer, jax.tree.leaves((arguments, keywords)))):
                return op(*arguments, **keywords)
            call, x = TracedCall.split(parameters, arguments, keywords)
            names = linear_in(*arguments, **keywords) if callable(linear_in) else linear_in
            linear = frozenset(i for i, name in enumerate(call.names) if name in names)
            f = _Function(
                call, op, reference, linear, linear_part or differentiable_op, tangents or {}
            )
            return cast(Result, f(x))

        return differentiable_op

    return decorate


@dataclasses.dataclass(frozen=True, eq=False)
class _Function:
    """y = f(x), for one call of an op."""

    call: TracedCall
    op: Function
    reference: Function | None
    linear: frozenset[int]  # the positions in x
    linear_part: Function
    tangents: Mapping[str, Function]  # by the parameter's name

    def __call__(self, x: Arrays) -> object:
        function = jax.custom_jvp(lambda *x: self._attached(x, self.call.run(self.op, x)))
        function.defjvp(self._results_and_tangents, symbolic_zeros=True)
        return function(*as_jax_arrays(x))

    @standard_promotion
    def _results_and_tangents(
        self, x: Arrays, tangents: Sequence[jax.Array | SymbolicZero]
    ) -> tuple[object, object]:
        v = {i: t for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero)}
        # The kernels must not see an outer derivative. `_attached` puts that back on y.
        constants = jax.lax.stop_gradient(x)

        def forward(varied: Directions) -> tuple[jax.Array, object]:
            results = self.call.run(self.op, _replaced(constants, varied))
            return _first(results), results

        y, pull_back, results = jax.vjp(forward, {i: constants[i] for i in v}, has_aux=True)
        leaves, tree = jax.tree.flatten(self._attached(x, results))
        zeros = [zero_from_primal(leaf, symbolic_zeros=True) for leaf in leaves]
        if v and jnp.issubdtype(y.dtype, jnp.floating):
            residuals, pull_back_tree = jax.tree.flatten(pull_back)
            jacobian = _Jacobian(self, len(x), tuple(v), pull_back_tree)
            # An operand that the kernels save is saved once, and not again as its constant copy.
            originals = {id(copy): array for copy, array in zip(constants, x, strict=True)}
            residuals = [originals.get(id(residual), residual) for residual in residuals]
            zeros[0] = jacobian.times(x, residuals, list(v.values()), like=y)
        return jax.tree.unflatten(tree, leaves), jax.tree.unflatten(tree, zeros)

    def _attached(self, x: Arrays, results: object) -> object:
        """Gives the first result, which was computed from constants, the derivatives of f(x).

        A call that is not differentiated passes through here too. `vmap` maps a `custom_jvp` and
        its rule separately, and JAX takes for granted that both put the mapped axis in one place.
        """
        (y, *others), tree = jax.tree.flatten(results)
        if not jnp.issubdtype(y.dtype, jnp.floating):
            return results

        def value(operands: Arrays) -> Arrays:
            return operands[-1:]

        def jvp(operands: Arrays, tangents: Tangents) -> Tangents:
            return [self.tangent(operands[:-1], _directions(tangents[:-1]))]

        return jax.tree.unflatten(tree, apply_rule(Rule(value, jvp), [*x, y], like=[y]) + others)

    def tangent(self, x: Arrays, v: Directions) -> jax.Array | None:
        """J v, in the form whose transpose runs the backward kernels."""
        return _jvp(lambda x: _first(self(x)), x, v) if v else None

    def push_forward(self, x: Arrays, v: Directions, y_type: jax.core.ShapedArray) -> jax.Array:
        """J v, written out."""
        terms, others = list[jax.Array](), dict[int, jax.Array]()
        for i, v_i in v.items():
            if i in self.linear:
                terms.append(_first(self.call.run(self.linear_part, _replaced(x, {i: v_i}))))
            elif tangent := self.tangents.get(self.call.names[i]):
                terms.append(_first(self.call.run(functools.partial(tangent, v_i), x)))
            else:
                others[i] = v_i
        if others:
            terms.append(_jvp(functools.partial(self._by_reference, y_type), x, others))
        return functools.reduce(jnp.add, terms)

    def _by_reference(self, y_type: jax.core.ShapedArray, x: Arrays) -> jax.Array:
        def y_of(x: Arrays) -> jax.Array:
            assert self.reference is not None
            return _first(self.call.run(self.reference, vary_alike(x))).astype(y_type.dtype)

        mesh = y_type.sharding.mesh
        if not mesh.explicit_axes:
            return y_of(x)
        # A reference knows nothing of Explicit meshes, so the compiler shards its inside.
        with jax.sharding.use_abstract_mesh(mesh):
            axes = mesh.explicit_axes
            return jax.sharding.auto_axes(y_of, axes=axes, out_sharding=y_type.sharding)(x)

    def hessian_times(self, x: Arrays, c: jax.Array, v: Directions, rows: Sequence[int]) -> Arrays:
        """H v, for the arrays at the positions `rows`. Its operands are x, c and v."""
        size, columns = len(x), tuple(v)

        def hessian_product(operands: Arrays) -> Arrays:
            x, c, v = operands[:size], operands[size], _by_position(columns, operands[size + 1 :])
            _, pull_back = jax.vjp(
                lambda varied: self.push_forward(_replaced(x, varied), v, jax.typeof(c)),
                {i: x[i] for i in rows},
            )
            (gradients,) = pull_back(c)
            return [gradients[i] for i in rows]

        def jvp(operands: Arrays, tangents: Tangents) -> Tangents:
            return _jvp(hessian_product, operands, _directions(tangents))

        def transpose(operands: Tangents, cotangents: Tangents) -> Tangents:
            *x, c = cast(Arrays, operands[: size + 1])
            products = self.hessian_times(x, c, _by_position(rows, cotangents), columns)
            return [*[None] * (size + 1), *products]

        rule = Rule(hessian_product, jvp, transpose)
        return apply_rule(rule, [*x, c, *v.values()], like=[x[i] for i in rows])


@dataclasses.dataclass(frozen=True, eq=False)
class _Jacobian:
    """J for the arrays at the positions `varied`, after the forward kernels have run.

    The operands of its rules are x, then the residuals of the forward kernels, and then the vector.
    """

    f: _Function
    size: int  # of x
    varied: tuple[int, ...]
    pull_back_tree: jax.tree_util.PyTreeDef  # makes the kernels' pullback from their residuals

    def times(self, x: Arrays, residuals: Arrays, v: Arrays, *, like: jax.Array) -> jax.Array:
        """J v."""
        f, size, start, y_type = self.f, self.size, self.size + len(residuals), jax.typeof(like)

        def pushforward(operands: Arrays) -> Arrays:
            v = _by_position(self.varied, operands[start:])
            return [f.push_forward(operands[:size], v, y_type)]

        def jvp(operands: Arrays, tangents: Tangents) -> Tangents:
            moving = {i: t for i, t in _directions(tangents).items() if not size <= i < start}
            return _jvp(pushforward, operands, moving) if moving else [None]

        def transpose(operands: Tangents, cotangents: Tangents) -> Tangents:
            known, (c,) = cast(Arrays, operands[:start]), cast(Arrays, cotangents)
            return [*[None] * start, *self.transposed_times(known[:size], known[size:], c)]

        return apply_rule(Rule(pushforward, jvp, transpose), [*x, *residuals, *v], like=[like])[0]

    def transposed_times(self, x: Arrays, residuals: Arrays, c: jax.Array) -> Arrays:
        """Jᵀ c, by the backward kernels."""
        f, size = self.f, self.size

        def pullback(operands: Arrays) -> Arrays:
            (gradients,) = jax.tree.unflatten(self.pull_back_tree, operands[size:-1])(operands[-1])
            return [gradients[i] for i in self.varied]

        def jvp(operands: Arrays, tangents: Tangents) -> Tangents:
            x, c, dx, dc = operands[:size], operands[-1], _directions(tangents[:size]), tangents[-1]
            terms = [] if dc is None else [self.transposed_times(x, operands[size:-1], dc)]
            terms += [f.hessian_times(x, c, dx, self.varied)] if dx else []
            sums = [functools.reduce(jnp.add, each) for each in zip(*terms, strict=True)]
            return sums or [None] * len(self.varied)

        def transpose(operands: Tangents, cotangents: Tangents) -> Tangents:
            dy = f.tangent(cast(Arrays, operands[:size]), _by_position(self.varied, cotangents))
            return [*[None] * (len(operands) - 1), dy]

        rule = Rule(pullback, jvp, transpose)
        return apply_rule(rule, [*x, *residuals, c], like=[x[i] for i in self.varied])


def _is_floating_tracer(leaf: object) -> bool:
    return isinstance(leaf, jax.core.Tracer) and jnp.issubdtype(leaf.dtype, jnp.floating)


def _first(results: object) -> jax.Array:
    return jax.tree.leaves(results)[0]


def _by_position(positions: Sequence[int], tangents: Tangents) -> Directions:
    return {i: t for i, t in zip(positions, tangents, strict=True) if t is not None}


def _directions(tangents: Tangents) -> Directions:
    return _by_position(range(len(tangents)), tangents)


def _replaced(x: Arrays, changes: Directions) -> Arrays:
    return [changes.get(i, array) for i, array in enumerate(x)]


def _jvp(function: Callable[[Arrays], Result], x: Arrays, v: Directions) -> Result:
    """The tangent of `function(x)`, where only the arrays that `v` names move."""
    varied: dict[int, Any] = {i: x[i] for i in v}
    return jax.jvp(lambda varied: function(_replaced(x, varied)), (varied,), (dict(v),))[1]
