"""The two backbones, as functions of the units that a framework supplies."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol

import jax
import jax.numpy as jnp

from jaxops._src.core import checks
from jaxops._src.sparse import arguments
from jaxops._src.sparse.maps import sparse_kernel_map
from jaxops._src.sparse.records import KernelMap, SparseTensor, Triple

MOMENTUM = 0.9


class Unit(NamedTuple):
    """A convolution without bias, then batch norm. Numbered in order, a block's shortcut third."""

    number: int
    in_features: int
    features: int
    kernel_size: Triple
    transposed: bool


class ApplyUnit(Protocol):
    """How a framework runs a unit: `relu(norm(conv(x)) + residual)`, with its own parameters."""

    def __call__(
        self,
        unit: Unit,
        x: SparseTensor,
        kmap: KernelMap,
        *,
        residual: jax.Array | None = None,
        relu: bool = False,
    ) -> SparseTensor: ...


@dataclasses.dataclass
class Pass:
    """One run of a backbone, which numbers the units as it meets them."""

    apply: ApplyUnit
    multiplier: float
    build_map: Callable[..., KernelMap] = sparse_kernel_map  # or the reference's
    units: int = 0

    def _next_unit(self, x: SparseTensor, width: int, kmap: KernelMap) -> Unit:
        self.units += 1
        return Unit(self.units - 1, x.features.shape[1], width, kmap.kernel_size, kmap._upwards)

    def active_unit(self, x: SparseTensor, width: int, kmap: KernelMap) -> SparseTensor:
        return self.apply(self._next_unit(x, width, kmap), x, kmap, relu=True)

    def two_blocks(self, x: SparseTensor, width: int, kmap: KernelMap) -> SparseTensor:
        """Two residual blocks, each of two units. One that changes the width has a shortcut."""
        for _ in range(2):
            y = self.active_unit(x, width, kmap)
            second = self._next_unit(y, width, kmap)  # before the shortcut, whose result it takes
            if x.features.shape[1] != width:
                pointwise = self.build_map(x, kernel_size=1)
                x = self.apply(self._next_unit(x, width, pointwise), x, pointwise)
            x = self.apply(second, y, kmap, residual=x.features, relu=True)
        return x

    def widths(self, *widths: int) -> list[int]:
        return [int(width * self.multiplier) for width in widths]


def _resnet21d(run: Pass, x: SparseTensor, downs: list[dict[str, Any]]) -> list[SparseTensor]:
    first, *middle, last = run.widths(16, 32, 64, 128, 128)
    level = run.build_map(x, kernel_size=3)
    stages = [run.two_blocks(run.active_unit(x, first, level), first, level)]
    for width, options in zip(middle, downs, strict=False):
        x = run.active_unit(stages[-1], width, run.build_map(stages[-1], **options))
        stages.append(run.two_blocks(x, width, run.build_map(x, kernel_size=3)))
    return [*stages, run.active_unit(stages[-1], last, run.build_map(stages[-1], **downs[-1]))]


def _minkunet(run: Pass, x: SparseTensor, downs: list[dict[str, Any]]) -> list[SparseTensor]:
    (stem,), level = run.widths(32), run.build_map(x, kernel_size=3)
    outputs, skips = [run.active_unit(run.active_unit(x, stem, level), stem, level)], []
    for width, options in zip(run.widths(32, 64, 128, 256), downs, strict=True):
        x, down = outputs[-1], run.build_map(outputs[-1], **options)
        skips.append((x, level, down))
        x = run.active_unit(x, x.features.shape[1], down)
        level = run.build_map(x, kernel_size=3)
        outputs.append(run.two_blocks(x, width, level))
    for width, (skip, level, down) in zip(run.widths(256, 128, 96, 96), skips[::-1], strict=True):
        x = run.active_unit(outputs[-1], width, down.T)
        x = x.replace(features=jnp.concatenate([x.features, skip.features], 1))
        outputs.append(run.two_blocks(x, width, level))
    return outputs


@dataclasses.dataclass(frozen=True)
class Backbone:
    name: str
    body: Callable[[Pass, SparseTensor, list[dict[str, Any]]], list[SparseTensor]]
    downs: tuple[dict[str, Any], ...]  # the options of its four down-samplings
    narrowest: int
    sites_can_grow: bool

    def check(self, capacities: Sequence[int] | None) -> tuple[int, ...]:
        if capacities is None or not hasattr(capacities, "__len__") or len(capacities) != 4:
            raise ValueError(
                f"{self.name}: capacities must be four static ints, one for each down-sampling, "
                f"got {capacities!r}. required_capacities(x) gives those that a tensor needs."
            )
        return tuple(arguments.size(self.name, "each of capacities", size) for size in capacities)

    def run(
        self, run: Pass, x: SparseTensor, capacities: Sequence[int] | None
    ) -> list[SparseTensor]:
        checks.real_number(self.name, "width_multiplier", run.multiplier, 1 / self.narrowest, 1024)
        x = arguments.tensor(self.name, x)
        if capacities is None and not self.sites_can_grow:
            capacities = (x.capacity,) * 4
        pairs = zip(self.downs, self.check(capacities), strict=True)
        return self.body(run, x, [options | {"capacity": size} for options, size in pairs])

    def units(self, in_features: int, multiplier: float) -> list[Unit]:
        """Lists the units, by tracing the backbone on an empty tensor."""
        found = []

        def record(
            unit: Unit,
            x: SparseTensor,
            kmap: KernelMap,
            *,
            residual: jax.Array | None = None,
            relu: bool = False,
        ) -> SparseTensor:
            found.append(unit)
            return kmap._output.replace(features=jnp.zeros((0, unit.features)))

        def trace() -> None:
            x = SparseTensor(
                jnp.zeros((0, in_features)),
                jnp.zeros((0, 4), jnp.int32),
                jnp.int32(0),
                jnp.bool_(False),
            )
            self.run(Pass(record, multiplier), x, (0,) * 4)

        checks.positive_int(self.name, "in_features", in_features)
        jax.eval_shape(trace)
        return sorted(found)

    def required_capacities(self, x: SparseTensor) -> tuple[int, ...]:
        x, capacities = arguments.sites(self.name, "x", x), []
        for options in self.downs:
            required = sparse_kernel_map(x, capacity=0, **options).required
            if isinstance(required, jax.core.Tracer):
                raise TypeError(f"{self.name}: call required_capacities outside jit and vmap.")
            capacities.append(int(required))
            x = sparse_kernel_map(x, capacity=capacities[-1], **options)._output
        return tuple(capacities)


class BackboneLayer(Protocol):
    """A `MinkUNet` or a `SparseResNet21D` of either framework."""

    _backbone: ClassVar[Backbone]
    width_multiplier: float


_WINDOW: dict[str, Any] = {"kernel_size": 3, "strides": 2, "sites": "window", "padding": 0}
_LAST_WINDOW = _WINDOW | {"kernel_size": (1, 3, 1), "strides": (1, 2, 1)}
RESNET21D = Backbone(
    "SparseResNet21D", _resnet21d, (*[_WINDOW] * 3, _LAST_WINDOW), narrowest=16, sites_can_grow=True
)
MINKUNET = Backbone(
    "MinkUNet",
    _minkunet,
    ({"kernel_size": 2, "strides": 2},) * 4,
    narrowest=32,
    sites_can_grow=False,
)
