"""Lowers the primitive: a `NativeOp` to an FFI custom call, and a `CompositeOp` to JAX code."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias, cast, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.interpreters import mlir

from jaxops._src.core import native
from jaxops._src.core.op import CompositeOp, NativeOp, Record, named_fields
from jaxops._src.core.promotion import standard_promotion
from jaxops._src.core.scratch import ROW_BYTES
from jaxops._src.core.types import Platform

if TYPE_CHECKING:  # primitive.py imports this file
    from jaxops._src.core.primitive import Call

Context: TypeAlias = mlir.LoweringRuleContext
Value: TypeAlias = "ir.Value[Any]"
Values: TypeAlias = Sequence[Value]
Avals: TypeAlias = Sequence[jax.core.ShapedArray]


def _lower(platform: Platform, ctx: Context, *values: Value, call: "Call") -> Values:
    # An exported program may run elsewhere, on a build that has the kernels.
    if platform not in native.backends() and not ctx.module_context.lowering_parameters.for_export:
        raise NotImplementedError(
            f"{call.op.name}: this build of jaxops has no CUDA kernels. Reinstall it on Linux "
            f"without JAXOPS_CUDA=0, or use jaxops.reference.{call.op.name}."
        )
    if isinstance(call.op, CompositeOp):
        return _lower_composite(ctx, values, platform, call)
    avals, _ = _avals(ctx)
    batch, devices = call.batch_shape(avals), _automatic_devices(ctx)
    is_static = all(isinstance(size, int) for aval in avals for size in aval.shape)
    if not call.split and devices > 1 and is_static and 0 not in batch:
        return _lower_in_shards(ctx, values, call, shards=math.gcd(batch[-1], devices))
    return _lower_custom_call(ctx, values, platform, call)


def _refuse_platform(ctx: Context, *values: Value, call: "Call") -> NoReturn:
    raise NotImplementedError(
        f"{call.op.name} has kernels for CUDA and the CPU only. On other platforms use "
        f"jaxops.reference.{call.op.name}."
    )


def _lower_custom_call(ctx: Context, values: Values, platform: Platform, call: "Call") -> Values:
    """xla_ffi/core/ffi/call.h describes the call that this makes."""
    op = call.op
    assert isinstance(op, NativeOp)
    avals, result_avals = _avals(ctx)
    batch, operands = call.batch_shape(avals), call.operand_types(avals)

    buffers = list(result_avals)
    if parts := op.scratch_parts(platform, batch[call.split :], operands):
        rows = sum(part.rows() for part in parts.values())
        buffers.append(jax.core.ShapedArray((*batch[: call.split], rows, ROW_BYTES), np.uint8))

    attributes = {
        "batch_rank": call.rank,
        "operands": _presence_mask(operands),
        "results": _presence_mask(call.result_types(avals)),
        **op.attributes(),
    }
    rule = jax.ffi.ffi_lowering(
        op.target,
        extra_attributes=_partitioning_attributes(avals, buffers, call.split)
        if call.split
        else None,
        operand_output_aliases=call.aliases(avals),
    )
    outputs = rule(
        ctx.replace(avals_out=buffers),
        *values,
        **{name: np.int64(value) for name, value in attributes.items()},
    )
    return list(cast(Values, outputs))[: len(result_avals)]


def _lower_in_shards(ctx: Context, values: Values, call: "Call", shards: int) -> Values:
    """Rewrites a call so that XLA can cut it along its leading axes.

    XLA's batch partitioner cuts those axes in every buffer, shared or not. So the op's own batch
    becomes (shards, rest), and every buffer gets the whole of each axis up to `shards`: each shard
    has its own copy of a shared operand, its own scratch and its own part of a summed result.
    """
    avals, result_avals = _avals(ctx)
    *mapped, size = call.batch_shape(avals)
    rank = call.rank

    def into_shards(array: jax.Array) -> jax.Array:
        own = (shards, size // shards) if array.shape[rank - 1] == size else (1, 1)
        array = array.reshape(*array.shape[: rank - 1], *own, *array.shape[rank:])
        return jnp.broadcast_to(array, (*mapped, shards, *array.shape[rank:]))

    def sharded_call(*arrays: jax.Array) -> list[jax.Array]:
        sharded = dataclasses.replace(call, rank=rank + 1, split=rank)
        return [
            result.sum(rank - 1) if aval.shape[rank - 1] != size else result.reshape(aval.shape)
            for result, aval in zip(
                sharded.bind(*map(into_shards, arrays)), result_avals, strict=True
            )
        ]

    return _lower_function(ctx, sharded_call, values)


def _lower_composite(ctx: Context, values: Values, platform: Platform, call: "Call") -> Values:
    op = call.op
    assert isinstance(op, CompositeOp)
    avals, result_avals = _avals(ctx)
    items = math.prod(size for size in call.batch_shape(avals) if isinstance(size, int))
    items //= math.gcd(items, _automatic_devices(ctx))

    def expand(mapped_axes: int, *arrays: jax.Array) -> list[jax.Array]:
        """Turns each leading axis but the last back into a `vmap`."""
        if mapped_axes == 0:
            return jax.tree.leaves(op.expand(platform, items, call.operand_tree.unflatten(arrays)))
        size = next((array.shape[0] for array in arrays if array.shape[0] != 1), 1)
        axes = [0 if array.shape[0] == size else None for array in arrays]
        inner = [
            array[0] if axis is None else array for array, axis in zip(arrays, axes, strict=True)
        ]
        return jax.vmap(functools.partial(expand, mapped_axes - 1), tuple(axes))(*inner)

    # All operands vary alike, so their manual axes can be forgotten, and `expand` needs no casts.
    def invariant(aval: jax.core.ShapedArray) -> jax.core.ShapedArray:
        return aval.update(manual_axis_type=aval.manual_axis_type.update(varying=frozenset()))

    ctx = ctx.replace(avals_in=[*map(invariant, avals)], avals_out=[*map(invariant, result_avals)])
    return _lower_function(ctx, functools.partial(expand, call.rank - 1), values)


@standard_promotion
def _lower_function(
    ctx: Context, function: Callable[..., list[jax.Array]], values: Values
) -> Values:
    """Lowers JAX code in place of the primitive, leaving its sharding to the compiler."""
    _, result_avals = _avals(ctx)
    mesh = result_avals[0].sharding.mesh
    if mesh.explicit_axes:
        shardings = [aval.sharding for aval in result_avals]
        function = jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=shardings)
    with jax.sharding.use_abstract_mesh(mesh):
        return mlir.lower_fun(function)(ctx, *values)


def _avals(ctx: Context) -> tuple[Avals, Avals]:
    """Those of the operands and of the results, which are all arrays."""
    return cast(Avals, ctx.avals_in), cast(Avals, ctx.avals_out)


def _presence_mask(record: Record) -> int:
    return sum((field is not None) << i for i, (_, field) in enumerate(named_fields(record)))


def _automatic_devices(ctx: Context) -> int:
    """How many devices XLA's partitioner may spread this call over."""
    context = ctx.module_context.axis_context
    if isinstance(context, mlir.SPMDAxisContext):
        sizes = context.mesh.shape.items()
        return math.prod(size for axis, size in sizes if axis not in context.manual_axes)
    return getattr(context, "num_devices", 1)


