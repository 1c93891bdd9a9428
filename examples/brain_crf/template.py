"""A DenseCRF learns to refine noisy tissue probabilities on a real brain volume.

The T1 image and the tissue maps are the ICBM 2009a template of the McConnell Brain Imaging Centre,
McGill University, as nilearn ships it. Each voxel's label is its likeliest tissue, and the noisy
logits are made from those labels. Training uses patches of one hemisphere, and Dice is scored on
the other; the template is symmetric, so only the noise there is new.
"""

import importlib.metadata
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from nibabel import affines
from scipy import ndimage
from tqdm import trange

import jaxops
from examples import writers
from examples.brain_crf.drawing import save_picture
from examples.readers.volumes import Volume, read_volume

TISSUES = ("other", "grey", "white")
PATCH = 32  # voxels a side, for training


class Scan(NamedTuple):
    logits: Any
    image: Any
    labels: Any

    def part(self, *slices: slice) -> "Scan":
        return Scan._make(array[:, *slices] for array in self)


def template(name: str) -> Volume:
    file = f"nilearn/datasets/data/mni_icbm152_{name}_tal_nlin_sym_09a_converted.nii.gz"
    return read_volume(Path(str(importlib.metadata.distribution("nilearn").locate_file(file))))


def load_scan(t1: Volume) -> Scan:
    def shares(volume: Volume) -> np.ndarray:
        return (volume.values[..., 0] / volume.values.max()).astype(np.float32)

    grey, white = shares(template("gm")), shares(template("wm"))
    labels = np.argmax([1 - grey - white, grey, white], 0).astype(np.uint8)
    noise = np.random.default_rng(0).standard_normal((*labels.shape, len(TISSUES)), np.float32)
    noise = ndimage.gaussian_filter(noise, 1, axes=(0, 1, 2))  # a network errs in blotches
    logits = 1.5 * np.eye(len(TISSUES), dtype=np.float32)[labels] + noise / noise.std()
    return Scan(logits[None], 255 * shares(t1)[None, ..., None], labels[None])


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


def train_and_refine(output: Path, steps: int, crop: int | None) -> Path:
    """Refines the middle `crop` voxels of each axis, or all. Returns the file of their labels."""
    t1 = template("t1")
    scan = load_scan(t1)
    middle = scan.labels.shape[1] // 2
    training, scored = scan.part(slice(middle)), scan.part(slice(middle, None))
    starts = [max(side - (crop or side), 0) // 2 for side in scored.labels.shape[1:]]
    scored = scored.part(*(slice(start, crop and start + crop) for start in starts))

    # Training shrinks the sigmas, and so multiplies the vertices. A voxel never needs over five.
    capacity = 5 * max(scored.labels.size, PATCH**3)
    initial = jaxops.CRFParams(bilateral_color_sigma=10.0)
    crf = jaxops.nnx.DenseCRF(
        len(TISSUES), initial_params=initial, capacity=capacity, return_logits=True
    )
    optimizer = nnx.Optimizer(
        crf, optax.adam(optax.cosine_decay_schedule(0.1, steps)), wrt=nnx.Param
    )
    report("noisy", scored.logits.argmax(-1), scored.labels)
    report("untrained CRF", refine(crf, scored), scored.labels)
    rng = np.random.default_rng(0)
    for _ in trange(steps, desc="Training", unit="step"):
        step(crf, optimizer, random_patch(training, PATCH, rng))
    refined = refine(crf, scored)
    report("trained CRF", refined, scored.labels)
    labels = {"Noisy": scored.logits.argmax(-1), "Refined": refined, "Labels": scored.labels}
    save_picture(output, scored.image[0], {title: array[0] for title, array in labels.items()})
    moved = t1.affine @ affines.from_matvec(np.eye(3), np.add(starts, (middle, 0, 0)))
    return writers.write_volume(
        output, "labels", refined[0].astype(np.uint8), t1._replace(affine=moved)
    )
