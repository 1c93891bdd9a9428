"""The CRF of two classes, as one native call on the second class's lead over the first."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._core import nans
from jaxops._core.invalid import mark_invalid
from jaxops.lattice import calls, filtering, memory
from jaxops.lattice.records import CRFParams, Lattices
from jaxops.lattice.shapes import Scene

_MAX_COLOURS = 3
_MAX_ITERATIONS = 16  # since the tables of all are kept


def plan(
    name: str, logits: jax.Array, scene: Scene, iterations: int, softmax: bool
) -> calls.Binary | None:
    """The native op, if there is one for this call."""
    _, *shape, colours = scene.image.shape
    if (
        (logits.shape[-1], scene.image.dtype) != (2, np.float32)
        or not (len(shape) > 1 and all(shape) and 1 <= colours <= _MAX_COLOURS)
        or not 1 <= iterations <= _MAX_ITERATIONS
    ):
        return None
    bilateral, gaussian = (x._replace(is_sorted=False) for x in (scene.bilateral, scene.gaussian))
    saved_rows = memory.saved_rows((bilateral, gaussian), iterations)
    op = calls.Binary(
        name, bilateral, False, gaussian, iterations, softmax, saved_rows, saves=False
    )
    return op if op.is_tiled_alike() else None


def _messages(params: CRFParams) -> jax.Array:
    """`(3, 2)`: what is added to the logits, as a constant and for each filter of class 1."""
    matrix = jnp.eye(2, dtype=np.float32) if params.compatibility is None else params.compatibility
    by_class = jnp.stack(params[:2])[:, :, None] * matrix[None]
    return jnp.concatenate([by_class[:, 0].sum(0)[None], by_class[:, 1] - by_class[:, 0]])


def _lead(op: str, logits: jax.Array) -> jax.Array:
    """NaN wherever a softmax would be."""
    first, second = jnp.unstack(logits, axis=-1)
    is_bad = (first == np.inf) | (second == np.inf)
    return second - first + nans.where(op, is_bad, jnp.zeros_like(first))


def infer(op: calls.Binary, logits: jax.Array, scene: Scene, lattices: Lattices) -> jax.Array:
    given = jax.lax.collapse(logits.astype(np.float32), 1, -1)
    mask = None if scene.mask is None else jax.lax.collapse(scene.mask, 1)[..., None]
    # A masked NaN must not reach the parameters' gradients.
    unary = given if mask is None else jnp.where(mask, given, 0)
    messages = _messages(scene.params)
    coefficients = messages[:, 1] - messages[:, 0]
    operands = [array for lattice in lattices for array in filtering.operands(lattice)]
    origins = filtering.origins_of(lattices[0])
    result = calls.binary_crf(op, *operands, _lead(op.name, unary), coefficients[None], origins)

    if not op.softmax:
        bilateral, gaussian = jnp.split(result, 2, -1)
        constant, by_bilateral, by_gaussian = messages[:, None, None]
        result = unary + (constant + bilateral * by_bilateral + gaussian * by_gaussian)
    if mask is not None:
        result = jnp.where(mask, result, jax.nn.softmax(given) if op.softmax else given)
    if mask is not None or not op.softmax:  # or the kernel has done so
        result = mark_invalid(op.name, result, filtering.bad_points(*lattices).swapaxes(1, 2))
    return result.reshape(logits.shape).astype(logits.dtype)
