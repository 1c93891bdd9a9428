"""Runs random calls of every op on random and hostile values, and damaged calls of every target."""

import argparse
import fnmatch
import itertools
import os
import sys
import time

import jax

from tests import settings
from tests.fuzz import covering, probes, run
from tests.fuzz.program import OPS, parsed


def _parser():
    parser = argparse.ArgumentParser("python -m tests.fuzz", description=__doc__)
    add = parser.add_argument
    add("ops", nargs="*", help="patterns like 'sparse_*', or programs like grid_sample:7 to repeat")
    add("--seconds", type=float, default=600, help="after which no random program starts")
    add("--seed", type=int, default=0, help="of each op's first program; the next ones count up")
    add("--jobs", type=int, default=min(os.cpu_count(), 16), help="processes")
    add("--batches", type=int, default=12, help="of problems, for each program")
    add("--damaged", type=int, default=12, help="calls, for each program")
    add("--patience", type=float, default=300, help="seconds after which a call counts as hung")
    add("--cover", action="store_true", help="on a GPU, bring covering.txt up to date")
    return parser


def _names(options, ops, deadline):
    """Programs take turns by op, so that a run of any length is fair."""
    if options.cover or (not options.ops and jax.default_backend() == "gpu"):
        yield from covering.read()
    most = f":{covering.MOST_PROBLEMS}" * options.cover
    for seed, op in ((seed, op) for seed in itertools.count(options.seed) for op in ops):
        if time.monotonic() > deadline:
            return
        yield f"{op}:{seed}{most}"


def _summarise(tally):
    print(
        "{programs:,} programs ran {problems:,} problems in {batches:,} batches. {compared:,} had "
        "a defined answer, and {rounded:,} of those agreed only with a nudged reference. Of "
        "{damaged:,} damaged calls {refused:,} were refused.".format_map(tally.counts)
    )
    print(f"Targets: {len(tally.targets)} of {len(probes.targets())}.")
    if tally.kernels:
        total = len(tally.kernels)
        print(f"CUDA kernels: {total - len(probes.unreached(tally.kernels))} of {total}.")


def main():
    parser = _parser()
    options = parser.parse_args()
    settings.apply_for_fuzzing()
    given, ops = [name for name in options.ops if ":" in name], []
    for pattern in [name for name in options.ops if ":" not in name] if options.ops else "*":
        ops += fnmatch.filter(OPS, pattern) or parser.error(
            f"no op matches {pattern!r}. The ops are: {', '.join(OPS)}"
        )
    try:
        list(map(parsed, given))
    except ValueError as error:
        parser.error(str(error))
    if options.seed < 0 or options.jobs < 1 or options.batches < 1:
        parser.error("--seed may not be negative, and --jobs and --batches must be positive")
    if options.cover and not probes.kernels():
        parser.error("--cover needs a GPU and a build with probes, as from make fuzz")

    deadline = time.monotonic() + options.seconds
    names = itertools.chain(given, _names(options, ops, deadline) if ops else ())
    tasks = ({"name": n, "batches": options.batches, "damaged": options.damaged} for n in names)
    tally = run.run(tasks, options.jobs, options.patience)
    _summarise(tally)
    if options.cover:
        covering.write(filter(None, tally.kernels.values()))
    if not options.ops and (missed := covering.missed(tally.kernels)):
        tally.fail(missed)
    print(f"{len(tally.failures)} failures.")
    sys.exit(bool(tally.failures))


if __name__ == "__main__":
    main()
