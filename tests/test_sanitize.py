"""How the sanitizers' programs are shared out. `make sanitize` runs them."""

import sys

import pytest

from tests.fuzz import covering
from tests.sanitize.__main__ import TOOLS, main


def test_the_two_synccheck_runs_share_out_all_programs():
    ordinary, clusters = (
        set(filter(TOOLS[name].takes, covering.read()))
        for name in ("synccheck", "synccheck_clusters")
    )
    assert clusters
    assert ordinary == set(covering.read()) - clusters


def test_a_run_without_a_program_is_refused(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["sanitize", "synccheck_clusters", "--only", "knn*"])
    with pytest.raises(SystemExit, match="2"):
        main()
    assert "none of the chosen programs is for synccheck_clusters" in capsys.readouterr().err
