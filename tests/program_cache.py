"""Keeps XLA's compiled programs between runs, since compiling them is most of the suite's time.

They name our FFI targets but hold none of our code, so they stay valid when a kernel changes.
"""

import os
from pathlib import Path

import jax

MAX_BYTES = 2**30


def enable():
    """In this process and those that it starts. Returns the folder."""
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = Path(os.environ.get("JAXOPS_CACHE") or user_cache / "jaxops") / "programs"
    options = {"compilation_cache_dir": str(folder), "persistent_cache_min_compile_time_secs": 0}
    for name, value in options.items():
        os.environ[f"JAX_{name.upper()}"] = str(value)
        jax.config.update(f"jax_{name}", value)
    return folder


def trim(folder, max_bytes=MAX_BYTES):
    """Deletes the least recently used. JAX's own bound would list the folder at every write."""
    files = {file: file.stat() for file in folder.glob("*-cache")}
    total = 0
    for file in sorted(files, key=lambda file: -files[file].st_atime):
        total += files[file].st_size
        if total > max_bytes:
            file.unlink(missing_ok=True)
