"""The fuzzer reaches every op, repeats itself, and notices each kind of fault."""

import inspect
import sys

import jax
import numpy as np
import pytest

import jaxops
from jaxops import reference
from tests.fuzz import covering, judge, run
from tests.fuzz.program import OPS, Program, parsed
from tests.helpers import run_python


def test_every_op_is_called_by_a_draw(monkeypatch, x64):
    """Those without a reference are plain JAX themselves."""
    ops = {name for name in jaxops.__all__ if inspect.isfunction(getattr(reference, name, None))}
    called = set()

    def watched(name, op):
        return lambda *arguments, **options: called.add(name) or op(*arguments, **options)

    for name in ops:
        monkeypatch.setattr(jaxops, name, watched(name, getattr(jaxops, name)))
    for op in OPS:
        Program(f"{op}:0")
    assert called == ops and len(ops) > 30


def test_the_covering_programs_exist():
    assert all(parsed(name)[2] == covering.MOST_PROBLEMS for name in covering.read())


def test_a_name_fixes_the_program_and_its_values(x64):
    one, again, other = map(Program, ["grid_sample:7", "grid_sample:7", "grid_sample:8"])
    assert str(one) == str(again) != str(other)
    first, repeated, second = (
        p.batch(number)[0]["x"].tobytes() for p, number in [(one, 0), (again, 0), (one, 1)]
    )
    assert first == repeated != second


@pytest.mark.parametrize("error", [0.5, np.nan, np.inf])
def test_one_wrong_element_is_noticed(error, x64):
    program = Program("photometric_loss:1:16")
    batch, is_defined = program.batch(0)
    good = program.run(batch)
    judge.compare(program, batch, is_defined, good)
    judge.assert_repeats(program, is_defined, good, program.run(batch))

    bad = jax.tree.map(np.copy, good)
    place = next(tuple(p) for p in np.argwhere(np.isfinite(bad["y"])) if is_defined[p[0]])
    bad["y"][place] += error
    with pytest.raises(AssertionError, match=rf"problem {place[0]}: y is .* 1 of"):
        judge.compare(program, batch, is_defined, bad)
    with pytest.raises(AssertionError, match="y does not repeat"):
        judge.assert_repeats(program, is_defined, good, bad)


@pytest.mark.parametrize(
    ("fault", "report"), [("os.kill(os.getpid(), 9)", "status -9"), ("time.sleep(99)", "it hung")]
)
def test_a_crash_or_a_hang_is_reported_with_its_seed_and_the_run_goes_on(fault, report):
    worker = f"""
import json, os, sys, time
for line in sys.stdin:
    if json.loads(line)["name"] == "grid_sample:1":
        {fault}
    print(json.dumps(dict(counts=dict(programs=1), targets=[], kernels=dict())), flush=True)
"""
    tasks = ({"name": f"grid_sample:{seed}"} for seed in range(3))
    tally = run.run(tasks, jobs=1, patience=5, command=[sys.executable, "-c", worker])
    (failure,) = tally.failures
    assert report in failure and 'make fuzz ARGS="grid_sample:1"' in failure
    assert tally.counts["programs"] == 2


def test_the_command_repeats_a_program():
    done = run_python("-m", "tests.fuzz", "smoothness_loss:0:3", "--batches", 2, "--damaged", 5)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "1 programs ran 6 problems in 2 batches" in done.stdout and "Of 5 damaged" in done.stdout


def test_a_tie_that_only_float32_parts_is_no_disagreement(x64):
    program = Program("dense_crf:6011")
    batch, is_defined = program.batch(0)
    assert judge.compare(program, batch, is_defined, program.run(batch)) > 0


@pytest.mark.hostile
@pytest.mark.parametrize("name", ["sparse_conv3d:168:3"], ids=["pairs that are not aligned"])
def test_a_program_that_found_a_fault(name):
    done = run_python("-m", "tests.fuzz", name, "--batches", 2, "--damaged", 0)
    assert done.returncode == 0, done.stdout + done.stderr
