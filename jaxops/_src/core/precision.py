"""The `precision` argument of the ops that multiply matrices."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._src.core.types import PrecisionLike


def resolved_precision(op: str, precision: PrecisionLike) -> PrecisionLike:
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


def allows_tensor_cores(precision: PrecisionLike, dtype: np.dtype) -> bool:
    """Whether 16-bit or TF32 products, summed in float32, are all that `precision` asks for."""
    try:
        levels = [*map(jax.lax.Precision, precision if type(precision) is tuple else [precision])]
    except ValueError:  # it names an algorithm
        return False
    return dtype.itemsize == 2 or (dtype.itemsize == 4 and jax.lax.Precision.HIGHEST not in levels)
