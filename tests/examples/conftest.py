import importlib
import sys

import jax
import pytest


@pytest.fixture
def run_example(capsys, monkeypatch):
    """Calls an example's `main` in this process, with JAX's usual promotion. Returns its output."""

    def run(module, *arguments):
        monkeypatch.setattr(sys, "argv", [module, *map(str, arguments)])
        with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
            importlib.import_module(f"examples.{module}").main()
        return capsys.readouterr().out

    return run
