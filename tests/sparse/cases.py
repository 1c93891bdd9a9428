"""Random sparse tensors, and calls of the sparse ops on them."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from tests.helpers import Case

WEIGHTS = ("kernel", "bias", "scale")


def tensor(coords, features=None, capacity=None, fill=0, **grid):
    """A tensor of these rows as they are, with `fill` in the features of its padding."""
    coords = np.asarray(coords, np.int32).reshape(-1, 4)
    features = np.ones((len(coords), 1), np.float32) if features is None else features
    padding = ((0, (len(coords) if capacity is None else capacity) - len(coords)), (0, 0))
    return jaxops.SparseTensor(
        jnp.pad(features, padding, constant_values=fill),
        jnp.asarray(np.pad(coords, padding, constant_values=-1)),
        jnp.int32(len(coords)),
        jnp.bool_(False),
        **grid,
    )


def random_sites(count, shape, batch=2, seed=0):
    """Distinct and ascending."""
    cells = np.random.default_rng(seed).choice(batch * np.prod(shape), count, replace=False)
    return np.stack(np.unravel_index(np.sort(cells), (batch, *shape)), 1).astype(np.int32)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def live(x):
    """The live coords, as a list."""
    return np.asarray(x.coords)[: int(x.count)].tolist()


def pairs(kmap):
    return int((np.asarray(kmap.neighbors) >= 0).sum())


def assert_canonical(x):
    rows = live(x)
    assert rows == sorted(map(list, set(map(tuple, rows))))
    assert (np.asarray(x.coords)[len(rows) :] == -1).all()
    assert not np.asarray(x.features, np.float64)[len(rows) :].any()


@dataclasses.dataclass
class SparseCase(Case):
    """`body(module, arrays, **options)` is the call."""

    shared: tuple = WEIGHTS
    body: Callable = None

    def function(self, module=jaxops):
        return lambda arrays: self.body(module, arrays, **self.options)


def on_tensor(op, sites, channels, /, shape=None, stride=1, spare=3, arrays=None, **options):
    """A call on one tensor, whose padding holds NaN. `arrays` has the op's other arrays."""

    def body(module, arrays, **options):
        others = {name: array for name, array in arrays.items() if name != "features"}
        x = tensor(sites, None, len(sites) + spare, spatial_shape=shape, stride=stride)
        return getattr(module, op)(x.replace(features=arrays["features"]), **others, **options)

    features = np.pad(normal(len(sites), channels), ((0, spare), (0, 0)), constant_values=np.nan)
    return SparseCase(op, {"features": features, **(arrays or {})}, options, body=body)


def convolution(sites, size, ins, outs, /, op="sparse_conv3d", **options):
    size = (size,) * 3 if isinstance(size, int) else size
    width = ins // options.get("feature_group_count", 1)
    kernel = normal(*size, width, outs) / np.float32(np.sqrt(max(width, 1)))
    return on_tensor(op, sites, ins, arrays={"kernel": kernel, "bias": normal(outs)}, **options)


def calls(batch):
    """One call of each op, by name, on a stack of tensors."""
    rows, shape = 10, (3, 4, 3)
    rng = np.random.default_rng(0)
    coords = np.stack([random_sites(rows, shape, seed=seed) for seed in range(batch)])
    features = normal(batch, rows, 2)
    cloud = {"points": 3 * rng.random((batch, rows, 3), np.float32)}
    kernel = {"kernel": normal(2, 1, 3, 2, 3)}

    def stacked(op, body, arrays):
        def over_items(module, arrays):
            axes = {name: None if name in WEIGHTS else 0 for name in arrays}
            return jax.vmap(lambda arrays: body(module, arrays), (axes,))(arrays)

        return SparseCase(op, arrays, body=over_items)

    def on_stack(op, call, **more):
        def body(module, arrays):
            count = (arrays["coords"][:, 1] >= 0).sum(dtype=np.int32) - 2
            x = jaxops.SparseTensor(
                arrays["features"], arrays["coords"], count, count < 0, 1, shape
            )
            return call(module, x, **{name: arrays[name] for name in more})

        return stacked(op, body, {"features": features, "coords": coords, **more})

    def mapped_pool(module, x):
        kmap = module.sparse_kernel_map(x, kernel_size=2, sites="window", capacity=50)
        return module.sparse_pool3d(x, kmap, reduce="mean")

    def batch_norm(module, x, scale):
        return module.sparse_batch_norm(x, scale, epsilon=1, residual=x.features**2, relu=True)

    def frozen_unit(module, x, kernel, scale):
        kmap = module.sparse_kernel_map(x, kernel_size=kernel.shape[:3])
        norm = scale, None, scale / 2, 1 + scale**2
        residual = x.features.sum(1, keepdims=True) * scale[None]
        return module.sparse_conv3d_norm(x, kernel, kmap, *norm, residual=residual, relu=True)

    on_stacks = {
        "sparse_conv3d_norm": (frozen_unit, kernel | {"scale": normal(3)}),
        "devoxelize": (lambda m, x, points: m.devoxelize(x, points, voxel_size=1), cloud),
        "sparse_conv3d": (lambda m, x, kernel: m.sparse_conv3d(x, kernel, strides=2), kernel),
        "sparse_conv3d_transpose": (
            lambda m, x, kernel: m.sparse_conv3d_transpose(x, kernel, strides=2, capacity=48),
            kernel,
        ),
        "sparse_pool3d": (lambda m, x: m.sparse_pool3d(x, window_shape=3), {}),
        "sparse_global_pool": (lambda m, x: m.sparse_global_pool(x, batch_size=2), {}),
        "sparse_prune": (lambda m, x: m.sparse_prune(x, x.coords[:, 2] > 0, capacity=8), {}),
        "sparse_add": (lambda m, x: m.sparse_add(x, x.replace(coords=x.coords // 2)), {}),
        "sparse_to_dense": (lambda m, x: m.sparse_to_dense(x, batch_size=2), {}),
    }
    return {op: on_stack(op, call, **more) for op, (call, more) in on_stacks.items()} | {
        "sparse_kernel_map": on_stack("sparse_pool3d", mapped_pool),
        "sparse_batch_norm": on_stack("sparse_batch_norm", batch_norm, scale=normal(2)),
        "sparse_tensor": stacked(
            "sparse_tensor",
            lambda m, a: m.sparse_tensor(**a, reduce="max"),
            {"features": features, "coords": coords[:, ::-1] // 2},
        ),
        "voxelize": stacked(
            "voxelize", lambda m, a: m.voxelize(**a, voxel_size=2), {"features": features} | cloud
        ),
        "hard_voxelize": stacked(
            "hard_voxelize",
            lambda m, a: m.hard_voxelize(
                **a, voxel_size=2, spatial_shape=(2, 1, 2), max_voxels=3, max_points=2
            ),
            {"features": features} | cloud,
        ),
        "sparse_from_dense": stacked(
            "sparse_from_dense",
            lambda m, a: m.sparse_from_dense(**a, capacity=9),
            {"dense": np.maximum(normal(batch, 2, 2, 3, 1, 2), 0)},
        ),
    }
