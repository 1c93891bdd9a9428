"""Meshes of four devices, and cases placed on them."""

import jax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P


def make_mesh(axis_type, shape=(4,), names=("data",)):
    devices = jax.devices() if jax.device_count() >= 4 else jax.devices("cpu")
    return jax.make_mesh(shape, names, (axis_type,) * len(shape), devices=devices[:4])


def batch_specs(case, *mapped):
    return {name: P(*mapped) if name in case.shared else P(*mapped, "data") for name in case.arrays}


def place(arrays, mesh, specs):
    return {name: jax.device_put(a, NamedSharding(mesh, specs[name])) for name, a in arrays.items()}
