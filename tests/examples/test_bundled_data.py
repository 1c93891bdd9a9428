import re

import cv2
import jax
import nibabel
import numpy as np
import pytest
from flax import nnx

from examples.denoise import photos
from examples.denoise.unet import LAYERS, UNet
from examples.joint_depth import losses
from examples.registration import images
from tests.helpers import run_python
from tests.photographs import save_small_photographs


@pytest.mark.parametrize("layer", LAYERS)
def test_the_unet_keeps_any_size_and_has_the_layer(layer):
    model = nnx.eval_shape(lambda: UNet(layer, nnx.Rngs(0)))
    x = jax.ShapeDtypeStruct((2, 21, 35, 4), np.float32)
    assert nnx.eval_shape(UNet.__call__, model, x).shape == x.shape
    kernels = {"plain": (3, 3, 32, 32), "DeformConv": (3, 3, 1, 32)}
    assert model.last.kernel.shape == kernels.get(layer, (4, 4, 1, 32))
    assert len(nnx.eval_shape(UNet.offsets, model, x)) == {"plain": 0, "both": 2}.get(layer, 1)


@pytest.mark.parametrize(
    ("name", "pixel", "planes"),
    [
        ("colour.png", np.uint8([1, 2, 3]), [771, 514, 514, 257]),
        ("alpha.png", np.uint8([1, 2, 3, 255]), [771, 514, 514, 257]),
        ("grey.png", np.uint8([2]), [514] * 4),
        ("deep.png", np.uint16([1001, 2002, 3003]), [3003, 2002, 2002, 1001]),
        ("deep grey.tif", np.uint16([40001]), [40001] * 4),
    ],
)
def test_photographs_become_rggb_planes(tmp_path, name, pixel, planes):
    cv2.imwrite(str(tmp_path / name), np.tile(pixel, (5, 1, 1)))  # OpenCV's order is BGR
    np.testing.assert_array_equal(photos.read_planes(tmp_path / name), np.tile(planes, (3, 1, 1)))


def test_a_small_photograph_is_mirrored_to_fill_a_crop():
    photo = np.arange(3, dtype=np.uint16).reshape(1, 3, 1).repeat(4, 2)
    crop = photos.random_crop([photo], 8, np.random.default_rng(0))
    assert crop.shape == (8, 8, 4)
    assert "".join(str(round(v * 65535)) for v in crop[0, :, 0]) in "012210" * 3


def test_training_on_a_folder_raises_psnr_and_skips_bad_files(tmp_path):
    save_small_photographs(tmp_path)
    (tmp_path / "broken.jpg").write_text("not a photograph")
    (tmp_path / "empty.png").touch()
    picture = tmp_path / "result.png"
    options = ["--layer", "both", "--crop", 48, "--batch", 1, "--steps", 12, "--output", picture]
    done = run_python("-m", "examples.denoise", "--images", tmp_path, *options)
    assert done.returncode == 0, done.stderr
    assert re.findall(r"Skipping .*/(\S+):", done.stderr) == ["broken.jpg", "empty.png"]
    assert "Back end: C" in done.stdout
    before, after = map(float, re.findall(r"training: ([\d.]+) dB", done.stdout))
    assert after > before
    assert cv2.imread(str(picture)).std() > 10


def test_the_oriented_box_head_learns(run_example, tmp_path):
    picture = tmp_path / "boxes.png"
    printed = run_example("oriented_boxes", "--steps", 150, "--output", picture)
    before, after = map(float, re.findall(r"training: ([\d.]+)", printed))
    assert after > before + 0.1
    assert cv2.imread(str(picture)).std() > 10


@pytest.mark.parametrize("size", [(16, 23), (8, 11), (2, 2), (1, 23)])
def test_shrinking_is_bilinear(size):
    image = np.random.default_rng(0).random((2, 16, 23, 3), np.float32)
    expected = jax.image.resize(image, (2, *size, 3), "bilinear", antialias=False)
    np.testing.assert_allclose(losses.shrunk(image, *size), expected, atol=1e-5)


