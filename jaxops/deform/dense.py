"""The path for any group count: native sampling into columns, around XLA's matrix product.

The output pixels go in chunks, the same pixels of every image at once, so the columns never exist
whole and a sharded batch stays sharded.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxops._core.autodiff import differentiable
from jaxops._core.checks import accumulator
from jaxops._core.primitive import Arrays, CompositeOp, Item, Items, call
from jaxops.deform import calls, fused, scope
from jaxops.deform.shapes import Operands, Plan

_CHUNK_BYTES = {"cuda": 24 << 20, "cpu": 8 << 20}  # on Hopper, cuBLAS takes 32 MiB more
_ROW_UNIT = 8  # XLA pads, and so copies, a matrix whose side is not a multiple of this
_MAX_PIXELS = 2**31 - 1  # a chunk's start is an int32


class _Chunks:
    """One call's operands, seen a chunk of pixels at a time."""

    def __init__(self, op: "_Dense", platform: str, items: int, operands: Operands) -> None:
        self.plan, self.precision, self.platform = op.plan, op.precision, platform
        self.operands, self.items = operands, items
        self.scoped = operands.kernel_offsets is not None
        self.wide = accumulator(operands.x.dtype)
        # XLA's CPU back end lacks some 16-bit products, and is no faster at the others.
        self.product_dtype = self.wide if platform == "cpu" else operands.x.dtype
        kernels, height, width, channels, features = operands.kernel.shape
        self.groups, self.cells = self.plan.feature_groups, height * width
        self.kernel = operands.kernel.reshape(
            kernels, self.cells * channels, self.groups, features // self.groups
        )

    def loop(self, step: Callable[[jax.Array, int, Any], Any], carry: Any) -> Any:
        """Folds `step(start, size, carry)` over the chunks."""
        pixels, channels = self.plan.pixels, self.operands.x.shape[-1]
        if pixels == 0:
            return carry
        row = self.plan.taps * channels * jnp.dtype(self.product_dtype).itemsize
        if self.scoped:
            shares = self.plan.scope_groups * self.plan.taps
            row += self.cells * (2 * channels + shares) * self.wide.itemsize
        row += self.operands.kernel.shape[-1] * self.wide.itemsize
        most = max(1, _CHUNK_BYTES[self.platform] // (row * max(self.items, 1)))
        unit = _ROW_UNIT if most >= 4 * _ROW_UNIT else 1
        size = min(
            pixels, unit * math.ceil(pixels / math.ceil(pixels / (most - most % unit)) / unit)
        )
        whole, rest = divmod(pixels, size)

        if whole == 1:
            carry = step(jnp.int32(0), size, carry)
        else:
            starts = jnp.arange(whole, dtype=jnp.int32) * size
            carry, _ = jax.lax.scan(lambda c, start: (step(start, size, c), None), carry, starts)
        if rest:
            # Otherwise XLA may hold the last chunk's columns while it works on the others.
            start, carry = jax.lax.optimization_barrier((jnp.int32(whole * size), carry))
            carry = step(start, rest, carry)
        return carry

    def cut(self, array: jax.Array, start: jax.Array, size: int) -> jax.Array:
        flat = array.reshape(array.shape[0], self.plan.pixels, array.shape[-1])
        return jax.lax.dynamic_slice_in_dim(flat, start, size, 1, allow_negative_indices=False)

    def zeros(self, width: int, dtype: Any) -> jax.Array:
        return jnp.zeros((self.operands.x.shape[0], self.plan.pixels, width), dtype)

    def sample(self, start: jax.Array, size: int) -> jax.Array:
        op = calls.Columns(self.plan.op, self.plan, size, 1 if self.scoped else self.groups)
        return call(op, *self.operands[:3], start[None])[0]

    def spread(self, samples: jax.Array, kernel_offsets: jax.Array) -> jax.Array:
        return scope.spread_over_scope(
            self.plan, samples, kernel_offsets, self.operands.kernel.shape[1:3]
        )

    def product(self, subscripts: str, a: jax.Array, b: jax.Array) -> jax.Array:
        return jnp.einsum(
            subscripts,
            a.astype(self.product_dtype),
            b.astype(self.product_dtype),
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


@dataclasses.dataclass(frozen=True)
class _Dense(CompositeOp):
    plan: Plan
    precision: Any


@dataclasses.dataclass(frozen=True)
class _Forward(_Dense):
    def results(self, *operands: Any) -> Items:
        return [Item((*self.plan.out_size, operands[4].shape[-1]), operands[0].dtype)]

    def expand(self, platform: str, items: int, *arrays: Any) -> Arrays:
        operands = Operands(*arrays)
        if platform == "cuda" and fused.fits(self.plan, self.precision, operands):
            return [fused.forward(self.plan, operands)]
        chunks = _Chunks(self, platform, items, operands)

        def step(start: jax.Array, size: int, y: jax.Array) -> jax.Array:
            columns = chunks.sample(start, size)
            if chunks.scoped:
                columns = chunks.spread(columns, chunks.cut(operands.kernel_offsets, start, size))
            rows = chunks.product("krgc,kcgf->krgf", chunks.as_rows(columns), chunks.kernel)
            return _paste(y, chunks.as_chunk(rows, size, y.shape[2]), start)

        y = chunks.loop(step, chunks.zeros(operands.kernel.shape[-1], operands.x.dtype))
        return [y.reshape(y.shape[0], *self.plan.out_size, y.shape[2])]


@dataclasses.dataclass(frozen=True)
class _Backward(_Dense):
    wanted: tuple[bool, ...]
    shared_kernel: bool

    def results(self, *operands: Any) -> Items:
        return calls.gradient_types(operands[:5], self.wanted, self.shared_kernel)

    def expand(self, platform: str, items: int, *arrays: Any) -> Arrays:
        operands, dy = Operands(*arrays[:5]), arrays[5]
        if platform == "cuda" and fused.fits(self.plan, self.precision, operands):
            sums = fused.backward(self.plan, self.wanted, self.shared_kernel, operands, dy)
        else:
            sums = self._in_chunks(platform, items, operands, dy)
        return [
            None if total is None else total.reshape(operand.shape)
            for total, operand in zip(sums, operands, strict=True)
        ]

    def _in_chunks(self, platform: str, items: int, operands: Operands, dy: jax.Array) -> Arrays:
        chunks = _Chunks(self, platform, items, operands)
        _, want_offsets, want_mask, want_kernel_offsets, want_kernel = self.wanted
        wanted = (want_offsets, want_mask, want_kernel or want_kernel_offsets)

        def step(start: jax.Array, size: int, sums: Operands) -> Operands:
            dy_rows = chunks.as_rows(chunks.cut(dy, start, size))
            d_columns = chunks.product("krgf,kcgf->krgc", dy_rows, chunks.kernel).astype(dy.dtype)
            tail = (chunks.groups, chunks.cells, operands.kernel.shape[3])
            d_samples = d_columns = chunks.as_chunk(d_columns, size, *tail)
            if chunks.scoped:
                kernel_offsets = chunks.cut(operands.kernel_offsets, start, size)
                shape = (dy.shape[0], size, 1, self.plan.taps, operands.x.shape[-1])
                (d_samples,) = jax.linear_transpose(
                    lambda samples: chunks.spread(samples, kernel_offsets),
                    jax.ShapeDtypeStruct(shape, dy.dtype),
                )(d_columns)
            is_long = (
                self.wanted[0] and calls.scatter_of(self.plan, operands.x, size, 1).has_long_sums
            )
            sample_backward = calls.ColumnsBackward(self.name, self.plan, wanted, is_long)
            d_x, d_offsets, d_mask, samples = call(
                sample_backward, *operands[:3], start[None], d_samples, sums.x
            )
            columns, d_kernel_offsets, d_kernel = samples, None, sums.kernel
            if chunks.scoped and samples is not None:
                columns, pull_back = jax.vjp(lambda k: chunks.spread(samples, k), kernel_offsets)
                (d_kernel_offsets,) = pull_back(d_columns)
            if want_kernel:
                d_kernel += chunks.product("krgc,krgf->kcgf", chunks.as_rows(columns), dy_rows)
            per_tap = [
                None if total is None or part is None else _paste(total, part, start)
                for total, part in zip(
                    sums[1:4], (d_offsets, d_mask, d_kernel_offsets), strict=True
                )
            ]
            return Operands._make([d_x, *per_tap, d_kernel])

        def zeros(slot: int) -> jax.Array:
            if slot in (0, 4):
                return jnp.zeros((chunks.kernel if slot else operands.x).shape, chunks.wide)
            return chunks.zeros(operands[slot].shape[-1], chunks.wide)

        start: Any = [zeros(slot) if want else None for slot, want in enumerate(self.wanted)]
        return chunks.loop(step, Operands(*start))


def _forward(options: tuple[Plan, Any], *operands: jax.Array | None) -> jax.Array:
    plan, precision = options
    if plan.pixels > _MAX_PIXELS:
        raise ValueError(
            f"{plan.op}: unless it is depthwise, the result must have under 2**31 pixels an image, "
            f"got {plan.out_size}. Cut x into several images."
        )
    return call(_Forward(plan.op, plan, precision), *operands)[0]


def _backward(
    options: tuple[Plan, Any], wanted: tuple[bool, ...], dy: jax.Array, *operands: Any
) -> Arrays:
    plan, precision = options
    op = _Backward(plan.op, plan, precision, wanted, operands[4].shape[0] == 1)
    return call(op, *operands, dy)


dense = differentiable(_forward, _backward)
"""`((plan, precision), x, offsets, mask, kernel_offsets, kernel) -> y`.

The kernel is `(1 or N, KH, KW, C // G, F)`. A tap with a NaN kernel offset adds 0 here.
"""
