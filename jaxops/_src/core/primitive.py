"""The primitive behind every op, with its rules for shapes and batching.

Every operand and result has `rank` leading axes: those that `vmap` added, and then the op's own
batch axis. Where an operand's axis has size 1, the items along it share that operand. A result that
an op declares `summed` has size 1 along the op's own batch axis. What follows the leading axes is
one *item*.

lowering.py has the rules that turn the primitive into a custom call.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NoReturn, cast

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, xla
from jax.sharding import PartitionSpec

from jaxops._src.core import lowering, nans
from jaxops._src.core.op import (
    AnyOp,
    HasShape,
    ItemType,
    Op,
    Operands,
    Record,
    Results,
    item_type,
    present_names,
)
from jaxops._src.core.sharding import vary_alike
from jaxops._src.core.types import Shape


@dataclasses.dataclass(frozen=True)
class Call:
    """The static part of one use of the primitive, whose arguments are the operands' arrays."""

    op: AnyOp
    operand_tree: jax.tree_util.PyTreeDef  # the operands' record, and which of them are absent
    rank: int  # the number of leading axes
    split: int = 0  # how many of those XLA may cut across devices; 0 until lowering

    def batch_shape(self, arrays: Sequence[HasShape]) -> Shape:
        """The broadcast of the leading axes."""
        return tuple(
            next((array.shape[axis] for array in arrays if array.shape[axis] != 1), 1)
            for axis in range(self.rank)
        )

    def operand_types(self, arrays: Sequence[HasShape]) -> Record:
        """The operands' record, with the type of one item in place of each array."""
        items = [item_type(array.shape[self.rank :], array.dtype) for array in arrays]
        return cast(Record, self.operand_tree.unflatten(items))

    def result_types(self, arrays: Sequence[HasShape]) -> Record:
        return cast(Record, self.op.result_types(self.operand_types(arrays)))

    def aliases(self, arrays: Sequence[HasShape]) -> dict[int, int]:
        """`op.in_place`, by position among the operands and results that are present."""
        operands = present_names(self.operand_types(arrays))
        results = present_names(self.result_types(arrays))
        return {
            operands.index(operand): results.index(result)
            for operand, result in self.op.in_place.items()
            if operand in operands
        }

    def bind(self, *arrays: jax.Array) -> list[jax.Array]:
        return list(_primitive(self.op.name).bind(*arrays, call=self))


def call(op: Op[Operands, Results], operands: Operands, *, rank: int = 1) -> Results:
    """Applies `op` to operands that have `rank` leading axes, each of full size or of size 1."""
    arrays, operand_tree = jax.tree.flatten(vary_alike(operands))
    use = Call(op, operand_tree, rank)
    result_tree = jax.tree.structure(use.result_types(arrays))
    return cast(Results, jax.tree.unflatten(result_tree, use.bind(*arrays)))


def _run_eagerly(*arrays: jax.Array, call: Call) -> list[jax.Array]:
    with nans.blamed_on(call.op.name):
        return list(xla.apply_primitive(_primitive(call.op.name), *arrays, call=call))


def _abstract_eval(*avals: jax.core.ShapedArray, call: Call) -> list[jax.core.ShapedArray]:
    batch = call.batch_shape(avals)
    # Updating an operand's type keeps its mesh and the manual axes that it varies over.
    model = next((aval for aval in avals if not aval.sharding.mesh.empty), avals[0])
    mesh_axes = [
        next((aval.sharding.spec[axis] for aval in avals if aval.sharding.spec[axis]), None)
        for axis in range(call.rank)
    ]
    items: list[ItemType] = jax.tree.leaves(call.result_types(avals))
    return [
        model.update(
            shape=(*batch[:-1], 1 if item.summed else batch[-1], *item.shape),
            dtype=item.dtype,
            weak_type=False,
            sharding=model.sharding.update(
                spec=PartitionSpec(*mesh_axes[:-1], None if item.summed else mesh_axes[-1])
            ),
        )
        for item in items
    ]


def _add_mapped_axis(
    axis_data: object, arrays: Sequence[jax.Array], axes: Sequence[int | None], *, call: Call
) -> tuple[list[jax.Array], Sequence[int | None]]:
    """The rule for `vmap`: one more leading axis, of size 1 in the operands that are not mapped."""
    if all(axis is None for axis in axes):
        results = call.bind(*arrays)
        return results, [None] * len(results)
    arrays = [
        array[None] if axis is None else jnp.moveaxis(array, axis, 0)
        for array, axis in zip(arrays, axes, strict=True)
    ]
    call = dataclasses.replace(call, rank=call.rank + 1)
    size = call.batch_shape(arrays)[0]
    for index in call.aliases(arrays):  # it becomes a result, which is never shared
        arrays[index] = jnp.broadcast_to(arrays[index], (size, *arrays[index].shape[1:]))
    results = call.bind(*arrays)
    return results, [0] * len(results)


def _refuse_jvp(primals: object, tangents: object, *, call: Call) -> NoReturn:
    raise NotImplementedError(
        f"{call.op.name}: a kernel was differentiated outside its rules. This is a fault in jaxops."
    )


@functools.cache
def _primitive(name: str) -> Primitive:
    """Every op has the same rules under its own name, which jaxprs, HLO and profiles then show."""
    primitive = Primitive(f"jaxops.{name}")
    primitive.multiple_results = True
    primitive.def_impl(_run_eagerly)
    primitive.def_abstract_eval(_abstract_eval)
    batching.fancy_primitive_batchers[primitive] = _add_mapped_axis
    ad.primitive_jvps[primitive] = _refuse_jvp
    lowering.register(primitive)
    return primitive
