"""Trains a small Deformable DETR on generated scenes, or on images with COCO annotations.

The whole step, with its attention, matching and GIoU loss, is one compiled program. A tenth of the
images are held out, and their detections are scored by pycocotools, drawn, and saved as JSON.
"""

import argparse
import json
import sys
from pathlib import Path

import jax
import numpy as np
import optax
from flax import nnx

from examples.command_line import beside, parse_with_output, positive_int, print_backend
from examples.detection import datasets, evaluation
from examples.detection.datasets import Dataset
from examples.detection.loss import batch_loss
from examples.detection.model import Detector


@nnx.jit
def train_step(
    model: Detector,
    optimizer: nnx.Optimizer[Detector],
    images: jax.Array,
    boxes: jax.Array,
    labels: jax.Array,
) -> jax.Array:
    def loss_of(model: Detector) -> jax.Array:
        proposals, stages = model(images)
        return batch_loss(proposals, stages, boxes, labels)

    loss, gradients = nnx.value_and_grad(loss_of)(model)
    optimizer.update(model, gradients)
    return loss


@nnx.jit
def predict(model: Detector, images: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The last layer's scores and boxes. As in DETR, no NMS follows."""
    _, stages = model(images)
    return jax.nn.sigmoid(stages.logits[-1]), stages.boxes[-1]


def train(dataset: Dataset, rows: np.ndarray, steps: int, batch: int) -> Detector:
    queries = max(20, 2 * dataset.labels.shape[1])
    model = Detector(len(dataset.coco.cats), queries, nnx.Rngs(0))
    rate = optax.warmup_cosine_decay_schedule(0, 2e-3, steps // 20, steps + 1)
    method = optax.chain(optax.clip_by_global_norm(1), optax.adamw(rate))
    optimizer, rng = nnx.Optimizer(model, method, wrt=nnx.Param), np.random.default_rng(0)
    for step in range(1, steps + 1):
        chosen = rng.choice(rows, batch)
        loss = train_step(
            model, optimizer, dataset.images[chosen], dataset.boxes[chosen], dataset.labels[chosen]
        )
        if step % 100 == 0 or step == steps:
            print(f"Step {step}: loss {loss:.3f}", flush=True)
    return model


def load(options: argparse.Namespace) -> Dataset:
    if options.annotations is None:
        return datasets.generated(2000, options.size)
    try:
        folder = options.images or options.annotations.parent
        dataset = datasets.read(options.annotations, folder, options.size)
    except json.JSONDecodeError as error:
        sys.exit(f"Cannot use {options.annotations}: it is not JSON. {error}")
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot use {options.annotations}: {error}")
    if len(dataset.images) < 2:
        sys.exit(
            f"Cannot use {options.annotations}: it needs an image to train on and one to test."
        )
    return dataset


def main() -> None:
    parser = argparse.ArgumentParser("python -m examples.detection", description=__doc__)
    add = parser.add_argument
    add("--annotations", type=Path, metavar="FILE", help="in COCO's JSON format")
    add("--images", type=Path, metavar="FOLDER", help="by default, that of the annotations")
    add("--size", type=positive_int, default=64, help="the side to which images are resized")
    add("--steps", type=positive_int, default=1000)
    add("--batch", type=positive_int, default=8)
    options = parse_with_output(parser, "detection.png")
    results = beside(options.output, "detections.json")
    if options.images and not options.annotations:
        parser.error("--images needs --annotations")
    if options.size < 32:
        parser.error("--size must be at least 32")
    print_backend()

    dataset = load(options)
    order = np.random.default_rng(0).permutation(len(dataset.images))
    held_out, rows = np.split(order, [max(len(order) // 10, 1)])
    print(f"{len(order)} images, {(dataset.labels >= 0).sum()} objects; {len(held_out)} held out")
    model = train(dataset, rows, options.steps, options.batch)

    found = []
    for chosen in np.array_split(held_out, range(32, len(held_out), 32)):
        scores, boxes = jax.device_get(predict(model, jax.device_put(dataset.images[chosen])))
        found += evaluation.detections(dataset, chosen, scores, boxes)
    if precision := evaluation.average_precision(dataset, found):
        print("Average precision {:.3f}, and at IoU 0.5 {:.3f}".format(*precision))
    else:
        print("The held-out images have no objects, so there is no average precision.")
    results.write_text(json.dumps(found))
    evaluation.draw(dataset, held_out, found, options.output)
    print(f"Saved {options.output} and {results}")


if __name__ == "__main__":
    main()
