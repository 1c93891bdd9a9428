"""Matches two photographs with ALIKED, from one of its authors' checkpoints.

The checkpoints are in the folder `models` of github.com/Shiaoming/ALIKED. Without photographs of
yours, it matches the two views of scikit-image's stereo pair.
"""

import argparse
from collections.abc import Mapping
from pathlib import Path

import cv2
import jax
import numpy as np
import skimage.data
from flax import nnx
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure

import jaxops
from examples.command_line import (
    beside,
    parse_with_output,
    positive_int,
    print_backend,
    read_or_stop,
)
from examples.keypoints import network
from examples.readers.pictures import read_photograph
from examples.readers.weights import read_state_dict

LEAST_SCORE, LEAST_SIMILARITY = 0.2, 0.75


def describe(
    state: Mapping[str, np.ndarray], photo: np.ndarray, longest: int, count: int
) -> tuple[np.ndarray, ...]:
    """The keypoints, in the pixels of the whole photograph, and their descriptors."""
    size = np.array(photo.shape[1::-1])
    shrunk = np.maximum(
        np.rint(size * min(longest / size.max(), 1)), 2 * network.RADIUS + 1
    ).astype(int)
    model = network.load(state, int(shrunk.max()))
    image = cv2.resize(photo, shrunk.tolist(), interpolation=cv2.INTER_AREA)
    found = jax.device_get(nnx.jit(network.ALIKED.__call__, static_argnums=2)(model, image, count))
    is_kept = found.scores > LEAST_SCORE
    return (found.places[is_kept] + 0.5) * size / shrunk - 0.5, found.descriptors[is_kept]


def describe_each(
    weights: Path, photos: list[np.ndarray], longest: int, count: int
) -> list[tuple[np.ndarray, ...]]:
    state = read_state_dict(weights)
    return [describe(state, photo, longest, count) for photo in photos]


def match(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The pairs of descriptors that are each other's nearest, and their cosines."""
    there, back = (
        jax.device_get(jaxops.knn(a, b, k=1)) for a, b in ((first, second), (second, first))
    )
    rows, cosines = np.arange(len(first)), 1 - there.squared_distances[:, 0] / 2
    is_mutual = jaxops.take_rows(back.indices[:, 0], there.indices[:, 0], fill_value=-1) == rows
    rows = rows[np.asarray(is_mutual) & (cosines > LEAST_SIMILARITY)]
    return rows, there.indices[rows, 0], cosines[rows]


def save_picture(path: Path, photos: list[np.ndarray], matches: np.ndarray) -> None:
    """The photographs side by side, and 150 of the matches."""
    (height, width), (other_height, other_width) = (photo.shape[:2] for photo in photos)
    figure = Figure(
        figsize=(12, 0.6 + 12 * max(height, other_height) / (width + other_width)),
        layout="constrained",
    )
    panel = figure.subplots(subplot_kw={"xticks": [], "yticks": []})
    for photo, left in zip(photos, (0, width), strict=True):
        panel.imshow(
            photo, extent=(left - 0.5, left + photo.shape[1] - 0.5, photo.shape[0] - 0.5, -0.5)
        )
    shown = np.random.default_rng(0).permutation(matches)[:150, :4]
    lines = np.add(shown, (0, 0, width, 0)).reshape(-1, 2, 2)
    panel.add_collection(LineCollection([*lines], colors="lime", linewidths=0.5))
    panel.set(xlim=(0, width + other_width), ylim=(max(height, other_height), 0))
    panel.set_title(f"{len(lines)} of {len(matches)} matches")
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser("python -m examples.keypoints", description=__doc__)
    add = parser.add_argument
    add("--weights", type=Path, required=True, help=".pth, which needs PyTorch; .safetensors; .npz")
    add("--pair", nargs=2, type=Path, metavar=("FIRST", "SECOND"), help="two photographs")
    add("--keypoints", type=positive_int, default=2000, help="the most in each photograph")
    add("--size", type=positive_int, default=1024, help="the longest side to work at")
    options = parse_with_output(parser, "matches.png")
    print_backend()

    if options.pair:
        photos = [read_or_stop(read_photograph, path) for path in options.pair]
    else:
        photos = [view.astype(np.float32) / 255 for view in skimage.data.stereo_motorcycle()[:2]]
    (places, descriptors), (other_places, other_descriptors) = read_or_stop(
        describe_each, options.weights, photos, options.size, options.keypoints
    )
    rows, other_rows, cosines = match(descriptors, other_descriptors)
    matches = np.column_stack([places[rows], other_places[other_rows], cosines])
    print(f"{len(places)} and {len(other_places)} keypoints give {len(matches)} matches")

    save_picture(options.output, photos, matches)
    result = beside(options.output, "pairs.csv")
    np.savetxt(result, matches, "%.3f", ",", header="x1,y1,x2,y2,similarity", comments="")
    print(f"Saved {options.output} and {result}")


if __name__ == "__main__":
    main()
