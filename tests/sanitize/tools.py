"""How each sanitizer is started, and what it must say of each planted fault."""

import dataclasses
import os
import shutil
import subprocess
import sys
from collections.abc import Callable

from tests.helpers import ROOT

# It sees only half of what jaxlib does with its own mutexes, so it reports races alone.
_TSAN_OPTIONS = (
    "halt_on_error=1 report_mutex_bugs=0 detect_deadlocks=0 "
    f"suppressions='{ROOT}/tests/sanitize/thread.supp'"
)
_CLUSTERS = "farthest_point_sample_of_many:"  # the program whose blocks exchange messages
_OUR_KERNELS = "--kernel-name", "kns=jaxops", "--kernel-name", "kns=_ZN3cub"  # by mangled name


@dataclasses.dataclass
class Tool:
    build: str  # the folder, under the builds' own, with its modules
    platform: str
    catches: dict  # for each planted fault, a pattern of the report
    variables: dict
    prefix: tuple = ()
    preloads: tuple = ()
    spared: tuple = ()  # targets whose damaged calls it does not run
    takes: Callable = lambda program: True  # whether it runs the program of this name

    def run(self, builds, *arguments):
        """Runs Python under the tool, with all output in `stdout`."""
        path = [str(builds / self.build), *filter(None, [os.environ.get("PYTHONPATH")])]
        variables = {"PYTHONPATH": os.pathsep.join(path), "JAX_PLATFORMS": self.platform}
        command = [sys.executable, *map(str, arguments)]
        if self.preloads:
            command = ["env", f"LD_PRELOAD={' '.join(map(_library, self.preloads))}", *command]
        return subprocess.run(
            [*self.prefix, *command],
            cwd=ROOT,
            env=os.environ | variables | self.variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )

    def missing(self):
        return self.prefix and not shutil.which(self.prefix[0]) and self.prefix[0]


def _library(name):
    command = [os.environ.get("CXX", "g++"), f"-print-file-name={name}"]
    return subprocess.check_output(command, text=True).strip()


def _on_gpu(tool, catches, *options, spared=(), **variables):
    common = "--error-exitcode", "1", "--report-api-errors", "no", "--print-limit", "20"
    common += "--show-backtrace", "device"  # or it walks the host's stack at every launch
    prefix = "compute-sanitizer", "--tool", tool, *common, *options
    variables["XLA_PYTHON_CLIENT_ALLOCATOR"] = "cuda_async"
    return Tool("probes", "cuda,cpu", catches, variables, prefix, spared=spared)


def _synccheck(barriers, takes):
    options = "--num-cuda-barriers", str(barriers), *_OUR_KERNELS
    tool = _on_gpu("synccheck", {"barrier": "Barrier error"}, *options)
    return dataclasses.replace(tool, takes=takes)


# Exceptions only work if the C++ library is loaded with the sanitizer.
ON_THE_CPU = {
    "address": Tool(
        "address",
        "cpu",
        {
            **dict.fromkeys(("past_end", "before_start", "past_scratch"), "heap-buffer-overflow"),
            "cast": "outside the range of representable values",
        },
        {"ASAN_OPTIONS": "detect_leaks=0"},
        preloads=("libasan.so", "libstdc++.so"),
    ),
    "thread": Tool(
        "thread",
        "cpu",
        {"race": r"data race(?s:.*)planted_portable\.cc"},
        {"TSAN_OPTIONS": _TSAN_OPTIONS},
        ("setarch", "--addr-no-randomize"),  # its shadow memory needs fixed addresses
        ("libtsan.so", "libstdc++.so"),
    ),
}
ON_A_GPU = {
    "memcheck": _on_gpu(
        "memcheck",
        {
            "past_end": "Invalid __global__ write",
            "before_start": "Invalid __global__ read",
            "past_scratch": "Invalid __global__ write",
        },
        *("--padding", "256"),
        *_OUR_KERNELS,
    ),
    # Some results have unwritten ends, which the probes copy. It misses some of cuBLAS's writes,
    # so it would blame the kernels of XLA that read them.
    "initcheck": _on_gpu(
        "initcheck",
        {"unwritten": "Uninitialized __global__ memory read"},
        *("--check-api-memory-access", "no"),
        *_OUR_KERNELS,
        JAXOPS_PROBES="fresh",
    ),
    # Its usual summary of races comes out empty in a JAX process, so ask for each hazard. With
    # any filter on names, even one that matches nothing, it crashes in programs that use cuBLAS.
    "racecheck": _on_gpu(
        "racecheck",
        {"race": "hazard detected"},
        *("--racecheck-report", "hazard"),
        # A lattice of random numbers names a corner twice, so two threads write its slot. The
        # values are then unspecified, and memcheck sees to it that they stay in bounds.
        spared=("jaxops_lattice_filter_", "jaxops_lattice_crf_"),
    ),
    # synccheck's default table of mbarriers overflows in a thread-block cluster. With a table large
    # enough for that, the other programs take tens of gigabytes, and their launches go unchecked.
    "synccheck": _synccheck(64, lambda program: not program.startswith(_CLUSTERS)),
    "synccheck_clusters": _synccheck(2048, lambda program: program.startswith(_CLUSTERS)),
}
