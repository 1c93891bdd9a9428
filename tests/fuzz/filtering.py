import dataclasses
import functools

import jax.numpy as jnp
import numpy as np

import jaxops
from jaxops._src.filtering.arguments import NORMALIZATIONS
from tests.filtering.cases import PARAMS, short_of_memory
from tests.fuzz.draw import FAR, NOT_FINITE, Array, Draw, calling, mask, normal, uniform

_FEATURES = (*NOT_FINITE, *FAR[:-1])


def _points(dice, axes):
    return (dice.count(2), *dice.sides(axes, dice.pick(20, 20, 100, 1500)))


def _dtype(dice):
    return dice.pick("float32", "float32", dice.dtype())


def _capacity(dice):
    return dice.pick(None, None, None, dice.size(500))


def _on_a_lattice(arrays, options, call=None, constant=()):
    atomic = ["y", *(f"d_{name}" for name in arrays)]
    return Draw(arrays, options, call, atomic, constant)


def _filter(dice):
    dtype, points = _dtype(dice), _points(dice, dice.between(1, 3))
    dims = dice.pick(*range(1, 8), dice.size(16))
    arrays = {
        "values": normal((*points, dice.pick(1, 1, 2, 3, 4, 7, 8, dice.size(40))), dtype),
        "features": uniform(
            (*points, dims), dice.beside(dtype), 0, dice.pick(1, 4, 300), _FEATURES
        ),
        "mask": mask(dice, points),
    }
    options = {"normalization": dice.pick(*NORMALIZATIONS), "capacity": _capacity(dice)}
    return _on_a_lattice(arrays, {**options, "return_overflow": True})


def _built(dice):
    def call(module, values, features, mask=None, *, capacity, **options):
        lattice = module.permutohedral_lattice(features, mask, capacity=capacity)
        y, overflow = module.permutohedral_filter(values, lattice, **options)
        return y, overflow, lattice.num_out_of_range, jnp.where(overflow, 0, lattice.num_vertices)

    plain = _filter(dice)
    return _on_a_lattice(plain.arrays, plain.options, call)


def _sigma(dice, dtype, count, low, high):
    return uniform(dice.pick((), (count,)), dtype, low, high)


def _scene(dice, dtype, axes, colours):
    points, own = _points(dice, axes), "float64" if dtype == "float64" else "float32"
    return {
        "image": uniform((*points, colours), dice.beside(dtype), defined=_FEATURES),
        "mask": mask(dice, points),
        "spacing": dice.chance(0.3) and uniform(dice.pick((), (points[0], axes)), own, 0.5, 2),
        "bilateral_spatial_sigma": _sigma(dice, own, axes, 1, 5),
        "bilateral_color_sigma": _sigma(dice, own, colours, 0.1, 1),
        "gaussian_spatial_sigma": _sigma(dice, own, axes, 1, 5),
    }


def _with_params(op):
    def call(module, **arguments):
        params = jaxops.CRFParams(**{k: arguments.pop(k) for k in PARAMS if k in arguments})
        return getattr(module, op)(params=params, **arguments)

    return call


def _crf(dice, *, multiclass=False):
    """With `multiclass`, it is always one for the fused op on more than two classes."""
    is_fused = multiclass or dice.chance(0.4)
    dtype = dice.pick("float32", "float32", "bfloat16") if multiclass else _dtype(dice)
    classes = (
        2
        if is_fused and not multiclass
        else dice.pick(2 + multiclass, 3, 4, 5, 9, 21, dice.size(70, 2 + multiclass))
    )
    scene = _scene(dice, dtype, dice.between(1 + is_fused, 3), dice.between(1, 4 - is_fused))
    own = scene["gaussian_spatial_sigma"].dtype

    def compatibility(rng, shape):
        return np.eye(classes) + 0.2 * rng.standard_normal(shape)

    arrays = {
        "logits": normal((*scene["image"].shape[:-1], classes), dtype),
        **scene,
        "bilateral_weight": uniform(dice.pick((), (classes,)), own),
        "gaussian_weight": uniform(dice.pick((), (classes,)), own),
        "compatibility": dice.chance() and Array((classes, classes), own, compatibility),
    }
    options = {
        "num_iterations": dice.pick(0, 1, 1, 2, 2, 3),
        "normalization": "row" if is_fused else dice.pick(*NORMALIZATIONS[:2]),
        "capacity": _capacity(dice),
        "return_logits": dice.chance(),
        "return_overflow": True,
    }
    return _on_a_lattice(arrays, options, _with_params("dense_crf"))


def _vertices(dice):
    scene = _scene(dice, _dtype(dice), dice.between(1, 3), dice.between(1, 5))
    return Draw(scene, call=_with_params("dense_crf_num_vertices"))


def _bilateral(dice):
    dtype, axes, channels = _dtype(dice), dice.between(1, 3), dice.pick(1, 1, 2, 3, 4, 6)
    points, own = _points(dice, axes), "float64" if dtype == "float64" else "float32"
    colours = dice.pick(None, None, 1, 3, 5)
    arrays = {
        "x": uniform((*points, channels), dtype, defined=() if colours else NOT_FINITE),
        "spatial_sigma": _sigma(dice, own, axes, 1, 3),
        "color_sigma": _sigma(dice, own, colours or channels, 0.2, 1),
        "guide": colours and uniform((*points, colours), dice.beside(dtype), defined=(np.nan,)),
    }
    if dice.chance(0.2):
        return _on_a_lattice(arrays, {"method": "lattice"})
    window = tuple(2 * radius + 1 for radius in dice.several(axes, 0, 6 // axes))
    return Draw(arrays, {"kernel_size": window, "padding": dice.pick("SAME", "EDGE", "REFLECT")})


def _frugal(draw, dice):
    """A draw that takes the paths of a very large item."""
    plain, limit = draw(dice), dice.pick(1, 1, dice.size(10**6))
    call = plain.call or calling("permutohedral_filter")

    def frugal_call(module, **arguments):
        with short_of_memory(limit):
            return call(module, **arguments)

    return dataclasses.replace(plain, call=frugal_call)


OPS = {
    "permutohedral_filter": _filter,
    "permutohedral_lattice": _built,
    "permutohedral_filter_frugal": functools.partial(_frugal, _filter),
    "dense_crf": _crf,
    "dense_crf_frugal": functools.partial(_frugal, _crf),
    "dense_crf_multiclass": functools.partial(_crf, multiclass=True),
    "dense_crf_num_vertices": _vertices,
    "bilateral_filter": _bilateral,
}
