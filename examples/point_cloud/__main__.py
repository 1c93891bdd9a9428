"""A MinkUNet learns to segment a point cloud, on parts of varying size with one compilation.

The cloud is your scan, or else the depth of scikit-image's stereo pair. Neither has classes, so a
rule derives some: it fits a plane to each point's 24 nearest neighbours, and calls the point rough
if they lie far from it, and else level or upright. Slopes in between are ignored. The network sees
only the voxels, and where in them the points lie.
"""

import argparse
import math
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from matplotlib.colors import to_rgba_array
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from tqdm import trange

import jaxops
from examples import writers
from examples.command_line import (
    parse_with_output,
    positive_int,
    positive_number,
    print_backend,
    read_or_stop,
)
from examples.point_cloud import clouds
from examples.point_cloud.clouds import CLASSES, IGNORED, Cloud
from examples.readers import clouds as readers


def voxelize(cloud: Cloud, voxel_size: float, capacity: int | None = None) -> jaxops.SparseTensor:
    inside = cloud.points / voxel_size % 1 - 0.5
    features = jnp.pad(inside, ((0, 0), (0, 1)), constant_values=1)
    return jaxops.voxelize(
        cloud.points, features, mask=cloud.mask, voxel_size=voxel_size, capacity=capacity
    )[0]


class Segmenter(nnx.Module):
    def __init__(self, voxel_size: float, width: float, rngs: nnx.Rngs) -> None:
        self.voxel_size = voxel_size
        self.backbone = jaxops.nnx.MinkUNet(4, width_multiplier=width, rngs=rngs)
        self.head = nnx.Linear(int(96 * width), len(CLASSES), rngs=rngs)

    def required_capacities(self, cloud: Cloud) -> tuple[int, ...]:
        """The voxels of a cloud, then those of each coarser level."""
        x = voxelize(cloud, self.voxel_size)
        return int(x.required), *self.backbone.required_capacities(x)

    def __call__(self, cloud: Cloud, capacities: tuple[int, ...]) -> tuple[jax.Array, jax.Array]:
        """Each point's logits, and whether any level overflowed, which makes them all NaN."""
        x = voxelize(cloud, self.voxel_size, capacities[0])
        y = self.backbone(x, capacities=capacities[1:])[-1]
        y = y.replace(features=self.head(y.features))
        logits = jaxops.devoxelize(y, cloud.points, mask=cloud.mask, voxel_size=self.voxel_size)
        return logits, y.overflow


@nnx.jit(static_argnums=3)
def step(
    model: Segmenter, optimizer: nnx.Optimizer[Segmenter], cloud: Cloud, capacities: tuple[int, ...]
) -> jax.Array:
    print("Compiling the training step")  # this runs while tracing only

    def loss(model: Segmenter) -> tuple[jax.Array, jax.Array]:
        logits, overflow = model(cloud, capacities)
        labels = jnp.where(cloud.mask, cloud.labels, IGNORED)
        return jaxops.cross_entropy(logits, labels, ignore_index=IGNORED), overflow

    gradients, overflow = nnx.grad(loss, has_aux=True)(model)
    optimizer.update(model, gradients)
    return overflow


def stop_if(overflow: jax.Array, model: Segmenter, cloud: Cloud) -> None:
    if overflow:
        sys.exit(f"Overflow: a cloud needs {model.required_capacities(cloud)}. Raise --margin.")


def segment(title: str, model: Segmenter, cloud: Cloud, capacities: tuple[int, ...]) -> np.ndarray:
    frozen = nnx.view(model, use_running_average=True)
    logits, overflow = nnx.jit(Segmenter.__call__, static_argnums=2)(frozen, cloud, capacities)
    stop_if(overflow, model, cloud)
    found = np.argmax(np.asarray(logits), -1)
    print(f"{title}: accuracy {(found == cloud.labels)[cloud.labels != IGNORED].mean():.3f}")
    return found


def save_picture(path: Path, cloud: Cloud, found: np.ndarray) -> None:
    x, y, z = cloud.points.T
    colours = to_rgba_array(["tab:blue", "tab:orange", "tab:green", "lightgrey"])
    order = np.argsort(0.3 * z - x)  # the nearest last
    figure = Figure(figsize=(12, 9), layout="constrained")
    views = {"from the side": (-y, z + 0.3 * x), "from above": (-y, x)}
    for row, (view, plane) in zip(figure.subplots(2, 2), views.items(), strict=True):
        for axes, title, labels in zip(
            row, ("Rule", "Network"), (cloud.labels, found), strict=True
        ):
            shades = colours[np.minimum(labels[order], len(CLASSES))]
            axes.scatter(*(side[order] for side in plane), 3, shades, linewidths=0)
            axes.set(title=f"{title}, {view}", aspect="equal")
    patches = [Patch(color=c, label=n) for c, n in zip(colours, (*CLASSES, "ignored"), strict=True)]
    figure.legend(handles=patches, loc="outside lower center", ncols=len(patches))
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser("python -m examples.point_cloud", description=__doc__)
    on_cpu = jax.default_backend() == "cpu"
    readers.add_options(parser)
    parser.add_argument("--points", type=positive_int, default=20_000 if on_cpu else 150_000)
    parser.add_argument("--voxel-size", type=positive_number, help="by default the points' spacing")
    parser.add_argument("--width", type=float, choices=(0.25, 0.5, 1), default=0.25)
    parser.add_argument("--margin", type=positive_number, default=1.2, help="of the capacities")
    parser.add_argument("--steps", type=positive_int, default=200)
    options = parse_with_output(parser, "cloud.png")
    if options.scan:
        points = read_or_stop(readers.read_cloud, options.scan, options.columns, options.dtype)
        distinct = read_or_stop(lambda _: clouds.distinct(points), options.scan)
    else:
        distinct = points = clouds.from_stereo_pair()

    print_backend()
    rng = np.random.default_rng(0)
    chosen = rng.permutation(distinct)[: max(options.points, clouds.NEIGHBOURS)]
    cloud, spacing = clouds.labelled(chosen)
    model = Segmenter(options.voxel_size or spacing, options.width, nnx.Rngs(0))
    schedule = optax.cosine_decay_schedule(0.01, options.steps)
    optimizer = nnx.Optimizer(model, optax.adam(schedule), wrt=nnx.Param)

    # Measure the largest cloud, and leave room: turned, it falls into other voxels.
    needs = model.required_capacities(cloud)
    capacities = tuple(math.ceil(options.margin * (need + 8)) for need in needs)
    print(f"{len(cloud.points)} points need capacities of {needs}, and get {capacities}")

    segment("Before training", model, cloud, capacities)
    for _ in trange(options.steps, desc="Training", unit="step"):
        part = clouds.random_part(cloud, rng)
        stop_if(step(model, optimizer, part, capacities), model, part)
    found = segment("After training", model, cloud, capacities)
    save_picture(options.output, cloud, found)
    # Every point of the scan takes the label of the nearest one that was segmented.
    labels = found[np.asarray(jaxops.knn(points, chosen, k=1).indices[:, 0])]
    result = writers.write_labelled_cloud(options.output, points, labels)
    print(f"Saved {options.output} and {result}, whose labels count through {', '.join(CLASSES)}")


if __name__ == "__main__":
    main()
