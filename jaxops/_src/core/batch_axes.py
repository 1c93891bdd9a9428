"""Lets an op that is written for one batch axis take none, or several."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp

from jaxops._src.core import checks

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def with_rank(array: jax.Array, rank: int) -> jax.Array:
    """Adds leading axes of size 1."""
    return jnp.expand_dims(array, range(rank - array.ndim))


def with_any_batch_axes(
    image: str, *others: str, item_axes: int | Callable[[Mapping[str, Any]], int | None] = 3
) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """Decorates an op whose arguments `image` and `others`, and all its results, have a batch axis.

    Args:
        image: The argument whose rank tells how many batch axes a call has. It may be a list of
            images, of one rank.
        others: The other arguments with a batch axis. They may be `None`.
        item_axes: The rank of `image` without its batch axes. Or a function that finds it from the
            arguments, and returns `None` if those are wrong, which the op itself then explains.
    """

    def decorate(op: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        signature = inspect.signature(op)
        by_keywords: Callable[..., Result] = op

        @functools.wraps(op)
        def batched_op(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
            given = dict(zip(signature.parameters, arguments, strict=False)) | keywords
            rank = item_axes(given) if callable(item_axes) else item_axes
            shape = getattr(next(iter(jax.tree.leaves(given.get(image))), None), "shape", ())
            if rank is None or len(shape) < rank or len(shape) == rank + 1:
                return op(*arguments, **keywords)

            signature.bind(*arguments, **keywords)  # raises what the call would
            name, batch = op.__name__, shape[: len(shape) - rank]
            arrays = {
                key: jax.tree.map(functools.partial(checks.array, name, key), given[key])
                for key in (image, *others)
                if given.get(key) is not None
            }
            for (key, *_), array in jax.tree.leaves_with_path(arrays):
                if array.shape[: len(batch)] != batch:
                    expected = f"an array that starts with the batch axes of {image}, {batch}"
                    checks.refuse_shape(name, key.key, expected, array.shape)
            try:
                return _map(lambda arrays: by_keywords(**given | arrays), arrays, len(batch))
            except ValueError as error:
                error.add_note(
                    f"{image} has shape {shape}, which is read as having the batch axes {batch}. "
                    "The shapes above have one batch axis in their place."
                )
                raise

        return batched_op

    return decorate


def _map(
    op: Callable[[dict[str, jax.Array]], Result], arrays: dict[str, jax.Array], batch_axes: int
) -> Result:
    """`vmap` adds no loop and no copy to a native call, and unlike a reshape it keeps sharding."""
    if batch_axes == 0:
        return jax.tree.map(lambda y: y[0], op(jax.tree.map(lambda a: a[None], arrays)))
    for _ in range(batch_axes - 1):
        op = jax.vmap(op)
    return op(arrays)
