"""Smooths a photograph or a depth map with the bilateral filter, exactly and on the lattice.

Without a file of yours, it adds noise to scikit-image's coffee cup, and reports what is left of it.
"""

import argparse
from pathlib import Path

import numpy as np
import skimage.data
from matplotlib.figure import Figure

import jaxops
from examples import writers
from examples.command_line import parse_with_output, positive_number, print_backend, read_or_stop
from examples.readers import pictures

NOISE = 0.08
PHOTOGRAPH_SIGMA, DEPTH_SIGMA = 0.2, 0.03  # as shares of the range of the values


def load(path: Path) -> tuple[np.ndarray, np.ndarray, tuple[float, float], float]:
    """The values with NaN in their holes, the stored ones, their range, and a fitting sigma.

    One channel of more than 8 bits is taken for a depth map, in which 0 marks a hole too.
    """
    picture = pictures.read_picture(path)
    values = picture.values.astype(np.float32)
    is_depth = values.shape[2] == 1 and picture.values.dtype != np.uint8
    values[~np.isfinite(values) | (is_depth & (values == 0))] = np.nan
    if np.isnan(values).all():
        raise ValueError("it has nothing but holes")
    low, high = np.nanpercentile(values, [1, 99]).tolist()
    sigma = (DEPTH_SIGMA if is_depth else PHOTOGRAPH_SIGMA / 2) * ((high - low) or 1)
    return values, picture.values, (low, high), sigma


def main() -> None:
    parser = argparse.ArgumentParser("python -m examples.smooth_photo", description=__doc__)
    add = parser.add_argument
    add("--image", type=Path, help="any picture, or a .npy; holes in a depth map are 0 or NaN")
    add("--spatial-sigma", type=positive_number, default=3.0, help="in pixels")
    add("--color-sigma", type=positive_number, help="in your file's own units; for the cup, of 1")
    options = parse_with_output(parser, "smooth.png")
    print_backend()

    clean = None
    if options.image:
        noisy, stored, (low, high), sigma = read_or_stop(load, options.image)
    else:
        clean = skimage.data.coffee().astype(np.float32) / 255
        noise = np.random.default_rng(0).standard_normal(clean.shape, np.float32)
        noisy = stored = clean + NOISE * noise
        low, high, sigma = 0.0, 1.0, PHOTOGRAPH_SIGMA
    sigma = options.color_sigma or sigma
    print(f"Sigmas: {options.spatial_sigma:g} pixels, and {sigma:.3g} in value")
    images = {"input": noisy}
    for method in ("exact", "lattice"):
        smooth = jaxops.bilateral_filter(noisy[None], options.spatial_sigma, sigma, method=method)
        images[method] = np.asarray(smooth[0])

    figure = Figure(figsize=(13.5, 3.4), layout="constrained")
    panels = figure.subplots(1, len(images), subplot_kw={"xticks": [], "yticks": []})
    for (name, image), panel in zip(images.items(), panels, strict=True):
        title = name.capitalize()
        if clean is not None:
            print(title := f"{title}: rms error {np.sqrt(np.mean((image - clean) ** 2)):.3f}")
        panel.set_title(title)
        panel.imshow(((image - low) / ((high - low) or 1)).clip(0, 1), "gray", vmin=0, vmax=1)
    figure.savefig(options.output)
    # The holes get back whatever marked them.
    result = writers.as_dtype(
        np.where(np.isnan(images["exact"]), stored, images["exact"]), stored.dtype
    )
    print(f"Saved {options.output} and {writers.write_picture(options.output, 'filtered', result)}")


if __name__ == "__main__":
    main()
