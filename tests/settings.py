"""JAX's settings for the tests and the fuzzer. They must be made before a back end starts."""

import os

import jax


def apply():
    # Several processes share one GPU.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    # Thousands of small programs are compiled, and each runs briefly.
    os.environ["XLA_FLAGS"] = (
        "--xla_backend_optimization_level=0 --xla_gpu_autotune_level=0 "
        f"--xla_gpu_enable_triton_gemm=false {os.environ.get('XLA_FLAGS', '')}"
    )
    jax.config.update("jax_default_matmul_precision", "highest")
    # Users may set these, and code that passes under them passes without them.
    jax.config.update("jax_numpy_rank_promotion", "raise")
    jax.config.update("jax_numpy_dtype_promotion", "strict")


def apply_for_fuzzing():
    # A CUDA graph would replay a call without its handler, and so without the probes.
    os.environ["XLA_FLAGS"] = f"--xla_gpu_enable_command_buffer= {os.environ.get('XLA_FLAGS', '')}"
    apply()
    jax.config.update("jax_enable_x64", True)
