"""Compares a batch of results with the reference's.

Among a million problems, some lie within rounding of a kink or a tie, or are ill-conditioned. Such
a problem passes only if the reference itself gives our answer when it rounds otherwise:
on nudged input, or in float32 like the kernels.
"""

import math

import jax
import numpy as np

from tests.fuzz.values import is_floating
from tests.helpers import TOLERANCE

_NUDGE = 64  # in roundings of the working dtype
_MOST_NUDGES = 256


def _rows(array):
    return array.reshape(len(array), math.prod(array.shape[1:]))


def _wide(results):
    return {name: _rows(array.astype(np.float64)) for name, array in results.items()}


def _coarsest(program):
    floating = [a.dtype for a in program.specs.values() if is_floating(a.dtype)]
    return max([program.draw.rounding, *floating], key=TOLERANCE.get)


def _slack(program, got, expected):
    """For each result and problem. The arrays are of order 1, so no scale is less."""
    tolerance = TOLERANCE[_coarsest(program)]
    return {
        name: is_floating(got[name].dtype)
        * tolerance
        * np.abs(array).max(1, keepdims=True, initial=1, where=np.isfinite(array))
        for name, array in expected.items()
    }


def _is_near(got, expected, slack):
    return (
        (np.abs(got - expected) <= slack) | (got == expected) | np.isnan(got) & np.isnan(expected)
    )


def _nudged(program, copies, rng):
    """Each copy of a problem, rounded otherwise. The hostile values stay exact."""
    step = _NUDGE * np.finfo(np.float64 if _coarsest(program) == "float64" else np.float32).eps
    batch = dict(copies)
    for name, array in copies.items():
        if is_floating(array.dtype):
            exact = np.isin(array, np.array(program.specs[name].defined, array.dtype))
            array = array.astype(np.float64)
            noise = step * (np.abs(array) + 1) * rng.uniform(-1, 1, array.shape)
            batch[name] = np.where(exact | ~np.isfinite(array), array, array + noise)
    return batch


def _rounded_otherwise(program, problem):
    """Batches of the reference's results."""
    rng = program.rng("nudge")
    copies = {name: array[None].repeat(program.problems, 0) for name, array in problem.items()}
    for _ in range(-(-_MOST_NUDGES // program.problems)):
        yield program.expected(_nudged(program, copies, rng))
    if _coarsest(program) != "float64":
        # A voxel's index is no input, so no nudge parts two ties that a grid makes coincide.
        yield program.expected(copies, np.float32)


def _excuse(program, problem, got, expected, slack, wrong):
    """What is still wrong once the reference has rounded otherwise."""
    low, high = dict(expected), dict(expected)
    for results in _rounded_otherwise(program, problem):
        for name, others in _wide(results).items():
            low[name] = np.fmin(low[name], np.fmin.reduce(others))
            high[name] = np.fmax(high[name], np.fmax.reduce(others))
            room = slack[name] + (high[name] - low[name]) * (slack[name] > 0)
            is_within = (low[name] - room <= got[name]) & (got[name] <= high[name] + room)
            wrong[name] &= ~is_within & ~_is_near(got[name], others, slack[name]).any(0)
        if not any(places.any() for places in wrong.values()):
            break
    return wrong


def compare(program, batch, is_defined, results):
    """Raises on a disagreement. Returns how many problems needed an excuse."""
    with np.errstate(all="ignore"):
        got, expected = _wide(results), _wide(program.expected(batch))
        assert jax.tree.map(np.shape, got) == jax.tree.map(np.shape, expected)
        slack = _slack(program, results, expected)
        # The references do not define what a NaN sends back.
        arrays = [expected["y"], *_wide(batch).values()]
        has_gradients = is_defined & ~np.any([np.isnan(array).any(1) for array in arrays], 0)
        wrong = {
            name: ~_is_near(got[name], expected[name], slack[name])
            & (has_gradients if name.startswith("d_") else is_defined)[:, None]
            for name in got
        }
        doubtful = np.flatnonzero(np.any([places.any(1) for places in wrong.values()], 0))
        for index in doubtful:
            own = jax.tree.map(lambda a, i=index: a[i], (batch, got, expected, slack, wrong))
            for name, places in _excuse(program, *own).items():
                for place in np.flatnonzero(places)[:1]:
                    raise AssertionError(
                        f"problem {index}: {name} is {got[name][index, place]} at {place}, not "
                        f"{expected[name][index, place]}; {places.sum()} of {places.size} differ"
                    )
    return len(doubtful)


def assert_repeats(program, is_defined, first, second):
    atomic = program.draw.atomic if jax.default_backend() == "gpu" else ()
    for name in first.keys() - set(atomic):
        one, other = first[name][is_defined], second[name][is_defined]
        if is_floating(one.dtype):  # a NaN's payload is not promised
            one, other = (np.where(np.isnan(a), np.array(np.nan, a.dtype), a) for a in (one, other))
        assert one.tobytes() == other.tobytes(), f"{name} does not repeat bit for bit"
