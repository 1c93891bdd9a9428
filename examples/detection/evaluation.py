"""Detections in COCO's format, their average precision, and a picture of them."""

import contextlib
import io
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from pycocotools.cocoeval import COCOeval

from examples.detection.datasets import Dataset, Entry, indexed

_MOST_DETECTIONS = 100  # of an image, as COCO counts them


def detections(
    dataset: Dataset, rows: np.ndarray, scores: np.ndarray, boxes: np.ndarray
) -> list[Entry]:
    """The best pairs of a query and a class in each of these images, in the image's own pixels."""
    images, categories = list(dataset.coco.imgs.values()), list(dataset.coco.cats)
    found = []
    for row, own_scores, own_boxes in zip(rows, scores, boxes, strict=True):
        image = images[row]
        best = np.argsort(-own_scores, axis=None)[:_MOST_DETECTIONS]
        for query, label in zip(*np.unravel_index(best, own_scores.shape), strict=True):
            centre, sides = own_boxes[query].reshape(2, 2) * [image["width"], image["height"]]
            entry = {"image_id": image["id"], "category_id": categories[label]}
            box = np.concatenate([centre - sides / 2, sides]).round(2).tolist()
            found.append(entry | {"bbox": box, "score": float(own_scores[query, label])})
    return found


def average_precision(dataset: Dataset, found: list[Entry]) -> tuple[float, float] | None:
    """Over IoU thresholds from 0.5 to 0.95, and at 0.5. It is `None` with nothing to find."""
    truth = dataset.coco
    results = indexed(truth.dataset["images"], found, truth.dataset["categories"])
    evaluation = COCOeval(truth, results, "bbox")
    evaluation.params.imgIds = list({entry["image_id"] for entry in found})
    with contextlib.redirect_stdout(io.StringIO()):
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return None if evaluation.stats[0] < 0 else (evaluation.stats[0], evaluation.stats[1])


def draw(dataset: Dataset, rows: np.ndarray, found: list[Entry], path: Path) -> None:
    """Up to eight of the images, with the detections that score over 0.5."""
    images, categories = list(dataset.coco.imgs.values()), dataset.coco.cats
    figure = Figure((12, 6), layout="constrained")
    for place, row in enumerate(rows[:8], 1):
        image, axes = images[row], figure.add_subplot(2, 4, place)
        axes.imshow(dataset.images[row], extent=(0, image["width"], image["height"], 0))
        axes.set_axis_off()
        for entry in found:
            if entry["image_id"] == image["id"] and entry["score"] > 0.5:
                (x, y, width, height), name = (
                    entry["bbox"],
                    categories[entry["category_id"]]["name"],
                )
                axes.add_patch(Rectangle((x, y), width, height, fill=False, color="white"))
                text = f"{name} {entry['score']:.2f}"
                axes.text(x, y, text, color="white", va="bottom", clip_on=True, parse_math=False)
    figure.savefig(path)
