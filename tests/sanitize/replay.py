"""Runs the programs that store.py left in a folder. It prints each name first.

Any further arguments name targets whose damaged calls are left out.
"""

import pickle
import sys
from pathlib import Path

import jax
from jax.experimental.serialize_executable import deserialize_and_load

from tests import settings
from tests.fuzz import covering, damage, probes


def replay(file, spared):
    serialized, batches, damaged = pickle.loads(file.read_bytes())
    print(file.name, flush=True)
    program = deserialize_and_load(*serialized)
    for batch in batches:
        jax.block_until_ready(program(batch))
    with probes.shifted():
        damage.is_refused(program, batches[0])
    for call, serialized, operands in damaged:
        if any(target in call for target in spared):
            continue
        print(f"{file.name}: {call}", flush=True)
        damage.is_refused(deserialize_and_load(*serialized), *operands)


def main():
    settings.apply_for_fuzzing()
    assert probes.are_built(), "this build has no probes"
    files = sorted(Path(sys.argv[1]).iterdir())
    for file in files:
        replay(file, spared=sys.argv[2:])
    kernels = probes.kernels()
    if {file.name for file in files} >= set(covering.read()) and (
        missed := covering.missed(kernels)
    ):
        sys.exit(missed)
    print(f"{len(files)} programs", *[f"and {sum(kernels.values())} kernels"] * bool(kernels))


if __name__ == "__main__":
    main()
