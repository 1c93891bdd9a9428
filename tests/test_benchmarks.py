"""The benchmark runs and reports. No test asserts a speed."""

import json

import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks import scenes, timing
from benchmarks.case import JaxContender, Problem
from tests.helpers import run_python


def test_a_case_gives_a_table_and_json(tmp_path):
    file = tmp_path / "figures.json"
    done = run_python("-m", "benchmarks", "wide_d?", "--seconds", 0.01, "--json", file)
    assert done.returncode == 0, done.stderr
    rows = json.loads(file.read_text())["rows"]
    assert [(row["case"], row["pass"], row["variant"]) for row in rows] == [
        ("wide_dw", pass_, variant)
        for variant in (None, "unaligned", "contended")
        for pass_ in ("fwd", "fwd+bwd")
    ]
    assert {"jaxops", "reference", "conv"} <= rows[0]["figures"].keys()
    assert f"{rows[0]['figures']['jaxops']['wall_ms']:.3f}" in done.stdout

    done = run_python("-m", "benchmarks.report", file, "--docs", tmp_path)
    assert done.returncode == 0, done.stderr
    assert "| `wide_dw` | float32 | fwd+bwd |" in (tmp_path / "figures.md").read_text()


@pytest.mark.parametrize(("name", "millimetres"), [("lidar", 100), ("room", 20)])
def test_a_generated_scan_is_a_canonical_scene_of_some_size(name, millimetres):
    coords, shape = scenes.mirrored(scenes.scan(name, None), millimetres, copies=2)
    assert len(coords) > 20_000 and (coords >= 0).all() and (coords[:, 1:] < shape).all()
    np.testing.assert_array_equal(coords, np.unique(coords, axis=0))


def test_jobs_compile_the_programs_that_are_then_timed():
    flags = ["--no-peers", "--no-check", "--no-contended", "--seconds", "0.01", "--jobs", "2"]
    done = run_python("-m", "benchmarks", "wide_dw", *flags, JAX_LOG_COMPILES="1")
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("fwd+bwd") == 2  # the case and its unaligned variant
    assert done.stderr.count("cache hit for 'jit_with_gradients'") == 2


def test_a_task_that_fails_ahead_is_named_and_the_run_goes_on():
    program = """
from benchmarks.deform import CASES
from benchmarks.precompile import Task, precompiled
(case,) = (case for case in CASES if case.name == "wide_dw")
with precompiled([Task(case, "float7", "contended")], None, jobs=2):
    print("timing")
"""
    done = run_python("-c", program)
    assert done.stdout == "timing\n"
    assert "wide_dw float7 contended was not compiled ahead: TypeError" in done.stderr


def test_without_check_and_peers_the_reference_is_never_traced():
    ours = JaxContender(lambda a: a["x"] * 2, {"x": jnp.ones(4)})
    problem = Problem(4, ours, JaxContender(lambda a: pytest.fail("traced"), ours.arrays), {})
    figures = timing.measure(problem, "float32", "fwd", 0.01, peers=False, check=False)
    assert list(figures) == ["jaxops"]


def test_the_penalty_pass_gives_a_second_derivative():
    """For y = w x, the gradient for x is w² x, and the penalty is w⁴ x²."""
    arrays = {"x": jnp.full(1, 3.0), "w": jnp.full(1, 2.0)}
    contender = JaxContender(lambda a: a["w"] * a["x"], arrays, penalised=("x",))
    value, gradients = timing.Compiled(contender, "penalty")()
    assert (gradients["x"] / value, gradients["w"] / value) == pytest.approx((2 / 3, 4 / 2))


def test_a_reference_may_work_in_float64():
    narrow = JaxContender(
        lambda a: a["x"] + 1e9 - a["y"], {"x": jnp.ones(1), "y": jnp.full(1, 1e9)}
    )
    assert timing.Compiled(narrow, "fwd")() == 0
    y, (gradients,), _ = timing.Compiled(narrow.in_float64(), "fwd+bwd")()
    assert y == 1 and y.dtype == gradients["x"].dtype == "float32"


@pytest.mark.parametrize("factor", [1.1, jnp.nan])
def test_a_wrong_result_is_not_timed(factor):
    arrays = {"x": jnp.ones(4)}
    wrong, right = (JaxContender(lambda a, f=f: a["x"] * f, arrays) for f in (factor, 1))
    with pytest.raises(AssertionError, match="is off by"):
        timing.measure(Problem(4, wrong, right, {}), "float32", "fwd", 0.01, peers=False)
