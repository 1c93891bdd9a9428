"""Learns the depth of a real stereo pair from the photometric loss alone, beside a segmentation.

The true depth is used only to print the error. The pair has no class labels, so a rule on colour
derives three: red, dark and other. "Red" plays the class that may move.
"""

import argparse
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from matplotlib.figure import Figure
from tqdm import trange

import jaxops
from examples.command_line import backend_name, picture_path, positive_int
from examples.joint_depth import losses, stereo
from examples.joint_depth.network import Network

MOVING_CLASSES = (stereo.CLASSES.index("red"),)
IOU_THRESHOLD = 0.5  # SGDepth takes it from a quantile of the last epoch's values


def loss_of(
    model: Network, pair: stereo.Pair, labels: jax.Array, right_labels: jax.Array
) -> jax.Array:
    disparities, logits = model(pair.left)
    views = [pair.right]
    keep, _ = losses.static_pixels(
        disparities[0],
        pair.intrinsics,
        views,
        labels,
        [right_labels],
        IOU_THRESHOLD,
        MOVING_CLASSES,
    )
    weights = jnp.array([3.0, 1.5, 1.0])  # rare classes count for more
    segmentation = jaxops.cross_entropy(logits, labels, weights, ignore_index=stereo.IGNORED)
    return losses.depth_loss(disparities, pair.left, pair.intrinsics, views, keep) + segmentation


@nnx.jit
def step(model: Network, optimizer: nnx.Optimizer[Network], *batch: object) -> None:
    optimizer.update(model, nnx.grad(loss_of)(model, *batch))


@nnx.jit
def predict(model: Network, images: jax.Array) -> tuple[jax.Array, jax.Array]:
    disparities, logits = model(images)
    return losses.to_depth(disparities[0]), logits.argmax(-1)


def report(when: str, model: Network, pair: stereo.Pair, labels: jax.Array) -> None:
    depth, classes = predict(model, pair.left)
    error = np.nanmean(np.abs(depth - pair.depth) / pair.depth)
    accuracy = (classes == labels).sum() / (labels != stereo.IGNORED).sum()
    print(f"{when} training: relative depth error {error:.3f}, label accuracy {accuracy:.3f}")


def save_picture(path: Path, model: Network, pair: stereo.Pair) -> None:
    depth, classes = predict(model, pair.left)
    metres: dict[str, Any] = {"cmap": "turbo_r", "vmin": 2, "vmax": 5}
    panels = [
        ("Left picture", pair.left.clip(0, 1), {}),
        ("Predicted classes", classes, {"cmap": "Set1", "vmin": 0, "vmax": 8}),
        ("Learnt depth, 2 to 5 m", depth, metres),
        ("True depth", pair.depth, metres),
    ]
    figure = Figure(figsize=(10, 7.2), layout="constrained")
    for axes, (title, image, style) in zip(figure.subplots(2, 2).flat, panels, strict=True):
        axes.imshow(image[0], **style)
        axes.set(title=title, xticks=[], yticks=[])
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser("python -m examples.joint_depth", description=__doc__)
    parser.add_argument("--steps", type=positive_int, default=1000)
    parser.add_argument("--height", type=int, choices=(32, 64, 128, 256, 512), default=128)
    parser.add_argument("--output", type=picture_path, default="depth.png")
    options = parser.parse_args()

    print(f"Back end: {backend_name()}")
    pair = stereo.load((options.height, options.height * 3 // 2))
    labels, right_labels = map(stereo.derive_labels, (pair.left, pair.right.image))
    model = Network(len(stereo.CLASSES), nnx.Rngs(0))
    schedule = optax.warmup_cosine_decay_schedule(0, 3e-3, options.steps // 10, options.steps)
    optimizer = nnx.Optimizer(model, optax.adam(schedule), wrt=nnx.Param)

    report("Before", model, pair, labels)
    for _ in trange(options.steps, desc="Training", unit="step"):
        step(model, optimizer, pair._replace(depth=None), labels, right_labels)
    report("After", model, pair, labels)
    save_picture(options.output, model, pair)
    print(f"Saved {options.output}")


if __name__ == "__main__":
    main()
