"""The sparse backbones for Flax Linen."""

from collections.abc import Hashable, Sequence
from typing import ClassVar

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax.typing import DTypeLike

from jaxops._src.core.types import PrecisionLike
from jaxops._src.models import backbones
from jaxops._src.sparse import layers
from jaxops._src.sparse.linen import SparseBatchNorm, SparseConv3d, SparseConvTranspose3d
from jaxops._src.sparse.records import KernelMap, SparseTensor


class _Backbone(nn.Module, kw_only=True):
    _backbone: ClassVar[backbones.Backbone]
    capacities: Sequence[int] | None = None
    width_multiplier: float = 1.0
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    precision: PrecisionLike = None
    axis_name: Hashable = None

    @nn.compact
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
            conv = (SparseConvTranspose3d if unit.transposed else SparseConv3d)(
                unit.features,
                unit.kernel_size,
                use_bias=False,
                dtype=self.dtype,
                param_dtype=self.param_dtype,
                precision=self.precision,
                name=f"convs_{unit.number}",
            )
            norm = SparseBatchNorm(
                momentum=backbones.MOMENTUM,
                axis_name=self.axis_name,
                param_dtype=self.param_dtype,
                name=f"norms_{unit.number}",
            )
            if not use_running_average:
                return norm(conv(x, kmap=kmap), residual=residual, relu=relu)
            arrays = conv._kernel(x), *norm._stored(unit.features)
            return layers.frozen_unit(conv, norm, x, kmap, *arrays, residual=residual, relu=relu)

        capacities = self.capacities if capacities is None else capacities
        return self._backbone.run(backbones.Pass(apply, self.width_multiplier), x, capacities)

    @nn.nowrap
    def required_capacities(self, x: SparseTensor) -> tuple[int, ...]:
        """The four capacities that `x` needs. Call it outside `jit`."""
        return self._backbone.required_capacities(x)


class SparseResNet21D(_Backbone):
    """The encoder of CenterPoint, as in TorchSparse. It returns its five stages.

    Their widths are 16, 32, 64, 128 and 128, times `width_multiplier`. `capacities` has the rows of
    the last four, and is required, here or in the call. A bounded grid needs sides of at least 15,
    31 and 15.
    """

    _backbone = backbones.RESNET21D


class MinkUNet(_Backbone):
    """The 42-layer U-Net of MinkowskiNet and TorchSparse. It returns nine tensors.

    They are the stem, four encoders and four decoders; the last has the input's sites and 96
    channels, times `width_multiplier`. `capacities` has the rows of the encoders. By default each
    has the input's, which cannot overflow but wastes time and memory.
    """

    _backbone = backbones.MINKUNET
