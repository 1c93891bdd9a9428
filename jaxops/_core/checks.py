"""Argument checks that all families share. Messages start with the name of the op."""

import numbers
import operator
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

FLOAT_DTYPES = tuple(map(np.dtype, (jnp.float32, jnp.bfloat16, jnp.float16, jnp.float64)))


def accumulator(dtype: Any) -> np.dtype:
    """The dtype in which values of `dtype` are summed."""
    return np.dtype(np.float64 if dtype == np.float64 else np.float32)


def working_dtype(*arrays: jax.Array) -> np.dtype:
    """float32, or float64 if an array is."""
    return np.dtype(np.float64 if any(a.dtype == np.float64 for a in arrays) else np.float32)


def would_wrap(value: Any) -> bool:
    """Whether these are NumPy integers that JAX, without x64, cannot hold."""
    if not isinstance(value, np.ndarray | np.integer) or value.dtype.kind not in "iu":
        return False
    limits = np.iinfo(jax.dtypes.canonicalize_dtype(value.dtype))
    narrowed = limits.bits < 8 * value.itemsize and value.size > 0
    return narrowed and not limits.min <= value.min() <= value.max() <= limits.max


def would_narrow(value: Any) -> bool:
    """Whether these are NumPy float64 numbers that JAX, without x64, would round to float32."""
    is_double = isinstance(value, np.ndarray) and value.dtype == np.float64
    return is_double and jax.dtypes.canonicalize_dtype(np.float64) != np.float64


def is_concrete(value: Any) -> bool:
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))


def array(op: str, name: str, value: Any) -> jax.Array:
    if not hasattr(value, "dtype") or not hasattr(value, "shape"):
        raise TypeError(f"{op}: {name} must be an array, got {type(value).__name__}.")
    if would_wrap(value):
        raise ValueError(
            f"{op}: {name} holds {value.dtype} values that would wrap round in 32 bits. Set "
            f"jax_enable_x64, or renumber them."
        )
    return jnp.asarray(value)


def int_array(op: str, name: str, value: Any) -> jax.Array:
    value = array(op, name, np.asarray(value) if is_int(value) else value)
    if value.dtype.kind not in "iu":
        raise TypeError(f"{op}: {name} must be integers, got {value.dtype}.")
    return value


def bool_array(op: str, name: str, value: Any) -> jax.Array:
    value = array(op, name, np.asarray(value) if isinstance(value, bool) else value)
    if value.dtype != np.bool_:
        raise TypeError(
            f"{op}: {name} must be bool, got {value.dtype}. Compare it, as in {name} > 0."
        )
    return value


def float_array(op: str, name: str, value: Any) -> jax.Array:
    """Returns `value` as a JAX array, which must have one of the four floating dtypes."""
    value = array(op, name, value)
    if value.dtype not in FLOAT_DTYPES:
        raise TypeError(
            f"{op}: {name} must be float32, bfloat16, float16 or float64, got {value.dtype}. "
            f"Convert it, as with {name}.astype(jnp.float32)."
        )
    return value


def refuse_shape(
    op: str, name: str, wanted: str, shape: tuple[Any, ...], remedy: str = ""
) -> NoReturn:
    raise ValueError(f"{op}: {name} must be {wanted}, got {shape}.{remedy}")


def without_axis_1(shape: tuple[Any, ...]) -> tuple[Any, ...]:
    """What is left of a channels-first shape without its channels."""
    return (*shape[:1], *shape[2:])


def channels_first(name: str) -> str:
    """A remedy for `refuse_shape`."""
    return f" It looks channels-first: use jnp.moveaxis({name}, 1, -1)."


def is_int(value: Any) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def choice(op: str, name: str, value: Any, allowed: tuple[Any, ...]) -> Any:
    if not isinstance(value, str | bool | np.bool_) or value not in allowed:
        raise ValueError(f"{op}: {name} must be one of {allowed}, and static; got {value!r}.")
    return value


def real_number(op: str, name: str, value: Any, low: float, high: float) -> float:
    if (
        isinstance(value, bool)
        or not isinstance(value, numbers.Real)
        or not low <= float(value) <= high
    ):
        raise ValueError(
            f"{op}: {name} must be a static number in [{low:g}, {high:g}], got {value!r}."
        )
    return float(value)


def positive_int(op: str, name: str, value: Any) -> int:
    if not is_int(value) or value < 1:
        raise ValueError(f"{op}: {name} must be a positive, static int, got {value!r}.")
    return operator.index(value)


def groups(op: str, name: str, count: Any, size: int, of: str = "channels of x") -> int:
    count = positive_int(op, name, count)
    if size % count:
        raise ValueError(
            f"{op}: {name}={count} does not divide the {size} {of}. Choose a divisor, and check "
            "that arrays have their channels last."
        )
    return count


def int_pair(op: str, name: str, value: Any) -> tuple[int, int]:
    """Returns a pair of positive ints, given one or a pair."""
    pair = value if isinstance(value, tuple | list) else (value, value)
    if len(pair) != 2 or not all(is_int(side) and side > 0 for side in pair):
        raise ValueError(
            f"{op}: {name} must be a positive, static int or a pair of them, got {value!r}."
        )
    return operator.index(pair[0]), operator.index(pair[1])


def resolved_precision(op: str, precision: Any) -> Any:
    """Returns a hashable precision for `dot_general`, with `None` looked up now."""
    if precision is None:
        return jax.default_matmul_precision.value or jax.lax.Precision.DEFAULT
    precision = tuple(precision) if isinstance(precision, list) else precision
    vector = jax.ShapeDtypeStruct((1,), jnp.float32)
    try:
        jax.eval_shape(lambda v: jax.lax.dot(v, v, precision=precision), vector)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"{op}: precision must be None, a jax.lax.Precision, its name, or a pair of those, "
            f"got {precision!r}."
        ) from error
    return precision


def allows_tensor_cores(precision: Any, dtype: Any) -> bool:
    """Whether 16-bit or TF32 products, summed in float32, are all that `precision` asks for."""
    try:
        levels = [*map(jax.lax.Precision, precision if type(precision) is tuple else [precision])]
    except ValueError:  # it names an algorithm
        return False
    return dtype.itemsize == 2 or (dtype.itemsize == 4 and jax.lax.Precision.HIGHEST not in levels)
