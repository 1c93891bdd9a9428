"""Calls the FFI targets of a program directly, as a damaged export would."""

import dataclasses
import functools
import math
import re

import jax
import numpy as np

from tests.fuzz import values
from tests.fuzz.draw import INTEGERS, Dice
from tests.helpers import DTYPES

_MOST_ELEMENTS = 2**22
_NAMES = {"i1": "bool", "bf16": "bfloat16"}
_KINDS = {"f": "float", "i": "int", "ui": "uint"}
_WILD = (
    0,
    1,
    -1,
    2,
    3,
    33,
    1025,
    2**16,
    2**30 - 1,
    2**31,
    -(2**31),
    2**32 + 1,
    2**63 - 1,
    -(2**63),
)


@dataclasses.dataclass
class TargetCall:
    target: str
    operands: list  # of (shape, dtype)
    results: list
    attributes: dict

    def elements(self):
        return sum(math.prod(shape) for shape, _ in self.operands + self.results)

    def compile(self):
        operands, results = (
            [jax.ShapeDtypeStruct(*buffer) for buffer in side]
            for side in (self.operands, self.results)
        )
        function = jax.ffi.ffi_call(self.target, results, has_side_effect=True)
        return jax.jit(functools.partial(function, **self.attributes)).lower(*operands).compile()


def _types(text):
    def dtype(name):
        return _NAMES.get(name) or re.sub(r"\D+", lambda kind: _KINDS[kind[0]], name)

    tensors = [tensor.split("x") for tensor in re.findall(r"tensor<(\w+)>", text)]
    return [(tuple(map(int, shape)), dtype(name)) for *shape, name in tensors]


def calls_in(lowered):
    calls = []
    for target, middle, operands, results in re.findall(
        r"custom_call @(jaxops_\w+)(.*) : \((.*?)\) -> (.*)", lowered.as_text()
    ):
        attributes = {k: np.int64(v) for k, v in re.findall(r"(\w+) = (-?\d+) : i64", middle)}
        calls.append(TargetCall(target, _types(operands), _types(results), attributes))
    return calls


def _change_a_buffer(dice, call, change):
    buffers = dice.pick(call.operands, call.results)
    index = dice.between(0, len(buffers) - 1)
    buffers[index] = change(*buffers[index])


def _resized(dice, size):
    return dice.pick(0, 1, 2, max(size - 1, 0), size + 1, 2 * size, size // 2)


# Each of these damages a call, and says whether it must now be refused. Others may be valid still.
def _nothing(dice, call):
    return False


def _foreign_dtype(dice, call):
    _change_a_buffer(dice, call, lambda shape, _: (shape, dice.pick("complex64", "float8_e5m2")))
    return True


def _other_dtype(dice, call):
    _change_a_buffer(dice, call, lambda shape, _: (shape, dice.pick("bool", *DTYPES, *INTEGERS)))
    return False


def _other_rank(dice, call):
    _change_a_buffer(dice, call, lambda s, dtype: (dice.pick(s[1:], s[:-1], (*s, 1), ()), dtype))
    return False


def _one_size(dice, call):
    def change(shape, dtype):
        axis = dice.between(0, len(shape))
        return tuple(_resized(dice, n) if i == axis else n for i, n in enumerate(shape)), dtype

    _change_a_buffer(dice, call, change)
    return False


def _a_size_everywhere(dice, call):
    """This often gets past the checks, to shapes that tracing would not let through."""
    old = dice.pick(1, *(size for shape, _ in call.operands for size in shape))
    new = _resized(dice, old)
    for buffers in (call.operands, call.results):
        buffers[:] = [(tuple(new if n == old else n for n in s), dtype) for s, dtype in buffers]
    call.attributes = {
        name: np.int64(new) if value == old and dice.chance() else value
        for name, value in call.attributes.items()
    }
    return False


def _other_attribute(dice, call):
    name = dice.pick(*call.attributes)
    near = np.int64(int(call.attributes[name]) ^ 1 << dice.size(8) - 1)
    call.attributes[name] = dice.pick(near, near, np.int64(dice.pick(*_WILD)))
    return False


def _no_integer(dice, call):
    call.attributes[dice.pick("batch_rank", "operands", "results")] = dice.pick("1", np.float32(1))
    return True


def _no_attribute(dice, call):
    del call.attributes[dice.pick(*call.attributes)]
    return False


def _no_slot(dice, call):
    side = dice.pick("operands", "results")
    slots = [slot for slot in range(32) if call.attributes.get(side, 0) >> slot & 1]
    buffers = getattr(call, side)
    if len(slots) == len(buffers) - _has_scratch(call) * (side == "results") > 1:
        index = dice.between(0, len(slots) - 1)
        del buffers[index]
        call.attributes[side] ^= 1 << slots[index]
    return False


def _further_operand(dice, call):
    call.operands.append(dice.pick(*call.operands))
    return True


def _has_scratch(call):
    return len(call.results) > int(call.attributes.get("results", 0)).bit_count()


def _less_scratch(dice, call):
    if _has_scratch(call):
        (*lead, rows, width), dtype = call.results.pop()
        call.results += dice.pick([], [((*lead, dice.between(0, rows), width), dtype)])
    return False


_DAMAGES = (
    *(_nothing, _other_attribute, _a_size_everywhere) * 3,
    *(_foreign_dtype, _other_dtype, _other_rank, _one_size, _no_integer, _no_attribute),
    *(_no_slot, _no_slot, _further_operand, _less_scratch),
)


def _operand(dice, shape, dtype):
    """Small numbers pass for indices and counts, and so reach further than raw bits."""
    calm = dice.rng.integers(-1, dice.size(5000), (1, *shape)).astype(dtype)
    if dtype in ("complex64", "float8_e5m2"):
        return calm[0]
    return values.hostile(dice.rng, calm, np.array([dice.pick(*values.Kind)]))[0]


def damaged(good, rng):
    """A damaged copy of the call, operands for it, and whether it must be refused."""
    dice = Dice(rng)
    call = TargetCall(good.target, [*good.operands], [*good.results], {**good.attributes})
    must_be_refused = dice.pick(*_DAMAGES)(dice, call)
    return call, [_operand(dice, *operand) for operand in call.operands], must_be_refused


def damaged_calls(program, count):
    calls = [call for call in calls_in(program.lowered) if call.elements() <= _MOST_ELEMENTS]
    for number in range(count if calls else 0):
        rng = program.rng("damage", number)
        yield damaged(calls[rng.integers(len(calls))], rng)


def is_refused(function, *arguments):
    """Whether a handler refuses the call. Any other error is a fault."""
    try:
        jax.block_until_ready(function(*arguments))
    except (ValueError, jax.errors.JaxRuntimeError) as error:
        if not re.search(r"INVALID_ARGUMENT: (Buffer Definition Event: )?jaxops_\w+: ", str(error)):
            raise
        return True
    return False
