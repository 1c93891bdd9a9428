"""Moves features that all lie far from 0, as map coordinates do, into the lattice's range.

If on some axis all of an item's live points lie beyond ±2¹⁹ on one side, the nearest becomes the
origin. Like the vertices, an origin is held fixed in the gradient. For JAX arrays a kernel finds it
(xla_ffi/filtering/permutohedral/build/origins.h).
"""

import numpy as np
from jax.typing import ArrayLike

from jaxops._src.core import checks
from jaxops._src.filtering.records import Floats

FAR = 2**19


def _nearest(colours: np.ndarray, mask: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """For `(B, N, F)`: the live number nearest 0 (or 0 if on both sides), and the spread."""
    is_live = np.isfinite(colours).all(-1, keepdims=True)
    is_live = is_live if mask is None else is_live & mask[..., None]
    low = np.min(colours, 1, where=is_live, initial=np.inf)
    high = np.max(colours, 1, where=is_live, initial=-np.inf)
    low, high = (np.where(low <= high, end, 0) for end in (low, high))
    return np.clip(0, low, high), high - low


def before_narrowing(colours: ArrayLike, sigma: Floats, mask: ArrayLike | None) -> ArrayLike:
    """Moves NumPy float64 colours `(B, *S, F)` that JAX would round to float32.

    A sigma that is traced cannot say what is far. Then an axis moves if float32 would resolve its
    spread into fewer than a million steps.
    """
    if not checks.would_narrow(colours):
        return colours
    points = colours.reshape(len(colours), np.prod(colours.shape[1:-1]), colours.shape[-1])
    is_known = mask is not None and checks.is_concrete(mask)
    live = np.asarray(mask).reshape(points.shape[:2]) if is_known else None
    nearest, spread = _nearest(points, live)
    far = FAR * np.asarray(sigma, np.float64) if checks.is_concrete(sigma) else 16 * spread
    return (points - np.where(np.abs(nearest) > far, nearest, 0)[:, None]).reshape(colours.shape)
