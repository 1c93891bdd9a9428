"""Wrong calls fail while tracing, and say why."""

import jax
import numpy as np
import pytest

import jaxops
from tests.helpers import abstract
from tests.sparse.cases import tensor

SITES = [[0, 0, 0, 0], [0, 1, 1, 1]]
X, BOUNDED = tensor(SITES), tensor(SITES, spatial_shape=2)
KERNEL, POINTS = np.ones((3, 3, 3, 1, 2), np.float32), np.ones((2, 3), np.float32)
CONV = {"x": X, "kernel": KERNEL}
GOOD = {
    "sparse_tensor": {"features": POINTS, "coords": np.int32(SITES)},
    "voxelize": {"points": POINTS, "features": POINTS, "voxel_size": 1},
    "devoxelize": {"x": X, "points": POINTS, "voxel_size": 1},
    "sparse_kernel_map": {"x": X, "kernel_size": 3},
    "sparse_conv3d": CONV,
    "sparse_conv3d_transpose": CONV | {"capacity": 9},
    "sparse_conv3d_norm": CONV | dict.fromkeys(("scale", "bias", "mean", "var"), POINTS[:, 0]),
    "sparse_pool3d": {"x": X, "window_shape": 2},
    "sparse_global_pool": {"x": X, "batch_size": 1},
    "sparse_batch_norm": {"x": X},
    "sparse_prune": {"x": X, "keep": np.ones(2, bool)},
    "sparse_add": {"a": X, "b": X},
    "sparse_to_dense": {"x": BOUNDED, "batch_size": 1},
    "sparse_from_dense": {"dense": np.ones((1, 2, 3, 4, 5), np.float32), "capacity": 2},
}


def kmap(x=X, **options):
    """Built only when the test runs."""
    return lambda: jaxops.sparse_kernel_map(x, **{"kernel_size": 3} | options)


def with_short(leaf):
    """A map in which the leaf with this number has lost a row."""

    def build():
        leaves, structure = jax.tree.flatten(kmap()())
        leaves[leaf] = leaves[leaf][1:]
        return jax.tree.unflatten(structure, leaves)

    return build


