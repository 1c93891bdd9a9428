"""The one primitive behind every native op: its batching, sharding and lowering.

Every operand and result has `rank` leading axes: those that `vmap` added, then the op's own batch.
An operand's axis of size 1 is shared, and a result that an op declares `summed` has size 1 along
the op's own batch. What follows the leading axes is one *item*.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.interpreters import ad, batching, mlir, xla
from jax.sharding import PartitionSpec

from jaxops._core import nans, native
from jaxops._core.checks import accumulator
from jaxops._core.promotion import standard_promotion

Size = Any  # an int, or a symbolic dimension under `jax.export`
Shape = tuple[Size, ...]
Slots = tuple[bool, ...]  # which operands are present
Arrays = Sequence[jax.Array | None]

SCRATCH_ALIGNMENT = 256  # of each part that a handler takes
_SCRATCH_ROW_BYTES = 256  # symbolic sizes are int32, so a flat scratch would wrap at 2 GiB


class Item(NamedTuple):
    """The type of one item of an operand or result."""

    shape: Shape
    dtype: Any
    summed: bool = False

    def widened(self) -> "Item":
        """The type of a gradient that is added up in place."""
        return Item(self.shape, accumulator(self.dtype))


Items = Sequence[Item | None]


@dataclasses.dataclass(frozen=True)
class Op:
    """A computation over a batch of items. Its fields are its static options.

    Operands and results have fixed slots, and `None` stands for one that is absent.
    """

    name: str  # the public function, for messages
    in_place: ClassVar[dict[int, int]] = {}  # operand slot -> the result slot that reuses it

    def results(self, *operands: Any) -> Items:
        """The results' types, given an `Item` or `None` for each operand."""
        raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class NativeOp(Op):
    """An op that is one call of an FFI target."""

    target: ClassVar[str]

    def attributes(self) -> dict[str, int]:
        return {}

    def scratch_bytes(self, platform: str, batch: Shape, *operands: Any) -> Size | None:
        """The handler's scratch memory, if any. Use only `+ * //` and `jax.core.max_dim`."""
        return None


@dataclasses.dataclass(frozen=True)
class CompositeOp(Op):
    """An op that lowers to JAX code around native ops, such as a loop with a matrix product."""

    def expand(self, platform: str, items: int, *operands: Any) -> Arrays:
        """Computes the results for operands with one leading axis.

        `items` is how many items a device holds at once, counting those under `vmap`, and
        counting a symbolic size as 1.
        """
        raise NotImplementedError


def call(op: Op, *operands: jax.Array | None, rank: int = 1) -> list[Any]:
    """Applies `op` to operands that have `rank` leading axes, each of full size or of size 1."""
    slots = tuple(operand is not None for operand in operands)
    arrays = vary_alike(*_present(operands))
    results = _call_p.bind(*arrays, op=op, slots=slots, rank=rank, split=0)
    types = op.results(*_items(arrays, slots, rank))
    return _spread(results, [item is not None for item in types])


def items_bytes(batch: Shape, item_bytes: Size, parts: int) -> Size:
    """Scratch memory for every item, which a handler takes in so many aligned parts.

    It counts whole rows, so that a symbolic batch is never multiplied by more than an int32 holds.
    """
    rows = (item_bytes + SCRATCH_ALIGNMENT - 1) // SCRATCH_ALIGNMENT
    return SCRATCH_ALIGNMENT * (math.prod(batch) * rows + parts)


def if_wanted(items: Sequence[Any], wanted: Sequence[bool]) -> list[Any]:
    return [item if want else None for item, want in zip(items, wanted, strict=True)]


def by_axis(axes: str, **values: Sequence[int]) -> dict[str, int]:
    """Attributes such as `stride_x`, from a value for each of the axes' letters."""
    return {
        f"{name}_{axis}": side
        for name, sides in values.items()
        for axis, side in zip(axes, sides, strict=True)
    }


def real_attribute(value: float) -> int:
    """A number as an attribute: the bits of a float64."""
    return int(np.float64(value).view(np.int64))


