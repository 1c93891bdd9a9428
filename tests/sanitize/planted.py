"""Runs the probes' faulty kernel with one planted fault, between other work of a program."""

import sys

import jax
import numpy as np

import jaxops  # noqa: F401 (it registers the target)
from tests import settings
from tests.helpers import abstract

FAULTS = (
    "none",
    "past_end",
    "before_start",
    "past_scratch",
    "unwritten",
    "race",
    "cast",
    "barrier",
)


def main():
    settings.apply_for_fuzzing()
    results = [abstract(1, 64), abstract(2, 256, dtype=np.uint8)]
    attributes = {"batch_rank": 1, "operands": 1, "results": 1, "fault": FAULTS.index(sys.argv[1])}

    @jax.jit
    def program(x):
        call = jax.ffi.ffi_call("jaxops_planted_fault", results)
        return 2 * call(x + 1, **jax.tree.map(np.int64, attributes))[0]

    y = np.asarray(program(np.ones((1, 64), np.float32)))
    assert sys.argv[1] != "none" or (y == 4).all()


if __name__ == "__main__":
    main()
