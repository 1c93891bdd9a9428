"""What the tests of all families share."""

import dataclasses
import functools
import os
import pickle
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops

ROOT = Path(__file__).parents[1]
DTYPES = ["float32", "bfloat16", "float16", "float64"]
# On the largest error in an array, relative to its largest expected value.
TOLERANCE = {"float64": 1e-10, "float32": 2e-5, "float16": 4e-3, "bfloat16": 3e-2}
# TF32 has the ten bits of float16.
TENSOR_CORE_TOLERANCE = TOLERANCE | {"float32": TOLERANCE["float16"]}


_REFERENCES = {}  # jitted, by op and options


@dataclasses.dataclass
class Case:
    """A call of a public op: its arrays by name, and its options."""

    op: str
    arrays: dict
    options: dict = dataclasses.field(default_factory=dict)
    shared: tuple = ("kernel",)  # the arrays that have no batch axis

    def function(self, module=jaxops):
        """The op as a function of a dict of arrays."""
        op = functools.partial(getattr(module, self.op), **self.options)
        return lambda arrays: op(**arrays)

    def replace(self, **arrays):
        return dataclasses.replace(self, arrays={**self.arrays, **arrays})

    def astype(self, dtype, names=None):
        names = floats(self.arrays) if names is None else names
        return self.replace(**{n: a.astype(dtype) for n, a in self.arrays.items() if n in names})

    def value(self):
        return jax.device_get(jax.jit(self.function())(self.arrays))

    def cotangent(self):
        result = jax.tree.leaves(jax.eval_shape(self.function(), self.arrays))[0]
        return np.random.default_rng(1).normal(size=result.shape).astype(result.dtype)

    def run(self, dy=None, module=jaxops):
        """The value under "y", any further results under "flags", and each gradient by name.

        The gradient of an argument called y is under "d_y".
        """
        dy = self.cotangent() if dy is None else dy
        return jax.device_get(self._both_passes(module)(self.arrays, dy))

    def _both_passes(self, module):
        """Tracing a reference is slow, so cases that differ only in values share one trace."""
        function = self.function(module)

        @jax.jit
        def both(arrays, dy):
            y, pull_back, flags = vjp(function, arrays)
            gradients = {gradient_key(name): g for name, g in pull_back(dy)[0].items()}
            return {"y": y, **({"flags": flags} if flags else {}), **gradients}

        if module is jaxops.reference and type(self) is Case:
            return _REFERENCES.setdefault(pickle.dumps((self.op, self.options)), both)
        return both

    def expected(self, dy=None):
        """`run`, by `jaxops.reference` in float64 on the CPU."""
        dy = self.cotangent() if dy is None else dy
        with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
            return self.astype(np.float64).run(dy.astype(np.float64), jaxops.reference)


def gradient_key(name):
    return "d_y" if name == "y" else name


def floats(arrays):
    return {name: a for name, a in arrays.items() if jnp.issubdtype(a.dtype, jnp.floating)}


def vjp(function, arrays):
    """For the first result and the floating arrays. The other results come last, as a list."""

    def first(floating):
        y, *flags = jax.tree.leaves(function({**arrays, **floating}))
        return y, flags

    return jax.vjp(first, floats(arrays), has_aux=True)


def with_structures_rebuilt(pull_back, forward, arguments):
    """Takes the numberings, orders and lists among the residuals from a second forward pass.

    XLA may do the same, since it takes a custom call to be a pure function. `forward(arguments)`
    gives what `jax.vjp` does.
    """
    residuals, structure = jax.tree.flatten(pull_back)
    # Tables of floats are saved as bytes.
    is_structure = [np.dtype(jnp.result_type(a)).name in ("int32", "uint16") for a in residuals]
    if not any(is_structure):
        return pull_back
    others = jax.tree.leaves(forward(jax.lax.optimization_barrier(arguments))[1])
    choices = zip(is_structure, residuals, others, strict=True)
    return structure.unflatten(other if swap else own for swap, own, other in choices)


