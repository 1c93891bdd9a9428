"""The Python samples of each page run, in order, and so do the docstrings' examples."""

import doctest
import inspect
import re

import jax
import pytest

import jaxops
from tests.helpers import ROOT

SAMPLE = re.compile(r"```python\n(.*?)```", re.DOTALL)
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
    if SAMPLE.search(page.read_text())
]
OPS = [n for n in jaxops.__all__ if inspect.isfunction(getattr(jaxops, n)) and n != "backends"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_samples(page):
    with jax.numpy_dtype_promotion("standard"):  # Optax's Adam needs it
        exec(compile("\n".join(SAMPLE.findall(page.read_text())), page, "exec"), {})


@pytest.mark.parametrize("name", OPS)
def test_the_example_of_each_op(name):
    names = {"jax": jax, "jnp": jax.numpy, "jaxops": jaxops}
    (examples,) = doctest.DocTestFinder().find(getattr(jaxops, name), globs=names)
    failed, attempted = doctest.DocTestRunner().run(examples)
    assert attempted and not failed
