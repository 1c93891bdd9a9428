"""Runs the fuzzer's covering programs under each sanitizer, once it has caught planted faults."""

import argparse
import fnmatch
import functools
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.fuzz import covering
from tests.helpers import ROOT
from tests.sanitize.tools import ON_A_GPU, ON_THE_CPU

TOOLS = ON_THE_CPU | ON_A_GPU


def store(folder, names, platform):
    folder.mkdir()
    jobs = min(os.cpu_count(), 16)
    command = [sys.executable, "-m", "tests.sanitize.store", folder]
    variables = os.environ | {"JAX_PLATFORMS": platform}
    processes = [
        subprocess.Popen([*command, *names[job::jobs]], cwd=ROOT, env=variables)
        for job in range(jobs)
    ]
    if any([process.wait() for process in processes]):
        sys.exit("The programs could not be compiled.")


def programs_for(name, stored):
    """A new folder, with those of the stored programs that a tool takes."""
    (folder := stored.with_name(name)).mkdir()
    for file in stored.iterdir():
        if TOOLS[name].takes(file.name):
            (folder / file.name).symlink_to(file)
    return folder


def check(name, builds, programs):
    """Whether the tool catches its faults, and then finds no other."""
    tool, start = TOOLS[name], time.monotonic()
    run = functools.partial(tool.run, builds, "-m")
    for fault, report in tool.catches.items():
        done = run("tests.sanitize.planted", fault)
        if done.returncode == 0 or not re.search(report, done.stdout):
            print(f"{done.stdout}\n{name}: FAILED to catch the planted fault {fault}", flush=True)
            return False
    done = run("tests.sanitize.replay", programs, *tool.spared)
    (log := builds / f"{name}.log").write_text(done.stdout)
    if done.returncode:
        print(*done.stdout.splitlines()[-60:], f"{name}: FAILED; see {log}", sep="\n", flush=True)
        return False
    covered = re.findall(r"^\d+ programs.*", done.stdout, re.MULTILINE)[-1]
    caught, seconds = ", ".join(tool.catches), time.monotonic() - start
    print(f"{name}: caught {caught}; clean on {covered}, in {seconds:.0f} s", flush=True)
    return True


def main():
    parser = argparse.ArgumentParser("python -m tests.sanitize", description=__doc__)
    parser.add_argument("tools", nargs="+", choices=TOOLS)
    parser.add_argument("--every", type=int, default=1, metavar="N", help="take each Nth program")
    parser.add_argument("--only", default="*", metavar="PATTERN", help="such as 'sparse_*'")
    parser.add_argument("--builds", type=Path, default=ROOT / "build", help="as make leaves them")
    options = parser.parse_args()
    if options.every < 1:
        parser.error("--every must be positive")
    names = fnmatch.filter(covering.read(), options.only)[:: options.every]
    if not names:
        parser.error(f"no program of tests/fuzz/covering.txt matches {options.only}")
    chosen = [name for name in dict.fromkeys(options.tools) if any(map(TOOLS[name].takes, names))]
    if not chosen:
        parser.error(f"none of the chosen programs is for {' or '.join(options.tools)}")
    for name in sorted(set(options.tools) - set(chosen)):
        print(f"{name}: not run, since none of the chosen programs is for it", flush=True)
    builds = options.builds.resolve()
    for tool in map(TOOLS.get, chosen):
        if not (builds / tool.build / "_jaxops_native").is_dir():
            parser.error(f"{builds / tool.build} holds no build; make sanitize makes it")
        if program := tool.missing():
            parser.error(f"{program} is not on the PATH")

    with tempfile.TemporaryDirectory() as folder:
        for platform in {TOOLS[name].platform for name in chosen}:
            store(Path(folder, platform), names, platform)
        passed = [
            check(name, builds, programs_for(name, Path(folder, TOOLS[name].platform)))
            for name in chosen
        ]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
