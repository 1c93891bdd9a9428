"""The order of a tree's points. A search is exact in any order, but fast only in this one."""

from fractions import Fraction

import jax
import numpy as np
import pytest

from jaxops._src.points.arguments import Cloud
from jaxops._src.points.tree import build_tree
from tests.points.cases import HARD_CLOUDS, cloud

CLOUDS = HARD_CLOUDS | {
    "every scale": lambda count: np.ldexp(cloud(count, 3), np.arange(count)[:, None] % 150 - 75)
}


def morton_order(points):
    """By the interleaved bits of the exact fixed-point coordinates, with the sign on top."""
    values, places = np.unique(points, return_inverse=True)
    fractions = [Fraction(float(value)) for value in values]
    scale = max(fraction.denominator for fraction in fractions)
    numbers = [int(fraction * scale) for fraction in fractions]
    half = 1 << max(map(abs, numbers)).bit_length()
    # Read in base 8, a binary number has its bit i at 3 i.
    spread = [int(f"{half + number - (number < 0):b}", 8) for number in numbers]
    codes = [4 * spread[x] + 2 * spread[y] + spread[z] for x, y, z in places.reshape(-1, 3)]
    return sorted(range(len(points)), key=codes.__getitem__)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", CLOUDS)
def test_the_leaves_are_in_z_order(x64, name, dtype):
    points = CLOUDS[name](9000).astype(dtype)
    live = np.flatnonzero(np.arange(len(points)) % 50)
    mask = np.isin(np.arange(len(points)), live)
    tree = jax.jit(build_tree, static_argnums=0)("knn", Cloud(points[None], mask[None]))
    indices = np.ravel(tree.leaf_indices)
    np.testing.assert_array_equal(indices[: len(live)], live[morton_order(points[live])])
    assert (indices[len(live) :] == -1).all()
