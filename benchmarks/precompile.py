"""Compiles our side of the cases in many processes, which exit before anything is timed."""

import contextlib
import multiprocessing
import os
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import jax
from jax.experimental.compilation_cache import compilation_cache

from benchmarks import timing
from benchmarks.case import Case, Size


class Task(NamedTuple):
    case: Case
    dtype: str
    variant: str | None


def _use_cache(folder: str) -> None:
    jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    # The peers must not inherit what XLA's autotuner chose on a busy GPU.
    jax.config.update("jax_persistent_cache_enable_xla_caches", "none")
    compilation_cache.reset_cache()


def _start_worker(folder: str) -> None:
    # A smaller share of the GPU for each would make XLA rematerialise, and so change the programs.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    _use_cache(folder)


def _compile(task: Task, scans: Path | None) -> None:
    case, dtype, variant = task
    # A step is mostly XLA's convolutions, and tuning those needs the whole GPU.
    if passes := [pass_ for pass_ in case.passes if pass_ != "step"]:
        problem = case.problem(dtype, Size.of(variant, scans))
        for pass_ in passes:
            timing.Compiled(problem.ours, pass_)


@contextlib.contextmanager
def precompiled(tasks: list[Task], scans: Path | None, jobs: int) -> Iterator[None]:
    """Inside, this process finds the tasks' programs in JAX's cache. One job does nothing.

    A task can fail for want of memory, since the workers share it. It is then compiled when it is
    timed, which also raises any real error.
    """
    if jobs == 1:
        yield
        return
    with tempfile.TemporaryDirectory(prefix="jaxops-programs-") as folder:
        spawn = multiprocessing.get_context("spawn")
        with ProcessPoolExecutor(jobs, spawn, _start_worker, (folder,)) as pool:
            futures = [pool.submit(_compile, task, scans) for task in tasks]
        for (case, dtype, variant), future in zip(tasks, futures, strict=True):
            if error := future.exception():
                name = " ".join(filter(None, (case.name, dtype, variant)))
                print(f"{name} was not compiled ahead: {error!r:.200}", file=sys.stderr)
        _use_cache(folder)
        yield
