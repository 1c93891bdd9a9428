"""Point clouds: PLY, PCD, LAS and LAZ, NumPy arrays, and rows of floats with no header."""

import argparse
from pathlib import Path

import laspy
import numpy as np
import plyfile
import pypcd4
from scipy.stats import rankdata

from examples.command_line import positive_int
from examples.readers.decoding import decoding

_STATE_THE_LAYOUT = "Pass its layout, as in --columns 3 --dtype float64"
_FARTHEST_ON_EARTH, _FARTHEST_FROM_SENSOR = 5e10, 1000  # in millimetres, and in metres
_SAMPLED_NUMBERS, _NOTICEABLE = 100_000, 0.02


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--scan", type=Path, help=".ply, .pcd, .las, .laz, .npy or .bin; z is up")
    add("--columns", type=positive_int, help="of a .bin that is neither KITTI's nor nuScenes'")
    add("--dtype", choices=("float32", "float64"), help="of such a .bin")


def _periodicity(numbers: np.ndarray, columns: int) -> float:
    """How unlike each other the columns are, if the numbers are cut into so many.

    It is the share of the variance of their ranks, and of the ranks of their sizes, that the
    columns explain, less what chance would. It peaks at their true number, and at its multiples.
    """
    rows = numbers[: len(numbers) // columns * columns]
    if len(rows) == 0:
        return -1
    ranks = np.stack([rankdata(rows), rankdata(np.abs(rows))]).reshape(2, -1, columns)
    explained = ranks.mean(1).var(1).sum() / max(ranks.var((1, 2)).sum(), 1)
    return explained - 5 * columns / len(rows)


def _doubt(rows: np.ndarray, *, is_stated: bool) -> str | None:
    """Why these rows seem to have been cut wrongly, if they do."""
    finite = rows[np.isfinite(rows).all(1)]
    if len(finite) == 0:
        return None
    sizes = np.abs(finite[:, :3])
    limit = _FARTHEST_ON_EARTH if is_stated else _FARTHEST_FROM_SENSOR
    if np.mean((sizes > limit) | ((sizes > 0) & (sizes < 1e-17))) > 0.01:
        return f"its coordinates range from {sizes.min():.1g} to {sizes.max():.1g} in size"
    if not is_stated and (finite[:, 3].min() < 0 or not np.ptp(finite[:, :2], 0).all()):
        return "its fourth column is no intensity, or its first two are no coordinates"
    numbers = np.nan_to_num(rows.ravel()[:_SAMPLED_NUMBERS])
    own = _periodicity(numbers, rows.shape[1])
    # With another number of columns, every second, third, fifth or seventh row is alike. So it is
    # for a sensor that alternates between its beams, so a stated layout needs more against it.
    gain = max(_periodicity(numbers, cycle * rows.shape[1]) for cycle in (2, 3, 5, 7)) - own
    if gain > max(own * is_stated, _NOTICEABLE):
        return "its rows take turns in a pattern, as they do if it has other columns"
    return None if is_stated or own > _NOTICEABLE else "its columns all look alike"


def _read_headerless(path: Path, columns: int | None, dtype: str | None) -> np.ndarray:
    """KITTI's .bin has four float32 columns, and nuScenes' .pcd.bin five."""
    is_stated = columns is not None
    columns = columns or (5 if path.name.lower().endswith(".pcd.bin") else 4)
    if columns < 3:
        raise ValueError("--columns must be at least 3, for x, y and z")
    stored = np.dtype(dtype or "float32").newbyteorder("<")
    layout = f"rows of {columns} {stored.name} numbers"
    if path.stat().st_size % (columns * stored.itemsize):
        raise ValueError(f"it is not {layout}. {_STATE_THE_LAYOUT}")
    rows = np.fromfile(path, stored).reshape(-1, columns)
    if doubt := _doubt(rows, is_stated=is_stated):
        raise ValueError(f"it does not seem to be {layout}: {doubt}. {_STATE_THE_LAYOUT}")
    return rows[:, :3]


def _named_columns(table: np.ndarray) -> np.ndarray:
    names = {name.lower(): name for name in table.dtype.names or ()}
    if not names.keys() >= set("xyz"):
        raise ValueError(f"it has no fields x, y and z, but {list(names)}")
    return np.stack([table[names[axis]].ravel() for axis in "xyz"], 1)


def _complete(points: np.ndarray, promised: int) -> np.ndarray:
    if len(points) < promised:
        raise ValueError(f"it is cut short: it has {len(points)} of its {promised} points")
    return points


def _read_array(path: Path) -> np.ndarray:
    with decoding("a NumPy array"):
        rows = np.load(path)
    if rows.dtype.names:
        return _named_columns(rows)
    is_rows = rows.ndim in (2, 3) and 3 <= rows.shape[-1] <= max(np.prod(rows.shape[:-1]), 16)
    if not is_rows or rows.dtype.kind not in "fiu":
        raise ValueError(f"expected a row of numbers for each point, got {rows.dtype} {rows.shape}")
    return rows.reshape(-1, rows.shape[-1])[:, :3]


def read_cloud(path: Path, columns: int | None = None, dtype: str | None = None) -> np.ndarray:
    """The finite points, as float64 `(P, 3)`, which keeps the digits of map coordinates."""
    suffix = path.suffix.lower()
    if suffix != ".bin" and (columns or dtype):
        raise ValueError("--columns and --dtype are for a .bin file; this one has a header")
    if suffix == ".bin":
        points = _read_headerless(path, columns, dtype)
    elif suffix == ".npy":
        points = _read_array(path)
    elif suffix == ".ply":
        with decoding("a PLY file with vertices"):
            table = plyfile.PlyData.read(path)["vertex"].data
        points = _named_columns(table)
    elif suffix == ".pcd":
        with decoding("a PCD file"):
            cloud = pypcd4.PointCloud.from_path(path)
        points = _complete(_named_columns(np.atleast_1d(cloud.pc_data)), cloud.metadata.points)
    elif suffix in (".las", ".laz"):
        with decoding("a LAS or LAZ file"), laspy.open(path) as file:
            promised, points = file.header.point_count, file.read().xyz
        points = _complete(points, promised)
    else:
        raise ValueError("expected a .ply, .pcd, .las, .laz, .npy or .bin file")
    points = points[np.isfinite(points).all(1)].astype(np.float64)
    if len(points) == 0:
        raise ValueError("it has no finite point")
    return points
