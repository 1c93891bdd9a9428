"""Random calls of the lattice ops. Their sigmas are not round, so that grids make no near ties."""

import dataclasses
from unittest import mock

import jax
import numpy as np

import jaxops
from jaxops._src.filtering.permutohedral import memory
from tests.helpers import Case

PARAMS = jaxops.CRFParams._fields


@dataclasses.dataclass
class CrfCase(Case):
    """With the fields of `CRFParams` among the arrays."""

    shared: tuple = PARAMS

    def function(self, module=jaxops):
        op = super().function(module)

        def call(arrays):
            params = jaxops.CRFParams(**{k: v for k, v in arrays.items() if k in PARAMS})
            return op({k: v for k, v in arrays.items() if k not in PARAMS} | {"params": params})

        return call


class BuiltCase(Case):
    """A filter on a lattice that was built in a `jit` of its own."""

    def function(self, module=jaxops):
        def call(arrays):
            lattice = jax.jit(module.permutohedral_lattice)(arrays["features"], arrays.get("mask"))
            return module.permutohedral_filter(arrays["values"], lattice, **self.options)

        return call


def filtering(shape, dims, seed=0, spread=2.0, kind=Case, **options):
    rng = np.random.default_rng(seed)
    arrays = {
        "values": rng.standard_normal(shape, np.float32),
        "features": spread * rng.random((*shape[:-1], dims), np.float32),
    }
    return kind("permutohedral_filter", arrays, options)


def crf(shape, colours=1, seed=0, **options):
    rng, classes = np.random.default_rng(seed), shape[-1]
    arrays = {
        "logits": rng.standard_normal(shape, np.float32),
        "image": rng.random((*shape[:-1], colours), np.float32),
        "bilateral_weight": 1 + rng.random(classes, np.float32),
        "gaussian_weight": np.float32(0.7),
        "bilateral_spatial_sigma": 2 + rng.random(len(shape) - 2, np.float32),
        "bilateral_color_sigma": np.float32(0.437),
        "gaussian_spatial_sigma": np.float32(1.371),
        "compatibility": np.eye(classes, dtype=np.float32)
        + 0.2 * rng.standard_normal((classes, classes), np.float32),
    }
    return CrfCase("dense_crf", arrays, {"num_iterations": 2, **options})


def bilateral(shape, colours=None, seed=0, **options):
    rng = np.random.default_rng(seed)
    arrays = {
        "x": rng.random(shape, np.float32),
        "spatial_sigma": 1 + rng.random(len(shape) - 2, np.float32),
        "color_sigma": 0.4 + rng.random(shape[-1] if colours is None else colours, np.float32),
    }
    if colours is not None:
        arrays["guide"] = rng.random((*shape[:-1], colours), np.float32)
    options = options if "method" in options else {"kernel_size": 3, **options}
    return Case("bilateral_filter", arrays, options, ("spatial_sigma", "color_sigma"))


def scan(sides, classes=2):
    """The arguments of a CRF on a volume of noise."""
    logits, image = (jax.random.uniform(jax.random.key(c), (1, *sides, c)) for c in (classes, 1))
    return logits, image, jaxops.CRFParams(3.0, 1.0, 5.0, 0.5, 5.0)


def short_of_memory(large_bytes=1):
    """A context in which tables of over so many bytes count as large."""
    return mock.patch.object(memory, "LARGE_BYTES", large_bytes)


def only(case, *names):
    return dataclasses.replace(case, arrays={name: case.arrays[name] for name in names})


def calls(batch):
    """One call of each op, by name."""
    scene = crf((batch, 6, 2), num_iterations=1)
    return {
        "permutohedral_filter": filtering((batch, 4, 3, 2), 2),
        "permutohedral_lattice": filtering(
            (batch, 6, 1), 1, kind=BuiltCase, normalization="symmetric"
        ),
        "dense_crf": only(scene, "logits", "image", "bilateral_spatial_sigma"),
        "dense_crf_binary": only(crf((batch, 4, 3, 2)), "logits", "image", "compatibility"),
        "dense_crf_multiclass": only(crf((batch, 4, 3, 3)), "logits", "image", "compatibility"),
        "dense_crf_num_vertices": CrfCase(
            "dense_crf_num_vertices", {"image": 5 * scene.arrays["image"]}
        ),
        "bilateral_filter": bilateral((batch, 4, 5, 1), padding="REFLECT"),
    }