def assert_close(got, expected, tolerance=TOLERANCE["float32"]):
    """Compares trees of arrays. Non-finite values must be the same ones in the same places.

    The largest error is held against the largest value. So that one large value cannot hide the
    loss of many small ones, the error's norm is held against the values' norm too.
    """
    assert jax.tree.structure(got) == jax.tree.structure(expected)
    for (path, a), b in zip(jax.tree.leaves_with_path(got), jax.tree.leaves(expected), strict=True):
        a, b = np.asarray(a).astype(np.float64), np.asarray(b).astype(np.float64)
        name = jax.tree_util.keystr(path)
        assert a.shape == b.shape, name
        finite = np.isfinite(b)
        scale = np.abs(b[finite]).max(initial=0)
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * scale, err_msg=name)
        error, size = (np.linalg.norm(x / (scale or 1)) for x in (a[finite] - b[finite], b[finite]))
        assert error <= tolerance * size, (
            f"{name}: the error's norm is {error / size:.2g} of theirs"
        )


def build_layer(framework, name, in_features, *arguments, **options):
    """`in_features` is `None` for a layer that takes none."""
    if framework == "linen":
        return getattr(jaxops.linen, name)(*arguments, **options)
    from flax import nnx  # late, since the ops' tests do without Flax

    arguments = arguments if in_features is None else (in_features, *arguments)
    return getattr(jaxops.nnx, name)(*arguments, rngs=nnx.Rngs(0), **options)


def abstract(*shape, dtype=np.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def assert_refused_while_tracing(op, arguments, error, message, modules):
    arrays = {name: value for name, value in arguments.items() if hasattr(value, "shape")}
    for module in modules:
        with pytest.raises(error, match=f"{op}: .*{message}"):
            jax.eval_shape(functools.partial(getattr(module, op), **arguments), **arrays)


def call_target(name, inputs, outputs, **attributes):
    """Calls a handler directly. The dicts map slots to arrays; the slot "scratch" is in no mask."""
    attributes = {
        "batch_rank": 1,
        "operands": sum(1 << slot for slot in inputs),
        "results": sum(1 << slot for slot in outputs if slot != "scratch"),
        **attributes,
    }
    types = [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in outputs.values()]
    attributes = {key: np.int64(value) for key, value in attributes.items() if value is not None}
    return jax.device_get(jax.ffi.ffi_call(name, types)(*inputs.values(), **attributes))


def damaged(array):
    yield array.astype(np.int8)
    yield array[..., None]
    yield np.concatenate([array] * 3)
    if array.ndim > 1:
        yield array[..., 1:]


def damaged_calls(*sides):
    """`call_target`'s inputs and outputs, with each buffer in turn damaged in each way."""
    for side, buffers in enumerate(sides):
        for slot in buffers.keys() - {"scratch"}:
            for array in damaged(buffers[slot]):
                yield [
                    {**other, slot: array} if i == side else other for i, other in enumerate(sides)
                ]


def run_python(*arguments, timeout=600, **variables):
    """Runs a fresh interpreter in the checkout, with some more environment variables."""
    command, env = [sys.executable, *map(str, arguments)], os.environ | variables
    return subprocess.run(
        command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=timeout
    )


def assert_matches_reference(case, dtype="float32", rounded=None):
    """The value and gradients in `dtype`. If given, only the arrays `rounded` take it."""
    with jax.enable_x64(dtype == "float64"):
        case = case.astype(dtype, None if dtype == "float64" else rounded)
        got, expected = case.run(), case.expected()
    assert all(
        got[gradient_key(name)].dtype == array.dtype for name, array in floats(case.arrays).items()
    )
    assert_close(got, expected, TOLERANCE[dtype])


def recorded_under(arrays, name):
    """The golden vectors whose keys start with `name/`, by the rest of their keys."""
    prefix = f"{name}/"
    return {key.removeprefix(prefix): a for key, a in arrays.items() if key.startswith(prefix)}


def uniform(rng, *shape):
    return rng.random(shape, np.float32)


def abstract_ints(*shape):
    return abstract(*shape, dtype=np.int32)


def zeros(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)
