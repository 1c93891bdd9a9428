"""The demo trains alike on one device, on four, and in two processes of two."""

import os
import re
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.helpers import run_python
from tests.photographs import save_small_photographs


def train(picture, devices, *options, **variables):
    options = "--images", picture.parent / "photos", *options
    options = "--crop", 16, "--batch", 4, "--steps", 4, "--output", picture, *options
    variables |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
    return run_python("-m", "examples.denoise", *options, **variables)


@pytest.fixture(autouse=True)
def photographs(tmp_path):
    save_small_photographs(tmp_path / "photos")


def figures(done, devices, processes):
    assert done.returncode == 0, done.stderr
    assert f"Devices: {devices} of {devices}; processes: {processes}." in done.stdout
    return np.float64(re.findall(r"(?:loss|training): ([\d.]+)", done.stdout))


def assert_alike(got, expected):
    before, loss, after = got
    assert before == expected[0] and abs(after - expected[2]) < 0.011
    np.testing.assert_allclose(loss, expected[1], rtol=1e-4)


def test_devices_and_processes_change_nothing(tmp_path):
    expected = figures(train(tmp_path / "one.png", 1), 1, 1)
    assert abs(expected[2] - expected[0]) > 0.1

    dump = f"{os.environ['XLA_FLAGS']} --xla_dump_to={tmp_path} --xla_dump_hlo_module_re=training"
    done = train(tmp_path / "four.png", 4, XLA_FLAGS=dump, JAX_ENABLE_COMPILATION_CACHE="false")
    assert_alike(figures(done, 4, 1), expected)
    (step,) = (file.read_text() for file in tmp_path.glob("*training*after_optimizations.txt"))
    assert "all-reduce" in step and not re.search("all-gather|all-to-all", step)
    assert re.search(r"f32\[1,1,16,16,32\].*jaxops_deform", step)  # a quarter of the batch

    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"

    def process(number):
        options = "--coordinator", address, "--processes", 2, "--process-id", number
        return train(tmp_path / f"{number}.png", 2, *options, JAX_COORDINATOR_BIND_ADDRESS=address)

    with ThreadPoolExecutor(2) as pool:
        for done in pool.map(process, range(2)):
            assert_alike(figures(done, 4, 2), expected)
    assert (tmp_path / "0.png").exists() and not (tmp_path / "1.png").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--processes", 2], "go together"),
        (["--coordinator", "127.0.0.1:1", "--processes", 2, "--process-id", 2], "from 0 to 1"),
    ],
)
def test_wrong_options_are_refused_before_connecting(tmp_path, options, message):
    done = train(tmp_path / "none.png", 1, *options)
    assert done.returncode == 2 and message in done.stderr
