"""`python -m jaxops`."""

import dataclasses
import re
import sys

import jax
import pytest

import jaxops
from jaxops._src import diagnosis
from jaxops._src.machine import Machine, advice
from tests.helpers import run_python

GOOD = Machine(("75-real", "80", "90a-real"), 13000, ("jax-cuda13-plugin 0.11.2",), (90,))


def test_it_describes_the_installation_and_runs_each_family():
    done = run_python("-m", "jaxops")
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(rf"jax +{jax.__version__}\n", done.stdout)
    assert re.search(f"Back ends +{', '.join(jaxops.backends())}\n", done.stdout)
    assert bool(re.search(r"Architectures +\d", done.stdout)) == ("cuda" in jaxops.backends())
    gpus = jax.device_count() if jax.default_backend() == "gpu" else 0
    assert done.stdout.count(" ok\n") == 7 * (1 + gpus)


def test_a_wrong_result_or_an_error_fails_it(monkeypatch, capsys):
    def refuse(module, x):
        raise NotImplementedError("no kernels")

    families = {"wrong": lambda module, x: x + float(module is jaxops), "refused": refuse}
    monkeypatch.setattr(diagnosis, "_FAMILIES", families)
    monkeypatch.setattr("sys.argv", ["jaxops"])
    assert diagnosis.main() == 1
    assert set(re.findall("FAILED: (.*)", capsys.readouterr().out)) == {
        "the result is off by 1",
        "no kernels",
    }


def test_a_flax_that_cannot_be_imported_fails_it(monkeypatch, capsys):
    monkeypatch.setattr(diagnosis, "_FAMILIES", {})
    monkeypatch.setattr("sys.argv", ["jaxops"])
    monkeypatch.setitem(sys.modules, "jaxops.nnx", None)  # which makes importing it fail
    assert diagnosis.main() == 1
    assert "jaxops.nnx cannot be imported with jax" in capsys.readouterr().out


@pytest.mark.parametrize("capability", [75, 80, 86, 89, 90, 100, 120])
def test_the_default_build_serves_every_chip_from_turing_on(capability):
    assert advice(dataclasses.replace(GOOD, capabilities=(capability,))) == []


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"driver": None, "capabilities": ()}, "no NVIDIA driver"),
        ({"driver": 12080}, "too old.*580"),
        ({"architectures": None}, "no CUDA kernels.*JAXOPS_CUDA=0"),
        ({"plugins": (), "capabilities": ()}, r"pip install .jax\[cuda13\]"),
        ({"capabilities": (), "hiding": ("JAX_PLATFORMS",)}, "sees no GPU. Check JAX_PLATFORMS"),
        ({"capabilities": (70,)}, "sm_70.*jaxops.reference"),
        ({"architectures": ("90a",), "capabilities": (100,)}, "CUDAARCHS=100"),
        ({"architectures": ("80-real",), "capabilities": (86, 90)}, "CUDAARCHS=90"),
    ],
)
def test_each_lack_has_its_remedy(changes, expected):
    (line,) = advice(dataclasses.replace(GOOD, **changes))
    assert re.search(expected, line)
