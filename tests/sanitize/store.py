"""Compiles the fuzzer's programs into files, since under a sanitizer compiling is very slow."""

import pickle
import sys
from pathlib import Path

import jax
from jax.experimental.serialize_executable import serialize

from tests import settings
from tests.fuzz import damage
from tests.fuzz.program import Program

_BATCHES, _DAMAGED = 4, 3


def store(folder, name):
    program = Program(name)
    batches = [program.arguments(program.batch(number)[0]) for number in range(_BATCHES)]
    damaged = [
        (str(call), serialize(call.compile()), operands)
        for call, operands, _ in damage.damaged_calls(program, _DAMAGED)
    ]
    content = serialize(program.compiled), batches, damaged
    (folder / name).write_bytes(pickle.dumps(content))


def main():
    settings.apply_for_fuzzing()
    # A CPU program that comes from the cache loses its machine code when it is serialized again.
    jax.config.update("jax_enable_compilation_cache", False)
    for name in sys.argv[2:]:
        store(Path(sys.argv[1]), name)


if __name__ == "__main__":
    main()