def _partitioning_attributes(
    operands: Avals, results: Avals, split: int
) -> dict[str, ir.Attribute]:
    """Tells XLA and Shardy that the first `split` axes of all buffers go together."""
    sizes = list(operands[0].shape[:split])

    def factor(index: int) -> str:
        letters = "ijklmnopqrstuvwxyz"
        return letters[index] if index < len(letters) else f"z_{index - len(letters) + 1}"

    def factors(aval: jax.core.ShapedArray) -> str:
        indices = [*range(split), *range(len(sizes), len(sizes) + aval.ndim - split)]
        sizes.extend(aval.shape[split:])
        return f"[{', '.join(map(factor, indices))}]"

    mapping = "->".join(f"({', '.join(map(factors, avals))})" for avals in (operands, results))
    extents = ", ".join(f"{factor(index)}={size}" for index, size in enumerate(sizes))
    return {
        "mhlo.frontend_attributes": mlir.ir_attribute({"num_batch_dims": str(split)}),
        "sdy.sharding_rule": ir.Attribute.parse(
            f"#sdy.op_sharding_rule<{mapping} {{{extents}}}, custom>"
        ),
    }


def register(primitive: Primitive) -> None:
    mlir.register_lowering(primitive, _refuse_platform)
    for platform in get_args(Platform):
        mlir.register_lowering(primitive, functools.partial(_lower, platform), platform=platform)
