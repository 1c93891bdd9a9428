"""The sparse backbones for Flax NNX. They are documented in `jaxops.linen`."""

from collections.abc import Hashable, Sequence
from typing import ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jaxops._src.core.types import PrecisionLike
from jaxops._src.models import backbones
from jaxops._src.sparse import layers
from jaxops._src.sparse.nnx import SparseBatchNorm, SparseConv3d, SparseConvTranspose3d
from jaxops._src.sparse.records import KernelMap, SparseTensor


def _can_fuse(conv: nnx.Module, norm: nnx.Module) -> bool:
    """A backbone's layers may have been replaced with others."""
    if type(norm) is not SparseBatchNorm:
        return False
    if type(conv) is SparseConv3d or type(conv) is SparseConvTranspose3d:
        return conv.bias is None and conv.feature_group_count == 1
    return False


class _Backbone(nnx.Module):
    _backbone: ClassVar[backbones.Backbone]

    def __init__(
        self,
        in_features: int = 4,
        *,
        capacities: Sequence[int] | None = None,
        width_multiplier: float = 1.0,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        precision: PrecisionLike = None,
        axis_name: Hashable = None,
        rngs: nnx.Rngs,
    ) -> None:
        self.in_features, self.width_multiplier = in_features, width_multiplier
        self.param_dtype = param_dtype
        self.capacities = None if capacities is None else self._backbone.check(capacities)
        units = self._backbone.units(in_features, width_multiplier)
        self.convs = nnx.List(
            (SparseConvTranspose3d if unit.transposed else SparseConv3d)(
                unit.in_features,
                unit.features,
                unit.kernel_size,
                use_bias=False,
                dtype=dtype,
                param_dtype=param_dtype,
                precision=precision,
                rngs=rngs,
            )
            for unit in units
        )
        self.norms = nnx.List(
            SparseBatchNorm(
                unit.features,
                momentum=backbones.MOMENTUM,
                axis_name=axis_name,
                param_dtype=param_dtype,
            )
            for unit in units
        )

    def __call__(
        self,
        x: SparseTensor,
        use_running_average: bool | None = None,
        *,
        capacities: Sequence[int] | None = None,
    ) -> list[SparseTensor]:
        def apply(
            unit: backbones.Unit,
            x: SparseTensor,
            kmap: KernelMap,
            *,
            residual: jax.Array | None = None,
            relu: bool = False,
        ) -> SparseTensor:
            conv, norm = self.convs[unit.number], self.norms[unit.number]
            if not (
                _can_fuse(conv, norm) and norm._is_frozen(use_running_average=use_running_average)
            ):
                return norm(conv(x, kmap=kmap), use_running_average, residual=residual, relu=relu)
            stored = (variable[...] for variable in (norm.scale, norm.bias, norm.mean, norm.var))
            return layers.frozen_unit(
                conv, norm, x, kmap, conv._parameters(x)[0], *stored, residual=residual, relu=relu
            )

        layers.input_features(self, x, self.in_features)
        capacities = self.capacities if capacities is None else capacities
        return self._backbone.run(backbones.Pass(apply, self.width_multiplier), x, capacities)

    def required_capacities(self, x: SparseTensor) -> tuple[int, ...]:
        """The four capacities that `x` needs. Call it outside `jit`."""
        return self._backbone.required_capacities(x)


class SparseResNet21D(_Backbone):
    """The encoder of CenterPoint, as in TorchSparse. It returns its five stages."""

    _backbone = backbones.RESNET21D


class MinkUNet(_Backbone):
    """The 42-layer U-Net of MinkowskiNet and TorchSparse. It returns nine tensors."""

    _backbone = backbones.MINKUNET
