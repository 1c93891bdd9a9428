"""The rows of a run, beside the floors and the peers that were recorded separately."""

import csv
import dataclasses
import statistics
from pathlib import Path
from typing import Any

Run = dict[str, Any]  # as `python -m benchmarks --json` writes it

_RECORDED = Path(__file__).with_name("recorded.csv")
_RECORDED_ON = "NVIDIA H100 80GB HBM3"
_YARDSTICKS = ("conv", "plain")  # they compute something else, so they are no peers


def _key(row: dict[str, Any]) -> tuple[str, str, str]:
    return row["case"], row["dtype"], row["pass"]


@dataclasses.dataclass(frozen=True)
class Result:
    """One case, dtype and pass. Times are in milliseconds."""

    family: str
    case: str
    dtype: str
    pass_: str
    ours: dict[str, float]
    peers: dict[str, float]
    recorded: dict[str, float]
    floor: float | None
    yardstick: float | None
    variants: dict[str, float]  # time per element, relative to the case's
    ten_times: dict[str, float] | None  # our figures at ten times the size

    @property
    def rivals(self) -> list[float]:
        return [*self.peers.values(), *self.recorded.values()]

    @property
    def speed_up(self) -> float | None:
        return min(self.rivals) / self.ours["wall_ms"] if self.rivals else None


def results(run: Run) -> list[Result]:
    with _RECORDED.open() as file:
        records = {_key(r): r for r in csv.DictReader(file) if run["device"] == _RECORDED_ON}

    def result(row: dict[str, Any]) -> Result:
        times = {name: f["wall_ms"] for name, f in row["figures"].items() if name != "jaxops"}
        record = records.get(_key(row), {})
        variants = {r["variant"]: r for r in run["rows"] if r["variant"] and _key(r) == _key(row)}
        return Result(
            row["family"],
            *_key(row),
            ours=row["figures"]["jaxops"],
            peers={name: ms for name, ms in times.items() if name not in _YARDSTICKS},
            recorded={
                record[c]: float(record[f"{c}_ms"]) for c in ("peer", "original") if record.get(c)
            },
            floor=float(record["floor_ms"]) if record.get("floor_ms") else None,
            yardstick=next((times[name] for name in _YARDSTICKS if name in times), None),
            variants={name: other["time_per_element_ratio"] for name, other in variants.items()},
            ten_times=variants["ten_times"]["figures"]["jaxops"]
            if "ten_times" in variants
            else None,
        )

    return [result(row) for row in run["rows"] if not row["variant"]]


def mean_speed_up(rows: list[Result]) -> float | None:
    ratios = [row.speed_up for row in rows if row.speed_up]
    return statistics.geometric_mean(ratios) if ratios else None


def merged(kept: Run | None, new: Run) -> Run:
    """The new rows, with the kept rows and peers that it did not time again. No kernel times."""
    rows: dict[tuple[str, ...], dict[str, Any]] = {}
    for row in [*(kept["rows"] if kept else []), *new["rows"]]:
        figures = {
            name: {k: float(f"{v:.4g}") for k, v in measured.items() if k != "kernels"}
            for name, measured in row["figures"].items()
        }
        key = (*_key(row), row["variant"])
        rows[key] = row | {
            "time_per_element_ratio": round(row["time_per_element_ratio"], 3),
            "figures": rows.get(key, {}).get("figures", {}) | figures,
        }
    return new | {"rows": list(rows.values())}
