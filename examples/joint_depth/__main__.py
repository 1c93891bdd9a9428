"""Learns the depth of a real stereo pair from the photometric loss alone, beside a segmentation.

The pair is yours, rectified and with its calibration, or else scikit-image's motorcycle, whose true
depth is used only to print the error. A pair has no class labels, so a rule on colour derives
three: red, dark and other. "Red" plays the class that may move.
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
from examples import writers
from examples.command_line import parse_with_output, positive_int, print_backend, read_or_stop
from examples.joint_depth import losses, stereo
from examples.joint_depth.network import FIRST_LOGIT, Network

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
    if pair.depth is None:
        errors = pair.right.error(pair.left, depth, pair.intrinsics, jaxops, masked=False)
        error = f"photometric error {errors.mean():.3f}"
    else:
        error = f"relative depth error {np.nanmean(np.abs(depth - pair.depth) / pair.depth):.3f}"
    accuracy = (classes == labels).sum() / (labels != stereo.IGNORED).sum()
    print(f"{when} training: {error}, label accuracy {accuracy:.3f}")


def save_picture(path: Path, pair: stereo.Pair, depth: jax.Array, classes: jax.Array) -> None:
    near, far = np.nanpercentile(depth if pair.depth is None else pair.depth, [1, 99])
    metres: dict[str, Any] = {"cmap": "turbo_r", "vmin": near, "vmax": far}
    panels = [
        ("Left picture", pair.left.clip(0, 1), {}),
        ("Predicted classes", classes, {"cmap": "Set1", "vmin": 0, "vmax": 8}),
        (f"Learnt depth, {near:.3g} to {far:.3g} m", depth, metres),
        ("Right picture", pair.right.image.clip(0, 1), {})
        if pair.depth is None
        else ("True depth", pair.depth, metres),
    ]
    figure = Figure(figsize=(10, 7.2), layout="constrained")
    for axes, (title, image, style) in zip(figure.subplots(2, 2).flat, panels, strict=True):
        axes.imshow(image[0], **style)
        axes.set(title=title, xticks=[], yticks=[])
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser("python -m examples.joint_depth", description=__doc__)
    add = parser.add_argument
    add("--pair", nargs=2, type=Path, metavar=("LEFT", "RIGHT"), help="rectified pictures")
    add("--calibration", type=Path, metavar="FILE", help="of the pair, as Middlebury's or KITTI's")
    add("--steps", type=positive_int, default=1000)
    add("--height", type=int, choices=(32, 64, 128, 256, 512), default=128)
    options = parse_with_output(parser, "depth.png")
    if bool(options.pair) != bool(options.calibration):
        parser.error("--pair and --calibration go together")

    print_backend()
    scene, unit = stereo.motorcycle(), 1.0
    if options.pair:
        scene = read_or_stop(stereo.read, *options.pair, options.calibration)
        # Lengths are measured in a unit at which the fresh network sees the scene's usual depth.
        usual = read_or_stop(lambda _: scene.usual_depth(), options.pair[0])
        unit = usual / float(losses.to_depth(nnx.sigmoid(FIRST_LOGIT)))
    height, width = scene.left.shape[:2]
    pair = scene.resized(
        options.height, 16 * max(round(options.height * width / height / 16), 1), unit
    )
    labels, right_labels = map(stereo.derive_labels, (pair.left, pair.right.image))
    model = Network(len(stereo.CLASSES), nnx.Rngs(0))
    schedule = optax.warmup_cosine_decay_schedule(0, 3e-3, options.steps // 10, options.steps)
    optimizer = nnx.Optimizer(model, optax.adam(schedule), wrt=nnx.Param)

    report("Before", model, pair, labels)
    for _ in trange(options.steps, desc="Training", unit="step"):
        step(model, optimizer, pair._replace(depth=None), labels, right_labels)
    report("After", model, pair, labels)
    depth, classes = predict(model, pair.left)
    save_picture(options.output, pair, unit * depth, classes)
    metres = np.asarray(jax.image.resize(unit * depth[0], (height, width), "bilinear"), np.float32)
    result = writers.write_picture(options.output, "metres", metres[..., None])
    print(f"Saved {options.output} and {result}")


if __name__ == "__main__":
    main()
