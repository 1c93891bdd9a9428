import runpy
import sys

import jax
import pytest


@pytest.fixture
def run_example(capsys, monkeypatch):
    """Runs an example as `python -m` does, but in this process. Returns its output."""

    def run(module, *arguments):
        monkeypatch.setattr(sys, "argv", [module, *map(str, arguments)])
        with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
            runpy.run_module(f"examples.{module}", run_name="__main__")
        return capsys.readouterr().out

    return run
