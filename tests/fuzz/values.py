"""Fills a batch of problems with values, from ordinary ones to raw bits."""

import enum

import jax.numpy as jnp
import numpy as np

from tests.fuzz.draw import FAR, NOT_FINITE


class Kind(enum.IntEnum):
    CALM = 0
    DEFINED = 1  # with hostile values for which the answer is defined
    HOSTILE = 2  # with any hostile values, in every array
    BITS = 3


def is_floating(dtype):
    return jnp.issubdtype(dtype, jnp.floating)


def _extremes(dtype):
    if is_floating(dtype):
        info = jnp.finfo(dtype)
        tiny = (info.tiny, -info.tiny, info.smallest_subnormal, -0.0, 0, 1, -1, 0.5, -1e-9)
        return (*NOT_FINITE, *FAR, info.max, info.min, *tiny)
    if dtype == np.bool_:
        return False, True
    info = np.iinfo(dtype)
    return info.min, info.max, info.max - 1, info.max // 2, info.max // 2 + 1, -1, 0, 1, 255, 65536


def _sprinkled(rng, array, values, problems):
    """Each chosen problem gets a share of its own, from about one element to all."""
    if not is_floating(array.dtype) and array.dtype != np.bool_:
        values = [v for v in values if np.iinfo(array.dtype).min <= v <= np.iinfo(array.dtype).max]
    if not len(values):
        return array
    size = max(array[0].size, 1)
    shares = problems * np.exp(rng.uniform(-np.log(2 * size), 0.3, len(array)))
    chosen = rng.random(array.shape, np.float32) < shares.reshape(-1, *[1] * (array.ndim - 1))
    array[chosen] = rng.choice(np.array(values, array.dtype), chosen.sum())
    return array


def random_bits(rng, shape, dtype):
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.frombuffer(rng.bytes(size), dtype).reshape(shape)


def hostile(rng, array, kinds):
    """Spoils the problems of the last two kinds, each in about two of three arrays."""
    is_hit = rng.random(len(kinds)) < 0.65
    with np.errstate(all="ignore"):
        array = _sprinkled(rng, array, _extremes(array.dtype), is_hit & (kinds == Kind.HOSTILE))
    raw = np.flatnonzero(is_hit & (kinds == Kind.BITS))
    if array.size:  # as bytes, or NumPy would tidy a bool
        as_bytes = array.reshape(len(array), -1).view(np.uint8)
        as_bytes[raw] = random_bits(rng, (len(raw), as_bytes.shape[1]), np.uint8)
    return array


def filled(rng, spec, kinds):
    """The values of one `Array`, with a leading axis of problems."""
    array = np.array(spec.calm(rng, (len(kinds), *spec.shape)), spec.dtype, order="C")
    with np.errstate(all="ignore"):
        array = _sprinkled(rng, array, spec.defined, kinds == Kind.DEFINED)
    return hostile(rng, array, kinds)
