"""Small programs that between them launch every CUDA kernel. Their names are in covering.txt."""

import re
import textwrap
from pathlib import Path

from tests.fuzz import probes

MOST_PROBLEMS = 3
_FILE = Path(__file__).with_suffix(".txt")


def read():
    return _FILE.read_text().split()


def write(names):
    _FILE.write_text(textwrap.fill(" ".join(sorted(set(names))), 100) + "\n")


def missed(kernels):
    """A complaint about the kernels that did not run, if there are any."""
    names = [
        re.sub(r"\(anonymous namespace\)::|jaxops::", "", k) for k in probes.unreached(kernels)
    ]
    remedy = f'No program launched these. make fuzz ARGS="--cover" updates {_FILE.name}:'
    return names and "\n".join([remedy, *names])
