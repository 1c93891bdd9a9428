"""Loads PyTorch state dicts into layers and models. It needs the `flax` extra, but not PyTorch.

Each `from_*` function takes a layer of `jaxops.linen` or `jaxops.nnx`, built with the original's
options; a mapping from names to NumPy arrays; and the `prefix` of that layer's keys in a larger
model. It returns Linen's variables, in the layer's `param_dtype`, and also stores them in an NNX
layer.

In place of a layer it takes a whole NNX model whose attribute names are the PyTorch model's. Our
layers in it follow that function's rules, and Flax's own follow PyTorch's.

Keys that are missing, extra or misshapen raise one `ValueError` that names them all, and leave the
model as it was.
"""

from jaxops._src.convert.attention import from_deformable_detr, from_transformers
from jaxops._src.convert.deform import (
    channel_order,
    from_deformable_kernels,
    from_mmcv,
    from_torchvision,
)
from jaxops._src.convert.filtering import from_monai
from jaxops._src.convert.sparse import from_spconv, from_torchsparse

__all__ = [
    "channel_order",
    "from_deformable_detr",
    "from_deformable_kernels",
    "from_mmcv",
    "from_monai",
    "from_spconv",
    "from_torchsparse",
    "from_torchvision",
    "from_transformers",
]
