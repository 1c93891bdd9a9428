"""Weights of deformable attention, from Deformable DETR, mmcv and transformers."""

import numpy as np

from jaxops._src.convert import loading
from jaxops._src.convert.state_dict import Layer, Reader, StateDict, Variables
from jaxops._src.deform.attention.layer import Attention, AttentionLayer

_POINT_SCALES = ("n_points_scale", "num_points_scale")  # of RT-DETRv2, and of D-FINE


def read_attention(layer: AttentionLayer, reader: Reader) -> Variables:
    attention = Attention.of(layer)
    params = {
        name: {
            "kernel": reader.read(f"{name}.weight", (linear.out_features, linear.in_features)).T,
            "bias": reader.read(f"{name}.bias", (linear.out_features,)),
        }
        for name, linear in attention.sub_layers().items()
    }
    points = np.repeat(attention.points, attention.points)
    scales = {key: reader.read(key, points.shape) for key in _POINT_SCALES if key in reader.keys}
    for key, scale in scales.items() if reader.is_intact else ():
        reader.require(
            np.allclose(scale * points, 1, rtol=0, atol=0.01),
            f"{key} is {scale.round(3).tolist()}, which is not 1 / the number of points on each "
            f"point's level for num_points={attention.points}.",
        )
    return {"params": params}


def from_deformable_detr(layer: Layer, state: StateDict, prefix: str = "") -> Variables:
    """Loads `MSDeformAttn(d_model, n_levels, n_heads, n_points)` into a `DeformAttention`.

    Build the layer as `DeformAttention(d_model, n_heads, (n_points,) * n_levels)`, and negate their
    padding mask.
    """
    rules = {"DeformAttention": read_attention}
    return loading.convert("from_deformable_detr", rules, layer, state, prefix)


def from_transformers(layer: Layer, state: StateDict, prefix: str = "") -> Variables:
    """Loads the deformable attention of Hugging Face transformers into a `DeformAttention`.

    It takes those of Deformable DETR, RT-DETR, RT-DETRv2, Mask2Former and D-FINE. Their
    `decoder_offset_scale` is our `offset_scale`, and D-FINE needs `project=False`. Add the position
    embeddings to `query` yourself.
    """
    rules = {"DeformAttention": read_attention}
    return loading.convert("from_transformers", rules, layer, state, prefix)
