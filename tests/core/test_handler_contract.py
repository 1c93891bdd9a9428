"""Python and the handlers agree on the names of operands and results, and on scratch memory.

Given the attribute `describe`, a handler checks its call as usual, and then raises an error that
says what it declared and which scratch memory it took. The calls are those of the stored exports,
which reach every target.
"""

import collections
import functools
import json
import re
from unittest import mock

import jax
import numpy as np
import pytest

from jaxops._src import machine
from jaxops._src.core import lowering
from jaxops._src.core.op import NativeOp, named_fields
from jaxops._src.core.scratch import ROW_BYTES, ceil_div
from jaxops._src.deform import implicit_gemm
from tests.stored import exports


@pytest.fixture(scope="module")
def native_calls():
    """For each target, its distinct uses: the platform, the `Call`, and its operands' types."""
    found, lower = collections.defaultdict(dict), lowering._lower_custom_call

    def record(ctx, values, platform, call):
        types = tuple(jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in ctx.avals_in)
        found[call.op.target][platform, call, types] = None
        return lower(ctx, values, platform, call)

    with mock.patch.object(lowering, "_lower_custom_call", record):
        for _, function, arrays, _ in exports.programs():
            jax.jit(function).lower(arrays)
    return found


def described(call, types):
    """What the handler says of this call."""
    ffi_lowering = jax.ffi.ffi_lowering

    def asking(*arguments, **options):
        return functools.partial(ffi_lowering(*arguments, **options), describe=np.int64(1))

    with mock.patch.object(jax.ffi, "ffi_lowering", asking):
        program = jax.jit(lambda arrays: call.bind(*arrays)).lower(types).compile()
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=r'\{"operands"') as raised:
        jax.block_until_ready(program(tuple(np.zeros(t.shape, t.dtype) for t in types)))
    return json.loads(re.search(r'\{"operands".*\}', str(raised.value))[0])


def assert_same_names(record, declared):
    """A handler puts a nested record's name before its fields', as in `gaussian_order`."""
    names = [name for name, _ in named_fields(record)]
    if len(declared) > len(names) and record[-1] is None:  # a whole nested record is absent
        names.pop()
        declared = declared[: len(names)]
    assert len(names) == len(declared), (names, declared)
    assert all(f"_{d}".endswith(f"_{n}") for n, d in zip(names, declared, strict=True)), declared


def native_ops(base=NativeOp):
    for op in base.__subclasses__():
        yield op
        yield from native_ops(op)


def test_every_native_op_is_held_to_the_contract(native_calls):
    ops = [op for op in native_ops() if isinstance(getattr(op, "target", None), str)]
    if jax.default_backend() == "cpu" or machine.runs_turing_kernels():  # where im2col serves
        ops = [op for op in ops if op.__module__ != implicit_gemm.__name__]
    assert {op.target for op in ops} == set(native_calls)


def test_handlers_declare_the_same_names_and_take_the_same_scratch(native_calls, subtests):
    ever_reserved, ever_taken = set(), set()
    for target, uses in native_calls.items():
        for platform, call, types in uses:
            with subtests.test(target):
                handler, operands = described(call, types), call.operand_types(types)
                assert_same_names(operands, handler["operands"])
                assert_same_names(call.result_types(types), handler["results"])

                parts = call.op.scratch_parts(platform, call.batch_shape(types), operands)
                rows_taken = collections.Counter()
                for name, size in handler["scratch"]:
                    rows_taken[name] += ceil_div(size, ROW_BYTES)
                taken = {name for name, rows in rows_taken.items() if rows}
                reserved = {name for name, part in parts.items() if part.elements * part.size}
                assert taken <= reserved
                assert all(rows_taken[name] <= parts[name].rows() for name in taken)
                ever_reserved |= reserved
                ever_taken |= taken
    # Python reserves for the worst case, so some calls leave a part unused, but never all.
    assert ever_taken == ever_reserved
