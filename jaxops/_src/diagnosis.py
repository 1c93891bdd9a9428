"""Describes this installation, runs one op of each family on each device, and says what to mend."""

import argparse
import os
import platform
from collections.abc import Callable
from types import ModuleType

import jax
import jaxlib.version
import numpy as np

import jaxops
from jaxops._src import machine
from jaxops._src.core import native

_FAMILIES: dict[str, Callable[[ModuleType, jax.Array], jax.Array]] = {
    "deform": lambda m, x: m.deform_aggregate2d(x, x[..., :2], x[..., :1], kernel_size=(1, 1)),
    "geometry": lambda m, x: m.convex_iou(x[..., :2], x[..., 1:]),
    "sampling": lambda m, x: m.grid_sample(x, x[..., :2]),
    "losses": lambda m, x: m.smoothness_loss(x[..., 0], x),
    "filtering": lambda m, x: m.bilateral_filter(x, 1.0, 0.5, kernel_size=3),
    "points": lambda m, x: m.knn(x[0, 0], x[0, 1], k=2).squared_distances,
    "sparse": lambda m, x: m.voxelize(x[0, 0], x[0, 1], voxel_size=0.5)[0].features,
}


def _fault(family: str, device: jax.Device) -> str | None:
    """Compares the op with `jaxops.reference`."""
    run = jax.jit(_FAMILIES[family], static_argnums=0)
    try:
        x = jax.device_put(np.random.default_rng(0).random((1, 4, 5, 3), np.float32), device)
        error = np.abs(np.subtract(run(jaxops, x), run(jaxops.reference, x))).max()
    except (RuntimeError, ValueError) as exception:
        return str(exception)
    return None if error < 1e-4 else f"the result is off by {error:.2g}"


def _describe(found: machine.Machine) -> None:
    headers = native.MODULES["cpu"].jaxlib_version
    driver = found.driver and f"runs CUDA {found.driver // 1000}.{found.driver % 1000 // 10}"
    facts = {
        "jaxops": f"{jaxops.__version__}, in {os.path.dirname(jaxops.__file__)}",
        "Python": f"{platform.python_version()}, on {platform.system()} {platform.machine()}",
        "jax": jax.__version__,
        "jaxlib": f"{jaxlib.version.__version__} (jaxops was built against {headers})",
        "CUDA plugin": ", ".join(found.plugins),
        "Back ends": ", ".join(jaxops.backends()),
        "Architectures": ", ".join(found.architectures or ()),
        "NVIDIA driver": driver,
    }
    for name, value in facts.items():
        print(f"{name:<14} {value or 'none'}")


def main() -> int:
    argparse.ArgumentParser("python -m jaxops", description=__doc__).parse_args()
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # a job may be using the GPU
    found = machine.inspect()
    _describe(found)
    devices = [*machine.devices("cpu")[:1], *machine.devices("cuda")]
    faults = 0
    for device in devices:
        print(f"\n{device} ({device.device_kind})")
        for family in _FAMILIES:
            fault = _fault(family, device)
            faults += fault is not None
            print(f"  {family:<12} {f'FAILED: {fault}' if fault else 'ok'}", flush=True)
    if not devices:
        print("\nJAX has neither a CPU nor a CUDA device. Unset JAX_PLATFORMS.")
    if fault := machine.flax_fault():
        faults += 1
        print(f"\nFlax layers FAILED. {fault}")
    for advice in machine.advice(found):
        print(f"\n{advice}")
    return int(faults > 0 or not devices)
