"""Draws an image beside its labels."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure


def save_picture(path: Path, image: np.ndarray, labels: dict[str, np.ndarray]) -> None:
    """`image` has a last axis of channels. Of a volume, two slices through its middle are drawn."""
    low, high = np.nanpercentile(image, [0.5, 99.5])
    classes = max(int(array.max()) for array in labels.values())
    arrays = {
        "Image": ((image - low) / ((high - low) or 1)).clip(0, 1)[
            ..., : 3 if image.shape[-1] == 3 else 1
        ]
    }
    arrays |= {title: array[..., None] / max(classes, 1) for title, array in labels.items()}
    axes = (2, 0) if image.ndim == 4 else (None,)
    figure = Figure(figsize=(2.8 * len(arrays), 3.5 * len(axes)), layout="constrained")
    panels = figure.subplots(len(axes), len(arrays), squeeze=False)
    for column, (title, array) in zip(panels.T, arrays.items(), strict=True):
        column[0].set_title(title)
        for panel, axis in zip(column, axes, strict=True):
            plane = array if axis is None else np.rot90(array.take(array.shape[axis] // 2, axis))
            panel.imshow(plane, cmap="gray", vmin=0, vmax=1)
            panel.set_axis_off()
    figure.savefig(path)
