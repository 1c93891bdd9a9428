"""DOTA's labels and stereo calibrations, as people and their editors save them."""

import numpy as np
import pytest

from examples.readers.annotations import read_calibration, read_dota

DOTA = "10.5 20 30 20 30 40 10 40 small-vehicle 0\n1 2 3 2 3 4 1 4 ship 1\n"
MIDDLEBURY = """cam0=[99.5 0 31; 0 99.5 25; 0 0 1]
cam1=[99.5 0 34; 0 99.5 25; 0 0 1]
doffs=3
baseline=200
width=74
height=50
"""
KITTI = """calib_time: 09-Jan-2012 13:57:47
P_rect_02: 9.95e+01 0 31 4.5 0 9.95e+01 25 0.2 0 0 1 0.003
P_rect_03: 9.95e+01 0 34 -15.4 0 9.95e+01 25 2.1 0 0 1 0.003
"""
SAVED = {
    "plain": str,
    "CRLF and a BOM": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "empty lines": lambda text: "\n" + text.replace("\n", " \n\n\t\n"),
    "no last line end": str.rstrip,
    "tabs": lambda text: text.replace(" ", "\t"),
    "commas": lambda text: text.replace(" ", ", "),
    "semicolons": lambda text: text.replace(" ", ";").replace("\n", ";\n;;;\n"),
}


@pytest.fixture
def saved(tmp_path):
    def save(text, encoding="utf-8"):
        (tmp_path / "file.txt").write_bytes(text.encode(encoding))
        return tmp_path / "file.txt"

    return save


@pytest.mark.parametrize("how", SAVED)
@pytest.mark.parametrize("header", ["", "imagesource:GoogleEarth\ngsd:0.146\n"])
def test_dota_s_labels(saved, how, header):
    corners, categories = read_dota(saved(SAVED[how](header + DOTA)))
    assert corners[0].tolist() == [[10.5, 20], [30, 20], [30, 40], [10, 40]]
    assert categories == ["small-vehicle", "ship"]


@pytest.mark.parametrize("how", SAVED)
@pytest.mark.parametrize("text", [MIDDLEBURY, KITTI, KITTI.replace("_rect_0", "")], ids=len)
def test_calibrations(saved, how, text):
    found = read_calibration(saved(SAVED[how](text)))
    assert found.left.tolist() == [[99.5, 0, 31], [0, 99.5, 25], [0, 0, 1]]
    assert (found.right[0, 2], found.baseline) == pytest.approx((34, 0.2))
    assert found.size == ((50, 74) if text is MIDDLEBURY else None)


def test_a_picture_without_objects(saved):
    assert np.shape(read_dota(saved("imagesource:GF\ngsd:null\n")).corners) == (0, 4, 2)


@pytest.mark.parametrize(
    ("read", "text", "message"),
    [
        (read_dota, DOTA.replace(".", ","), "line 1 .* decimal points"),
        (read_dota, DOTA + "0 0.1 0.2 0.3 0.2 0.3 0.4 0.1 0.4", "line 3 .* category's name"),
        (read_dota, DOTA.replace("40 small", "small"), "line 1 .* eight numbers"),
        (read_calibration, MIDDLEBURY.replace(".", ","), "line 1 must give cam0 as 9 numbers"),
        (read_calibration, MIDDLEBURY.replace("=200", "=1,200"), "line 4 must give baseline"),
        (read_calibration, MIDDLEBURY + "baseline=100", "line 7 gives baseline a second value"),
        (read_calibration, KITTI.replace("-15.4", "15.4"), "must be positive"),
        (read_calibration, DOTA, "neither Middlebury's"),
    ],
)
def test_an_ambiguous_file_is_refused(saved, read, text, message):
    with pytest.raises(ValueError, match=message):
        read(saved(text))


def test_another_encoding_is_named(saved):
    with pytest.raises(ValueError, match="not UTF-8"):
        read_dota(saved(DOTA, "utf-16"))
