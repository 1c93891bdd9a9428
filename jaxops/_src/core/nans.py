"""Makes NaN in such a way that `jax_debug_nans` names the op, and is silent where there is none."""

import contextlib
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

_BITS = np.float32(np.nan).view(np.int32)


@contextlib.contextmanager
def blamed_on(op: str) -> Iterator[None]:
    """JAX's own message would name only a primitive."""
    try:
        yield
    except FloatingPointError as error:
        what = str(error).partition(" encountered in ")[0]
        raise FloatingPointError(f"{what} encountered in jaxops.{op}") from None


def where(op: str, is_invalid: jax.Array, array: jax.Array) -> jax.Array:
    """`jnp.where(is_invalid, jnp.nan, array)`, whose constant alone would raise the alarm."""
    with blamed_on(op):
        # A product, since under vmap JAX 0.10.0 cannot select constants by a sharded scalar.
        nans = jax.lax.bitcast_convert_type(jnp.asarray(is_invalid, np.int32) * _BITS, np.float32)
    return jnp.where(is_invalid, nans.astype(array.dtype), array)