WRONG = [
    ("sparse_tensor", {"coords": np.float32(SITES)}, TypeError, "signed integers.*use voxelize"),
    ("sparse_tensor", {"coords": np.uint8(SITES)}, TypeError, "signed integers"),
    ("sparse_tensor", {"coords": np.int32(POINTS)}, ValueError, "batch index in a first column"),
    ("sparse_tensor", {"coords": np.int64(SITES) << 40}, ValueError, "would wrap"),
    ("sparse_tensor", {"features": np.int32(POINTS)}, TypeError, "features must be float32"),
    ("sparse_tensor", {"features": POINTS.T}, ValueError, r"features must be \(2, C\)"),
    ("sparse_tensor", {"mask": np.ones(2)}, TypeError, "mask must be bool"),
    ("sparse_tensor", {"capacity": -1}, ValueError, "capacity must be a static int"),
    ("sparse_tensor", {"capacity": 2**31}, ValueError, "capacity must be at most"),
    ("sparse_tensor", {"spatial_shape": (1, 2)}, ValueError, "spatial_shape must be"),
    ("sparse_tensor", {"stride": 0.5}, ValueError, "int or Fraction"),
    ("sparse_tensor", {"reduce": "min"}, ValueError, "reduce must be one of"),
    *(
        ("voxelize", {"voxel_size": size}, ValueError, "finite, positive")
        for size in (0, -1, np.inf, np.nan)
    ),
    ("voxelize", {"origin": (0, 0, np.nan)}, ValueError, "origin must be a finite"),
    ("voxelize", {"points": POINTS[None]}, ValueError, "give batch_index"),
    ("voxelize", {"batch_index": np.ones(2)}, TypeError, "batch_index must be integers"),
    ("devoxelize", {"method": "cubic"}, ValueError, "method must be one of"),
    ("devoxelize", {"x": (X, None)}, TypeError, "x, index = voxelize"),
    (
        "sparse_kernel_map",
        {"kernel_size": 33},
        ValueError,
        r"kernel_size must be an int in \[1, 32\]",
    ),
    ("sparse_kernel_map", {"strides": 1025}, ValueError, "strides must be"),
    ("sparse_kernel_map", {"kernel_dilation": 0}, ValueError, "kernel_dilation must be"),
    *(
        ("sparse_kernel_map", {"padding": p}, ValueError, "padding must be")
        for p in (-1, 32769, "CIRCULAR", (1, 1))
    ),
    ("sparse_kernel_map", {"padding": "SAME", "strides": 2}, ValueError, "needs a bounded grid"),
    ("sparse_kernel_map", {"sites": "window"}, ValueError, "capacity is required"),
    ("sparse_kernel_map", {"capacity": 2}, ValueError, "capacity must keep.*submanifold"),
    ("sparse_kernel_map", {"output_shape": 2}, ValueError, "unless the convolution is transposed"),
    ("sparse_kernel_map", {"strides": 2, "capacity": 2**27}, ValueError, "capacity times the taps"),
    ("sparse_kernel_map", {"target": X, "strides": 2}, ValueError, "the output's stride"),
    (
        "sparse_kernel_map",
        {"x": BOUNDED, "sites": "window", "padding": 0},
        ValueError,
        "does not fit",
    ),
    ("sparse_kernel_map", {"x": X.replace(coords=X.coords[None])}, ValueError, "use jax.vmap"),
    ("sparse_kernel_map", {"x": X.replace(count=np.ones(1, int))}, ValueError, "x.count must be"),
    ("sparse_conv3d", {"kernel": np.float16(KERNEL)}, TypeError, "kernel must be float32, like"),
    ("sparse_conv3d", {"bias": np.ones(2, np.float16)}, TypeError, "bias must be float32, like"),
    (
        "sparse_conv3d",
        {"bias": np.ones(3, np.float32)},
        ValueError,
        r"bias must be of shape \(2,\)",
    ),
    ("sparse_conv3d", {"kernel": KERNEL.reshape(27, 1, 2)}, ValueError, "like TorchSparse's"),
    ("sparse_conv3d", {"kernel": np.moveaxis(KERNEL, 4, 0)}, ValueError, "like spconv's"),
    ("sparse_conv3d", {"feature_group_count": 2}, ValueError, "does not divide"),
    ("sparse_conv3d", {"precision": "best"}, ValueError, "precision must be"),
    ("sparse_conv3d", {"kmap": KERNEL}, TypeError, "kmap must be a KernelMap"),
    ("sparse_conv3d", {"kmap": kmap(), "strides": 2}, ValueError, "strides must keep its default"),
    ("sparse_conv3d", {"kmap": with_short(-3)}, ValueError, "kmap's row order must be"),
    ("sparse_conv3d", {"kmap": with_short(-2)}, ValueError, "kmap's list of pairs must be"),
    ("sparse_conv3d", {"kmap": with_short(-1)}, ValueError, "kmap's list of starts must be"),
    ("sparse_conv3d", {"kmap": kmap(kernel_size=2)}, ValueError, "kmap has kernel size"),
    ("sparse_conv3d", {"kmap": kmap(tensor(SITES, capacity=3))}, ValueError, "input capacity 3"),
    ("sparse_conv3d", {"kmap": kmap(X.replace(stride=2))}, ValueError, "input stride"),
    ("sparse_conv3d_transpose", {"capacity": None}, ValueError, "capacity is required"),
    ("sparse_conv3d_transpose", {"target": X}, ValueError, "capacity must keep.*with a target"),
    (
        "sparse_conv3d_transpose",
        {"target": X, "kmap": kmap(), "capacity": None},
        ValueError,
        "not both",
    ),
    (
        "sparse_conv3d_transpose",
        {"x": X.replace(spatial_shape=2**30), "strides": 2},
        ValueError,
        "output's grid",
    ),
    ("sparse_conv3d_norm", {"kmap": None}, TypeError, "kmap must be a KernelMap"),
    *(
        ("sparse_conv3d_norm", {"kmap": kmap(), **changes}, ValueError, message)
        for changes, message in (
            ({"mean": None, "var": None}, "mean and var are required"),
            ({"residual": X.features}, r"residual must be of shape \(2, 2\)"),
            ({"var": POINTS[0]}, r"var must be of shape \(2,\)"),
        )
    ),
    ("sparse_pool3d", {"window_shape": None}, ValueError, "window_shape must be"),
    ("sparse_pool3d", {"reduce": "first"}, ValueError, "reduce must be one of"),
    ("sparse_global_pool", {"batch_size": None}, ValueError, "batch_size must be"),
    ("sparse_batch_norm", {"mean": np.ones(1, np.float32)}, ValueError, "both mean and var"),
    ("sparse_batch_norm", {"residual": X.features[1:]}, ValueError, "residual must be of shape"),
    ("sparse_batch_norm", {"residual": np.float16(X.features)}, TypeError, "one dtype"),
    ("sparse_batch_norm", {"relu": 1}, ValueError, "relu must be one of"),
    ("sparse_batch_norm", {"scale": np.ones(2, np.float32)}, ValueError, "scale must be of shape"),
    ("sparse_prune", {"keep": np.ones(3, bool)}, ValueError, "keep must be of shape"),
    ("sparse_add", {"b": BOUNDED}, ValueError, "the same spatial_shape"),
    ("sparse_add", {"b": X.replace(stride=2)}, ValueError, "the same stride"),
    ("sparse_add", {"b": X.replace(features=POINTS)}, ValueError, "the same number of channels"),
    ("sparse_add", {"b": X.replace(features=np.float16(X.features))}, TypeError, "one dtype"),
    ("sparse_to_dense", {"x": X}, ValueError, "spatial_shape must be given"),
    ("sparse_to_dense", {"spatial_shape": 2000}, ValueError, "number of cells must be at most"),
    ("sparse_from_dense", {"mask": np.ones((1, 3, 4, 5), bool)}, ValueError, "channels-first"),
]


@pytest.mark.parametrize(("op", "changes", "error", "message"), WRONG)
def test_refused_while_tracing(op, changes, error, message):
    changes = {name: value() if callable(value) else value for name, value in changes.items()}
    for module in (jaxops, jaxops.reference):
        with pytest.raises(error, match=f"{op}: .*{message}"):
            jax.eval_shape(lambda module=module: getattr(module, op)(**GOOD[op] | changes))


def test_a_traced_capacity_is_refused():
    with pytest.raises(ValueError, match="capacity must be a static int"):
        jax.eval_shape(
            lambda n: jaxops.sparse_prune(X, X.mask, capacity=n), abstract(dtype=np.int32)
        )
