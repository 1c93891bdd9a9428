"""The figures page says what the benchmark measured."""

import json

import pytest

from benchmarks import report
from tests.helpers import ROOT


def row(ms, variant=None, case="dcn2_c3", **peers):
    figures = {name: {"wall_ms": t, "temp_mib": 7} for name, t in {"jaxops": ms, **peers}.items()}
    names = {"family": "deform", "case": case, "dtype": "float32", "pass": "fwd"}
    return names | {"variant": variant, "time_per_element_ratio": 1.5, "figures": figures}


@pytest.fixture
def add(tmp_path, monkeypatch):
    def add(*rows, device="NVIDIA H100 80GB HBM3", flags=()):
        file = tmp_path / "run.json"
        run = {"platform": "gpu", "device": device, "versions": {"jax": "1"}, "rows": rows}
        file.write_text(json.dumps(run))
        monkeypatch.setattr("sys.argv", ["report", str(file), "--docs", str(tmp_path), *flags])
        report.main()
        return (tmp_path / "figures.md").read_text()

    return add


def test_the_speed_up_is_over_the_fastest_peer_and_a_loss_stays_in(add, tmp_path):
    page = add(row(1.348, reference=2.0, conv=0.1), row(9, "contended"))
    assert (
        "| `dcn2_c3` | float32 | fwd | **1.35** | 0.080 | 2.00 "
        "| plain JAX 0.674, torchvision 1.31 | 0.50 | 0.100 | 7 | 1.5 |\n"
    ) in page
    assert "dcn2_c3, float32" in (tmp_path / "figures.svg").read_text()


def test_growth_is_the_ratio_of_the_times(add):
    assert add(row(2), row(19, "ten_times"), device="card").endswith("| 7 | 9.5, 7 MiB |\n")


def test_the_page_in_the_docs_is_that_of_its_json():
    runs = json.loads((ROOT / "docs/figures.json").read_text())
    assert (ROOT / "docs/figures.md").read_text() == report.page(runs)


def test_a_partial_run_replaces_only_its_rows(add):
    add(row(1, reference=2), row(1, case="other", reference=8), device="card")
    page = add(row(4, reference=2), device="card")
    assert page.count("`dcn2_c3`") == 1 and "**4.00**" in page and "`other`" in page
    assert "mean of the speed-ups is 2.0." in page and "Recorded" not in page


def test_a_run_without_peers_keeps_theirs(add):
    add(row(1, reference=2, conv=3), device="card")
    assert "| **0.500** | 2.00 | 4.0 | 3.00 |" in add(row(0.5), device="card")
    assert "| **0.500** | 1.00 | 2.0 | 3.00 |" in add(row(0.5, reference=1), device="card")
    assert "Reference" not in add(row(0.5), device="card", flags=["--replace"])


def test_two_devices_are_never_mixed(add, tmp_path, capsys):
    before = add(row(1))
    with pytest.raises(SystemExit):
        add(row(2, case="other"), device="card")
    assert "Pass --replace" in capsys.readouterr().err
    assert (tmp_path / "figures.md").read_text() == before
    assert "dcn2_c3" not in add(row(2, case="other"), device="card", flags=["--replace"])
