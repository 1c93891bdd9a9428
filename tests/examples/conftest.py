import runpy
import sys

import jax
import pytest


@pytest.fixture
def run_example(capsys, monkeypatch):
    """Runs an example in this process, as `python -m` would, and with JAX's usual promotion.

    It returns what the example printed.
    """

    def run(module, *arguments):
        monkeypatch.setattr(sys, "argv", [module, *map(str, arguments)])
        with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
            runpy.run_module(f"examples.{module}", run_name="__main__")
        return capsys.readouterr().out

    return run
