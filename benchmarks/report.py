"""Adds runs of the benchmark to figures.json, and makes the figures page and its chart of that."""

import argparse
import json
import math
from collections.abc import Callable
from pathlib import Path

from benchmarks import chart
from benchmarks.results import Result, Run, mean_speed_up, merged, results

_FIELDS = {"platform", "device", "versions", "rows"}
_HEAD = """\
# Figures

`python -m benchmarks.report` writes this page. [Performance](performance.md) describes the method,
the columns and the cases. Times are in milliseconds.

![The times of jaxops and its peers, and the floor of each case](figures.svg)
"""


def _ms(ms: float | None) -> str:
    """Three digits, down to a microsecond."""
    return f"{ms:.{min(max(2 - math.floor(math.log10(ms)), 0), 3)}f}" if ms else ""


def _ratio(ratio: float | None) -> str:
    return "" if ratio is None else f"{ratio:.{2 if ratio < 1 else 1}f}"


def _growth(row: Result) -> str:
    if not row.ten_times:
        return ""
    return (
        f"{row.ten_times['wall_ms'] / row.ours['wall_ms']:.1f}, {row.ten_times['temp_mib']:.0f} MiB"
    )


_COLUMNS: dict[str, Callable[[Result], str]] = {
    "Case": lambda r: f"`{r.case}`",
    "Dtype": lambda r: r.dtype,
    "Pass": lambda r: r.pass_,
    "jaxops": lambda r: f"**{_ms(r.ours['wall_ms'])}**",
    "Device": lambda r: _ms(r.ours.get("device_ms")),
    "Floor": lambda r: _ms(r.floor),
    "Reference": lambda r: _ms(r.peers.get("reference")),
    "PyTorch": lambda r: _ms(r.peers.get("torchvision") or r.peers.get("PyTorch")),
    "torch.compile": lambda r: _ms(r.peers.get("torch.compile")),
    "Recorded": lambda r: ", ".join(f"{name} {_ms(ms)}" for name, ms in r.recorded.items()),
    "Speed-up": lambda r: _ratio(r.speed_up),
    "Plain": lambda r: _ms(r.yardstick),
    "Temp": lambda r: f"{r.ours['temp_mib']:.0f}",
    "Unaligned": lambda r: _ratio(r.variants.get("unaligned")),
    "Contended": lambda r: _ratio(r.variants.get("contended")),
    "10x size": _growth,
}


def _table(rows: list[Result]) -> str:
    columns = [[name, "---", *map(cell, rows)] for name, cell in _COLUMNS.items()]
    lines = zip(*(column for column in columns if any(column[2:])), strict=True)
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _mean(rows: list[Result]) -> str:
    mean = mean_speed_up(rows)
    return f" The geometric mean of the speed-ups is {_ratio(mean)}." if mean else ""


def _versions(run: Run) -> str:
    return ", ".join(f"{name} {version}" for name, version in run["versions"].items())


def page(runs: list[Run]) -> str:
    parts = [_HEAD]
    for run in runs:
        rows = results(run)
        parts += [f"## {run['device']}\n", f"With {_versions(run)}.{_mean(rows)}\n"]
        for family in sorted({row.family for row in rows}):
            own = [row for row in rows if row.family == family]
            parts += [f"### {family} ({run['platform'].upper()})\n", _table(own)]
            parts += [f"{_mean(own).strip()}\n"] if _mean(own) else []
    return "\n".join(parts)


def _read(parser: argparse.ArgumentParser, file: Path) -> list[Run]:
    """One run, or a list of them."""
    try:
        content = json.loads(file.read_text())
    except (OSError, ValueError) as error:
        parser.error(f"cannot read {file}: {error}")
    runs = content if isinstance(content, list) else [content]
    if not all(isinstance(run, dict) and run.keys() == _FIELDS for run in runs):
        parser.error(f"{file} was not written by python -m benchmarks --json")
    return runs


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.report", description=__doc__)
    parser.add_argument("runs", nargs="*", type=Path, help="files from python -m benchmarks --json")
    parser.add_argument("--docs", type=Path, default=Path(__file__).parents[1] / "docs")
    parser.add_argument("--replace", action="store_true", help="drop their platforms' kept rows")
    options = parser.parse_args()

    store = options.docs / "figures.json"
    kept = {run["platform"]: run for run in _read(parser, store)} if store.exists() else {}
    new = [(file, run) for file in options.runs for run in _read(parser, file)]
    if options.replace:
        kept = {p: run for p, run in kept.items() if all(p != r["platform"] for _, r in new)}
    for file, run in new:
        old = kept.get(run["platform"])
        if old and (old["device"], old["versions"]) != (run["device"], run["versions"]):
            parser.error(
                f"{file} is from {run['device']} with {_versions(run)}, but the kept rows are from "
                f"{old['device']} with {_versions(old)}. Pass --replace to drop them."
            )
        kept[run["platform"]] = merged(old, run)
    runs = sorted(kept.values(), key=lambda run: run["platform"] == "cpu")
    if not runs or not results(runs[0]):
        parser.error(f"there are no rows in {store} yet; name a run")

    text = page(runs)
    options.docs.mkdir(parents=True, exist_ok=True)
    chart.draw(results(runs[0]), runs[0]["device"], options.docs / "figures.svg")
    (options.docs / "figures.md").write_text(text)
    store.write_text(json.dumps(runs).replace('{"family"', '\n{"family"') + "\n")  # a row a line


if __name__ == "__main__":
    main()
