"""Each example on a user's files, and the result that it writes."""

import re

import cv2
import jax
import nibabel
import numpy as np
import plyfile
import pytest
import skimage.data
import tifffile
from flax import nnx
from scipy import ndimage

import jaxops
from examples.joint_depth import stereo
from examples.keypoints import network
from examples.pillars import scenes as lidar
from examples.readers.pictures import read_picture

RNG = np.random.default_rng(0)


@pytest.mark.parametrize(("name", "hole"), [("depth.png", 0), ("depth.tif", np.nan)])
def test_a_depth_map_keeps_its_holes_edges_and_units(run_example, tmp_path, name, hole):
    truth = np.where(np.arange(40) < 20, 1000.0, 3000).reshape(1, 40).repeat(30, 0)
    depth, is_hole = truth + RNG.normal(0, 20, truth.shape), RNG.random(truth.shape) < 0.1
    depth = np.where(is_hole, hole, depth).astype(np.uint16 if hole == 0 else np.float32)
    cv2.imwrite(str(tmp_path / name), depth)
    run_example("smooth_photo", "--image", tmp_path / name, "--output", tmp_path / "a.png")
    result = read_picture(tmp_path / name.replace("depth", "a.filtered")).values[..., 0]
    np.testing.assert_array_equal(result[is_hole], depth[is_hole], strict=True)
    assert np.std((result - truth)[~is_hole]) < 6


@pytest.mark.parametrize(
    ("example", "options", "name"),
    [
        ("smooth_photo", ["--image"], "a.png"),
        ("smooth_photo", ["--image"], "a.filtered.png"),
        ("registration", ["--pair", "fixed.png"], "a.png"),
        ("detection", ["--annotations"], "a.detections.json"),
    ],
)
def test_no_result_replaces_an_input(run_example, tmp_path, capsys, example, options, name):
    with pytest.raises(SystemExit):
        run_example(example, *options, tmp_path / name, "--output", tmp_path / "a.png")
    assert "could replace" in capsys.readouterr().err


@pytest.mark.parametrize("kind", ["labels", "probabilities"])
def test_a_ct_volume_s_rough_labels_are_refined_in_place(run_example, tmp_path, kind):
    spacing = np.array([0.7, 0.7, 2.5])
    affine = nibabel.affines.from_matvec(np.diag(spacing * [-1, 1, 1]), [90, -120, 40])
    places = np.moveaxis(np.indices((40, 36, 12)), 0, -1) * spacing
    truth, rough = (np.linalg.norm(places - centre, axis=-1) < 9 for centre in (13.5, 12))
    units = np.int16(np.where(truth, 60, -100) + RNG.normal(0, 15, truth.shape))
    given = (
        np.uint8(7 * rough)
        if kind == "labels"
        else ndimage.gaussian_filter(np.float32(0.1 + 0.8 * rough), 1)
    )
    nibabel.save(nibabel.Nifti1Image(units, affine), tmp_path / "ct.nii.gz")
    turned = nibabel.as_closest_canonical(nibabel.Nifti1Image(given, affine))
    nibabel.save(turned, tmp_path / "rough.nii")
    files = "--image", tmp_path / "ct.nii.gz", f"--{kind}", tmp_path / "rough.nii"
    run_example("brain_crf", *files, "--output", tmp_path / "a.png")
    result = nibabel.load(tmp_path / "a.labels.nii.gz")
    np.testing.assert_allclose(result.affine, affine, atol=1e-6)
    assert (result.get_fdata() != (7 if kind == "labels" else 1) * truth).sum() < 0.2 * (
        rough != truth
    ).sum()


def test_a_photograph_s_rough_mask_keeps_its_colours(run_example, tmp_path):
    truth, rough = np.zeros((2, 60, 80, 3), np.uint8)
    cv2.circle(truth, (40, 30), 20, (0, 0, 128), cv2.FILLED)
    cv2.rectangle(rough, (22, 12), (58, 48), (0, 0, 128), cv2.FILLED)
    cv2.imwrite(str(tmp_path / "photo.png"), truth + RNG.integers(40, 70, truth.shape, np.uint8))
    cv2.imwrite(str(tmp_path / "mask.png"), rough)
    files = "--image", tmp_path / "photo.png", "--labels", tmp_path / "mask.png"
    run_example("brain_crf", *files, "--output", tmp_path / "a.png")
    assert (cv2.imread(str(tmp_path / "a.labels.png")) != truth).sum() < 0.2 * (
        rough != truth
    ).sum()


def test_oriented_boxes_are_learnt_from_dota_s_files(run_example, tmp_path):
    for number in range(6):
        picture, lines = (
            np.full((260, 300, 3), 60, np.uint8),
            ["imagesource:GF", "gsd:0.8"][: 2 * (number % 2)],
        )
        for centre in RNG.permutation(np.indices((3, 3)).reshape(2, -1).T)[:5] * 80 + 50:
            corners = cv2.boxPoints((centre.tolist(), (48, 24), RNG.uniform(0, 180))).round()
            cv2.fillPoly(picture, [corners.astype(int)], (40, 200, 240))
            lines.append(" ".join(map(str, corners.ravel())) + " ship 0")
        cv2.imwrite(str(tmp_path / f"P{number}.png"), picture)
        (tmp_path / f"P{number}.txt").write_text("\n".join(lines))
    options = "--images", tmp_path, "--steps", 150, "--output", tmp_path / "a.png"
    run_example("oriented_boxes", *options)
    rows = [line.split() for line in (tmp_path / "a.detections.txt").read_text().splitlines()]
    found = np.float32([row[2:] for row in rows]).reshape(-1, 4, 2)
    truth = np.float32(
        [
            line.split()[:8]
            for line in (tmp_path / f"{rows[0][0]}.txt").read_text().splitlines()[-5:]
        ]
    )
    assert jaxops.convex_iou(truth.reshape(-1, 4, 2), found).max(1).mean() > 0.6


