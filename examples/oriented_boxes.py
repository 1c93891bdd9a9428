"""A small point-set head learns oriented boxes round the coins of scikit-image's photograph.

Each training view stretches, turns and crops the photograph at random, so the coins become tilted
ellipses and their number varies. The true boxes are computed: the least rectangles round outlines
found by an edge detector.
"""

import argparse
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from matplotlib.figure import Figure
from scipy import ndimage
from skimage import data, feature, measure
from skimage.morphology import disk
from tqdm import trange

import jaxops
from examples.command_line import backend_name, picture_path, positive_int

SIDE, STRIDE = 96, 8  # of a view, and of the head's grid
POSITIVES = 3  # cells assigned to each object


class View(NamedTuple):
    image: jax.Array  # (SIDE, SIDE, 1)
    boxes: jax.Array  # (M, 4, 2), for every coin of the photograph
    present: jax.Array  # (M,): the others are padding


def find_coins() -> tuple[np.ndarray, np.ndarray]:
    """The photograph at half size, and 32 points (x, y) on each coin's outline."""
    photo = data.coins() / 255
    edges = ndimage.binary_closing(feature.canny(photo), disk(2))
    coins = ndimage.binary_opening(ndimage.binary_fill_holes(edges), disk(10))
    outlines = [
        c[np.linspace(0, len(c) - 1, 32, dtype=int), ::-1] for c in measure.find_contours(coins)
    ]
    return ndimage.gaussian_filter(photo, 1)[::2, ::2], np.stack(outlines) / 2


def random_view(photo: jax.Array, outlines: jax.Array, key: jax.Array) -> View:
    angle, stretch, x, y = jax.random.uniform(key, (4,))
    cos, sin = jnp.cos(2 * jnp.pi * angle), jnp.sin(2 * jnp.pi * angle)
    to_view = jnp.array([[cos, -sin], [sin, cos]]) * jnp.array(
        [1.0 + 0.3 * stretch, 0.7 - 0.15 * stretch]
    )
    middle = jnp.array(photo.shape[::-1]) * (0.3 + 0.4 * jnp.array([x, y]))
    pixels = jnp.stack(jnp.meshgrid(jnp.arange(SIDE), jnp.arange(SIDE)), -1) - SIDE / 2
    source = pixels @ jnp.linalg.inv(to_view).T + middle
    image = jax.scipy.ndimage.map_coordinates(photo, [source[..., 1], source[..., 0]], 1, cval=0.2)
    boxes = jaxops.min_area_polygons((outlines - middle) @ to_view.T + SIDE / 2)
    return View(image[..., None], boxes, (jnp.abs(boxes.mean(1) - SIDE / 2) < SIDE / 2).all(-1))


class Head(nnx.Module):
    """For each cell of a grid: nine points, and a logit for how well their hull fits an object."""

    def __init__(self, rngs: nnx.Rngs) -> None:
        plan = [(1, 16, 2), (16, 32, 2), (32, 64, 2), (64, 64, 1), (64, 64, 1)]
        self.convs = nnx.List(nnx.Conv(a, b, (3, 3), stride, rngs=rngs) for a, b, stride in plan)
        self.out = nnx.Linear(64, 19, kernel_init=nnx.initializers.zeros, rngs=rngs)

    def __call__(self, images: jax.Array) -> tuple[jax.Array, jax.Array]:
        x = 4 * images - 2
        for conv in self.convs:
            x = nnx.gelu(conv(x))
        x = self.out(x).reshape(len(images), -1, 19)
        steps = np.arange(STRIDE / 2, SIDE, STRIDE)
        centres = np.stack(np.meshgrid(steps, steps), -1).reshape(-1, 1, 2)
        # On a circle every point starts as a corner: the loss never moves an inner one.
        turns = np.linspace(0, 2 * np.pi, 9, endpoint=False)
        circle = np.stack([np.cos(turns), np.sin(turns)], -1)
        return centres + STRIDE * (circle + x[..., :18].reshape(*x.shape[:2], 9, 2)), x[..., 18] - 2


