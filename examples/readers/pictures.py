"""Photographs, masks and depth maps, and folders of them."""

import os
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import rawpy
import tifffile

from examples.readers.decoding import decoding

# Most of these are TIFF files whose first picture is a thumbnail.
_RAW = (
    ".3fr",
    ".arw",
    ".cr2",
    ".cr3",
    ".dng",
    ".iiq",
    ".nef",
    ".nrw",
    ".orf",
    ".pef",
    ".raf",
    ".rw2",
    ".srw",
)
# For each value of TIFF's Orientation tag: whether to transpose, and then which axes to reverse.
_ORIENTATIONS = {
    2: (False, (1,)),
    3: (False, (0, 1)),
    4: (False, (0,)),
    5: (True, ()),
    6: (True, (1,)),
    7: (True, (0, 1)),
    8: (True, (0,)),
}


class Picture(NamedTuple):
    """As it is shown, with any turn that the file asks for, and without its alpha channel."""

    values: np.ndarray  # (H, W, 1) or RGB (H, W, 3), as they were stored
    white: float | None  # the value of white, if the format has one


def _of_its_dtype(values: np.ndarray) -> Picture:
    is_plain = values.dtype in (np.uint8, np.uint16)
    return Picture(values, float(np.iinfo(values.dtype).max) if is_plain else None)


def _read_tiff(path: Path) -> Picture:
    with decoding("a TIFF file"), tifffile.TiffFile(path) as file:
        series = max(file.series, key=lambda series: series.size)  # and not a preview
        values, page = series.asarray(), series.keyframe
        orientation, palette = page.tags.valueof("Orientation", 1), page.colormap
    if sorted(series.axes.replace("S", "")) != ["X", "Y"]:
        raise ValueError(f"it is a stack of shape {values.shape}, and not one picture")
    values = np.atleast_3d(
        values.transpose([series.axes.index(a) for a in "YXS" if a in series.axes])
    )
    is_transposed, reversed_axes = _ORIENTATIONS.get(orientation, (False, ()))
    values = np.flip(values.swapaxes(0, 1) if is_transposed else values, reversed_axes)
    values = values.astype(np.uint8) if values.dtype == np.bool_ else values
    white = 2.0**page.bitspersample - 1 if values.dtype in (np.uint8, np.uint16) else None

    kind = tifffile.PHOTOMETRIC(page.photometric).name
    if kind == "PALETTE":
        return Picture(palette.T[values[..., 0]], 65535 if palette.max() > 255 else 255)
    if kind == "RGB" or (kind == "YCBCR" and page.compression == tifffile.COMPRESSION.JPEG):
        return Picture(values[..., :3], white)
    if kind == "MINISBLACK" and values.shape[2] <= 2:
        return Picture(values[..., :1], white)
    if kind == "MINISWHITE" and white:
        return Picture(int(white) - values[..., :1], white)
    raise ValueError(
        f"its {values.shape[2]} channels are marked as {kind}. Save it as RGB or as grey, and give "
        "a camera's raw file its own suffix, such as .dng"
    )


def read_picture(path: Path) -> Picture:
    suffix = path.suffix.lower()
    if suffix in (".tif", ".tiff"):
        return _read_tiff(path)
    if suffix in _RAW:
        with path.open("rb") as file, decoding("a raw photograph"), rawpy.imread(file) as raw:
            return _of_its_dtype(raw.postprocess(use_camera_wb=True, output_bps=16))
    if suffix == ".npy":
        with decoding("a NumPy array"):
            values = np.load(path)
        if (
            values.dtype.kind not in "biuf"
            or values.ndim < 2
            or values.shape[2:] not in ((), (1,), (3,))
        ):
            raise ValueError(f"expected numbers of shape (H, W) or (H, W, 3), got {values.shape}")
        return _of_its_dtype(np.atleast_3d(values))
    data = np.fromfile(path, np.uint8)
    with decoding("an image"):
        values = (
            cv2.imdecode(data, cv2.IMREAD_ANYCOLOR | cv2.IMREAD_ANYDEPTH) if data.size else None
        )
    if values is None:
        raise ValueError("it is not an image in a format that OpenCV reads")
    return _of_its_dtype(np.atleast_3d(values)[..., ::-1])


def white_of(picture: Picture) -> float:
    """Floats run to 1 or to 255, and filters leave them a little beyond either."""
    if picture.white:
        return picture.white
    largest = picture.values[np.isfinite(picture.values)].max(initial=0)
    if largest <= 1.5 or 32 <= largest <= 384:
        return 1 if largest <= 1.5 else 255
    raise ValueError(
        f"its {picture.values.dtype} values reach {largest:g}, so neither 1 nor 255 seems to be "
        "white. Pass --white where there is that option, or save it with 8 or 16 bits"
    )


def read_photograph(path: Path, white: float | None = None) -> np.ndarray:
    """float32 RGB `(H, W, 3)` in [0, 1]. `white` applies only to a format that has none."""
    picture = read_picture(path)
    white = white_of(picture._replace(white=picture.white or white))
    values = np.nan_to_num(picture.values.astype(np.float32) / np.float32(white)).clip(0, 1)
    return values.repeat(3 // values.shape[2], 2)


def files_in(folder: Path) -> list[Path]:
    """All files below a folder, each once. It follows links, and leaves out what is hidden."""
    files, folders = dict[Path, Path](), set[Path]()
    for parent, children, names in os.walk(folder, followlinks=True):
        if (real := Path(parent).resolve()) in folders:
            children.clear()
            continue
        folders.add(real)
        children[:] = sorted(n for n in children if not n.startswith(".") and n != "__MACOSX")
        for path in (Path(parent, name) for name in sorted(names) if not name.startswith(".")):
            files.setdefault(path.resolve(), path)
    return sorted(files.values())
