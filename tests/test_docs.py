"""The Python samples of each page run, in order."""

import re

import pytest

from tests.helpers import ROOT

SAMPLE = re.compile(r"```python\n(.*?)```", re.DOTALL)
PAGES = [
    p for p in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if SAMPLE.search(p.read_text())
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_samples(page):
    exec(compile("\n".join(SAMPLE.findall(page.read_text())), page, "exec"), {})
