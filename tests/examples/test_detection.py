"""The Deformable DETR example, on a folder with COCO annotations."""

import json
import re

import cv2
import numpy as np
import pytest

from examples.detection import datasets, evaluation


def save(folder, count=2, change=lambda content: None, encoding="utf-8"):
    """Generated scenes at twice their width, with ids as labelling tools give them."""
    scenes = datasets.generated(count, 32)
    content = scenes.coco.dataset
    for image, picture in zip(content["images"], scenes.images, strict=True):
        image |= {"id": f"im{image['id']}", "file_name": f"é{image['id']}.png", "width": 64}
        cv2.imencode(".png", picture[..., ::-1].repeat(2, 1))[1].tofile(folder / image["file_name"])
    for category in content["categories"]:
        category["id"] = 90 - 7 * category["id"]
    content["annotations"] = [
        {
            "id": number,
            "image_id": f"im{entry['image_id']}",
            "category_id": 90 - 7 * entry["category_id"],
            "bbox": np.multiply(entry["bbox"], [2, 1, 2, 1]).tolist(),
        }
        for number, entry in enumerate(content["annotations"])
    ]
    change(content)
    (folder / "coco.json").write_text(json.dumps(content, ensure_ascii=False), encoding)
    return scenes


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_saved_folder_reads_back_and_its_own_boxes_score_1(tmp_path, encoding):
    scenes = save(tmp_path, encoding=encoding)
    dataset = datasets.read(tmp_path / "coco.json", tmp_path, 32)
    for got, expected in zip(dataset[1:], scenes[1:], strict=True):
        np.testing.assert_allclose(got, expected)
    scores = np.float32(dataset.labels[..., None] == np.arange(3))
    found = evaluation.detections(dataset, np.arange(2), scores, dataset.boxes)
    assert evaluation.average_precision(dataset, found) == pytest.approx((1, 1))


def test_a_name_as_windows_and_macos_write_it(tmp_path):
    name = {"file_name": ".\\e\N{COMBINING ACUTE ACCENT}0.png"}
    scenes = save(tmp_path, change=lambda content: content["images"][0].update(name))
    dataset = datasets.read(tmp_path / "coco.json", tmp_path, 32)
    np.testing.assert_array_equal(dataset.images, scenes.images)


@pytest.mark.parametrize(
    ("entries", "changes", "message"),
    [
        ("images", {"width": 32, "height": 64}, "shows as 64 x 32, but was annotated at 32 x 64"),
        ("images", {"file_name": "coco.json"}, "is not an image"),
        ("images", {"id": "im1"}, "the same id"),
        ("annotations", {"bbox": []}, r"\[x, y, width, height\]"),
        ("annotations", {"category_id": 1}, "category_id 1, but none of the categories"),
    ],
)
def test_annotations_that_do_not_fit_are_named(tmp_path, entries, changes, message):
    save(tmp_path, change=lambda content: content[entries][0].update(changes))
    with pytest.raises(ValueError, match=message):
        datasets.read(tmp_path / "coco.json", tmp_path, 32)


def test_it_learns_to_detect(run_example, tmp_path):
    save(tmp_path, 300)
    options = ["--size", 32, "--steps", 250, "--output", tmp_path / "found.png"]
    printed = run_example("detection", "--annotations", tmp_path / "coco.json", *options)
    assert float(re.search(r"at IoU 0.5 ([\d.]+)", printed)[1]) > 0.2
    found = json.loads((tmp_path / "found.detections.json").read_text())
    assert len({entry["image_id"] for entry in found}) == 30
    assert cv2.imread(str(tmp_path / "found.png")).std() > 10