@pytest.fixture
def far_stereo_pair(tmp_path):
    """The motorcycle at half its calibrated size, with ten times the baseline and so the depth."""
    scene = stereo.motorcycle()
    for name, view in zip(("left.png", "right.png"), scene[:2], strict=True):
        cv2.imwrite(str(tmp_path / name), cv2.resize(np.uint8(255 * view[..., ::-1]), (370, 250)))
    cameras = [
        "; ".join(" ".join(map(str, row)) for row in camera) for camera in scene.calibration[:2]
    ]
    text = f"cam0=[{cameras[0]}]\ncam1=[{cameras[1]}]\nbaseline=1930.01\nwidth=741\nheight=500"
    (tmp_path / "calib.txt").write_text(text)
    return [tmp_path / "left.png", tmp_path / "right.png"], 10 * scene.depth[::2, :-1:2]


def test_a_stereo_pair_gives_its_depth_in_metres(run_example, tmp_path, far_stereo_pair):
    pair, truth = far_stereo_pair
    options = "--calibration", tmp_path / "calib.txt", "--height", 32, "--steps", 120
    run_example("joint_depth", "--pair", *pair, *options, "--output", tmp_path / "a.png")
    assert np.nanmedian(np.abs(tifffile.imread(tmp_path / "a.metres.tif") / truth - 1)) < 0.1


def test_a_swapped_stereo_pair_is_refused(run_example, tmp_path, far_stereo_pair):
    with pytest.raises(SystemExit, match="swap the two"):
        files = *far_stereo_pair[0][::-1], "--calibration", tmp_path / "calib.txt"
        run_example("joint_depth", "--pair", *files)


def test_pillars_find_the_cars_of_a_scan_in_map_coordinates(run_example, tmp_path):
    scene, origin = lidar.generate(np.random.default_rng(5)), np.array([448_251, 4_485_513, 80])
    np.vstack([scene.points + origin, np.full((9, 3), np.nan)]).tofile(tmp_path / "scan.bin")
    options = "--columns", 3, "--dtype", "float64", "--steps", 200, "--output", tmp_path / "a.png"
    printed = run_example("pillars", "--scan", tmp_path / "scan.bin", *options)
    assert min(map(float, re.findall(r"(?:recall|precision) ([\d.]+)", printed))) > 0.6
    found = np.loadtxt(tmp_path / "a.boxes.csv", delimiter=",", skiprows=1, ndmin=2)
    boxes = np.float32(found[:, :7] - np.pad(origin, (0, 4)))
    assert jaxops.box3d_iou(scene.boxes[scene.is_real], boxes).max(1).mean() > 0.4


def test_every_point_of_a_scan_gets_a_label(run_example, tmp_path):
    points = lidar.generate(RNG).points + np.array([448_251, 4_485_513, 80])
    np.save(tmp_path / "scan.npy", np.vstack([points, [[np.nan] * 3]]))
    options = "--points", 300, "--steps", 1, "--output", tmp_path / "a.png"
    run_example("point_cloud", "--scan", tmp_path / "scan.npy", *options)
    result = plyfile.PlyData.read(tmp_path / "a.labels.ply")["vertex"]
    np.testing.assert_array_equal(result["y"], points[:, 1])
    assert result["label"].max() < 3


@pytest.fixture(scope="module")
def aliked(shared):
    with np.load(shared / "data" / "aliked.npz") as stored:
        state = {key.removeprefix("state/"): stored[key] for key in stored if "/" in key}
        return state, {key: stored[key] for key in stored if "/" not in key}


def test_aliked_gives_its_authors_results(aliked):
    state, expected = aliked
    image = np.float32(skimage.data.astronaut()[32:288, 96:352] / 255)
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):  # for Flax
        found = nnx.jit(network.ALIKED.__call__, static_argnums=2)(
            network.load(state, 256), image, 200
        )
    np.testing.assert_allclose(found.score_map, expected["score_map"], rtol=0, atol=1e-4)
    distances = np.linalg.norm(expected["keypoints"][:, None] - np.asarray(found.places), axis=-1)
    errors = np.abs(np.asarray(found.descriptors)[distances.argmin(1)] - expected["descriptors"])
    assert np.mean((distances.min(1) < 0.05) & (errors.max(1) < 1e-3)) >= 0.98


def test_matches_follow_a_known_change_of_scale(run_example, tmp_path, aliked):
    np.savez(tmp_path / "weights.npz", **aliked[0])
    photo, pair = skimage.data.astronaut()[:300, 50:400], [tmp_path / "1.png", tmp_path / "2.png"]
    cv2.imwrite(str(pair[0]), photo)
    cv2.imwrite(
        str(pair[1]), cv2.resize(photo[20:], None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
    )
    options = "--weights", tmp_path / "weights.npz", "--size", 200, "--output", tmp_path / "a.png"
    run_example("keypoints", "--pair", *pair, *options)
    matches = np.loadtxt(tmp_path / "a.pairs.csv", delimiter=",", skiprows=1)
    errors = np.abs((matches[:, :2] + np.array([0.5, -19.5])) / 2 - 0.5 - matches[:, 2:4]).max(1)
    assert len(matches) > 50 and np.median(errors) < 0.4
