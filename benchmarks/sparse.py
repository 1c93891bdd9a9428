"""The sparse ops and backbones, on a LiDAR sweep, a room and the surface of a ball."""

import dataclasses
import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp

import jaxops
from benchmarks import scenes
from benchmarks.case import Arrays, Case, JaxContender, Problem, PyTree, Size, cast
from jaxops._src.models import backbones
from jaxops._src.sparse.records import NO_FEATURES

_SCENES = {"lidar": ("lidar", 100), "fine": ("lidar", 10), "room": ("room", 20)}
_QUICKLY = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}


def _normal(seed: int, shape: tuple[int, ...], dtype: str, fan_in: int = 1) -> jax.Array:
    return (jax.random.normal(jax.random.key(seed), shape) / fan_in**0.5).astype(dtype)


def _scene(name: str, size: Size) -> scenes.Scene:
    if name.startswith("shell"):
        side = int(name.removeprefix("shell")) // (4 if size.small else 1)
        return scenes.shell(side * 7 // 8 | 1 if size.unaligned else side)
    scan, millimetres = _SCENES[name]
    points = scenes.scan(scan, size.scans)
    points = points[: len(points) * 3 // 4 if size.unaligned else None] if size.small else points
    copies = (1 if size.small else 3 if size.unaligned else 8) * size.growth
    return scenes.mirrored(points, millimetres, copies)


def _sites(scene: str, size: Size) -> jaxops.SparseTensor:
    coords, shape = _scene(scene, size)
    count = jnp.int32(len(coords))
    return jaxops.SparseTensor(
        NO_FEATURES, jnp.asarray(coords), count, jnp.bool_(False), (1, 1, 1), tuple(shape)
    )


def _problem(function: Callable[[Any, Arrays], Any], arrays: Arrays, elements: int) -> Problem:
    ours, reference = (
        JaxContender(functools.partial(function, module), arrays, ("sites", "kmap"))
        for module in (jaxops, jaxops.reference)
    )
    return Problem(elements, ours, reference, {})


def _map(scene: str, dtype: str, size: Size) -> Problem:
    sites = _sites(scene, size)
    problem = _problem(
        lambda ops, a: ops.sparse_kernel_map(a["sites"], kernel_size=3),
        {"sites": sites},
        sites.capacity,
    )
    return dataclasses.replace(problem, invariant=jaxops.KernelMap.compact)


def _convolution(
    scene: str, side: int, ins: int, outs: int, dtype: str, size: Size, **options: PyTree
) -> Problem:
    """Without options, it is a submanifold convolution that is given its map."""
    sites = _sites(scene, size)
    if size.unaligned:
        ins, outs = ins * 3 // 4, outs * 3 // 4
    arrays: Arrays = {
        "sites": sites,
        "features": _normal(0, (sites.capacity, ins), dtype),
        "kernel": _normal(1, (side, side, side, ins, outs), dtype, side**3 * ins),
    }
    if not options:
        arrays["kmap"] = jaxops.sparse_kernel_map(sites, kernel_size=side)
    if "capacity" in options and (size.small or size.unaligned or not size.scans):
        options["capacity"] = 2 * sites.capacity

    def convolve(ops: ModuleType, a: Arrays) -> jaxops.SparseTensor:
        x = a["sites"].replace(features=a["features"])
        return ops.sparse_conv3d(x, a["kernel"], kmap=a.get("kmap"), **options)

    return _problem(convolve, arrays, sites.capacity * ins)


def _backbone(
    backbone: backbones.Backbone, scene: str, capacities: tuple[int, ...], dtype: str, size: Size
) -> Problem:
    """Inference, and for training the gradient of the last output's mean square."""
    sites = _sites(scene, size)
    if size.small or size.unaligned or not size.scans:
        capacities = backbone.required_capacities(sites)
    multiplier = (0.25 if size.small else 1) * (0.75 if size.unaligned else 1)
    model = getattr(jaxops.linen, backbone.name)(
        capacities=capacities, width_multiplier=multiplier, dtype=dtype, param_dtype=dtype
    )
    x = sites.replace(features=_normal(0, (sites.capacity, 4), dtype))
    arrays = {"x": x, **jax.jit(model.init)(jax.random.key(1), x)}

    def ours(a: Arrays, *, frozen: bool) -> PyTree:
        variables = {name: a[name] for name in ("params", "batch_stats")}
        outputs, updates = model.apply(
            variables, a["x"], frozen, mutable=[] if frozen else "batch_stats"
        )
        return outputs, updates

    def reference(a: Arrays, *, frozen: bool) -> PyTree:
        def apply(
            unit: backbones.Unit,
            x: jaxops.SparseTensor,
            kmap: jaxops.KernelMap,
            *,
            residual: jax.Array | None = None,
            relu: bool = False,
        ) -> jaxops.SparseTensor:
            norm = f"norms_{unit.number}"
            x = jaxops.reference.sparse_conv3d(x, **a["params"][f"convs_{unit.number}"], kmap=kmap)
            statistics = a["batch_stats"][norm] if frozen else {}
            return jaxops.reference.sparse_batch_norm(
                x, **a["params"][norm], **statistics, residual=residual, relu=relu
            )[0]

        run = backbones.Pass(apply, multiplier, jaxops.reference.sparse_kernel_map)
        return backbone.run(run, a["x"], capacities), {}

    def exact(a: Arrays, *, frozen: bool) -> PyTree:
        return reference(cast(a, dtype, "float32"), frozen=frozen)

    def contender(
        network: Callable[..., PyTree], compiler_options: dict[str, Any] | None = None
    ) -> JaxContender:
        def loss(params: PyTree, a: Arrays) -> PyTree:
            outputs, updates = network(a | {"params": params}, frozen=False)
            y = outputs[-1]
            squares = jnp.square(y.features.astype(jnp.float32)).sum()
            # Scaled, as float16 training is: the mean's own gradient would be flushed to zero.
            return _LOSS_SCALE * squares / (y.count * y.features.shape[1]), updates

        def step(a: Arrays) -> PyTree:
            (value, updates), gradients = jax.value_and_grad(loss, has_aux=True)(a["params"], a)
            return value, gradients, updates

        return JaxContender(
            lambda a: network(a, frozen=True)[0],
            arrays,
            with_backward=step,
            compiler_options=compiler_options,
        )

    return Problem(
        int(sites.capacity * multiplier * 16),
        contender(ours),
        contender(reference, compiler_options=_QUICKLY),
        {},
        has_kinks=True,
        exact=contender(exact, compiler_options=_QUICKLY),
    )


def _case(
    name: str,
    dtypes: tuple[str, ...],
    build: Callable[..., Problem],
    *arguments: object,
    **options: object,
) -> Case:
    passes: Any = ("fwd",) if build is _map else ("fwd", "fwd+bwd")
    build = functools.partial(build, *arguments, **options)
    can_grow = name in ("down_k2s2_fine", "subm_room_64")
    return Case(name, dtypes, build, passes, uses_scans="shell" not in name, can_grow=can_grow)


_LOSS_SCALE = 2.0**14
_HALF, _BOTH = ("float16",), ("float16", "float32")
_WINDOW = {"strides": 2, "padding": 1, "sites": "window", "capacity": 262_144}
CASES = [
    *(
        _case(f"down_k2s2_{s}", ("float32",), _convolution, s, 2, 16, 32, strides=2)
        for s in ("lidar", "fine")
    ),
    *(_case(f"map_{scene}", ("int32",), _map, scene) for scene in ("room", "lidar")),
    *(
        _case(f"subm_room_{c}", _BOTH if c in (32, 128) else _HALF, _convolution, "room", 3, c, c)
        for c in (16, 32, 64, 128, 256)
    ),
    *(_case(f"subm_lidar_{c}", _HALF, _convolution, "lidar", 3, c, c) for c in (32, 128)),
    *(
        _case(f"subm_shell{side}_{c}", _HALF, _convolution, f"shell{side}", 3, c, c)
        for side, c in ((226, 512), (64, 512), (32, 1024), (16, 1024))
    ),
    _case("down_k3s2", _HALF, _convolution, "lidar", 3, 32, 64, **_WINDOW),
    _case(
        "resnet21d",
        _HALF,
        _backbone,
        backbones.RESNET21D,
        "lidar",
        (270_336, 229_376, 131_072, 106_496),
    ),
    _case(
        "minkunet", _HALF, _backbone, backbones.MINKUNET, "room", (102_400, 32_768, 10_240, 3_072)
    ),
]
CASES = [case.with_penalty("features") if case.name == "subm_room_64" else case for case in CASES]
