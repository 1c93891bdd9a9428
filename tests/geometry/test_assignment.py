"""`linear_sum_assignment`, against SciPy's."""

import hypothesis
import hypothesis.extra.numpy as arrays
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize

import jaxops
from tests.helpers import DTYPES

solve = jax.jit(jaxops.linear_sum_assignment)
both = pytest.mark.parametrize("module", [jaxops, jaxops.reference])


def assert_optimal(match, cost, rows, columns):
    row_to_column, column_to_row, valid = jax.device_get(match)
    cost = cost.astype(np.float64)
    real = cost[rows][:, columns]
    try:
        best = real[scipy.optimize.linear_sum_assignment(real)]
    except ValueError:
        assert not valid and (row_to_column == -1).all() and (column_to_row == -1).all()
        return
    (i,) = np.nonzero(row_to_column >= 0)
    j = row_to_column[i]
    assert valid and len(i) == len(best) == (column_to_row >= 0).sum()
    assert (column_to_row[j] == i).all() and rows[i].all() and columns[j].all()
    largest = np.abs(real[np.isfinite(real)]).max(initial=0)
    assert abs(cost[i, j].sum() - best.sum()) <= 1e-12 * len(best) * largest


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(1, 1), (90, 90), (40, 33), (70, 1100), (7000, 5)])
def test_random_problems(shape, dtype):
    rng = np.random.default_rng(0)
    cost = rng.normal(size=(3, *shape)).astype(dtype)
    rows, columns = (rng.random((3, size)) < [[1], [0.8], [0.3]] for size in shape)
    with jax.enable_x64(dtype == "float64"):
        match = jax.device_get(solve(cost, rows, columns))
    for i in range(3):
        assert_optimal([part[i] for part in match], cost[i], rows[i], columns[i])


@pytest.mark.hostile
@hypothesis.settings(max_examples=150)
@hypothesis.given(
    arrays.arrays(
        np.float32,
        (4, 5),
        elements=st.sampled_from(
            [0, 1, 2, -1, 2.0**127, -(2.0**127), 2.0**-99] * 5 + [np.inf] * 9 + [np.nan]
        ),
    ),
    arrays.arrays(bool, 4),
    arrays.arrays(bool, 5),
)
def test_ties_extremes_and_forbidden_pairs(cost, rows, columns):
    assert_optimal(solve(cost, ~rows, ~columns), cost, ~rows, ~columns)


def test_sums_are_float64():
    """In float32, both totals are 2**24."""
    cost = np.float32([[2**24, 2**24], [0.25, 0.5]])
    assert solve(cost).row_to_column.tolist() == [1, 0]


def test_ties_fall_alike_on_every_back_end():
    cost = np.random.default_rng(0).integers(3, size=(4, 90, 70)).astype(np.float32)
    expected = solve(jax.device_put(cost, jax.devices("cpu")[-1]))
    jax.tree.map(np.testing.assert_array_equal, solve(cost), expected)


@pytest.mark.hostile
@both
def test_problems_with_no_answer_end_and_spare_the_others(module):
    inf = np.inf
    cost = np.float32(
        [np.full((2, 2), np.nan), [[1, 2], [inf, inf]], [[1, 2], [3, -inf]], [[inf, 1], [2, inf]]]
    )
    match = jax.jit(module.linear_sum_assignment)(cost)
    assert match.valid.tolist() == [False, False, False, True]
    assert match.row_to_column.tolist() == match.column_to_row.tolist() == [[-1, -1]] * 3 + [[1, 0]]


@both
@pytest.mark.parametrize("shape", [(0, 3), (2, 3, 0), (0, 2, 2)])
def test_empty_problems(module, shape):
    match = jax.jit(module.linear_sum_assignment)(np.zeros(shape, np.float32))
    assert match.valid.shape == shape[:-2] and match.valid.all()
    assert (match.row_to_column == -1).all() and (match.column_to_row == -1).all()


def test_a_matched_loss_has_derivatives():
    def loss(x, targets):
        cost = jnp.square(x[:, None] - targets[None])
        matched = jaxops.take_rows(x, jaxops.linear_sum_assignment(cost).column_to_row)
        return jnp.square(matched - targets).sum()

    x, targets = jnp.array([5.0, 9, 0]), jnp.array([1.0, 7.5])
    assert jax.grad(loss)(x, targets).tolist() == [0, 3, -2]
    assert jnp.diagonal(jax.jit(jax.hessian(loss))(x, targets)).tolist() == [0, 2, 2]
