"""Loads the compiled modules and registers their handlers. This starts no back end."""

import importlib
import importlib.util
import re
from types import ModuleType

import jax
import jaxlib.version

_PACKAGE = "_jaxops_native"
_XLA_PLATFORMS = {"cpu": "cpu", "cuda": "CUDA"}
_STAGES = {"cpu": ("execute",), "cuda": ("initialize", "execute")}  # the first loads kernels


def _release(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in re.findall(r"\d+", version)[:3])


def check_jaxlib(built_against: str, installed: str) -> None:
    """Refuses a jaxlib older than the headers: its back ends would fail to start."""
    if _release(installed) < _release(built_against):
        raise ImportError(
            f"jaxops was built against jaxlib {built_against}, but jaxlib {installed} is "
            f"installed. Upgrade jaxlib to {built_against} or later, or rebuild jaxops."
        )


def _load() -> dict[str, ModuleType]:
    if importlib.util.find_spec(_PACKAGE) is None:
        raise ImportError(
            "jaxops' compiled modules are not installed. In a checkout, run `pip install .` first."
        )
    modules = {
        platform: importlib.import_module(f"{_PACKAGE}.{platform}")
        for platform in _XLA_PLATFORMS
        if platform == "cpu" or importlib.util.find_spec(f"{_PACKAGE}.{platform}")
    }
    for module in modules.values():
        check_jaxlib(module.jaxlib_version, jaxlib.version.__version__)
    return modules


def _register(modules: dict[str, ModuleType]) -> list[str]:
    targets = set()
    for platform, module in modules.items():
        for target, handler in module.handlers().items():
            stages = dict.fromkeys(_STAGES[platform], handler)
            jax.ffi.register_ffi_target(target, stages, platform=_XLA_PLATFORMS[platform])
            targets.add(target)
    for target in targets:
        jax.ffi.register_ffi_target_as_batch_partitionable(target)
    return sorted(targets)


MODULES = _load()

EXPORT_CHECKS = tuple(map(jax.export.DisabledSafetyCheck.custom_call, _register(MODULES)))
"""Pass this as `disabled_checks` to `jax.export.export`, to allow jaxops' custom calls."""


def backends() -> tuple[str, ...]:
    """The platforms that this build has kernels for: `("cpu",)` or `("cpu", "cuda")`."""
    return tuple(MODULES)
