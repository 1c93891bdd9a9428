"""Times jaxops beside jaxops.reference, PyTorch (if installed) and plain convolutions."""

import argparse
import fnmatch
import importlib.metadata
import importlib.util
import itertools
import json
import os
import pkgutil
import re
from pathlib import Path
from typing import Any

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the GPU

import jax

import benchmarks
import jaxops
from benchmarks import timing
from benchmarks.case import Case, Size
from benchmarks.precompile import Task, precompiled
from examples.command_line import positive_int

_ROW = "{:<24} {:<9} {:<8} {:>9} {:>9} {:>9}  {}"


def all_families() -> dict[str, list[Case]]:
    """The `CASES` of every module in this package that has them."""
    names = [m.name for m in pkgutil.iter_modules(benchmarks.__path__) if m.name != "__main__"]
    modules = {name: importlib.import_module(f"benchmarks.{name}") for name in names}
    return {name: module.CASES for name, module in modules.items() if hasattr(module, "CASES")}


def describe_machine() -> dict[str, Any]:
    device, processors = jax.devices()[0].device_kind, Path("/proc/cpuinfo")
    if jax.default_backend() == "cpu" and processors.exists():
        model = re.search(r"model name\s*: (.*)", processors.read_text())
        device = f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else 'a CPU'}"
    versions = {"jaxops": jaxops.__version__, "jax": jax.__version__}
    if importlib.util.find_spec("torchvision"):
        versions |= {name: importlib.metadata.version(name) for name in ("torch", "torchvision")}
    return {"platform": jax.default_backend(), "device": device, "versions": versions}


def format_row(row: dict[str, Any]) -> str:
    peers = dict(row["figures"])
    ours = peers.pop("jaxops")
    notes = [f"{name} {figures['wall_ms']:.3f}" for name, figures in peers.items()]
    if row["variant"]:
        notes.append(f"{row['time_per_element_ratio']:.2f}x the case's time per element")
    return _ROW.format(
        f"{row['case']} {row['variant'] or ''}",
        row["dtype"],
        row["pass"],
        f"{ours['wall_ms']:.3f}",
        f"{ours['device_ms']:.3f}" if "device_ms" in ours else "-",
        f"{ours['temp_mib']:.1f}",
        ", ".join(notes),
    )


def variants(case: Case, dtype: str, options: argparse.Namespace) -> list[str | None]:
    wanted = {
        None: True,
        "unaligned": options.unaligned,
        "contended": options.contended and case.can_contend,
        "ten_times": options.growth and case.can_grow and dtype == case.dtypes[0],
    }
    return [variant for variant in wanted if wanted[variant]]


def run_case(case: Case, dtype: str, options: argparse.Namespace) -> list[dict[str, Any]]:
    rows = []
    per_element: dict[str, float] = {}
    for variant in variants(case, dtype, options):
        problem = case.problem(dtype, Size.of(variant, options.scans))
        for pass_ in case.passes:
            peers = options.peers and not variant
            figures = timing.measure(
                problem, dtype, pass_, options.seconds, peers=peers, check=options.check
            )
            # The recorded peers and floors are those of the real scans.
            name = case.name + ("_generated" if case.uses_scans and not options.scans else "")
            row = {"case": name, "dtype": dtype, "pass": pass_, "variant": variant}
            cost = figures["jaxops"]["wall_ms"] / problem.elements
            row |= {"time_per_element_ratio": cost / per_element.setdefault(pass_, cost)}
            rows.append(row | {"figures": figures})
            print(format_row(rows[-1]), flush=True)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    switch = argparse.BooleanOptionalAction
    parser.add_argument("cases", nargs="*", default=["*"], help="names, or patterns like 'unet_*'")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every figure here")
    parser.add_argument("--peers", action=switch, default=True, help="time the other libraries")
    parser.add_argument("--check", action=switch, default=True, help="compare with the reference")
    parser.add_argument("--unaligned", action=switch, default=True, help="time unaligned sizes")
    parser.add_argument("--contended", action=switch, default=True, help="time inputs that contend")
    parser.add_argument("--growth", action=switch, default=True, help="time ten times the size")
    parser.add_argument("--seconds", type=float, default=1.0, help="spent on each figure")
    parser.add_argument(
        "--jobs", type=positive_int, default=1, help="processes that compile jaxops's side"
    )
    parser.add_argument(
        "--scans", type=Path, metavar="FILE", help="real scans for the sparse cases"
    )
    options = parser.parse_args()

    cases = {case.name: (family, case) for family, own in all_families().items() for case in own}
    matches = {pattern: fnmatch.filter(cases, pattern) for pattern in options.cases}
    for pattern in (pattern for pattern, names in matches.items() if not names):
        parser.error(f"no case matches {pattern!r}. The cases are: {', '.join(cases)}")

    if options.scans and not options.scans.is_file():
        parser.error(f"--scans: {options.scans} is not a file")

    report: dict[str, Any] = describe_machine() | {"rows": []}
    print(f"{report['device']}, jax {jax.__version__}; times in ms")
    chosen: list[tuple[str, Case, str]] = []
    for name in dict.fromkeys(itertools.chain(*matches.values())):
        family, case = cases[name]
        chosen += [(family, case, dtype) for dtype in case.dtypes]
    tasks = [
        Task(case, dtype, variant)
        for _, case, dtype in chosen
        for variant in variants(case, dtype, options)
    ]
    with precompiled(tasks, options.scans, options.jobs):
        print(_ROW.format("case", "dtype", "pass", "wall", "device", "temp MiB", "peers (wall)"))
        for family, case, dtype in chosen:
            report["rows"] += [{"family": family} | row for row in run_case(case, dtype, options)]
            if options.json:
                options.json.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()
