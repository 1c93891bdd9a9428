import functools
import gc
import os
from pathlib import Path

import hypothesis
import jax
import pytest
from jax.experimental.compilation_cache import compilation_cache

from tests import program_cache, settings
from tests.frame_stack import call_in_large_chunk

settings.apply()
PROGRAMS = program_cache.enable()
jax.config.update("jax_num_cpu_devices", 4)

hypothesis.settings.register_profile(
    "jaxops", derandomize=True, deadline=None, database=None, max_examples=25
)
hypothesis.settings.load_profile("jaxops")


def pytest_sessionfinish(session):
    gc.freeze()  # or pytest's last collections would each take seconds to walk JAX's caches
    if not hasattr(session.config, "workerinput"):  # once, and not in each of xdist's workers
        program_cache.trim(PROGRAMS)


def pytest_report_header():
    return f"jax {jax.__version__} on {jax.default_backend()}"


def pytest_collection_modifyitems(config, items):
    marks = ["gpu", "large"] if jax.default_backend() == "cpu" else []
    marks += [] if config.getoption("markexpr") == "torch" else ["torch"]
    left_out = {item for item in items if any(map(item.get_closest_marker, marks))}
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]
    for item in items:
        item.runtest = functools.partial(call_in_large_chunk, item.runtest)


@pytest.fixture(scope="session")
def shared():
    """The folder with the golden vectors and real data, which are not part of the project."""
    folder = Path(os.environ.get("JAXOPS_SHARED", Path(__file__).parents[2] / "shared"))
    if not (folder / "vectors").is_dir():
        stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        stop(f"no golden vectors in {folder}; JAXOPS_SHARED names another place")
    return folder


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


@pytest.fixture
def no_compilation_cache():
    before = jax.config.jax_enable_compilation_cache
    jax.config.update("jax_enable_compilation_cache", False)
    compilation_cache.reset_cache()
    yield
    jax.config.update("jax_enable_compilation_cache", before)
    compilation_cache.reset_cache()
