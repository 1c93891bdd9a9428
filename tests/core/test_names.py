"""Ops go by their names in a profile, and in the policies of `jax.checkpoint`."""

import re

import jax
import pytest

from tests.cases import CASES, with_gradients
from tests.helpers import assert_close

pytestmark = pytest.mark.jax_internals


@pytest.fixture
def default_locations(no_compilation_cache):
    """The suite's short locations have no names, and a cached program would keep its first ones."""
    jax.config.update("jax_include_full_tracebacks_in_locations", True)
    yield
    jax.config.update("jax_include_full_tracebacks_in_locations", False)


@pytest.mark.parametrize("name", ["conv_depthwise", "conv_dense", "convex_iou"])
@pytest.mark.parametrize("transform", [lambda function: function, with_gradients])
def test_each_native_call_has_its_op_s_name(name, transform, default_locations):
    case = CASES[name]
    text = jax.jit(transform(case.function())).lower(case.arrays).compile().as_text()
    calls = re.findall(r'%(\S+) = .*custom_call_target="jaxops_.*op_name="([^"]*)"', text)
    assert calls
    for instruction, op_name in calls:
        assert case.op in instruction and f"jaxops.{case.op}" in op_name


@pytest.mark.parametrize(
    ("name", "target"),
    [("conv_depthwise", "jaxops_deform_depthwise_fwd"), ("sparse_conv3d", "jaxops_sparse_conv_v")],
)
def test_a_checkpoint_policy_keeps_a_convolution_s_result(name, target):
    case = CASES[name]

    def program(*kept):
        policy = jax.checkpoint_policies.save_only_these_names(*kept)
        function = jax.checkpoint(
            lambda arrays: jax.tree.leaves(case.function()(arrays))[0] ** 2, policy=policy
        )
        return jax.jit(with_gradients(function)).lower(case.arrays)

    keeping, recomputing = program(f"jaxops.{case.op}"), program()
    calls = [p.as_text().count(f"custom_call @{target}") for p in (keeping, recomputing)]
    assert calls[0] == calls[1] - 1
    assert_close(keeping.compile()(case.arrays), recomputing.compile()(case.arrays))
