"""Weights from MONAI."""

import numpy as np

from jaxops._src.convert import loading
from jaxops._src.convert.state_dict import Layer, Reader, StateDict, Variables
from jaxops._src.filtering import arguments, layers

_LEAST_WINDOW = 5


def _bilateral(layer: layers.BilateralLayer, reader: Reader) -> Variables:
    op, initial = reader.op, layers.bilateral_parameters(layer)
    shape = np.shape(initial["log_spatial_sigma"])
    if shape not in ((1,), (2,), (3,)):
        raise ValueError(
            f"{op}: give the layer one spatial_sigma for each of its one to three axes."
        )
    spatial = np.stack([reader.read(f"sigma_{axis}", ()) for axis in "xyz"])[: shape[0]]
    colour = reader.read("sigma_color", ())
    if not reader.is_intact:
        return {"params": initial}
    sigmas = np.abs([*spatial, colour])  # training may flip a sign, which only the window feels
    if not (np.isfinite(sigmas) & (sigmas > 0)).all():
        raise ValueError(f"{op}: the sigmas must be finite and not 0, got {sigmas}.")

    reader.require(
        layer.method == "exact", 'their trainable filters are exact: pass method="exact".'
    )
    theirs = tuple(np.maximum(arguments.default_window(op, spatial), _LEAST_WINDOW).tolist())
    ours = arguments.check_window(op, layers.bilateral_window(layer), shape[0])
    if (ours, layer.padding) != (theirs, "SAME"):
        raise ValueError(
            f'{op}: to give their results, the layer needs kernel_size={theirs}, padding="SAME"'
            f". It has {ours} and {layer.padding!r}."
        )
    log_colour = np.full(np.shape(initial["log_color_sigma"]), np.log(sigmas[-1]))
    return {"params": {"log_spatial_sigma": np.log(sigmas[:-1]), "log_color_sigma": log_colour}}


def from_monai(layer: Layer, state: StateDict, prefix: str = "") -> Variables:
    """Loads `TrainableBilateralFilter` or `TrainableJointBilateralFilter` into a `BilateralFilter`.

    The layer needs a `spatial_sigma` for each axis. Their window follows the trained sigmas, while
    ours is static, so the error names the `kernel_size` to pass if the two differ.
    """
    return loading.convert("from_monai", {"BilateralFilter": _bilateral}, layer, state, prefix)
