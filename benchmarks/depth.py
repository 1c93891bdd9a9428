"""The depth ops, on the shapes of SGDepth's training and of full Cityscapes frames."""

import dataclasses
import functools
import math
from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from benchmarks import depth_torch
from benchmarks.case import Arrays, Case, JaxContender, Problem, Size, TorchContender
from examples.joint_depth import losses

Shape = tuple[int, ...]

# Or XLA spends minutes trying its own kernels on the matrix products of `jax.image.resize`.
_OPTIONS = {"xla_gpu_enable_triton_gemm": False}


def _sized(usual: Shape, small: Shape, size: Size) -> Shape:
    """RGB images keep their channels."""
    batch, *sides, channels = small if size.small else usual
    sides[0] *= size.growth
    if not size.unaligned:
        return batch, *sides, channels
    return (
        min(batch * 3 // 4 | 1, 3) if batch < 12 else 9,
        *(side - 3 | 1 for side in sides),
        max(channels * 3 // 4, 3),
    )


def _uniform(seed: int, shape: Shape) -> jax.Array:
    return jax.random.uniform(jax.random.key(seed), shape)


def _problem(
    function: Callable[[Any, Arrays], Any],
    arrays: Arrays,
    constants: tuple[str, ...],
    elements: int,
    peer: TorchContender,
    *,
    has_kinks: bool = True,
) -> Problem:
    ours, reference = (
        JaxContender(
            functools.partial(function, module), arrays, constants, compiler_options=_OPTIONS
        )
        for module in (jaxops, jaxops.reference)
    )
    peers: dict[str, JaxContender | TorchContender] = {
        "PyTorch": peer,
        "torch.compile": dataclasses.replace(peer, compiled=True),
    }
    return Problem(elements, ours, reference, peers, has_kinks=has_kinks)


def _scene(shape: Shape, sources: int, maps: int, size: Size) -> Arrays:
    batch, height, width, _ = shape
    rng, spread = np.random.default_rng(0), 0.03 if size.unaligned else 0.01
    camera = [[0.58 * width, 0, width / 2], [0, 1.92 * height, height / 2], [0, 0, 1]]

    def disparity(k: int) -> jax.Array:
        ramp = jnp.linspace(0.05, 0.5, height >> k)[:, None]
        return ramp + 0.01 * _uniform(10 + k, (batch, height >> k, width >> k))

    def pose() -> jax.Array:
        turn, shift = np.float32(spread) * rng.standard_normal((2, batch, 3), np.float32)
        return jaxops.pose_matrix(jnp.asarray(turn * (np.arange(3) == 1)), jnp.asarray(shift))

    return {
        "disparities": [disparity(k) for k in range(maps)],
        "poses": [pose() for _ in range(sources)],
        "sources": [_uniform(1 + s, shape) for s in range(sources)],
        "target": _uniform(0, shape),
        "intrinsics": jnp.tile(jnp.array(camera), (batch, 1, 1)),
    }


def _views(a: Arrays) -> list[losses.View]:
    return [
        losses.View(*view, a["intrinsics"]) for view in zip(a["sources"], a["poses"], strict=True)
    ]


def _four_scales(ops: ModuleType, a: Arrays) -> jax.Array:
    """SGDepth's loss as a user would write it, with one call for each scale and source."""
    target, views, terms = a["target"], _views(a), []
    unwarped = jnp.stack([ops.photometric_loss(view.image, target) for view in views])
    for k, disparity in enumerate(a["disparities"]):
        depth = losses.to_depth(jax.image.resize(disparity, target.shape[:3], "bilinear"))
        warped = [view.seen_from(depth, a["intrinsics"], ops) for view in views]
        errors = jnp.stack([ops.photometric_loss(image, target) for image in warped])
        shrunk = jax.image.resize(target, (*disparity.shape, 3), "bilinear", antialias=False)
        roughness = ops.smoothness_loss(disparity, shrunk).mean()
        terms.append(jaxops.min_reprojection(errors, unwarped).mean() + 0.001 / 2**k * roughness)
    return jnp.stack(terms).mean()


def _four_scales_sampled(ops: ModuleType, a: Arrays) -> jax.Array:
    """The same loss from the example, which shrinks the target with `grid_sample`."""
    scene = a["disparities"], a["target"], a["intrinsics"], _views(a)
    return losses.depth_loss(*scene, ops=ops, masked=False)


def _one_warp(ops: ModuleType, a: Arrays) -> jax.Array:
    warped = _views(a)[0].seen_from(losses.to_depth(a["disparities"][0]), a["intrinsics"], ops)
    return ops.photometric_loss(warped, a["target"]).mean()


def _warping(
    loss: Callable[[ModuleType, Arrays], jax.Array],
    usual: Shape,
    small: Shape,
    dtype: str,
    size: Size,
) -> Problem:
    shape = _sized(usual, small, size)
    arrays = _scene(shape, 1, 1, size) if loss is _one_warp else _scene(shape, 2, 4, size)
    constants = ("sources", "target", "intrinsics")
    return _problem(loss, arrays, constants, math.prod(shape), depth_torch.warping(arrays))


def _entropy(usual: Shape, small: Shape, dtype: str, size: Size) -> Problem:
    shape = _sized(usual, small, size)
    labels = jax.random.randint(jax.random.key(1), shape[:-1], 0, shape[-1] - 1)
    arrays = {
        "logits": (2 * jax.random.normal(jax.random.key(0), shape)).astype(dtype),
        "labels": jnp.where(_uniform(2, shape[:-1]) < 0.1, 255, labels).astype(jnp.uint8),
        "class_weights": (2 + 8 * _uniform(3, shape[-1:])).at[-1].set(0),
    }
    return _problem(
        lambda ops, a: ops.cross_entropy(**a, ignore_index=255),
        arrays,
        ("labels", "class_weights"),
        math.prod(shape),
        depth_torch.entropy(arrays),
        has_kinks=False,
    )


def _sampling(
    usual: Shape, small: Shape, dtype: str, size: Size, padding_mode: str = "border"
) -> Problem:
    shape = _sized(usual, small, size)
    sides, reach = shape[1:-1], 6 if size.unaligned else 2
    centres = (
        jnp.array(sides[::-1]) // 2 if size.contended else jnp.stack(jnp.indices(sides)[::-1], -1)
    )
    pixels = centres + (0.25 if size.contended else reach) * (
        2 * _uniform(1, (*shape[:-1], len(sides))) - 1
    )
    arrays = {"x": _uniform(0, shape), "grid": 2 * pixels / (jnp.array(sides[::-1]) - 1) - 1}
    options = {"padding_mode": padding_mode, "align_corners": True}
    return _problem(
        lambda ops, a: ops.grid_sample(**a, **options),
        arrays,
        (),
        math.prod(shape),
        depth_torch.sampling(arrays, options),
    )


def _image_loss(op: str, dtype: str, size: Size) -> Problem:
    shape = _sized(_CROPS, _SMALL, size)
    first = _uniform(0, shape if op == "photometric_loss" else shape[:3])
    arrays = {"first": first, "image": _uniform(1, shape)}
    return _problem(
        lambda ops, a: getattr(ops, op)(a["first"], a["image"]),
        arrays,
        ("image",),
        math.prod(shape),
        depth_torch.image_loss(op, arrays),
    )


_CROPS, _SMALL, _FLOAT32 = (12, 192, 640, 3), (2, 192, 640, 3), ("float32",)

CASES = [
    *(
        Case(name, _FLOAT32, functools.partial(_warping, loss, _CROPS, (1, 192, 640, 3)))
        for name, loss in (
            ("depth_loss", _four_scales),
            ("depth_loss_sampled", _four_scales_sampled),
        )
    ),
    Case(
        "warp_photo_full",
        _FLOAT32,
        functools.partial(_warping, _one_warp, (2, 1024, 2048, 3), (2, 256, 512, 3)),
        can_grow=True,
    ),
    Case(
        "ce_crop",
        _FLOAT32,
        functools.partial(_entropy, (12, 192, 640, 20), (2, 192, 640, 20)),
        can_grow=True,
    ),
    Case(
        "ce_full",
        ("float32", "bfloat16"),
        functools.partial(_entropy, (4, 1024, 2048, 20), (4, 256, 512, 20)),
    ),
    Case(
        "sample_2d", _FLOAT32, functools.partial(_sampling, _CROPS, _SMALL), can_contend=True
    ).with_penalty("x", "grid"),
    Case(
        "sample_2d_64",
        _FLOAT32,
        functools.partial(_sampling, (4, 192, 640, 64), (1, 96, 320, 64), padding_mode="zeros"),
    ),
    Case(
        "sample_3d",
        _FLOAT32,
        functools.partial(_sampling, (2, 96, 96, 96, 16), (2, 48, 48, 48, 16)),
        can_contend=True,
    ).with_penalty("x", "grid"),
    Case("photometric", _FLOAT32, functools.partial(_image_loss, "photometric_loss")),
    Case("smoothness", _FLOAT32, functools.partial(_image_loss, "smoothness_loss")),
]