def vary_alike(*arrays: Any) -> list[Any]:
    """Under `shard_map`, casts arrays to vary over the union of their manual axes."""
    varying = [jax.typeof(array).manual_axis_type.varying for array in arrays]
    union = frozenset().union(*varying)
    return [
        jax.lax.pcast(array, tuple(sorted(union - own)), to="varying") if union - own else array
        for array, own in zip(arrays, varying, strict=True)
    ]


def batchwise(function: Callable[..., jax.Array], *arrays: jax.Array) -> jax.Array:
    """Calls plain JAX code that knows nothing of Explicit meshes.

    The compiler shards its inside, and the result's batch axis is sharded like that of `arrays[0]`.
    """
    shardings = [jax.typeof(array).sharding for array in arrays]
    explicit = next((sharding for sharding in shardings if sharding.mesh.explicit_axes), None)
    if explicit is None:
        return function(*arrays)
    out_sharding = explicit.update(spec=PartitionSpec(shardings[0].spec[0]))
    axes = explicit.mesh.explicit_axes
    with jax.sharding.use_abstract_mesh(explicit.mesh):
        return jax.sharding.auto_axes(function, axes=axes, out_sharding=out_sharding)(*arrays)


def whole_items(array: jax.Array, batch_axes: int = 1) -> jax.Array:
    """Gathers all axes but the batch on an Explicit mesh, which refuses to reshape or cut them."""
    spec = tuple((sharding := jax.typeof(array).sharding).spec)
    if not any(spec[batch_axes:]):
        return array
    return jax.reshard(array, sharding.update(spec=PartitionSpec(*spec[:batch_axes])))


def _present(slots: Sequence[Any]) -> list[Any]:
    return [value for value in slots if value is not None]


def _spread(values: Sequence[Any], slots: Sequence[bool]) -> list[Any]:
    remaining = iter(values)
    return [next(remaining) if present else None for present in slots]


def _items(arrays: Sequence[Any], slots: Sequence[bool], rank: int) -> Items:
    return _spread([Item(array.shape[rank:], array.dtype) for array in arrays], slots)


def _aliased_operands(op: Op, slots: Slots) -> dict[int, int]:
    """`op.in_place`, by position among the operands that are present."""
    return {sum(slots[:slot]): result for slot, result in op.in_place.items() if slots[slot]}


def _batch_shape(arrays: Sequence[Any], rank: int) -> Shape:
    return tuple(
        next((array.shape[axis] for array in arrays if array.shape[axis] != 1), 1)
        for axis in range(rank)
    )


# `split` counts the leading axes that XLA may cut across devices. It is 0 until lowering.
_call_p = Primitive("jaxops")
_call_p.multiple_results = True


@_call_p.def_impl
def _run_eagerly(*arrays: jax.Array, op: Op, **params: Any) -> Any:
    with nans.blamed_on(op.name):
        return xla.apply_primitive(_call_p, *arrays, op=op, **params)


@_call_p.def_abstract_eval
def _result_types(*avals: Any, op: Op, slots: Slots, rank: int, split: int) -> list[Any]:
    batch = _batch_shape(avals, rank)
    # Updating an operand's type keeps its mesh and the manual axes that it varies over.
    model = next((aval for aval in avals if not aval.sharding.mesh.empty), avals[0])
    mesh_axes = [
        next((aval.sharding.spec[axis] for aval in avals if aval.sharding.spec[axis]), None)
        for axis in range(rank)
    ]
    return [
        model.update(
            shape=(*batch[:-1], 1 if item.summed else batch[-1], *item.shape),
            dtype=np.dtype(item.dtype),
            weak_type=False,
            sharding=model.sharding.update(
                spec=PartitionSpec(*mesh_axes[:-1], None if item.summed else mesh_axes[-1])
            ),
        )
        for item in _present(op.results(*_items(avals, slots, rank)))
    ]


