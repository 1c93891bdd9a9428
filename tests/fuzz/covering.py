"""Small programs that between them launch every CUDA kernel. Their names are in covering.txt."""

import re
import textwrap
from pathlib import Path

from tests.fuzz import probes

MOST_PROBLEMS = 3
_FILE = Path(__file__).with_suffix(".txt")
# These launch no kernel of their own. They take the norm's branch in the convolution's, the
# cluster's in the sampler's, and that of a symmetric rulebook with any numbers in it.
_BRANCHES = [
    *(
        f"sparse_conv3d_norm:{seed}:{MOST_PROBLEMS}"
        for seed in (7, 11, 12, 26, 40, 43, 63, 71, 82, 121, 131, 135)
    ),
    f"farthest_point_sample_of_many:0:{MOST_PROBLEMS}",
    f"sparse_kernel_map:20:{MOST_PROBLEMS}",
]


def read():
    return sorted({*_FILE.read_text().split(), *_BRANCHES})


def write(names):
    _FILE.write_text(textwrap.fill(" ".join(sorted(set(names))), 100) + "\n")


def missed(kernels):
    """A complaint about the kernels that did not run, if there are any."""
    names = [
        re.sub(r"\(anonymous namespace\)::|jaxops::", "", k) for k in probes.unreached(kernels)
    ]
    remedy = f'No program launched these. make fuzz ARGS="--cover" updates {_FILE.name}:'
    return names and "\n".join([remedy, *names])
