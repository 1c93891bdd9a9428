"""The demo trains alike on one device, on four, and in two processes of two."""

import re
import socket
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from flax import nnx

from examples.denoise import devices, training
from examples.denoise.unet import UNet
from tests.helpers import run_python
from tests.meshes import make_mesh
from tests.photographs import save_small_photographs


def train(picture, count, *options, **variables):
    options = "--images", picture.parent / "photos", *options
    options = "--crop", 16, "--batch", 4, "--steps", 4, "--output", picture, *options
    variables |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(count)}
    return run_python("-m", "examples.denoise", *options, **variables)


@pytest.fixture(autouse=True)
def photographs(tmp_path):
    save_small_photographs(tmp_path / "photos")


def figures(done, count, processes):
    assert done.returncode == 0, done.stderr
    assert f"Devices: {count} of {count}; processes: {processes}." in done.stdout
    return np.float64(re.findall(r"(?:loss|training): ([\d.]+)", done.stdout))


def assert_alike(got, expected):
    before, loss, after = got
    assert before == expected[0] and abs(after - expected[2]) < 0.011
    np.testing.assert_allclose(loss, expected[1], rtol=1e-4)


def test_each_device_works_on_its_part_of_the_batch():
    def new_state():
        model = UNet("DeformConv", nnx.Rngs(0))
        return model, training.optimizer_for(model, 4)

    mesh = make_mesh(jax.sharding.AxisType.Auto)
    clean = jax.ShapeDtypeStruct(
        (4, 16, 16, 4), "f", sharding=jax.NamedSharding(mesh, jax.P("data"))
    )
    with jax.numpy_dtype_promotion("standard"):  # Optax's Adam needs it
        graph, state = nnx.split(nnx.eval_shape(new_state))
        lowered = training.jitted_step(graph, devices.replicated(mesh)).lower(state, clean, 0)
    step = lowered.compile().as_text()
    assert "all-reduce" in step and not re.search("all-gather|all-to-all", step)
    assert re.search(r"f32\[1,1,16,16,32\].*jaxops_deform", step)  # a quarter of the batch


def test_devices_and_processes_change_nothing(tmp_path):
    expected = figures(train(tmp_path / "one.png", 1), 1, 1)
    assert abs(expected[2] - expected[0]) > 0.1

    assert_alike(figures(train(tmp_path / "four.png", 4), 4, 1), expected)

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