def _add_mapped_axis(
    axis_data: object,
    arrays: Sequence[Any],
    axes: Sequence[int | None],
    *,
    op: Op,
    slots: Slots,
    rank: int,
    split: int,
) -> tuple[list[Any], Sequence[int | None]]:
    if all(axis is None for axis in axes):
        results = _call_p.bind(*arrays, op=op, slots=slots, rank=rank, split=split)
        return results, [None] * len(results)
    arrays = [
        array[None] if axis is None else jnp.moveaxis(array, axis, 0)
        for array, axis in zip(arrays, axes, strict=True)
    ]
    for index in _aliased_operands(op, slots):  # it becomes a result, which is never shared
        shape = (*_batch_shape(arrays, 1), *arrays[index].shape[1:])
        arrays[index] = jnp.broadcast_to(arrays[index], shape)
    results = _call_p.bind(*arrays, op=op, slots=slots, rank=rank + 1, split=split)
    return results, [0] * len(results)


def _refuse_jvp(primals: Any, tangents: Any, *, op: Op, **params: Any) -> NoReturn:
    raise NotImplementedError(
        f"{op.name} has first derivatives in reverse mode only. For forward mode or higher "
        f"derivatives use jaxops.reference.{op.name}."
    )


def _automatic_devices(ctx: Any) -> int:
    """How many devices XLA's partitioner may spread this call over."""
    context = ctx.module_context.axis_context
    if isinstance(context, mlir.SPMDAxisContext):
        sizes = context.mesh.shape.items()
        return math.prod(size for axis, size in sizes if axis not in context.manual_axes)
    return getattr(context, "num_devices", 1)


@standard_promotion
def _lower_function(ctx: Any, function: Callable[..., Any], values: Sequence[Any]) -> Any:
    """Lowers JAX code in place of the primitive, leaving its sharding to the compiler."""
    mesh = ctx.avals_out[0].sharding.mesh
    if mesh.explicit_axes:
        shardings = [aval.sharding for aval in ctx.avals_out]
        function = jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=shardings)
    with jax.sharding.use_abstract_mesh(mesh):
        return mlir.lower_fun(function)(ctx, *values)


