"""What any release has stored still opens, and so does what this one stores."""

import re
import shutil
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

import jaxops
from tests.helpers import run_python
from tests.stored import checkpoints, exports

pytestmark = pytest.mark.jax_internals
VERSIONS = sorted(Path(__file__).parent.glob("v*"))
EXPORTS = {
    f"{version.name}-{name}": (version / exports.FILE, name)
    for version in VERSIONS
    for name in exports.names(version / exports.FILE)
}


@pytest.mark.parametrize("key", EXPORTS)
def test_a_stored_export_gives_its_results(key):
    exports.check(*EXPORTS[key])


@pytest.mark.parametrize(
    ("version", "key"),
    [(version, key) for version in VERSIONS for key in checkpoints.keys(int(version.name[1:]))],
    ids=lambda value: getattr(value, "name", value),
)
def test_a_stored_checkpoint_gives_its_result(tmp_path, version, key):
    shutil.unpack_archive(version / checkpoints.FILE, tmp_path)
    checkpoints.check(tmp_path, key)


def test_a_compact_map_is_the_pytree_that_the_first_release_stored():
    stored = exports.load(*EXPORTS["v1-records"])
    points = np.zeros(stored.in_avals[0].shape, np.float32)
    x, old_map, *_ = stored.call({"points": points})
    kmap = jaxops.sparse_kernel_map(x, kernel_size=2, strides=2, transpose=True, capacity=40)
    jax.tree.map(np.testing.assert_array_equal, kmap.compact(), old_map)
    kernel = np.ones((2, 2, 2, 3, 1), np.float32)
    old, new = (jaxops.sparse_conv3d_transpose(x, kernel, kmap=m) for m in (old_map, kmap))
    jax.tree.map(np.testing.assert_array_equal, old, new)


def test_every_target_and_layer_is_stored():
    """If not, `python -m tests.stored` adds a version."""
    text = "".join(exports.load(*stored).mlir_module() for stored in EXPORTS.values())
    registered = {check.is_custom_call() for check in jaxops.EXPORT_CHECKS}
    assert set(re.findall(r"custom_call @(jaxops_\w+)", text)) == registered
    assert list(checkpoints.LAYERS) == jaxops.linen.__all__ == jaxops.nnx.__all__


def test_every_op_exports_into_a_new_process(tmp_path):
    exports.write(tmp_path)
    names = exports.names(tmp_path / exports.FILE)
    ops = {name for name in jaxops.__all__ if name.islower() and not name.startswith("deform")}
    assert ops - set(names) == {"backends"}  # the deformable ones go by their paths' names
    script = f"""
from tests.stored import exports
for name in {names}:
    print(name, flush=True)
    exports.check({str(tmp_path / exports.FILE)!r}, name)
"""
    done = run_python("-c", script)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("key", checkpoints.keys())
def test_a_layer_round_trips_through_orbax(tmp_path, key):
    layer = checkpoints.Layer(*key.split("-"))
    state = jax.device_put(layer.trained())
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / key, state)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / key, jax.tree.map(jax.numpy.zeros_like, state))
    jax.tree.map(np.testing.assert_array_equal, restored, state)
