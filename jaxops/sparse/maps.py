"""Assembles maps, and the tensors that come out of them, for the ops and their twins alike."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from jaxops._core import checks
from jaxops._core.buffers import unshared
from jaxops.sparse import geometry, shapes
from jaxops.sparse.records import KernelMap, SparseTensor


class Builder(NamedTuple):
    """The two computations in a map. Both depend on coords and counts alone.

    Attributes:
        sites: `(plan, x) -> (coords, count, required, lost)`.
        table: `(op, geometry, fine, coarse) -> (table, disorder)`.
    """

    sites: Callable[..., Any]
    table: Callable[..., Any]

    def build(
        self, op: str, x: Any, target: Any, size: Any, upwards: bool, options: geometry.Options
    ) -> KernelMap:
        x = shapes.sites(op, "x", x)
        target = None if target is None else shapes.sites(op, "target", target)
        plan = geometry.plan(op, x, target, size, upwards, options)
        if target is not None:
            output = target
        elif plan.geometry.sites == "submanifold":
            output = x
        else:
            coords, count, required, lost = self.sites(plan, x)
            output = SparseTensor(None, coords, count, lost, plan.stride, plan.shape, required)
        fine, coarse = (output, x) if upwards else (x, output)
        table, disorder = self.table(op, plan.geometry, fine, coarse)
        overflow = x.overflow | output.overflow | disorder
        return KernelMap(overflow, table, fine, coarse, plan.geometry, upwards)

    def record(
        self, x: Any, target: Any, kernel_size: Any, transpose: Any, options: geometry.Options
    ) -> KernelMap:
        """The map of `sparse_kernel_map`, which can be donated beside its tensors."""
        op = "sparse_kernel_map"
        size = geometry.kernel_size(op, "kernel_size", kernel_size)
        upwards = bool(checks.choice(op, "transpose", transpose, (True, False)))
        return unshared(self.build(op, x, target, size, upwards, options))

    def resolve(
        self,
        op: str,
        x: SparseTensor,
        kmap: Any,
        size: Any,
        options: geometry.Options,
        target: Any = None,
        upwards: bool = False,
    ) -> KernelMap:
        """The map of a call: the one given, or a new one."""
        if size is not None or kmap is None:
            name = "window_shape" if op == "sparse_pool3d" else "the kernel's size"
            size = geometry.kernel_size(op, name, size)
        if kmap is None:
            return self.build(op, x, target, size, upwards, options)
        return geometry.given_map(op, x, kmap, target, size, options)


def output(x: SparseTensor, kmap: KernelMap, features: jax.Array) -> SparseTensor:
    """The tensor that `kmap` makes of `x`. It is flagged if the map was built on other sites."""
    overflow, known = x.overflow | kmap.overflow, kmap._input
    if x.coords is not known.coords or x.count is not known.count:
        moved = (x.coords != known.coords) & x.mask[:, None]
        overflow |= moved.any() | (x.count != known.count)
    sites = x if kmap._geometry.sites == "submanifold" else unshared(kmap._output)
    return sites.replace(features=features, overflow=overflow)
