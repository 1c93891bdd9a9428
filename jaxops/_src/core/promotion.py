"""Shields jaxops' own arithmetic from a caller's strict dtype and rank promotion.

Those settings catch slips in the caller's code. Our arguments' shapes and dtypes are checked by
each op, and the code behind it relies on NumPy's broadcasting and JAX's standard promotion.
"""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import jax

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def standard_promotion(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """For each public function, and each rule that JAX traces after that function has returned."""

    @functools.wraps(function)
    def shielded(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            return function(*arguments, **options)

    return shielded
