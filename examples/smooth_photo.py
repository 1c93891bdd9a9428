"""Smooths a noisy photograph with the bilateral filter, exactly and on the lattice."""

import argparse

import jax
import numpy as np
import skimage.data
from matplotlib.figure import Figure

import jaxops
from examples.command_line import backend_name, picture_path, positive_number

NOISE = 0.08


def main() -> None:
    parser = argparse.ArgumentParser("python -m examples.smooth_photo", description=__doc__)
    parser.add_argument("--spatial-sigma", type=positive_number, default=3.0, help="in pixels")
    parser.add_argument("--color-sigma", type=positive_number, default=0.2, help="white is 1")
    parser.add_argument("--output", type=picture_path, default="smooth.png", help="the picture")
    options = parser.parse_args()
    print(f"Back end: {backend_name()}")

    clean = skimage.data.coffee()[None].astype(np.float32) / 255
    images = {"noisy": clean + NOISE * jax.random.normal(jax.random.key(0), clean.shape)}
    for method in ("exact", "lattice"):
        images[method] = jaxops.bilateral_filter(
            images["noisy"], options.spatial_sigma, options.color_sigma, method=method
        )

    figure = Figure(figsize=(13.5, 3.4), layout="constrained")
    panels = figure.subplots(1, len(images), subplot_kw={"xticks": [], "yticks": []})
    for (name, image), panel in zip(images.items(), panels, strict=True):
        title = f"{name.capitalize()}: rms error {np.sqrt(np.mean((image - clean) ** 2)):.3f}"
        print(title)
        panel.set_title(title)
        panel.imshow(image[0].clip(0, 1))
    figure.savefig(options.output)
    print(f"Saved {options.output}")


if __name__ == "__main__":
    main()
