"""Point clouds in every format, and files with no header in right and wrong layouts."""

import laspy
import numpy as np
import plyfile
import pypcd4
import pytest

from benchmarks import scenes
from examples import writers
from examples.readers.clouds import read_cloud

RNG = np.random.default_rng(0)
SWEEP = scenes.scan("lidar", None)[:12_000] / 1000
CLOUDS = {
    "sweep": SWEEP,
    "shuffled room": RNG.permutation(scenes.scan("room", None))[:6000] / 1000 + 3,
}
ON_MAP = SWEEP[:500] + np.array([448_251, 4_485_513, 80])


def with_more_columns(points, columns):
    """An intensity, the number of a beam, and then others."""
    count = len(points)
    more = [RNG.random(count), np.arange(count) % 32, *RNG.random((4, count))]
    return np.column_stack([points, *more])[:, :columns]


def _write_ply(path, points, **options):
    table = np.rec.fromarrays([np.ones(len(points)), *points.T], names="intensity,x,y,z")
    plyfile.PlyData([plyfile.PlyElement.describe(table, "vertex")], **options).write(path)


def _write_pcd(path, points, encoding):
    cloud = pypcd4.PointCloud.from_points(points, ("x", "y", "z"), (np.float64,) * 3)
    cloud.save(path, pypcd4.Encoding(encoding))


def _write_las(path, points):
    header = laspy.LasHeader(point_format=3)
    header.offsets, header.scales = np.round(points[0]), [0.001] * 3
    cloud = laspy.LasData(header)
    cloud.xyz = points
    cloud.write(path)


WRITERS = {
    "a.ply": _write_ply,
    "text.PLY": lambda path, points: _write_ply(path, points, text=True),
    "big.ply": lambda path, points: _write_ply(path, points, byte_order=">"),
    **{
        f"{encoding}.pcd": lambda path, points, encoding=encoding: _write_pcd(
            path, points, encoding
        )
        for encoding in ("ascii", "binary", "binary_compressed")
    },
    "a.las": _write_las,
    "a.laz": _write_las,
    "a.npy": lambda path, points: np.save(path, with_more_columns(points, 6)),
    "organised.npy": lambda path, points: np.save(path, points.reshape(20, 25, 3)),
    "named.npy": lambda path, points: np.save(path, np.rec.fromarrays(points.T, names="X,Y,Z")),
}


@pytest.mark.parametrize("name", WRITERS)
def test_map_coordinates_keep_their_millimetres_and_nan_points_go(tmp_path, name):
    points, has_nan = ON_MAP.copy(), ".la" not in name  # LAS stores integers
    points[7, 1] = np.nan if has_nan else points[7, 1]
    WRITERS[name](tmp_path / name, points)
    expected = np.delete(points, 7, 0) if has_nan else points
    np.testing.assert_allclose(read_cloud(tmp_path / name), expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize("name", ["a.ply", "binary.pcd", "a.las", "a.laz", "a.npy"])
def test_a_file_that_is_cut_short_is_refused(tmp_path, name):
    WRITERS[name](path := tmp_path / name, ON_MAP)
    path.write_bytes(path.read_bytes()[: -34 * 12])
    with pytest.raises(ValueError, match=r"damaged|cut short"):
        read_cloud(path)


@pytest.mark.parametrize("cloud", CLOUDS)
@pytest.mark.parametrize(("name", "columns"), [("a.bin", 4), ("a.pcd.bin", 5)])
def test_kitti_s_and_nuscenes_conventions_need_no_option(tmp_path, cloud, name, columns):
    rows = np.float32(with_more_columns(CLOUDS[cloud], columns))
    rows[0, 1] = np.nan
    rows.tofile(tmp_path / name)
    np.testing.assert_array_equal(read_cloud(tmp_path / name), rows[1:, :3])
    (tmp_path / name).write_bytes(rows.tobytes()[:-4])
    with pytest.raises(ValueError, match=r"not rows of .* --columns"):
        read_cloud(tmp_path / name)


@pytest.mark.parametrize("cloud", CLOUDS)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("columns", [3, 4, 5, 6, 7, 8])
def test_any_other_layout_must_be_stated(tmp_path, cloud, dtype, columns):
    rows = with_more_columns(CLOUDS[cloud], columns).astype(dtype)
    for name, convention in (("a.bin", 4), ("a.pcd.bin", 5)):
        rows.tofile(tmp_path / name)
        if (columns, dtype) != (convention, "float32"):
            with pytest.raises(ValueError, match="--columns 3 --dtype float64"):
                read_cloud(tmp_path / name)
    np.testing.assert_array_equal(read_cloud(tmp_path / "a.bin", columns, dtype), rows[:, :3])


def test_three_columns_that_look_alike_are_not_taken_for_four(tmp_path):
    RNG.random((4000, 3), np.float32).tofile(tmp_path / "a.bin")
    with pytest.raises(ValueError, match="all look alike"):
        read_cloud(tmp_path / "a.bin")


@pytest.mark.parametrize(("columns", "dtype"), [(4, "float64"), (3, "float32")])
def test_a_layout_that_is_stated_wrongly_is_refused(tmp_path, columns, dtype):
    ON_MAP.tofile(tmp_path / "a.bin")
    with pytest.raises(ValueError, match="does not seem to be"):
        read_cloud(tmp_path / "a.bin", columns, dtype)


def test_a_transposed_array_is_refused(tmp_path):
    np.save(tmp_path / "a.npy", SWEEP.T)
    with pytest.raises(ValueError, match="a row of numbers for each point"):
        read_cloud(tmp_path / "a.npy")


def test_a_labelled_cloud_reads_back(tmp_path):
    path = writers.write_labelled_cloud(tmp_path / "a.png", ON_MAP, np.arange(500) % 3)
    np.testing.assert_array_equal(read_cloud(path), ON_MAP)
    assert plyfile.PlyData.read(path)["vertex"]["label"][:4].tolist() == [0, 1, 2, 0]
