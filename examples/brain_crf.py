"""A DenseCRF learns to refine noisy tissue probabilities on a real brain volume.

The T1 image and the tissue maps are the ICBM 2009a template of the McConnell Brain Imaging Centre,
McGill University, as nilearn ships it. Each voxel's label is its likeliest tissue, and the noisy
logits are made from those labels. Training uses patches of one hemisphere, and Dice is scored on
the other; the template is symmetric, so only the noise there is new.
"""

import argparse
import importlib.metadata
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import nibabel
import numpy as np
import optax
from flax import nnx
from matplotlib.figure import Figure
from scipy import ndimage
from tqdm import trange

import jaxops
from examples.command_line import backend_name, picture_path, positive_int

TISSUES = ("other", "grey", "white")
PATCH = 32  # voxels a side, for training


class Scan(NamedTuple):
    logits: Any
    image: Any
    labels: Any

    def part(self, *slices: slice) -> "Scan":
        return Scan._make(array[:, *slices] for array in self)


def load_scan() -> Scan:
    def read(name: str) -> np.ndarray:
        file = f"nilearn/datasets/data/mni_icbm152_{name}_tal_nlin_sym_09a_converted.nii.gz"
        path = importlib.metadata.distribution("nilearn").locate_file(file)
        return np.asarray(nibabel.load(str(path)).dataobj.get_unscaled(), np.float32)

    grey, white = read("gm") / 255, read("wm") / 255
    labels = np.argmax([1 - grey - white, grey, white], 0).astype(np.uint8)
    noise = np.random.default_rng(0).standard_normal((*labels.shape, len(TISSUES)), np.float32)
    noise = ndimage.gaussian_filter(noise, 1, axes=(0, 1, 2))  # a network errs in blotches
    logits = 1.5 * np.eye(len(TISSUES), dtype=np.float32)[labels] + noise / noise.std()
    return Scan(logits[None], read("t1")[None, ..., None], labels[None])


def random_patch(scan: Scan, side: int, rng: np.random.Generator) -> Scan:
    """From the middle half of each axis, where the brain is."""
    starts = [rng.integers(n // 4, 3 * n // 4) - side // 2 for n in scan.labels.shape[1:]]
    return scan.part(*(slice(start, start + side) for start in starts))


@nnx.jit
def step(
    crf: jaxops.nnx.DenseCRF, optimizer: nnx.Optimizer[jaxops.nnx.DenseCRF], patch: Scan
) -> None:
    def loss(crf: jaxops.nnx.DenseCRF) -> jax.Array:
        return jaxops.cross_entropy(crf(patch.logits, patch.image), patch.labels)

    optimizer.update(crf, nnx.grad(loss)(crf))


def refine(crf: jaxops.nnx.DenseCRF, scan: Scan) -> np.ndarray:
    logits = nnx.jit(jaxops.nnx.DenseCRF.__call__)(crf, scan.logits, scan.image)
    return np.asarray(jnp.argmax(logits, -1))


def report(title: str, found: np.ndarray, labels: np.ndarray) -> None:
    dice = [
        2 * ((found == t) & (labels == t)).sum() / ((found == t).sum() + (labels == t).sum())
        for t in (1, 2)
    ]
    print(f"Dice, {title}: grey {dice[0]:.3f}, white {dice[1]:.3f}, mean {np.mean(dice):.3f}")


def save_picture(path: Path, scan: Scan, refined: np.ndarray) -> None:
    volumes = {
        "T1": scan.image[..., 0],
        "Noisy": scan.logits.argmax(-1),
        "Refined": refined,
        "Labels": scan.labels,
    }
    figure = Figure(figsize=(11, 7), layout="constrained")
    for column, (title, volume) in zip(figure.subplots(2, 4).T, volumes.items(), strict=True):
        column[0].set_title(title)
        for axes, axis in zip(column, (2, 0), strict=True):
            plane = volume[0].take(volume.shape[1 + axis] // 2, axis)
            axes.imshow(plane.T, cmap="gray", origin="lower", vmin=0, vmax=volume.max())
            axes.set_axis_off()
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser("python -m examples.brain_crf", description=__doc__)
    parser.add_argument("--steps", type=positive_int, default=150)
    parser.add_argument(
        "--crop",
        type=positive_int,
        help="voxels a side to refine; by default 64 on a CPU, and all on a GPU",
    )
    parser.add_argument("--output", type=picture_path, default="brain.png")
    options = parser.parse_args()

    print(f"Back end: {backend_name()}")
    scan = load_scan()
    middle = scan.labels.shape[1] // 2
    training, scored = scan.part(slice(middle)), scan.part(slice(middle, None))
    if crop := options.crop or (64 if jax.default_backend() == "cpu" else None):
        scored = scored.part(
            *(slice(max(n - crop, 0) // 2, (n + crop) // 2) for n in scored.labels.shape[1:])
        )

    # Training shrinks the sigmas, and so multiplies the vertices. A voxel never needs over five.
    capacity = 5 * max(scored.labels.size, PATCH**3)
    initial = jaxops.CRFParams(bilateral_color_sigma=10.0)
    crf = jaxops.nnx.DenseCRF(
        len(TISSUES), initial_params=initial, capacity=capacity, return_logits=True
    )
    optimizer = nnx.Optimizer(
        crf, optax.adam(optax.cosine_decay_schedule(0.1, options.steps)), wrt=nnx.Param
    )
    report("noisy", scored.logits.argmax(-1), scored.labels)
    report("untrained CRF", refine(crf, scored), scored.labels)
    rng = np.random.default_rng(0)
    for _ in trange(options.steps, desc="Training", unit="step"):
        step(crf, optimizer, random_patch(training, PATCH, rng))
    refined = refine(crf, scored)
    report("trained CRF", refined, scored.labels)
    save_picture(options.output, scored, refined)
    print(f"Saved {options.output}")


if __name__ == "__main__":
    main()