def loss_of(model: Head, views: View) -> jax.Array:
    points, logits = model(views.image)
    overlaps = jaxops.convex_iou(
        jax.lax.stop_gradient(points), views.boxes, mask2=views.present, masked_value=-1.0
    )  # (B, cells, M)
    best, cells = jax.lax.top_k(overlaps.swapaxes(1, 2), POSITIVES)
    chosen = jaxops.take_rows(points, cells.reshape(len(cells), -1)).reshape(*cells.shape, 9, 2)
    fit = jaxops.convex_giou_loss(chosen, views.boxes[:, :, None], best > 0)
    quality = optax.sigmoid_binary_cross_entropy(logits, overlaps.max(-1).clip(0) ** 2)
    return fit.sum() / jnp.maximum((best > 0).sum(), 1) + 2 * quality.mean()


@nnx.jit
def detect(model: Head, views: View) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The boxes that survive NMS, which of them are real, and their mean IoU with the objects."""
    points, logits = model(views.image)
    boxes = jaxops.min_area_polygons(points)
    kept = jaxops.polygon_nms(
        boxes, jax.nn.sigmoid(logits), iou_threshold=0.1, max_output_size=32, score_threshold=0.1
    )
    boxes, real = jaxops.take_rows(boxes, kept.indices), kept.indices >= 0
    best = jaxops.convex_iou(views.boxes, boxes, views.present, real).max(-1)
    return boxes, real, best.sum() / views.present.sum()


def save_picture(path: Path, views: View, boxes: jax.Array, real: jax.Array) -> None:
    figure = Figure(figsize=(12, 4.4), layout="constrained")
    figure.suptitle("Detected boxes (solid) and true ones (dotted), on views not trained on")
    for n, panel in enumerate(figure.subplots(1, 3)):
        panel.imshow(views.image[n, ..., 0], cmap="gray")
        panel.set(xticks=[], yticks=[], xlim=(0, SIDE - 1), ylim=(SIDE - 1, 0))
        for shapes, style in ((views.boxes[n][views.present[n]], "c:"), (boxes[n][real[n]], "y-")):
            for corners in np.asarray(shapes):
                panel.plot(*corners[[0, 1, 2, 3, 0]].T, style)
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser("python -m examples.oriented_boxes", description=__doc__)
    parser.add_argument("--steps", type=positive_int, default=1500)
    parser.add_argument("--output", type=picture_path, default="boxes.png")
    options = parser.parse_args()

    photo, outlines = map(jnp.asarray, find_coins())
    print(f"Back end: {backend_name()}; {len(outlines)} coins found.")

    def views_for(key: jax.Array, count: int) -> View:
        return jax.vmap(lambda key: random_view(photo, outlines, key))(jax.random.split(key, count))

    model = Head(nnx.Rngs(0))
    schedule = optax.cosine_decay_schedule(3e-3, options.steps)
    optimizer = nnx.Optimizer(model, optax.adam(schedule), wrt=nnx.Param)

    @nnx.jit
    def step(model: Head, optimizer: nnx.Optimizer[Head], key: jax.Array) -> None:
        optimizer.update(model, nnx.grad(loss_of)(model, views_for(key, 8)))

    held_out = jax.jit(views_for, static_argnums=1)(jax.random.key(0), 16)
    print(f"Mean IoU before training: {detect(model, held_out)[2]:.3f}")
    for index in trange(options.steps, desc="Training", unit="step"):
        step(model, optimizer, jax.random.key(1 + index))
    boxes, real, iou = detect(model, held_out)
    print(f"Mean IoU after training: {iou:.3f}")
    save_picture(options.output, held_out, boxes, real)
    print(f"Saved {options.output}")


if __name__ == "__main__":
    main()
