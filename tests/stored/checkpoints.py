"""An Orbax checkpoint of every layer in both frameworks, with an input and its result."""

import functools
import math
import shutil
import tempfile
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
from flax import nnx

import jaxops
from tests.helpers import assert_close, build_layer
from tests.sparse.cases import normal, random_sites, tensor

FILE = "checkpoint.zip"


def _image():
    return (normal(1, 5, 6, 2),)


def _cloud():
    return (tensor(random_sites(30, (4, 4, 4), batch=1), normal(30, 2)),)


def _queries():
    return normal(1, 3, 4), 0.5 + normal(1, 3, 1, 2) / 9, normal(1, 8, 4)


# The layer's arguments, its options, and what it is called on.
LAYERS = {
    "BilateralFilter": ((None, (1.0, 1.5), 0.7), {}, _image),
    "CondConv": ((2, 3, 3), {"num_experts": 2}, _image),
    "DeformAttention": ((None, 4, 2, (2, 1)), {}, _queries),
    "DeformConv": ((2, 3, 3), {"modulated": True}, _image),
    "DeformKernel": ((2, 3, 3), {"deform_input": True}, _image),
    "DenseCRF": ((None, 2), {"num_iterations": 2}, lambda: (*_image(), normal(1, 5, 6, 1))),
    "MinkUNet": ((2,), {"width_multiplier": 1 / 16}, _cloud),
    "SparseBatchNorm": ((2,), {}, _cloud),
    "SparseConv3d": ((2, 3, 3), {}, _cloud),
    "SparseConvTranspose3d": ((2, 3, 2), {"strides": 2, "capacity": 240}, _cloud),
    "SparseResNet21D": ((2,), {"width_multiplier": 1 / 8, "capacities": (200,) * 4}, _cloud),
}


_FIRST_VERSIONS = {"DeformAttention": 2}  # of the layers that v1 lacks


class Layer:
    """`types` are those of its state, which `run` takes."""

    def __init__(self, framework, name):
        arguments, options, make_inputs = LAYERS[name]
        build = functools.partial(build_layer, framework, name, *arguments, **options)
        self.inputs = inputs = make_inputs()
        frozen = {"use_running_average": True} if "Net" in name or "Norm" in name else {}
        shapes = {"spatial_shapes": ((2, 3), (1, 2))} if name == "DeformAttention" else {}
        frozen |= shapes
        if framework == "linen":
            self.types = jax.eval_shape(
                functools.partial(build().init, **shapes), jax.random.key(0), *inputs
            )
            self._call = lambda state, *inputs: build().apply(state, *inputs, **frozen)
        else:
            graph, self.types = nnx.split(nnx.eval_shape(build))
            self._call = lambda state, *inputs: nnx.merge(graph, state)(*inputs, **frozen)

    def trained(self):
        """A state in which every number matters. It has few distinct ones, so it packs well."""
        rng = np.random.default_rng(0)

        def drawn(path, leaf):
            name = jax.tree_util.keystr(path)
            steps = rng.integers(-2, 3, leaf.shape) / 4
            if "'kernel'" in name:
                steps *= 2 / np.sqrt(np.prod(leaf.shape[:-1])) if "convs" in name else 1
            return np.asarray(steps + ("'var'" in name or "'scale'" in name), leaf.dtype)

        return jax.tree.map_with_path(drawn, self.types)

    def run(self, state, leaves):
        """On inputs with these leaves."""
        inputs = jax.tree.unflatten(jax.tree.structure(self.inputs), leaves)
        result = jax.jit(self._call)(state, *inputs)
        result = result[-1] if isinstance(result, list) else result
        return result.features if isinstance(result, jaxops.SparseTensor) else result


def write(folder):
    content = {}
    for key in keys():
        layer = Layer(*key.split("-"))
        state, inputs = layer.trained(), jax.tree.leaves(layer.inputs)
        content[key] = {"state": state, "inputs": inputs, "result": layer.run(state, inputs)}
    with tempfile.TemporaryDirectory() as scratch:
        ocp.PyTreeCheckpointer().save(saved := Path(scratch, "saved"), jax.device_get(content))
        (saved / "commit_success.txt").write_text("")  # it names the folder
        shutil.make_archive((folder / FILE).with_suffix(""), "zip", saved)


def keys(version=math.inf):
    names = [name for name in LAYERS if _FIRST_VERSIONS.get(name, 1) <= version]
    return [f"{framework}-{name}" for framework in ("linen", "nnx") for name in names]


def check(folder, key):
    """On the unpacked file. The layer must take the whole of its state, and give its result."""
    layer = Layer(*key.split("-"))
    checkpointer = ocp.PyTreeCheckpointer()
    stored = checkpointer.metadata(folder).item_metadata.tree[key]
    assert len(jax.tree.leaves(stored["state"])) == len(jax.tree.leaves(layer.types))
    target = {key: {**stored, "state": layer.types}}
    as_numpy = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), target)
    restore = ocp.args.PyTreeRestore(target, as_numpy, partial_restore=True)
    restored = checkpointer.restore(folder, restore)[key]
    assert jax.tree.map(np.shape, restored["state"]) == jax.tree.map(np.shape, layer.types)
    assert 0 < restored["result"].std() < np.inf
    assert_close(layer.run(restored["state"], restored["inputs"]), restored["result"], 1e-4)
