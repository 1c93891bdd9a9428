import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from jaxops._src.sparse.arguments import LIMIT, MERGES, POOLS
from tests.fuzz.draw import FAR, NOT_FINITE, Array, Draw, integers, mask, normal, precision, uniform

_BATCHES = 2


def _channels(dice):
    return dice.pick(1, 3, 4, 8, 16, 32, dice.size(300))


def _rows(dice, most=3000):
    return dice.count(dice.pick(20, 20, 200, most))


def _coords(rows, sides, origin, step):
    """Canonical, with a random count."""

    def calm(rng, shape):
        end = _BATCHES * math.prod(sides)
        cells = np.sort(rng.integers(end, size=shape[:-1]))
        cells[:, 1:][cells[:, 1:] == cells[:, :-1]] = end
        cells[rng.random(cells.shape) < rng.choice([0, 0, 0.3, 0.9], (len(cells), 1))] = end
        cells.sort()
        coords = np.stack(np.unravel_index(cells % end, (_BATCHES, *sides)), -1)
        return np.where(cells[..., None] < end, coords * [1, *step] + [0, *origin], -1)

    return Array((rows, 4), "int32", calm)


def _tensor(dice, rows, channels, dtype, is_bounded=None, prefix=""):
    """The arrays of a tensor, and its `spatial_shape`. Its count is off by "slip"."""
    sides = dice.sides(3, max(rows * dice.pick(1, 4, 30), 1))
    is_bounded = dice.chance() if is_bounded is None else is_bounded
    origin = (0, 0, 0) if is_bounded else dice.several(3, *dice.pick((-9, 0), (-(2**26), 2**26)))
    step = [dice.pick(1, 1, 1, 1, 1, 2**26 // side) if not is_bounded else 1 for side in sides]
    arrays = {
        "features": normal((rows, channels), dtype, defined=(0,)),
        "coords": _coords(rows, sides, origin, step),
        "slip": integers((), "int32", 1),
    }
    return {prefix + name: a for name, a in arrays.items()}, sides if is_bounded else None


def _assembled(features, coords, slip, shape, stride=1):
    count = (coords[:, 0] >= 0).sum(dtype=np.int32) + slip
    return jaxops.SparseTensor(features, coords, count, np.False_, stride, shape)


def _on_tensor(op):
    def call(module, features, coords, slip, shape, **arguments):
        return getattr(module, op)(_assembled(features, coords, slip, shape), **arguments)

    return call


def _geometry(dice, rows, upwards=False):
    """A kernel's size, and the options that go with it."""
    size = dice.pick((3, 3, 3), (3, 3, 3), (2, 2, 2), (1, 1, 1), dice.several(3, 1, 4))
    strides = dice.pick(1, 1, 2, dice.several(3, 1, 3), *[5] * (not upwards))
    options = {
        "strides": strides,
        "padding": dice.pick(None, None, tuple(dice.several(2, 1, 2) for _ in range(3))),
        "kernel_dilation": dice.pick(1, 1, dice.several(3, 1, 2)),
    }
    if not upwards:
        options["sites"] = dice.pick("floor", "floor", "window")
    if options.get("sites") != "floor" or np.max(strides) > 1:
        options["capacity"] = dice.size(4 * rows + 1, rows // 2 + 1)
    return size, options


def _source(dice, rows, channels, dtype, options):
    """A tensor whose grid holds any window of `_geometry`, if it must."""
    arrays, shape = _tensor(dice, rows, channels, dtype)
    least = 7 if options.get("sites") == "window" else 1
    return arrays, shape and tuple(max(side, least) for side in shape)


def _weights(dice, size, options):
    """The arrays of a convolution but for its tensor, their dtype's rounding, and its channels."""
    dtype, groups = dice.dtype(), dice.pick(1, 1, 1, 1, 2, 3)
    wide = (1, 4, 5, 8, 16, 24, 32, 48, 64, 96, 128, 136, 256)
    ins, outs = (dice.pick(*wide[: len(wide) // groups]) for _ in range(2))
    options["precision"], rounding = precision(dice, dtype)
    options["feature_group_count"] = groups
    arrays = {
        "kernel": normal((*size, ins, groups * outs), dtype, ins**-0.5),
        "bias": dice.chance() and normal((groups * outs,), dtype),
    }
    return arrays, dtype, rounding, groups * ins


def _convolution(op, dice):
    is_large = dice.chance(0.05)  # enough rows for them to be sorted by their taps
    rows = dice.between(2**14, 2**14 + 999) if is_large else _rows(dice, 1500)
    size, options = _geometry(dice, rows, op.endswith("transpose"))
    weights, dtype, rounding, channels = _weights(dice, size, options)
    arrays, shape = _source(dice, rows, channels, dtype, options)
    return Draw(arrays | weights, {"shape": shape, **options}, _on_tensor(op), rounding=rounding)


def _wide_convolution(dice):
    """Wide enough for Hopper to read the weights in place, with or without split-K."""
    rows, dtype = dice.size(400), dice.pick("float16", "bfloat16")
    size, options = dice.pick((1, 1, 1), (2, 1, 1), (2, 3, 2)), {"strides": dice.pick(1, 2)}
    arrays, shape = _source(dice, rows, 512, dtype, options)
    arrays["kernel"] = normal((*size, 512, dice.pick(192, 512, 512)), dtype, 1 / 16)
    return Draw(arrays, {"shape": shape, **options}, _on_tensor("sparse_conv3d"))


def _altered(kmap, shift):
    """Any number may stand in a map's table and in its rulebook."""
    rulebook = jax.tree.map(lambda part: part + jnp.resize(shift, part.shape), kmap._rulebook)
    return dataclasses.replace(kmap, _table=kmap._table + shift, _rulebook=rulebook)


def _kernel_map(dice):
    """Goes down a map and comes back up it."""

    def call(module, features, coords, slip, shift, kernel, bias=None, *, shape, **options):
        x = _assembled(features, coords, slip, shape)
        of_conv = {name: options.pop(name) for name in ("precision", "feature_group_count")}
        kmap = _altered(module.sparse_kernel_map(x, kernel_size=kernel.shape[:3], **options), shift)
        coarse = module.sparse_pool3d(x, kmap, reduce="mean")
        y = module.sparse_conv3d_transpose(coarse, kernel, bias, kmap=kmap.T, **of_conv)
        return y, kmap.neighbors, kmap.required

    rows = _rows(dice, 1000)
    size, options = _geometry(dice, rows)
    weights, dtype, rounding, channels = _weights(dice, size, options)
    arrays, shape = _source(dice, rows, channels, dtype, options)
    shift = integers((options.get("capacity", rows), math.prod(size)), "int32", 1)
    options["shape"] = shape
    return Draw(arrays | weights | {"shift": shift}, options, call, rounding=rounding)


def _pool(dice):
    rows = _rows(dice, 1000)
    size, options = _geometry(dice, rows)
    arrays, shape = _source(dice, rows, _channels(dice), dice.dtype(), options)
    arrays["features"].defined = (*NOT_FINITE, 0)
    options |= {"shape": shape, "window_shape": size, "reduce": dice.pick(*POOLS)}
    return Draw(arrays, options, _on_tensor("sparse_pool3d"))


def _global_pool(dice):
    arrays, shape = _tensor(dice, _rows(dice), _channels(dice), dice.dtype())
    arrays["features"].defined = (*NOT_FINITE, 0)
    options = {"shape": shape, "batch_size": dice.between(1, 3), "reduce": dice.pick(*POOLS)}
    return Draw(arrays, options, _on_tensor("sparse_global_pool"))


def _batch_norm(dice):
    rows, channels, dtype = _rows(dice), _channels(dice), dice.dtype()
    arrays, shape = _tensor(dice, rows, channels, dtype)
    own, is_frozen = dice.beside(dtype), dice.chance(0.3)
    arrays |= {
        "scale": dice.chance(0.8) and normal((channels,), own),
        "bias": dice.chance(0.8) and normal((channels,), own),
        "mean": is_frozen and normal((channels,), own),
        "var": is_frozen and uniform((channels,), own, 0.5, 2),
        "residual": dice.chance() and normal((rows, channels), dtype),
    }
    options = {"shape": shape, "epsilon": dice.pick(1e-5, 0.1), "relu": dice.chance()}
    return Draw(arrays, options, _on_tensor("sparse_batch_norm"))


def _frozen_unit(dice):
    def call(module, features, coords, slip, kernel, mean, var, *, shape, geometry, **others):
        x = _assembled(features, coords, slip, shape)
        kmap = module.sparse_kernel_map(x, kernel_size=kernel.shape[:3], **geometry)
        norm = others.pop("scale", None), others.pop("bias", None), mean, var
        return module.sparse_conv3d_norm(x, kernel, kmap, *norm, **others)

    rows, upwards, options = _rows(dice, 1500), dice.chance(0.3), {"relu": dice.chance()}
    size, geometry = _geometry(dice, rows, upwards)
    weights, dtype, rounding, channels = _weights(dice, size, options)
    arrays, options["shape"] = _source(dice, rows, channels, dtype, geometry)
    outs, own = weights["kernel"].shape[-1:], dice.beside(dtype)
    arrays |= weights | {
        "scale": dice.chance(0.8) and normal(outs, own),
        "mean": normal(outs, own),
        "var": uniform(outs, own, 0.5, 2),
        "residual": dice.chance(0.7) and normal((geometry.get("capacity", rows), *outs), dtype),
    }
    options["geometry"] = geometry | {"transpose": upwards}
    # A gradient would take the two separate calls, which have their own draws.
    constant = tuple(arrays) if dice.chance(0.8) else ()
    options["relu"] &= bool(constant)  # rounding the sums would move many across its kink
    return Draw(arrays, options, call, constant=constant, rounding=rounding)


def _prune(dice):
    rows = _rows(dice)
    arrays, shape = _tensor(dice, rows, _channels(dice), dice.dtype())
    options = {"shape": shape, "capacity": dice.pick(None, dice.size(2 * rows + 1))}
    return Draw(
        arrays | {"keep": integers((rows,), "bool", 2)}, options, _on_tensor("sparse_prune")
    )


def _add(dice):
    def call(module, capacity, **arrays):
        names = "features", "coords", "slip"
        a, b = (_assembled(*(arrays[side + name] for name in names), None) for side in ("a_", "b_"))
        return module.sparse_add(a, b, capacity=capacity)

    channels, dtype = _channels(dice), dice.dtype()
    a, b = (_tensor(dice, _rows(dice), channels, dtype, True, side)[0] for side in ("a_", "b_"))
    return Draw(a | b, {"capacity": dice.pick(None, dice.size(500))}, call)


def _to_dense(dice):
    arrays, shape = _tensor(dice, _rows(dice, 300), dice.size(20), dice.dtype(), True)
    options = {"shape": shape, "batch_size": dice.between(1, 3)}
    options["spatial_shape"] = dice.pick(None, dice.sides(3, 100))
    return Draw(arrays, options, _on_tensor("sparse_to_dense"))


def _from_dense(dice):
    cells = (dice.count(3), *dice.sides(3, 500))
    arrays = {
        "dense": normal((*cells, dice.size(20)), dice.dtype(), defined=(0, 0, 0, *NOT_FINITE)),
        "mask": mask(dice, cells),
    }
    return Draw(arrays, {"capacity": dice.size(2 * math.prod(cells) + 1)})


def _merging(dice, rows):
    arrays = {
        "features": normal((rows, _channels(dice)), dice.dtype(), defined=(*NOT_FINITE, 0)),
        "mask": mask(dice, (rows,)),
    }
    options = {
        "capacity": dice.pick(None, dice.size(2 * rows + 1)),
        "spatial_shape": dice.pick(None, dice.sides(3, 100)),
        "reduce": dice.pick(*MERGES),
    }
    return arrays, options


def _merge(dice):
    rows = _rows(dice)
    arrays, options = _merging(dice, rows)
    edges = (-1, LIMIT - 1, LIMIT, -LIMIT, -LIMIT - 1, 2**31 - 1, -(2**31), 2**32)
    coords = integers((rows, 4), dice.pick("int32", "int16", "int64"), dice.pick(2, 5, 999), edges)
    return Draw(arrays | {"coords": coords}, options)


def _cloud(dice, points, reach):
    arrays = {
        "points": uniform((points, 3), dice.dtype(), -1, reach, (*NOT_FINITE, *FAR[:2], 0, 1)),
        "batch_index": dice.chance() and integers((points,), "int32", _BATCHES, (-1, LIMIT)),
        "mask": mask(dice, (points,)),
    }
    return arrays, {"voxel_size": dice.pick(1, 0.5, (1, 2, 0.25)), "origin": dice.pick(0, -1.0)}


def _voxelize(dice):
    rows = _rows(dice)
    (arrays, options), (cloud, grid) = _merging(dice, rows), _cloud(dice, rows, dice.pick(2, 30))
    return Draw(arrays | cloud, options | grid, constant=("points",))


def _hard_voxelize(dice):
    rows = _rows(dice)
    arrays, options = _cloud(dice, rows, dice.pick(2, 30))
    arrays["features"] = normal((rows, dice.size(9)), dice.dtype(), defined=(*NOT_FINITE, 0))
    options |= {
        "spatial_shape": dice.pick(dice.sides(3, 100), (2**20,) * 3),
        "max_voxels": dice.size(200),
        "max_points": dice.size(9),
        "batch_size": dice.between(1, 3),
    }
    return Draw(arrays, options, constant=("points",))


def _devoxelize(dice):
    arrays, shape = _tensor(dice, _rows(dice), _channels(dice), dice.dtype(), True)
    cloud, options = _cloud(dice, _rows(dice), sorted(shape)[1])
    options |= {
        "shape": shape,
        "method": dice.pick("linear", "nearest"),
        "normalize": dice.chance(),
    }
    return Draw(arrays | cloud, options, _on_tensor("devoxelize"))


OPS = {
    "sparse_tensor": _merge,
    "voxelize": _voxelize,
    "hard_voxelize": _hard_voxelize,
    "devoxelize": _devoxelize,
    "sparse_kernel_map": _kernel_map,
    "sparse_conv3d": functools.partial(_convolution, "sparse_conv3d"),
    "sparse_conv3d_transpose": functools.partial(_convolution, "sparse_conv3d_transpose"),
    "sparse_conv3d_wide": _wide_convolution,
    "sparse_pool3d": _pool,
    "sparse_global_pool": _global_pool,
    "sparse_batch_norm": _batch_norm,
    "sparse_conv3d_norm": _frozen_unit,
    "sparse_prune": _prune,
    "sparse_add": _add,
    "sparse_to_dense": _to_dense,
    "sparse_from_dense": _from_dense,
}
