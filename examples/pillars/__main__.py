"""A small PointPillars learns to find cars in generated lidar sweeps, and draws them from above.

Given a scan of yours, in metres, it also looks for cars within 51 m of its middle. It has seen only
generated boxes, so on real data expect it to miss cars, and to take other things for them.
"""

import argparse
from pathlib import Path

import jax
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
from examples.pillars import scenes
from examples.pillars.model import Detections, PointPillars, detect, loss_of
from examples.pillars.scenes import REACH, Scene
from examples.readers import clouds

BATCH, SCAN_REACH = 4, 4 * REACH


@nnx.jit
def step(model: PointPillars, optimizer: nnx.Optimizer[PointPillars], batch: Scene) -> None:
    optimizer.update(model, nnx.grad(loss_of)(model, batch, REACH))


def report(found: Detections, truth: Scene) -> None:
    hits = jaxops.box3d_iou(truth.boxes, found.boxes, truth.is_real, found.scores > 0) > 0.5
    recall = hits.any(2).sum() / truth.is_real.sum()
    precision = hits.any(1).sum() / max(int((found.scores > 0).sum()), 1)
    print(f"At a 3-D IoU of 0.5: recall {recall:.3f}, precision {precision:.3f}")


def ground_below_middle(points: np.ndarray) -> np.ndarray:
    """The ground is the commonest height near the middle of a scan."""
    middle = np.median(points, 0)
    distances = np.abs(points - middle)[:, :2].max(1)
    near = points[distances <= max(REACH, np.median(distances)), 2]
    heights, counts = np.unique(np.round(near, 1), return_counts=True)
    return np.append(middle[:2], heights[counts.argmax()])


def save_picture(path: Path, views: list[tuple[np.ndarray, np.ndarray, np.ndarray]]) -> None:
    """Each view has its points, its true boxes and its detected ones."""
    figure = Figure(figsize=(4 * len(views), 4.4), layout="constrained")
    figure.suptitle("Detected cars (solid) and true ones (dotted), from above")
    for panel, (points, *boxes) in zip(figure.subplots(1, len(views)), views, strict=True):
        panel.scatter(
            *points[:, :2].T, 1, points[:, 2], linewidths=0, cmap="copper_r", vmin=-0.5, vmax=2
        )
        for own, colour, style in zip(boxes, ("tab:blue", "tab:red"), ":-", strict=True):
            corners = np.asarray(jaxops.rotated_boxes_to_polygons(own[:, [0, 1, 3, 4, 6]]))
            outlines = PolyCollection(
                [*corners], facecolors="none", edgecolors=colour, linestyles=style
            )
            panel.add_collection(outlines, autolim=False)
        panel.set_aspect("equal")
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser("python -m examples.pillars", description=__doc__)
    clouds.add_options(parser)
    parser.add_argument("--steps", type=positive_int, default=800)
    options = parse_with_output(parser, "pillars.png")
    scan = options.scan and read_or_stop(
        clouds.read_cloud, options.scan, options.columns, options.dtype
    )
    print_backend()

    rng, model = np.random.default_rng(0), PointPillars(nnx.Rngs(0))
    held_out = scenes.batch(16, rng)
    schedule = optax.cosine_decay_schedule(8e-3, options.steps)
    optimizer = nnx.Optimizer(
        model, optax.chain(optax.clip_by_global_norm(1), optax.adam(schedule)), wrt=nnx.Param
    )
    for _ in trange(options.steps, desc="Training", unit="step"):
        step(model, optimizer, scenes.batch(BATCH, rng))
    found = jax.device_get(detect(model, held_out.points, REACH))
    report(found, held_out)

    views = [
        (
            held_out.points[n],
            held_out.boxes[n, held_out.is_real[n]],
            found.boxes[n, found.scores[n] > 0],
        )
        for n in range(3)
    ]
    origin = np.zeros(3)
    if options.scan:
        # Map coordinates are moved to 0 in float64, and the boxes are moved back afterwards.
        origin = ground_below_middle(scan)
        points = (scan - origin)[(np.abs(scan - origin) < SCAN_REACH).all(1)].astype(np.float32)
        found = jax.device_get(detect(model, points[None], SCAN_REACH))
        views[0] = points, np.zeros((0, 7), np.float32), found.boxes[0, found.scores[0] > 0]
        print(
            f"{len(views[0][2])} cars among the {len(points)} of your {len(scan)} points in reach"
        )
    save_picture(options.output, views)
    rows = np.column_stack(
        [views[0][2] + np.pad(origin, (0, 4)), found.scores[0, found.scores[0] > 0]]
    )
    result = beside(options.output, "boxes.csv")
    np.savetxt(result, rows, "%.3f", ",", header="x,y,z,length,width,height,yaw,score", comments="")
    print(f"Saved {options.output}, and the boxes of its first panel as {result}")


if __name__ == "__main__":
    main()
