"""The golden vectors, recorded in float64 from PyTorch and from SGDepth."""

import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from examples.joint_depth import losses
from tests.helpers import assert_close, vjp

NAMES = [
    *(f"ce{i}" for i in range(5)),
    *(
        f"gs{axes}d_{mode}_{padding}_{aligned}"
        for axes, modes in ((2, ("bilinear", "nearest", "bicubic")), (3, ("bilinear", "nearest")))
        for mode in modes
        for padding in ("zeros", "border", "reflection")
        for aligned in (0, 1)
    ),
    *("gs_extra0", "gs_extra1", "warp0", "warp1", "warp2", "warp3", "photo0", "photo1", "photo2"),
    *("smooth0", "smooth1", "minrep", "mask", "pose0", "pose1", "depth_loss"),
]
# The original adds 1e-7 to these ops' divisors.
FLOAT64_TOLERANCE = {
    "warp_by_depth": 1e-5,
    "pose_matrix": 1e-5,
    "moving_object_mask": 1e-5,
    "depth_loss": 1e-4,
}


@pytest.fixture(scope="module")
def vectors(shared):
    return np.load(shared / "vectors" / "depth.npz")


def depth_loss(
    module,
    target,
    sources,
    intrinsics,
    axis_angle,
    translation,
    labels,
    source_labels,
    iou_threshold,
    **maps,
):
    poses = [jaxops.pose_matrix(axis_angle[s], translation[s], invert=s == 0) for s in range(2)]
    # The original divides by z + 1e-7, which is this shift of the camera. Without it the gradient
    # of the rotation is off by 1.9e-4.
    shift = 1e-7 * jnp.linalg.inv(intrinsics)[..., 2]
    poses = [pose.at[:, :3, 3].add(shift) for pose in poses]
    views = [
        losses.View(source, pose, intrinsics) for source, pose in zip(sources, poses, strict=True)
    ]
    keep, _ = losses.static_pixels(
        maps["disp0"], intrinsics, views, labels, source_labels, iou_threshold, range(11, 20)
    )
    return losses.depth_loss(
        [maps[f"disp{k}"] for k in range(4)], target, intrinsics, views, keep, module, masked=False
    )


def test_every_vector_is_used(vectors):
    assert sorted(json.loads(str(vectors["index"]))) == sorted(NAMES)


@pytest.mark.parametrize(
    ("module", "dtype"),
    [(jaxops, "float32"), (jaxops, "float64"), (jaxops.reference, "float64")],
    ids=["float32", "float64", "reference"],
)
@pytest.mark.parametrize("name", NAMES)
def test_vector(vectors, name, module, dtype):
    entry = json.loads(str(vectors["index"]))[name]
    stored = {key.split("/")[1]: vectors[key] for key in vectors if key.startswith(f"{name}/")}
    arrays = {
        a: stored[a].astype(dtype) if stored[a].dtype.kind == "f" else stored[a]
        for a in entry["args"]
    }
    if entry["op"] == "depth_loss":
        op = functools.partial(depth_loss, module)
    else:
        op = getattr(module, entry["op"], getattr(jaxops, entry["op"]))

    def both(arrays):
        y, pull_back, flags = vjp(lambda arrays: op(**arrays, **entry["options"]), arrays)
        gradients = pull_back(stored["cotangent"].astype(dtype))[0] if entry["grads"] else {}
        return [y, *flags], {argument: gradients[argument] for argument in entry["grads"]}

    with jax.enable_x64(dtype == "float64"):
        results, gradients = jax.jit(both)(arrays)
    exact = FLOAT64_TOLERANCE.get(entry["op"], 1e-10)
    for got, key in zip(results, ("out", "out2"), strict=False):
        tolerance = 0 if got.dtype.kind != "f" else 2e-4 if dtype == "float32" else exact
        assert_close(got, stored[key], tolerance)
    expected = {argument: stored[f"grad_{argument}"] for argument in gradients}
    assert_close(gradients, expected, 1e-3 if dtype == "float32" else exact)
