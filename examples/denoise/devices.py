"""Spreads the batch over the devices of one process, or of several."""

import argparse
from collections.abc import Callable

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from examples.command_line import positive_int


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("several processes, each with the same images").add_argument
    add("--distributed", action="store_true", help="take the next three from Slurm or Open MPI")
    add("--coordinator", metavar="HOST:PORT", help="a free port of process 0")
    add("--processes", type=positive_int, help="how many there are")
    add("--process-id", type=int, help="from 0")


def connect(parser: argparse.ArgumentParser, options: argparse.Namespace) -> None:
    """Joins the other processes, if there are any. It must come before any other use of JAX."""
    given = options.coordinator, options.processes, options.process_id
    if None not in given:
        if not 0 <= options.process_id < options.processes:
            parser.error(f"--process-id must be from 0 to {options.processes - 1}")
        jax.distributed.initialize(*given, cluster_detection_method="deactivate")
    elif options.distributed:
        try:
            jax.distributed.initialize(*given)
        except ValueError as error:
            parser.error(f"--distributed found no cluster: {error}")
    elif given != (None,) * 3:
        parser.error("--coordinator, --processes and --process-id go together")


def mesh_for(batch: int) -> Mesh:
    """Over as many devices as can share the batch evenly."""
    count = max(n for n in range(1, jax.device_count() + 1) if batch % n == 0)
    return Mesh(jax.devices()[:count], ("data",), (AxisType.Auto,))


def replicated(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec())


def sharded_batch(
    mesh: Mesh, shape: tuple[int, ...], example: Callable[[int], np.ndarray]
) -> jax.Array:
    """Each process makes only the examples of its own devices."""

    def shard(index: tuple[slice, ...] | None) -> np.ndarray:
        numbers = range(shape[0])[index[0] if index else slice(None)]
        return np.stack([example(number) for number in numbers])

    return jax.make_array_from_callback(shape, NamedSharding(mesh, PartitionSpec("data")), shard)
