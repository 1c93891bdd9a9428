"""A file with an exported program of every op, its arguments and its results."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from tests.cases import BATCH, CASES, with_gradients
from tests.deform.attention.cases import attention
from tests.deform.cases import on_path
from tests.filtering import cases as filtering_cases
from tests.helpers import TOLERANCE, Case, assert_close
from tests.sampling.cases import cropping, tangent
from tests.sparse.cases import normal

FILE = "exports.npz"
_TWO_BOXES = {"boxes1": normal(3, 4), "boxes2": normal(3, 4, seed=1)}
_PLAIN = [
    *(Case(f"box_{measure}", _TWO_BOXES) for measure in ("iou", "giou", "diou", "ciou")),
    Case("affine_grid", {"theta": normal(2, 2, 3)}, {"size": (2, 3)}),
    Case("count_invalid_labels", {"labels": np.arange(6)}, {"num_classes": 4}),
    Case("min_reprojection", {"errors": normal(2, 5), "identity_errors": normal(1, 5)}),
    Case(
        "moving_object_mask",
        {"labels": np.eye(3, dtype=int)[None], "warped_labels": np.tri(3, dtype=int)[None, None]},
        {"iou_threshold": 0.9, "moving_classes": (1,)},
    ),
    Case("pose_matrix", {"axis_angle": normal(2, 3), "translation": normal(2, 3, seed=1)}),
    Case("scale_gradient", {"x": normal(3)}, {"scale": 0.5}),
    Case("take_neighbors", {"x": normal(4, 2), "indices": np.int32([[2, -1]])}),
    Case("take_rows", {"x": normal(4, 2), "index": np.int32([2, -1])}),
]


def _sorted_rows(arrays):
    """Large enough for its rows to be scheduled."""
    x = jaxops.sparse_from_dense(arrays["dense"], capacity=2**14)
    return jaxops.sparse_conv3d(x, arrays["kernel"], precision="default").features[:8]


def _records(arrays):
    """Our pytrees, whose names and static fields are stored too."""
    x, _ = jaxops.voxelize(arrays["points"], arrays["points"], voxel_size=0.5)
    up = jaxops.sparse_kernel_map(x, kernel_size=2, strides=2, transpose=True, capacity=40)
    level = jaxops.sparse_kernel_map(x, kernel_size=3)
    # Each back end has its own order of a map's rows.
    up, level = (
        dataclasses.replace(kmap, _orders=jax.tree.map(jnp.sort, kmap._orders))
        for kmap in (up, level)
    )
    kept = jaxops.polygon_nms(
        arrays["points"][None, :, :2], np.ones(1), iou_threshold=0.5, max_output_size=2
    )
    match = jaxops.linear_sum_assignment(arrays["points"])
    return x, up, level, kept, match, jaxops.CRFParams(compatibility=arrays["points"][:3])


def _point_records(arrays):
    points, grid = arrays["points"], {"voxel_size": 1, "origin": -2, "spatial_shape": 4}
    return (
        jaxops.knn(points, points, k=2),
        jaxops.ball_query(points, points, radius=1, k=2, keep="nearest", exclude_self=True),
        jaxops.hard_voxelize(points, points, max_voxels=4, max_points=2, **grid),
        # So many points are sampled through a tree.
        jaxops.farthest_point_sample(jnp.tile(points, (999, 1)), start=1, num_samples=6),
    )


def _on_lattice(lattice):
    return jaxops.permutohedral_filter(normal(1, 5, 2), lattice)


def _short_of_memory(case):
    def function(arrays):
        with filtering_cases.short_of_memory():
            return case.function()(arrays)

    return function


def programs():
    """By name: the function, its arrays, and the dtype whose tolerance it has."""
    for name, case in CASES.items():
        arrays = {key: a if key in case.shared else a[:2] for key, a in case.arrays.items()}
        yield name, with_gradients(case.function()), arrays, "float32"
    for case in _PLAIN:
        yield case.op, with_gradients(case.function()), case.arrays, "float32"
    # These set operands and attributes that the small calls above leave out.
    masked = CASES["photometric_loss"].replace(mask=normal(BATCH, 4, 5) > -1)
    contended = CASES["grid_sample"].replace(x=normal(1, 5, 2, 1), grid=np.zeros((1, 9000, 2), "f"))
    for name, case in (("masked_loss", masked), ("resum", contended)):
        yield name, with_gradients(case.function()), case.arrays, "float32"
    many = attention(1, 2049, 1, 1, ((2, 2),), (2,))
    yield "attention_resum", with_gradients(many.function()), many.arrays, "float32"
    many = cropping(1, 30, 1, ((4, 6), (2, 3)), output_size=1, sampling_ratio=12)
    yield "roi_resum", with_gradients(many.function()), many.arrays, "float32"
    moving = CASES["grid_sample"].arrays | {"velocity": CASES["grid_sample"].arrays["grid"]}
    yield "tangent", with_gradients(lambda arrays: tangent(jaxops, **arrays)), moving, "float32"
    large = filtering_cases.filtering((1, 9, 7), 2), filtering_cases.crf((1, 4, 5, 2))
    for case in large:
        yield f"large_{case.op}", with_gradients(_short_of_memory(case)), case.arrays, "float32"
    # Tensor cores round to TF32, which is as precise as float16.
    for name, shape in (("tensor_cores", (1, 4, 5, 8)), ("tensor_cores_3d", (1, 2, 3, 2, 8))):
        dense = on_path("conv_dense", shape=shape, window=(3,) * (len(shape) - 2))
        dense.options["precision"] = "default"
        yield name, with_gradients(dense.function()), dense.arrays, "float16"
    arrays = {"dense": normal(1, 2, 2, 2, 64), "kernel": normal(2, 1, 1, 64, 128)}
    yield "sorted_rows", _sorted_rows, arrays, "float16"
    lattice = jax.jit(jaxops.permutohedral_lattice)(normal(1, 5, 3))
    yield "lattice_record", _on_lattice, lattice, "float32"
    yield "records", _records, {"points": normal(5, 3)}, "float32"
    yield "point_records", _point_records, {"points": normal(5, 3)}, "float32"


def write(folder):
    content = {}
    export = functools.partial(
        jax.export.export, platforms=("cpu", "cuda"), disabled_checks=jaxops.EXPORT_CHECKS
    )
    for name, function, arrays, dtype in programs():
        arrays = jax.device_put(arrays)
        content[f"{name}/program"] = np.uint8(export(jax.jit(function))(arrays).serialize())
        content[f"{name}/tolerance"] = TOLERANCE[dtype]
        for kind, tree in (("in", arrays), ("out", jax.jit(function)(arrays))):
            content |= {f"{name}/{kind}/{i}": a for i, a in enumerate(jax.tree.leaves(tree))}
    np.savez_compressed(folder / FILE, **content)


def names(file):
    with np.load(file) as content:
        return [key.removesuffix("/program") for key in content if key.endswith("/program")]


def load(file, name):
    with np.load(file) as content:
        return jax.export.deserialize(bytearray(content[f"{name}/program"]))


def check(file, name):
    program = load(file, name)
    with np.load(file) as content:
        given = [content[f"{name}/in/{i}"] for i in range(len(program.in_avals))]
        expected = [content[f"{name}/out/{i}"] for i in range(len(program.out_avals))]
        tolerance = content[f"{name}/tolerance"]
    arguments, _ = jax.tree.unflatten(program.in_tree, given)
    assert_close(jax.tree.leaves(program.call(*arguments)), expected, tolerance)
