"""Ops on several devices.

One primitive shards them all, so a few ops take the whole matrix of meshes. The others take the
rows on which their own JAX code could be refused, or could gather.
"""

import functools
import itertools
import re

import jax
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from tests.cases import BATCH, CASES, REPRESENTATIVES, plain, stacked, with_gradients
from tests.helpers import assert_close
from tests.meshes import batch_specs, make_mesh, place

pytestmark = pytest.mark.jax_internals
AUTO, EXPLICIT = AXIS_TYPES = AxisType.Auto, AxisType.Explicit


@pytest.fixture
def case(request):
    return CASES[request.param]


def matrix(names, *choices, for_every_op=()):
    """All combinations of `choices` for the representatives, and `for_every_op` for the others."""
    rows = [
        (name, *row)
        for name in CASES
        for row in (itertools.product(*choices) if name in REPRESENTATIVES else for_every_op)
    ]
    return pytest.mark.parametrize(("case", *names), rows, indirect=["case"], ids=str)


@matrix(["platform"], [None, "cpu"])
def test_the_last_device(case, platform):
    device = jax.devices(platform)[-1]
    got = plain(case, jax.device_put(case.arrays, device))
    assert jax.tree.leaves(got)[0].devices() == {device}
    assert_close(got, plain(case))


def assert_no_gather(compiled):
    assert not re.search("all-gather|all-to-all", compiled.as_text())


@matrix(["axis_type"], AXIS_TYPES, for_every_op=[(AUTO,), (EXPLICIT,)])
def test_sharded_jit_sums_the_gradient_of_shared_weights(case, axis_type):
    mesh = make_mesh(axis_type)
    arrays, expected = place(case.arrays, mesh, batch_specs(case)), plain(case)
    with jax.set_mesh(mesh):
        compiled = jax.jit(with_gradients(case.function())).lower(arrays).compile()
        got = compiled(arrays)
    assert_close(got, expected)
    assert_no_gather(compiled)
    assert jax.tree.leaves(got)[0].addressable_shards[0].data.shape[0] == BATCH // 4


@pytest.mark.parametrize("name", ["dense_crf", "dense_crf_binary"])
def test_a_spacing_for_each_item_shards_with_the_batch(name):
    axes = CASES[name].arrays["image"].ndim - 2
    spacing = 1 + np.random.default_rng(0).random((BATCH, axes), np.float32)
    case, mesh = CASES[name].replace(spacing=spacing), make_mesh(EXPLICIT)
    arrays, expected = place(case.arrays, mesh, batch_specs(case)), plain(case)
    with jax.set_mesh(mesh):
        assert_close(plain(case, arrays), expected)


@matrix(["axis_type"], AXIS_TYPES)
def test_sharded_vmap_and_batch_together(case, axis_type):
    mesh = make_mesh(axis_type, (2, 2), ("model", "data"))
    arrays, _ = stacked(case, case.arrays, 2)
    function = jax.jit(jax.vmap(with_gradients(case.function())))
    expected, arrays = function(arrays), place(arrays, mesh, batch_specs(case, "model"))
    with jax.set_mesh(mesh):
        compiled = function.lower(arrays).compile()
        assert_close(compiled(arrays), expected)
    assert_no_gather(compiled)


@matrix(["axis_type", "batch"], AXIS_TYPES, [1, 3], for_every_op=[(EXPLICIT, 1)])
def test_another_sharded_axis_and_a_batch_that_does_not_divide(case, axis_type, batch):
    arrays = {name: a if name in case.shared else a[:batch] for name, a in case.arrays.items()}
    specs = dict.fromkeys(arrays, P())
    first = next(iter(arrays))
    specs[first] = P(None, "model")
    mesh = make_mesh(axis_type, (2, 2), ("model", "data"))
    assert_close(plain(case, place(arrays, mesh, specs)), plain(case, arrays))


@matrix(
    ["axis_type", "gradient"],
    AXIS_TYPES,
    ["inside", "outside"],
    for_every_op=[(EXPLICIT, "inside")],
)
def test_shard_map_sums_the_gradient_of_replicated_weights(case, axis_type, gradient):
    mesh, specs = make_mesh(axis_type), batch_specs(case)
    mapped = functools.partial(jax.shard_map, mesh=mesh, in_specs=(specs,))
    if gradient == "inside":
        function = mapped(with_gradients(case.function()), out_specs=(P("data"), specs))
    else:
        function = with_gradients(mapped(case.function(), out_specs=P("data")))
    assert_close(jax.jit(function)(place(case.arrays, mesh, specs)), plain(case))
