"""What this machine and this build have, and what to do if CUDA kernels cannot run on them."""

import ctypes
import dataclasses
import importlib.metadata
import importlib.util
import os
import re

import jax

from jaxops._src.core import native

_LEAST_DRIVER = 13000  # CUDA 13.0, which came with driver 580


@dataclasses.dataclass(frozen=True)
class Machine:
    architectures: tuple[str, ...] | None  # as CMake names them; `None` in a CPU-only build
    driver: int | None  # the newest CUDA that it runs, as 1000 * major + 10 * minor
    plugins: tuple[str, ...]  # JAX's, for CUDA
    capabilities: tuple[int, ...]  # of the GPUs that JAX sees, as 10 * major + minor
    hiding: tuple[str, ...] = ()  # environment variables that may keep GPUs from JAX


def _driver() -> int | None:
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    version = ctypes.c_int()
    return None if library.cuDriverGetVersion(ctypes.byref(version)) else version.value


def devices(platform: str) -> list[jax.Device]:
    try:
        return jax.local_devices(backend=platform)
    except (RuntimeError, AssertionError):  # the second, if JAX_PLATFORMS leaves no back end
        return []


def _capabilities() -> tuple[int, ...]:
    return tuple(int(gpu.compute_capability.replace(".", "")) for gpu in devices("cuda"))


def runs_turing_kernels() -> bool:
    """Whether a GPU of this process lacks the tensor-core instructions of Ampere."""
    cuda = native.MODULES.get("cuda")
    return bool(cuda and cuda.imitates == "75") or min(_capabilities(), default=80) < 80


def flax_fault() -> str | None:
    """What to mend if Flax is installed and the layers cannot be imported with it."""
    if importlib.util.find_spec("flax") is None:
        return None
    for module in ("jaxops.linen", "jaxops.nnx"):
        try:
            importlib.import_module(module)
        except Exception as error:  # a Flax that does not suit this JAX may raise anything
            return (
                f"{module} cannot be imported with jax {jax.__version__}: {type(error).__name__}: "
                f'{error}\nRun pip install --upgrade "flax>=0.12" "jax!=0.12.2", or if that does '
                "not help, install the jax that this Flax was released with."
            )
    return None


def inspect() -> Machine:
    cuda = native.MODULES.get("cuda")
    return Machine(
        tuple(cuda.architectures.split()) if cuda else None,
        _driver(),
        tuple(
            f"{package.name} {package.version}"
            for package in importlib.metadata.distributions()
            if re.fullmatch(r"jax.cuda\d+.plugin", package.name or "")
        ),
        _capabilities(),
        tuple(name for name in ("JAX_PLATFORMS", "CUDA_VISIBLE_DEVICES") if name in os.environ),
    )


def _serves(architecture: str, capability: int) -> bool:
    parts = re.fullmatch(r"(\d+)([af]?)(-real|-virtual|)", architecture)
    if not parts:  # such as "native" or "all"
        return True
    if parts[2] == "a":
        return capability == int(parts[1])
    has_portable_ptx = parts[3] != "-real" and not parts[2]
    is_same_major = capability // 10 == int(parts[1]) // 10
    return capability >= int(parts[1]) and (has_portable_ptx or is_same_major)


def advice(machine: Machine) -> list[str]:
    """Empty if the CUDA kernels can run."""
    if machine.driver is None:
        return [
            "There is no NVIDIA driver, so ops run on the CPU. If this machine has an NVIDIA GPU, "
            "install driver 580 or later; in a container, pass the GPU in (docker run --gpus all)."
        ]
    found = []
    if machine.driver < _LEAST_DRIVER:
        found.append("The NVIDIA driver is too old for CUDA 13. Install driver 580 or later.")
    if machine.architectures is None:
        found.append(
            "This build has no CUDA kernels. Reinstall jaxops on Linux without JAXOPS_CUDA=0, and "
            "with pip's --force-reinstall --no-deps --no-cache-dir."
        )
    if not machine.plugins and not machine.capabilities:
        found.append('JAX has no CUDA plugin. Run: pip install "jax[cuda13]"')
    elif not machine.capabilities:
        variables = "".join(f"{name}, " for name in machine.hiding)
        found.append(
            f"JAX sees no GPU. Check {variables}nvidia-smi, and that the plugin's version is "
            "jaxlib's."
        )
    built = machine.architectures
    for capability in sorted(set(machine.capabilities)):
        if built and not any(_serves(architecture, capability) for architecture in built):
            remedy = f"Rebuild jaxops on this machine, or with CUDAARCHS={capability}."
            found.append(
                f"This build has no kernels for sm_{capability}. "
                + (remedy if capability >= 75 else "CUDA 13 needs sm_75: use jaxops.reference.")
            )
    return found
