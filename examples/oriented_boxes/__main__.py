"""A small point-set head learns oriented boxes, from your pictures and DOTA's label files.

It learns one class: a category that you name, or all objects. Without your data it finds the coins
of scikit-image's photograph. Each training view then stretches the photograph too, so that the
coins become tilted ellipses, whose true boxes are the least rectangles round their outlines.
"""

import argparse
import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from tqdm import trange

import jaxops
from examples.command_line import (
    beside,
    parse_with_output,
    positive_int,
    print_backend,
    read_or_stop,
)
from examples.oriented_boxes import scenes
from examples.oriented_boxes.head import Detections, Head, View, detect, loss_of
from examples.oriented_boxes.scenes import Patch, Scene

SIDE, BATCH = 96, 8  # of the training views


def random_view(patch: Patch, key: jax.Array, *, stretches: bool) -> View:
    """Turns and crops a patch."""
    angle, stretch, x, y = jax.random.uniform(key, (4,))
    cos, sin = jnp.cos(2 * jnp.pi * angle), jnp.sin(2 * jnp.pi * angle)
    scales = (
        [1.0 + 0.3 * stretch, 0.7 - 0.15 * stretch] if stretches else [0.85 + 0.3 * stretch] * 2
    )
    to_view = jnp.array([[cos, -sin], [sin, cos]]) * jnp.array(scales)
    middle = jnp.array(patch.picture.shape[1::-1]) * (0.3 + 0.4 * jnp.array([x, y]))
    pixels = jnp.stack(jnp.meshgrid(jnp.arange(SIDE), jnp.arange(SIDE)), -1) - SIDE / 2
    source = pixels @ jnp.linalg.inv(to_view).T + middle
    image = jaxops.grid_sample(
        patch.picture - scenes.BACKGROUND, source, normalized=False, align_corners=True
    )
    boxes = jaxops.min_area_polygons((patch.outlines - middle) @ to_view.T + SIDE / 2)
    is_inside = (jnp.abs(boxes.mean(1) - SIDE / 2) < SIDE / 2).all(-1)
    return View(image + scenes.BACKGROUND, boxes, is_inside & patch.is_real)


@functools.partial(jax.jit, static_argnames="stretches")
def random_views(patches: list[Patch], seed: int, *, stretches: bool) -> View:
    stacked = jax.tree.map(lambda *arrays: jnp.stack(arrays), *patches)
    keys = jax.random.split(jax.random.key(seed), len(patches))
    return jax.vmap(functools.partial(random_view, stretches=stretches))(stacked, keys)


def whole_view(scene: Scene) -> View:
    """A batch of one. It has one more box, as padding, since a scene may have none."""
    boxes = np.pad(scene.outlines, ((0, 1), (0, 0), (0, 0))).astype(np.float32)
    view = scene.picture.astype(np.float32), boxes, np.arange(len(boxes)) < len(scene.outlines)
    return View._make(jnp.asarray(array[None]) for array in view)


@nnx.jit
def step(model: Head, optimizer: nnx.Optimizer[Head], views: View) -> None:
    optimizer.update(model, nnx.grad(loss_of)(model, views))


def evaluate(when: str, model: Head, batches: list[View]) -> list[Detections]:
    found = [detect(model, views) for views in batches]
    objects = sum(int(views.present.sum()) for views in batches)
    total = sum(float(own.ious.sum()) for own in found)
    print(f"Mean IoU {when} training: {total / max(objects, 1):.3f}, over {objects} objects")
    return found


def save_picture(path: Path, batches: list[View], found: list[Detections]) -> None:
    shown = [
        jax.device_get(jax.tree.map(lambda array, n=n: array[n], pair))
        for pair in zip(batches[:3], found, strict=False)
        for n in range(min(len(pair[0].image), 3))
    ][:3]
    figure = Figure(figsize=(12, 4.4 if len(shown) > 1 else 9), layout="constrained")
    figure.suptitle("Detected boxes (solid) and true ones (dotted)")
    for panel, (view, own) in zip(
        figure.subplots(1, len(shown), squeeze=False)[0], shown, strict=True
    ):
        panel.imshow(view.image.clip(0, 1))
        panel.set(xticks=[], yticks=[])
        for boxes, colour, style in (
            (view.boxes[view.present], "c", ":"),
            (own.boxes[own.scores > 0], "y", "-"),
        ):
            outlines = PolyCollection(boxes, facecolors="none", edgecolors=colour, linestyles=style)
            panel.add_collection(outlines, autolim=False)
    figure.savefig(path)


def write_results(path: Path, tested: list[Scene], found: list[Detections]) -> None:
    """As DOTA's evaluation takes them: the picture's name, the score and four corners."""
    with path.open("w", encoding="utf-8") as file:
        for scene, own in zip(tested, jax.device_get(found), strict=True):
            for corners, score in zip(
                own.boxes[own.scores > 0], own.scores[own.scores > 0], strict=True
            ):
                numbers = " ".join(f"{n:.1f}" for n in (corners.ravel() + 0.5) / scene.scale - 0.5)
                print(f"{scene.name} {score:.3f} {numbers}", file=file)


def main() -> None:
    parser = argparse.ArgumentParser("python -m examples.oriented_boxes", description=__doc__)
    add = parser.add_argument
    add("--images", type=Path, metavar="FOLDER", help="a tenth of them are held out")
    add(
        "--labels", type=Path, metavar="FOLDER", help="a .txt for each picture; by default --images"
    )
    add("--category", help="the one to learn, and not all objects")
    add("--steps", type=positive_int, default=1500)
    options = parse_with_output(parser, "boxes.png")
    if (options.labels or options.category) and not options.images:
        parser.error("--labels and --category need --images")
    for folder in (options.images, options.labels):
        if folder and not folder.is_dir():
            parser.error(f"{folder} is not a folder")
    print_backend()

    rng = np.random.default_rng(0)
    if options.images:
        every = read_or_stop(
            scenes.read, options.images, options.labels or options.images, options.category
        )
        every = [every[number] for number in rng.permutation(len(every))]
        tested = every[: max(len(every) // 10, 1)]
        training = every[len(tested) :] or every
        print(
            f"Training on {len(training)} of {len(every)} pictures, scaled by {every[0].scale:.2f}"
        )
        held_out = [*map(whole_view, tested)]
    else:
        training = tested = [scenes.coins()]
        held_out = [random_views([scenes.whole(training[0])] * 16, 0, stretches=True)]

    model = Head(nnx.Rngs(0))
    schedule = optax.cosine_decay_schedule(3e-3, options.steps)
    optimizer = nnx.Optimizer(model, optax.adam(schedule), wrt=nnx.Param)
    evaluate("before", model, held_out)
    for index in trange(options.steps, desc="Training", unit="step"):
        patches = [
            scenes.random_patch(training, rng) if options.images else scenes.whole(training[0])
            for _ in range(BATCH)
        ]
        step(model, optimizer, random_views(patches, 1 + index, stretches=not options.images))
    found = evaluate("after", model, held_out)

    save_picture(options.output, held_out, found)
    results = beside(options.output, "detections.txt")
    write_results(results, tested, [detect(model, whole_view(scene)) for scene in tested])
    print(f"Saved {options.output} and {results}")


if __name__ == "__main__":
    main()
