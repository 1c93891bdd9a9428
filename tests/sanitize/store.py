"""Compiles the fuzzer's programs into files, since under a sanitizer compiling is very slow."""

import os
import pickle
import sys
from pathlib import Path

import jax
from jax.experimental.serialize_executable import serialize

from tests import settings
from tests.frame_stack import call_in_large_chunk
from tests.fuzz import damage
from tests.fuzz.program import Program

_BATCHES, _DAMAGED = 4, 3
# racecheck reports hazards inside cuBLAS's Hopper kernels, and cannot be told to pass over them.
# Below this size XLA multiplies matrices with loops of its own, except in float64.
_WITHOUT_CUBLAS = f"--xla_gpu_gemm_rewrite_size_threshold={2**30}"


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
    os.environ["XLA_FLAGS"] = f"{_WITHOUT_CUBLAS} {os.environ.get('XLA_FLAGS', '')}"
    settings.apply_for_fuzzing()
    # A CPU program that comes from the cache loses its machine code when it is serialized again.
    jax.config.update("jax_enable_compilation_cache", False)
    for name in sys.argv[2:]:
        store(Path(sys.argv[1]), name)


if __name__ == "__main__":
    call_in_large_chunk(main)
