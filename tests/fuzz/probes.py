"""Python's side of a build with probes: see xla_ffi/probes."""

import contextlib
import importlib
import os

import jax


def _module():
    return importlib.import_module(f"_jaxops_native.{jax.default_backend().replace('gpu', 'cuda')}")


def are_built():
    return hasattr(_module(), "kernels")


def targets():
    return {target for target in _module().handlers() if "planted" not in target}


def kernels():
    """By name, whether each CUDA kernel has run in this process."""
    return _module().kernels() if are_built() else {}


def unreached(kernels):
    return sorted(
        k for k, was_launched in kernels.items() if not was_launched and "Planted" not in k
    )


@contextlib.contextmanager
def shifted():
    """Handlers get buffers that are aligned to their elements, and no further."""
    before = os.environ.get("JAXOPS_PROBES", "")
    os.environ["JAXOPS_PROBES"] = f"{before} shifted"
    try:
        yield
    finally:
        os.environ["JAXOPS_PROBES"] = before