def test_the_joint_network_learns_depth_and_labels(run_example, tmp_path):
    picture = tmp_path / "depth.png"
    printed = run_example("joint_depth", "--height", 32, "--steps", 120, "--output", picture)
    before, after = np.float32(re.findall(r"error ([\d.]+), label accuracy ([\d.]+)", printed))
    assert after[0] < 0.8 * before[0] and after[1] > 0.9
    assert cv2.imread(str(picture)).std() > 10


def test_a_trained_crf_refines_a_brain(run_example, tmp_path):
    picture = tmp_path / "brain.png"
    printed = run_example("brain_crf", "--crop", 24, "--steps", 15, "--output", picture)
    noisy, untrained, trained = map(float, re.findall(r"mean ([\d.]+)", printed))
    assert trained > untrained and trained > noisy + 0.1
    assert cv2.imread(str(picture)).std() > 10


def test_both_bilateral_filters_remove_noise(run_example, tmp_path):
    printed = run_example("smooth_photo", "--output", tmp_path / "smooth.png")
    noisy, exact, lattice = map(float, re.findall(r"error ([\d.]+)", printed))
    assert max(exact, lattice) < 0.6 * noisy
    assert cv2.imread(str(tmp_path / "smooth.png")).std() > 10


def test_registration_aligns_two_pictures_of_different_sizes(run_example, tmp_path):
    fixed, moving = images.example_pair(2)
    cv2.imwrite(str(tmp_path / "fixed.png"), np.uint16(fixed * 257))
    cv2.imwrite(str(tmp_path / "moving.jpg"), cv2.resize(np.uint8(moving), (300, 200)))
    pair, picture = [tmp_path / "fixed.png", tmp_path / "moving.jpg"], tmp_path / "result.png"
    options = ["--size", 64, "--steps", 50, "--output", picture]
    printed = run_example("registration", "--pair", *pair, *options)
    before, after = map(float, re.findall(r"difference ([\d.]+)", printed))
    assert after < 0.5 * before
    assert np.abs(cv2.imread(str(tmp_path / "result.registered.png"), 0) - fixed).mean() < 10
    assert cv2.imread(str(picture)).std() > 10


def test_a_scan_reads_alike_in_any_orientation(tmp_path):
    volume = np.random.default_rng(0).random((8, 9, 10), np.float32)
    nibabel.save(nibabel.Nifti1Image(volume[::-1], np.diag([-1, 1, 1, 1])), tmp_path / "a.nii.gz")
    np.testing.assert_array_equal(images.read(tmp_path / "a.nii.gz").values, volume)


def test_a_folder_without_photographs_is_refused(tmp_path):
    done = run_python("-m", "examples.denoise", "--images", tmp_path)
    assert done.returncode == 1
    assert "Found 0 readable images" in done.stderr


def test_a_minkunet_segments_clouds_of_varying_size_with_one_compilation(run_example, tmp_path):
    picture = tmp_path / "cloud.png"
    options = ["--points", 3000, "--steps", 60, "--output", picture]
    printed = run_example("point_cloud", *options)
    assert printed.count("Compiling the training step") == 1
    before, after = map(float, re.findall(r"accuracy ([\d.]+)", printed))
    assert after > max(before + 0.1, 0.7)
    assert cv2.imread(str(picture)).std() > 10


def test_an_overflow_stops_the_segmentation_and_names_the_need(run_example, tmp_path, capsys):
    np.save(tmp_path / "scan.npy", np.random.default_rng(0).random((500, 3)))
    with pytest.raises(SystemExit) as stop:
        run_example("point_cloud", "--scan", tmp_path / "scan.npy", "--margin", 0.5)
    (needs,) = re.findall(r"need capacities of (\(.*?\))", capsys.readouterr().out)
    assert f"Overflow: a cloud needs {needs}" in stop.value.code
