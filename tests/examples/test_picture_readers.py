"""Pictures, volumes and folders, as their usual tools save them."""

import cv2
import nibabel
import numpy as np
import PIL.Image
import PIL.ImageOps
import pytest
import tifffile

from examples import writers
from examples.readers import pictures, volumes

BYTES = np.random.default_rng(0).integers(256, size=(6, 5, 3), dtype=np.uint8)
RGB, DEEP = BYTES / 255, np.uint16(BYTES) * 257
PLANES = {"photometric": "rgb", "planarconfig": "separate"}
TIFFS = {
    "16 bits": (DEEP, {}),
    "16 bits in planes": (DEEP.transpose(2, 0, 1), PLANES),
    "12 bits": (np.uint16(np.rint(RGB * 4095)), {"bitspersample": 12}),
    "LZW": (BYTES, {"compression": "lzw"}),
    "big-endian": (DEEP, {"byteorder": ">"}),
    "alpha": (np.dstack([BYTES, BYTES[..., 0]]), {"photometric": "rgb"}),
    "floats to 1": (np.float32(RGB), {"photometric": "rgb"}),
    "floats to 255": (np.float32(BYTES), {"photometric": "rgb"}),
    "palette": (
        np.arange(30, dtype=np.uint8).reshape(6, 5),
        {"colormap": np.pad(DEEP.reshape(30, 3).T, ((0, 0), (0, 226)))},
    ),
}


@pytest.mark.parametrize("name", TIFFS)
def test_each_kind_of_tiff_gives_the_same_photograph(tmp_path, name):
    tifffile.imwrite(tmp_path / "a.TIF", TIFFS[name][0], **TIFFS[name][1])
    np.testing.assert_allclose(pictures.read_photograph(tmp_path / "a.TIF"), RGB, atol=2e-4)


@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_picture_is_read_as_it_is_shown(tmp_path, suffix, orientation):
    image = PIL.Image.fromarray(BYTES)
    image.getexif()[0x0112] = orientation
    image.save(tmp_path / f"a.{suffix}", exif=image.getexif())
    expected = PIL.ImageOps.exif_transpose(image)
    np.testing.assert_array_equal(pictures.read_picture(tmp_path / f"a.{suffix}").values, expected)


def test_white_may_be_stored_as_zero(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", ~BYTES[..., 0], photometric="miniswhite")
    np.testing.assert_allclose(
        pictures.read_photograph(tmp_path / "a.tif")[..., 2], RGB[..., 0], 1e-6
    )


def test_floats_of_another_range_need_their_white(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.float32(4095 * RGB), photometric="rgb")
    with pytest.raises(ValueError, match="Pass --white"):
        pictures.read_photograph(tmp_path / "a.tif")
    np.testing.assert_allclose(pictures.read_photograph(tmp_path / "a.tif", 4095), RGB, 1e-6)


@pytest.mark.parametrize(
    ("array", "photometric", "message"),
    [((4, 6, 5), "minisblack", "a stack of shape"), ((6, 5, 4), "separated", "SEPARATED")],
)
def test_a_tiff_that_is_no_photograph_is_refused(tmp_path, array, photometric, message):
    tifffile.imwrite(tmp_path / "a.tif", np.zeros(array, np.uint8), photometric=photometric)
    with pytest.raises(ValueError, match=message):
        pictures.read_picture(tmp_path / "a.tif")


def test_a_dng_gives_its_sensor_s_picture_and_not_its_thumbnail(tmp_path):
    mosaic = np.zeros((64, 96), np.uint16)
    mosaic[::2, :48:2] = mosaic[1::2, 49::2] = 40_000  # red on the left, and blue on the right
    version, pattern = (
        [(50706, "B", 4, (1, 4, 0, 0))],
        [(33421, "H", 2, (2, 2)), (33422, "B", 4, (0, 1, 1, 2))],
    )
    with tifffile.TiffWriter(tmp_path / "a.dng") as file:
        file.write(BYTES, subfiletype=1, subifds=1, extratags=version, metadata=None)
        file.write(mosaic, photometric="cfa", extratags=pattern, metadata=None)
    photo = pictures.read_photograph(tmp_path / "a.dng")
    assert photo.shape == (64, 96, 3)
    assert (photo[32, 20].argmax(), photo[32, 70].argmax()) == (0, 2)


@pytest.mark.parametrize("suffix", ["png", "tif", "dng", "npy"])
def test_a_damaged_picture_is_named_as_such(tmp_path, suffix):
    (path := tmp_path / f"a.{suffix}").write_text("no picture")
    with pytest.raises(ValueError, match=r"is not an? "):
        pictures.read_picture(path)


def test_a_folder_s_links_are_followed_once_and_what_is_hidden_is_left_out(tmp_path):
    for name in ("own/a", "own/.b", "own/.thumbnails/c", "own/__MACOSX/d", "elsewhere/e"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    for link, target in (("linked", "elsewhere"), ("loop", "own"), ("twin", "own/a")):
        (tmp_path / "own" / link).symlink_to(tmp_path / target)
    assert pictures.files_in(tmp_path / "own") == [tmp_path / "own/a", tmp_path / "own/linked/e"]


@pytest.mark.parametrize("values", [BYTES, DEEP[..., :1], np.float32(RGB), np.int32(DEEP[..., :1])])
def test_a_result_reads_back(tmp_path, values):
    path = writers.write_picture(tmp_path / "é.png", "result", values)
    np.testing.assert_array_equal(pictures.read_picture(path).values, values, strict=True)


def test_opencv_s_channels_are_put_in_order(tmp_path):
    cv2.imwrite(str(tmp_path / "a.png"), DEEP[..., ::-1])
    np.testing.assert_allclose(pictures.read_photograph(tmp_path / "a.png"), RGB, 1e-6)


def test_a_volume_is_turned_onto_another_s_grid_or_refused(tmp_path):
    values, affine = np.float32(BYTES), np.diag([0.5, 1, 3, 1])
    image = nibabel.Nifti1Image(values, affine)
    nibabel.save(image, tmp_path / "image.nii")
    nibabel.save(image.as_reoriented([[2, -1], [0, 1], [1, -1]]), tmp_path / "turned.nii.gz")
    nibabel.save(nibabel.Nifti1Image(values, np.eye(4)), tmp_path / "lost.nii")
    grid = volumes.read_volume(tmp_path / "image.nii")
    assert grid.spacing.tolist() == [0.5, 1, 3]
    np.testing.assert_array_equal(
        volumes.read_on_grid(tmp_path / "turned.nii.gz", grid).values[..., 0], values
    )
    with pytest.raises(ValueError, match="voxels away from the image"):
        volumes.read_on_grid(tmp_path / "lost.nii", grid)