def _lower_in_shards(
    ctx: Any, values: Sequence[Any], op: Op, slots: Slots, rank: int, shards: int
) -> Any:
    """Rewrites a call so that XLA can cut it along its leading axes.

    XLA's batch partitioner cuts those axes in every buffer, shared or not. So the op's own batch
    becomes (shards, rest), and every buffer gets the whole of each axis up to `shards`: each shard
    has its own copy of a shared operand, its own scratch and its own part of a summed result.
    """
    *mapped, size = _batch_shape(ctx.avals_in, rank)

    def into_shards(array: jax.Array) -> jax.Array:
        own = (shards, size // shards) if array.shape[rank - 1] == size else (1, 1)
        array = array.reshape(*array.shape[: rank - 1], *own, *array.shape[rank:])
        return jnp.broadcast_to(array, (*mapped, shards, *array.shape[rank:]))

    def sharded_call(*arrays: jax.Array) -> list[jax.Array]:
        results = _call_p.bind(
            *map(into_shards, arrays), op=op, slots=slots, rank=rank + 1, split=rank
        )
        return [
            result.sum(rank - 1) if aval.shape[rank - 1] != size else result.reshape(aval.shape)
            for result, aval in zip(results, ctx.avals_out, strict=True)
        ]

    return _lower_function(ctx, sharded_call, values)


def _partitioning_attributes(operands: Sequence[Any], results: Sequence[Any], split: int) -> Any:
    """Tells XLA and Shardy that the first `split` axes of all buffers go together."""
    sizes = list(operands[0].shape[:split])

    def factor(index: int) -> str:
        letters = "ijklmnopqrstuvwxyz"
        return letters[index] if index < len(letters) else f"z_{index - len(letters) + 1}"

    def factors(aval: Any) -> str:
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


def _lower_native(
    ctx: Any,
    values: Sequence[Any],
    platform: str,
    op: NativeOp,
    slots: Slots,
    rank: int,
    split: int,
) -> Any:
    batch = _batch_shape(ctx.avals_in, rank)
    devices = _automatic_devices(ctx)
    static = all(isinstance(size, int) for aval in ctx.avals_in for size in aval.shape)
    if not split and devices > 1 and static and 0 not in batch:
        return _lower_in_shards(ctx, values, op, slots, rank, math.gcd(batch[-1], devices))

    items = _items(ctx.avals_in, slots, rank)
    result_slots = [item is not None for item in op.results(*items)]
    results = list(ctx.avals_out)
    scratch = op.scratch_bytes(platform, batch[split:], *items)
    if scratch is not None:
        rows = (scratch + _SCRATCH_ROW_BYTES - 1) // _SCRATCH_ROW_BYTES
        results.append(jax.core.ShapedArray((*batch[:split], rows, _SCRATCH_ROW_BYTES), np.uint8))

    attributes = {
        "batch_rank": rank,
        "operands": sum(present << slot for slot, present in enumerate(slots)),
        "results": sum(present << slot for slot, present in enumerate(result_slots)),
        **op.attributes(),
    }
    rule = jax.ffi.ffi_lowering(
        op.target,
        extra_attributes=_partitioning_attributes(ctx.avals_in, results, split) if split else None,
        operand_output_aliases={
            index: sum(result_slots[:slot]) for index, slot in _aliased_operands(op, slots).items()
        },
    )
    outputs: Any = rule(
        ctx.replace(avals_out=results),
        *values,
        **{name: np.int64(value) for name, value in attributes.items()},
    )
    return list(outputs)[: len(ctx.avals_out)]


def _lower_composite(
    ctx: Any,
    values: Sequence[Any],
    platform: str,
    op: CompositeOp,
    slots: Slots,
    rank: int,
) -> Any:
    sizes = [size for size in _batch_shape(ctx.avals_in, rank) if isinstance(size, int)]
    items = math.prod(sizes) // math.gcd(math.prod(sizes), _automatic_devices(ctx))

    def expand(mapped_axes: int, *arrays: jax.Array) -> list[jax.Array]:
        if mapped_axes == 0:
            return _present(op.expand(platform, items, *_spread(arrays, slots)))
        (size,) = _batch_shape(arrays, 1)
        axes = [0 if array.shape[0] == size else None for array in arrays]
        inner = [
            array[0] if axis is None else array for array, axis in zip(arrays, axes, strict=True)
        ]
        return jax.vmap(functools.partial(expand, mapped_axes - 1), tuple(axes))(*inner)

    # All operands vary alike, so their manual axes can be forgotten, and `expand` needs no casts.
    def invariant(aval: Any) -> Any:
        return aval.update(manual_axis_type=aval.manual_axis_type.update(varying=frozenset()))

    ctx = ctx.replace(
        avals_in=[*map(invariant, ctx.avals_in)], avals_out=[*map(invariant, ctx.avals_out)]
    )
    return _lower_function(ctx, functools.partial(expand, rank - 1), values)


def _lower(
    platform: str, ctx: Any, *values: Any, op: Op, slots: Slots, rank: int, split: int
) -> Any:
    # An exported program may run elsewhere, on a build that has the kernels.
    if platform not in native.backends() and not ctx.module_context.lowering_parameters.for_export:
        raise NotImplementedError(
            f"{op.name}: this build of jaxops has no CUDA kernels. Reinstall it on Linux without "
            f"JAXOPS_CUDA=0, or use jaxops.reference.{op.name}."
        )
    if isinstance(op, CompositeOp):
        return _lower_composite(ctx, values, platform, op, slots, rank)
    assert isinstance(op, NativeOp)
    return _lower_native(ctx, values, platform, op, slots, rank, split)


def _refuse_platform(ctx: Any, *values: Any, op: Op, **params: Any) -> NoReturn:
    raise NotImplementedError(
        f"{op.name} has kernels for CUDA and the CPU only. On other platforms use "
        f"jaxops.reference.{op.name}."
    )


batching.fancy_primitive_batchers[_call_p] = _add_mapped_axis
ad.primitive_jvps[_call_p] = _refuse_jvp
mlir.register_lowering(_call_p, _refuse_platform)
for _platform in ("cpu", "cuda"):
    mlir.register_lowering(_call_p, functools.partial(_lower, _platform), platform=_platform)
