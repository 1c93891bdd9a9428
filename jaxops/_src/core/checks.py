"""Argument checks that all families share. Messages start with the name of the op."""

import math
import numbers
import operator
from typing import NoReturn, TypeGuard, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxops._src.core.types import Shape

Option = TypeVar("Option")

MAX_SIDE = 2**30 - 1  # of an image, and its channels; as in xla_ffi/core/ffi/limits.h
MAX_POINTS = 2**31 - 1  # in one image

FLOAT_DTYPES = tuple(map(np.dtype, (jnp.float32, jnp.bfloat16, jnp.float16, jnp.float64)))


def accumulator(dtype: DTypeLike) -> np.dtype:
    """The dtype in which values of `dtype` are summed."""
    return np.dtype(np.float64 if dtype == np.float64 else np.float32)


def working_dtype(*arrays: jax.Array) -> np.dtype:
    """float32, or float64 if an array is."""
    return np.dtype(np.float64 if any(a.dtype == np.float64 for a in arrays) else np.float32)


def would_wrap(value: object) -> TypeGuard[np.ndarray]:
    """Whether these are NumPy integers that JAX, without x64, cannot hold."""
    if not isinstance(value, np.ndarray | np.integer) or value.dtype.kind not in "iu":
        return False
    limits = np.iinfo(jax.dtypes.canonicalize_dtype(value.dtype))
    narrowed = limits.bits < 8 * value.itemsize and value.size > 0
    return narrowed and not limits.min <= value.min() <= value.max() <= limits.max


def would_narrow(value: object) -> TypeGuard[np.ndarray]:
    """Whether these are NumPy float64 numbers that JAX, without x64, would round to float32."""
    is_double = isinstance(value, np.ndarray) and value.dtype == np.float64
    return is_double and jax.dtypes.canonicalize_dtype(np.float64) != np.float64


def is_concrete(value: object) -> bool:
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))


def array(op: str, name: str, value: object) -> jax.Array:
    if not hasattr(value, "dtype") or not hasattr(value, "shape"):
        raise TypeError(f"{op}: {name} must be an array, got {type(value).__name__}.")
    if would_wrap(value):
        raise ValueError(
            f"{op}: {name} holds {value.dtype} values that would wrap round in 32 bits. Set "
            f"jax_enable_x64, or renumber them."
        )
    return jnp.asarray(value)


def int_array(op: str, name: str, value: object) -> jax.Array:
    value = array(op, name, np.asarray(value) if is_int(value) else value)
    if value.dtype.kind not in "iu":
        raise TypeError(f"{op}: {name} must be integers, got {value.dtype}.")
    return value


def bool_array(op: str, name: str, value: object) -> jax.Array:
    value = array(op, name, np.asarray(value) if isinstance(value, bool) else value)
    if value.dtype != np.bool_:
        raise TypeError(
            f"{op}: {name} must be bool, got {value.dtype}. Compare it, as in {name} > 0."
        )
    return value


def float_array(op: str, name: str, value: object) -> jax.Array:
    """Returns `value` as a JAX array, which must have one of the four floating dtypes."""
    value = array(op, name, value)
    if value.dtype not in FLOAT_DTYPES:
        raise TypeError(
            f"{op}: {name} must be float32, bfloat16, float16 or float64, got {value.dtype}. "
            f"Convert it, as with {name}.astype(jnp.float32)."
        )
    return value


def refuse_shape(op: str, name: str, expected: str, shape: Shape, remedy: str = "") -> NoReturn:
    raise ValueError(f"{op}: {name} must be {expected}, got {shape}.{remedy}")


def without_axis_1(shape: Shape) -> Shape:
    """What is left of a channels-first shape without its channels."""
    return (*shape[:1], *shape[2:])


def channels_first(name: str) -> str:
    """A remedy for `refuse_shape`."""
    return f" It looks channels-first: use jnp.moveaxis({name}, 1, -1)."


def is_int(value: object) -> TypeGuard[int]:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def choice(op: str, name: str, value: Option, allowed: tuple[object, ...]) -> Option:
    if not isinstance(value, str | bool | np.bool_) or value not in allowed:
        raise ValueError(f"{op}: {name} must be one of {allowed}, and static; got {value!r}.")
    return value


def real_number(op: str, name: str, value: object, low: float, high: float) -> float:
    if (
        isinstance(value, bool)
        or not isinstance(value, numbers.Real)
        or not low <= float(value) <= high
    ):
        raise ValueError(
            f"{op}: {name} must be a static number in [{low:g}, {high:g}], got {value!r}."
        )
    return float(value)


def positive_int(op: str, name: str, value: object) -> int:
    if not is_int(value) or value < 1:
        raise ValueError(f"{op}: {name} must be a positive, static int, got {value!r}.")
    return operator.index(value)


def groups(op: str, name: str, count: object, size: int, of: str = "channels of x") -> int:
    count = positive_int(op, name, count)
    if size % count:
        raise ValueError(
            f"{op}: {name}={count} does not divide the {size} {of}. Choose a divisor, and check "
            "that arrays have their channels last."
        )
    return count


def sides(op: str, what: str, sizes: Shape) -> None:
    if not all(isinstance(size, int) and 1 <= size <= MAX_SIDE for size in sizes):
        raise ValueError(f"{op}: {what} must have a static size from 1 to {MAX_SIDE}, got {sizes}.")


def point_count(op: str, name: str, shape: Shape) -> None:
    points = math.prod(shape)
    if isinstance(points, int) and points > MAX_POINTS:
        raise ValueError(
            f"{op}: {name} may have at most {MAX_POINTS} points an image, got {shape}. Split it."
        )


def planes(op: str, name: str, array: jax.Array, batch: int) -> None:
    """Checks a batch of single-channel images, such as depth maps."""
    if array.ndim != 3 or array.shape[0] != batch:
        remedy = ""
        if array.ndim == 4 and array.shape[1] == 1:
            remedy = f" It looks channels-first: use {name}[:, 0]."
        elif array.ndim == 4 and array.shape[3] == 1:
            remedy = f" Use {name}[..., 0]."
        refuse_shape(op, name, f"({batch}, H, W)", array.shape, remedy)
    sides(op, f"every axis of {name} but the first", array.shape[1:])
    point_count(op, name, array.shape[1:])


def float64_beside(image: jax.Array, other: jax.Array) -> jax.Array:
    """Widens `image` if `other` is float64, since only float64 kernels compute in float64."""
    return image.astype(np.float64) if other.dtype == np.float64 else image
