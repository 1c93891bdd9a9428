"""Deformable attention, on the shapes of Deformable DETR's encoder and decoder, and of D-FINE."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from benchmarks.case import Case, JaxContender, Problem, Size

_HEADS, _CHANNELS = 8, 32
_PYRAMID = ((100, 167), (50, 84), (25, 42), (13, 21))


class _Model(NamedTuple):
    batch: int
    queries: int | None  # or one for each pixel
    shapes: tuple[tuple[int, int], ...]
    points: tuple[int, ...]


def _initial_offsets(points: tuple[int, ...]) -> jax.Array:
    """`(heads, points, 2)`, from a fresh layer."""
    layer, levels = jaxops.linen.DeformAttention(_HEADS, _HEADS, points), len(points)
    inputs = jnp.ones((1, 1, _HEADS)), jnp.ones((1, 1, 1, 2)), jnp.ones((1, levels, _HEADS))
    initialise = functools.partial(layer.init, spatial_shapes=((1, 1),) * levels)
    variables = jax.jit(initialise)(jax.random.key(0), *inputs)
    return variables["params"]["sampling_offsets"]["bias"].reshape(_HEADS, -1, 2)


def _locations(rng: np.random.Generator, model: _Model) -> np.ndarray:
    """Around each pixel's centre, or in boxes, by the layer's formulas."""
    queries = model.queries or int(np.prod(model.shapes, 1).sum())
    rows = (model.batch, queries, _HEADS, sum(model.points), 2)
    offsets = np.asarray(_initial_offsets(model.points)) + rng.standard_normal(rows, np.float32)
    if model.queries is None:
        centres = [(np.indices(s).reshape(2, -1).T + 0.5) / s for s in model.shapes]
        sides = np.repeat(model.shapes, model.points, 0)[:, ::-1].astype(np.float32)
        return np.concatenate(centres, dtype=np.float32)[:, None, None, ::-1] + offsets / sides
    box = (model.batch, queries, 1, 1, 2)
    sides = np.exp(rng.uniform(np.log(0.03), np.log(0.48), box))
    return rng.random(box) + offsets * sides * 0.5 / np.repeat(model.points, model.points)[:, None]


def _problem(model: _Model, dtype: str, size: Size) -> Problem:
    if size.small:
        shapes = tuple((height // 3, width // 3) for height, width in model.shapes)
        model = model._replace(batch=model.batch // 4, shapes=shapes)
    if size.unaligned:
        shapes = tuple((height - 3 | 1, width + 1) for height, width in model.shapes)
        model = model._replace(queries=model.queries and model.queries - 1, shapes=shapes)
    rng, channels = np.random.default_rng(0), _CHANNELS - 8 * size.unaligned
    locations = _locations(rng, model)
    values = (model.batch, np.prod(model.shapes, 1).sum(), _HEADS, channels)
    arrays = {
        "value": rng.standard_normal(values, np.float32),
        "locations": np.full_like(locations, 0.3) if size.contended else locations,
        "weights": jax.nn.softmax(rng.standard_normal(locations.shape[:-1], np.float32)),
    }
    arrays = {name: jnp.asarray(array, dtype) for name, array in arrays.items()}
    options = {"spatial_shapes": model.shapes, "num_points": model.points}
    ours, reference = (
        JaxContender.of(module.deform_attention2d, arrays, options)
        for module in (jaxops, jaxops.reference)
    )
    return Problem(locations.size * channels, ours, reference, {}, has_kinks=True)


_MODELS = {
    "attn_encoder": _Model(4, None, _PYRAMID, (4, 4, 4, 4)),
    "attn_decoder": _Model(4, 900, _PYRAMID, (4, 4, 4, 4)),
    "attn_dfine": _Model(32, 500, ((80, 80), (40, 40), (20, 20)), (3, 6, 3)),
}
CASES = [
    Case(
        name,
        ("float32", "bfloat16"),
        functools.partial(_problem, model),
        can_contend=model.queries is not None,
    )
    for name, model in _MODELS.items()
]
