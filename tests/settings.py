"""JAX's settings for the tests and the fuzzer. They must be made before a back end starts."""

import gc
import os

import jax

# Thousands of small programs are compiled, and each runs briefly.
_QUICK_TO_COMPILE = (
    "--xla_backend_optimization_level=0",
    # XLA's older CPU emitters compile in half the time. They are gone from jaxlib 0.12.
    "--xla_cpu_use_fusion_emitters=false"
    if jax.__version_info__ < (0, 11)
    else "--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters",
    "--xla_cpu_parallel_codegen_split_count=1",
    "--xla_gpu_autotune_level=0",
    "--xla_gpu_enable_triton_gemm=false",
)


def apply():
    # Several processes share one GPU.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    # After each product OpenBLAS's threads spin for a while, on the cores of the other workers.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # The flags are part of a program's key in the cache, so a child process must not repeat them.
    given = os.environ.get("XLA_FLAGS", "").split()
    os.environ["XLA_FLAGS"] = " ".join([*(f for f in _QUICK_TO_COMPILE if f not in given), *given])
    # Tracing makes millions of short-lived objects, and each full collection walks JAX's caches.
    gc.set_threshold(50_000, 20, 50)
    jax.config.update("jax_include_full_tracebacks_in_locations", False)
    jax.config.update("jax_default_matmul_precision", "highest")
    # Users may set these, and code that passes under them passes without them.
    jax.config.update("jax_numpy_rank_promotion", "raise")
    jax.config.update("jax_numpy_dtype_promotion", "strict")


def apply_for_fuzzing():
    # A CUDA graph would replay a call without its handler, and so without the probes.
    os.environ["XLA_FLAGS"] = f"--xla_gpu_enable_command_buffer= {os.environ.get('XLA_FLAGS', '')}"
    apply()
    jax.config.update("jax_enable_x64", True)
