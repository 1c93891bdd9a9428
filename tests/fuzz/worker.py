"""Runs programs in a process of its own, so that a crash or a hang is reported with its seed.

It reads a JSON task on each line, and writes lines of news about it, the last with "counts".
"""

import collections
import json
import os
import sys
import traceback

from tests import settings
from tests.fuzz import damage, judge, probes
from tests.fuzz.program import Program


def _check_batch(program, number):
    batch, is_defined = program.batch(number)
    results = program.run(batch)
    judge.assert_repeats(program, is_defined, results, program.run(batch))
    rounded = judge.compare(program, batch, is_defined, results) if is_defined.any() else 0
    compared = int(is_defined.sum())
    return {"batches": 1, "problems": program.problems, "compared": compared, "rounded": rounded}


def _check_shifted(program):
    """A handler may refuse buffers that are not aligned. Otherwise it must not mind them."""
    batch, is_defined = program.batch(0)
    with probes.shifted():
        if not damage.is_refused(program.run, batch):
            judge.compare(program, batch, is_defined, program.run(batch))


def run(name, batches, damaged, report=lambda doing: None):
    """Returns the counts, and the FFI targets that were called."""
    program, counts = Program(name), collections.Counter(programs=1)
    for number in range(batches):
        report(f"{program}, in batch {number}")
        counts.update(_check_batch(program, number))
    if probes.are_built():
        report(f"{program}, on buffers that are not aligned")
        _check_shifted(program)
    for call, operands, must_be_refused in damage.damaged_calls(program, damaged):
        report(str(call))
        is_refused = damage.is_refused(call.compile(), *operands)
        assert is_refused or not must_be_refused, "the call was not refused"
        counts.update(damaged=1, refused=is_refused)
    return counts, sorted({call.target for call in damage.calls_in(program.lowered)})


def main():
    settings.apply_for_fuzzing()
    news = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)

    def tell(**fields):
        print(json.dumps(fields), file=news)

    known = set()
    for line in sys.stdin:
        try:
            counts, targets = run(**json.loads(line), report=lambda doing: tell(doing=doing))
        except Exception:
            tell(error=traceback.format_exc(limit=-3))
            return  # a fault on a GPU spoils the process
        kernels = set(probes.kernels().items()) - known
        known |= kernels
        tell(counts=counts, targets=targets, kernels=dict(kernels))


if __name__ == "__main__":
    main()
    os._exit(0)  # or JAX would print the last refused call's error as it shuts down
