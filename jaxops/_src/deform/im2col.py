"""The dense convolution as native sampling into im2col columns, around XLA's matrix product.

The output pixels go in chunks, the same pixels of every image at once. So the columns never exist
whole, and a sharded batch stays sharded.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxops._src.core.checks import accumulator
from jaxops._src.core.op import NativeOp, gradient_types, item_type
from jaxops._src.core.primitive import call
from jaxops._src.core.scratch import ScratchParts, ceil_div
from jaxops._src.core.types import NeedsGrad, Platform, PrecisionLike, Shape, Tree
from jaxops._src.deform import scope
from jaxops._src.deform.arguments import Operands, Plan
from jaxops._src.deform.calls import OperandGradients, scatter_of

_CHUNK_BYTES = {"cuda": 24 << 20, "cpu": 8 << 20}  # on Hopper, cuBLAS takes 32 MiB more

# For a small kernel, XLA sums d_kernel over a chunk's rows one by one, which drifts. So a sum of
# more rows than the first of these is split into sums of up to the second.
_MOST_SUMMED_ROWS, _SPLIT_ROWS = 2**13, 2**11
_ROW_UNIT = 8  # XLA pads, and so copies, a matrix whose side is not a multiple of this
_TILE_VOXELS = 64  # as in xla_ffi/deform/conv/volume/scheduler.cuh


class Im2col:
    """One call, a chunk of output pixels at a time. `items` is how many images a device holds."""

    def __init__(
        self,
        plan: Plan,
        precision: PrecisionLike,
        platform: Platform,
        items: int,
        operands: Operands,
        kernel: jax.Array,
    ) -> None:
        self.plan, self.precision, self.platform = plan, precision, platform
        self.operands, self.items, self.kernel_shape = operands, items, kernel.shape
        self.scoped = operands.kernel_offsets is not None
        self.wide = accumulator(operands.x.dtype)
        # XLA's CPU back end lacks some 16-bit products, and is no faster at the others.
        self.matmul_dtype = self.wide if platform == "cpu" else operands.x.dtype
        kernels, *window, channels, features = kernel.shape
        self.groups, self.cells = self.plan.feature_groups, math.prod(window)
        self.kernel = kernel.reshape(
            kernels, self.cells * channels, self.groups, features // self.groups
        )

    def forward(self) -> jax.Array:
        """y = columns @ kernel."""

        def step(start: jax.Array, size: int, y: jax.Array) -> jax.Array:
            sample = _Sample if self.plan.axes == 2 else _Sample3d
            op = sample(self.plan.op, self.plan, size, 1 if self.scoped else self.groups)
            columns = call(op, self.column_operands(start)).columns
            if self.operands.kernel_offsets is not None:
                columns = self.spread(columns, self.cut(self.operands.kernel_offsets, start, size))
            rows = self.matmul("krgc,kcgf->krgf", self.as_rows(columns), self.kernel)
            return _paste(y, self.as_chunk(rows, size, y.shape[2]), start)

        y = self.loop(step, self.zeros(self.kernel_shape[-1], self.operands.x.dtype))
        return y.reshape(y.shape[0], *self.plan.out_size, y.shape[2])

    def backward(self, needs_grad: NeedsGrad, dy: jax.Array) -> OperandGradients:
        """d_columns = dy @ kernel^T and d_kernel = columns^T @ dy, with the columns sampled again.

        Each gradient has its elements in order, but may have another shape than its operand.
        """

        def zeros(name: str) -> jax.Array:
            if name in ("x", "kernel"):
                return jnp.zeros(
                    (self.kernel if name == "kernel" else self.operands.x).shape, self.wide
                )
            return self.zeros(getattr(self.operands, name).shape[-1], self.wide)

        sums = OperandGradients(**{f"d_{name}": zeros(name) for name in needs_grad})
        # A chunk of a volume barely fills a GPU, and the backward pass may take more memory. A
        # 16-bit call spends most of that on the float32 sums of its gradients.
        x = self.operands.x
        x_bytes = self.items * math.prod(x.shape[1:]) * x.dtype.itemsize
        spare_bytes = min(x_bytes, _CHUNK_BYTES[self.platform]) if self.plan.axes == 3 else 0
        if x.dtype != self.wide:
            spare_bytes //= 4
        return self.loop(functools.partial(self.backward_step, needs_grad, dy), sums, spare_bytes)

    def backward_step(
        self,
        needs_grad: NeedsGrad,
        dy: jax.Array,
        start: jax.Array,
        size: int,
        sums: OperandGradients,
    ) -> OperandGradients:
        x = self.operands.x
        dy = self.cut(dy, start, size)
        d_columns = self.matmul("krgf,kcgf->krgc", self.as_rows(dy), self.kernel).astype(dy.dtype)
        d_samples = d_columns = self.as_chunk(
            d_columns, size, self.groups, self.cells, self.kernel_shape[-2]
        )

        # With a scope, the columns are the samples spread over its cells.
        if self.operands.kernel_offsets is not None:
            kernel_offsets = self.cut(self.operands.kernel_offsets, start, size)
            (d_samples,) = jax.linear_transpose(
                lambda samples: self.spread(samples, kernel_offsets),
                jax.ShapeDtypeStruct((dy.shape[0], size, 1, self.plan.taps, x.shape[-1]), dy.dtype),
            )(d_columns)

        resum = "x" in needs_grad and scatter_of(self.plan, x, size).needs_resum
        backward = _SampleBackward if self.plan.axes == 2 else _SampleBackward3d
        d_x, d_offsets, d_mask, samples = call(
            backward(self.plan.op, self.plan, needs_grad, resum),
            _BackwardOperands(self.column_operands(start), d_samples, sums.d_x),
        )

        columns, d_kernel_offsets, d_kernel = samples, None, sums.d_kernel
        if self.scoped and samples is not None:
            columns, pull_back = jax.vjp(functools.partial(self.spread, samples), kernel_offsets)
            (d_kernel_offsets,) = pull_back(d_columns)
        if d_kernel is not None and columns is not None:
            d_kernel += self.kernel_gradient(columns, dy)

        def pasted(whole: jax.Array | None, chunk: jax.Array | None) -> jax.Array | None:
            return None if whole is None or chunk is None else _paste(whole, chunk, start)

        return OperandGradients(
            d_x,
            pasted(sums.d_offsets, d_offsets),
            pasted(sums.d_mask, d_mask),
            pasted(sums.d_kernel_offsets, d_kernel_offsets),
            d_kernel,
        )

    def kernel_gradient(self, columns: jax.Array, dy: jax.Array) -> jax.Array:
        """columns^T @ dy for one chunk. A long sum is split along K, within blocks of images."""
        (batch, size, features), kernels = dy.shape, self.kernel.shape[0]
        is_static = isinstance(batch, int)
        rows = size * (self.items if kernels == 1 else 1)
        if rows <= _MOST_SUMMED_ROWS and (is_static or kernels != 1):
            return self.matmul("krgc,krgf->kcgf", self.as_rows(columns), self.as_rows(dy))
        # A block is one image. But with fewer pixels than features, its partial sum would be larger
        # than its columns, so then it is all the images that a device holds.
        images = 1
        if kernels == 1 and size < features // self.groups:
            images = math.gcd(batch, self.items) if is_static else batch
        blocks, rows = batch // images, images * size
        splits = ceil_div(rows, _SPLIT_ROWS)
        length = ceil_div(rows, splits)

        def split(chunk: jax.Array) -> jax.Array:
            width = math.prod(chunk.shape[2:]) // self.groups
            chunk = chunk.reshape(blocks, rows, self.groups, width)
            padded = jnp.pad(chunk, ((0, 0), (0, splits * length - rows), (0, 0), (0, 0)))
            return padded.reshape(blocks, splits, length, self.groups, width)

        parts = self.matmul("nsrgc,nsrgf->nscgf", split(columns), split(dy))
        # Without the barrier, XLA would make one long sum of these two again.
        by_block = jax.lax.optimization_barrier(parts).sum(1)
        return by_block.sum(0, keepdims=True) if kernels == 1 else by_block

    def loop(
        self, step: Callable[[jax.Array, int, Tree], Tree], carry: Tree, spare_bytes: int = 0
    ) -> Tree:
        """Folds `step(start, size, carry)` over the chunks."""
        pixels, channels = self.plan.pixels, self.operands.x.shape[-1]
        if pixels == 0:
            return carry
        # The bytes that one pixel needs, and from those the size of the chunks, as even as can be.
        row = self.plan.taps * channels * jnp.dtype(self.matmul_dtype).itemsize
        if self.scoped:
            shares = self.plan.scope_groups * self.plan.taps
            row += self.cells * (2 * channels + shares) * self.wide.itemsize
        row += self.kernel_shape[-1] * self.wide.itemsize
        most = max(1, (_CHUNK_BYTES[self.platform] + spare_bytes) // (row * max(self.items, 1)))
        # A chunk is a multiple of the largest unit that it holds four times. For a volume, whole
        # tiles of the CUDA kernels come first.
        units = (_TILE_VOXELS, _ROW_UNIT) if self.plan.axes == 3 else (_ROW_UNIT,)
        unit = next((unit for unit in units if most >= 4 * unit), 1)
        size = min(
            pixels, unit * math.ceil(pixels / math.ceil(pixels / (most - most % unit)) / unit)
        )
        whole, rest = divmod(pixels, size)

        # The short chunk goes first. After the loop, XLA would copy the whole result to add it.
        starts = jnp.arange(whole, dtype=jnp.int32) * size
        if rest:
            # Without the barrier, XLA may hold that chunk's columns while it works on the others.
            carry = step(jnp.int32(whole * size), rest, carry)
            starts, carry = jax.lax.optimization_barrier((starts, carry))
        if whole == 1:
            return step(starts[0], size, carry)
        return jax.lax.scan(lambda c, start: (step(start, size, c), None), carry, starts)[0]

    def cut(self, array: jax.Array, start: jax.Array, size: int) -> jax.Array:
        flat = array.reshape(array.shape[0], self.plan.pixels, array.shape[-1])
        return jax.lax.dynamic_slice_in_dim(flat, start, size, 1, allow_negative_indices=False)

    def zeros(self, width: int, dtype: DTypeLike) -> jax.Array:
        return jnp.zeros((self.operands.x.shape[0], self.plan.pixels, width), dtype)

    def column_operands(self, start: jax.Array) -> "_ColumnOperands":
        return _ColumnOperands(
            self.operands.x, self.operands.offsets, self.operands.mask, start[None]
        )

    def spread(self, samples: jax.Array, kernel_offsets: jax.Array) -> jax.Array:
        return scope.spread_over_scope(self.plan, samples, kernel_offsets, self.kernel_shape[1:3])

    def matmul(self, subscripts: str, a: jax.Array, b: jax.Array) -> jax.Array:
        return jnp.einsum(
            subscripts,
            a.astype(self.matmul_dtype),
            b.astype(self.matmul_dtype),
            precision=self.precision,
            preferred_element_type=self.wide,
        )

    def as_rows(self, chunk: jax.Array) -> jax.Array:
        """`(N, P, ...)` as `(kernels, rows, G, width)`: a shared kernel sees one tall matrix."""
        (batch, size), kernels = chunk.shape[:2], self.kernel.shape[0]
        rows = batch * size if kernels == 1 else size
        return chunk.reshape(kernels, rows, self.groups, math.prod(chunk.shape[2:]) // self.groups)

    def as_chunk(self, rows: jax.Array, size: int, *tail: int) -> jax.Array:
        return rows.reshape(self.operands.x.shape[0], size, *tail)


def _paste(whole: jax.Array, chunk: jax.Array, start: jax.Array) -> jax.Array:
    chunk = chunk.astype(whole.dtype)
    return jax.lax.dynamic_update_slice_in_dim(whole, chunk, start, 1, allow_negative_indices=False)


class _ColumnOperands(NamedTuple):
    x: jax.Array
    offsets: jax.Array | None
    mask: jax.Array | None
    start: jax.Array  # the chunk's first output pixel


class _Columns(NamedTuple):
    columns: jax.Array  # (pixels, groups, taps, C // groups)


@dataclasses.dataclass(frozen=True)
class _Sample(NativeOp[_ColumnOperands, _Columns]):
    target = "jaxops_deform_columns_fwd_v1"
    plan: Plan
    pixels: int
    groups: int

    def attributes(self) -> dict[str, int]:
        return self.plan.attributes()

    def result_types(self, operands: _ColumnOperands) -> _Columns:
        shape = (self.pixels, self.groups, self.plan.taps, operands.x.shape[-1] // self.groups)
        return _Columns(item_type(shape, operands.x.dtype))


class _BackwardOperands(NamedTuple):
    forward: _ColumnOperands
    d_columns: jax.Array
    d_x_so_far: jax.Array | None


class _BackwardResults(NamedTuple):
    d_x: jax.Array | None  # with this chunk's part added
    d_offsets: jax.Array | None  # this and the rest are for the chunk alone
    d_mask: jax.Array | None
    columns: jax.Array | None  # with 0 in place of an invalid tap's NaN


@dataclasses.dataclass(frozen=True)
class _SampleBackward(NativeOp[_BackwardOperands, _BackwardResults]):
    target = "jaxops_deform_columns_bwd_v2"
    in_place: ClassVar[dict[str, str]] = {"d_x_so_far": "d_x"}
    plan: Plan
    needs_grad: NeedsGrad
    resum: bool  # whether the contended pixels of d_x are summed again in float64

    def attributes(self) -> dict[str, int]:
        return self.plan.attributes() | {"resum": self.resum}

    def result_types(self, operands: _BackwardOperands) -> _BackwardResults:
        (x, offsets, mask, _), d_columns, d_x = operands

        def by_pixel(item: jax.Array | None) -> jax.Array | None:
            wide = accumulator(x.dtype)
            return None if item is None else item_type((d_columns.shape[0], item.shape[-1]), wide)

        needs_columns = "kernel" in self.needs_grad or "kernel_offsets" in self.needs_grad
        return _BackwardResults(
            d_x=d_x,
            columns=d_columns if needs_columns else None,
            **gradient_types(self.needs_grad, offsets=by_pixel(offsets), mask=by_pixel(mask)),
        )

    def scratch_parts(
        self, platform: Platform, batch: Shape, operands: _BackwardOperands
    ) -> ScratchParts:
        pixels, groups = operands.d_columns.shape[:2]
        scatter = scatter_of(self.plan, operands.forward.x, pixels, groups)
        return scatter.resum_scratch(math.prod(batch)) if self.resum else {}


class _Sample3d(_Sample):
    target = "jaxops_deform3d_columns_fwd_v1"


class _SampleBackward3d(_SampleBackward):
    target = "jaxops_deform3d_columns_bwd_v1"
