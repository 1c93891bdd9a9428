"""Every op under each transformation. Meshes are in test_sharding.py."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.cases import BATCH, CASES, REPRESENTATIVES, plain, stacked, varied, with_gradients
from tests.helpers import assert_close, floats

pytestmark = pytest.mark.jax_internals


@pytest.fixture(params=CASES)
def case(request):
    return CASES[request.param]


representatives = pytest.mark.parametrize("case", REPRESENTATIVES, indirect=True)


def looped(function, arrays, axes):
    size = next(arrays[name].shape[0] for name in arrays if axes[name] == 0)
    results = [
        function(
            {name: array if axes[name] is None else array[i] for name, array in arrays.items()}
        )
        for i in range(size)
    ]
    return jax.tree.map(lambda *parts: np.stack(parts), *results)


def test_jit_equals_the_reference(case):
    assert_close(plain(case), jax.jit(with_gradients(case.function(jaxops.reference)))(case.arrays))


@representatives
def test_eager(case):
    """test_debugging.py runs every op eagerly."""
    assert_close(with_gradients(case.function())(case.arrays), plain(case))


@representatives
def test_gradients_do_not_depend_on_which_were_asked_for_before(case):
    """JAX reuses a traced rule, but keeps the tree of only its latest residuals."""
    function, expected = jax.jit(case.function()), plain(case)[1]
    names = list(floats(case.arrays))
    for name in (names[0], names[-1], names[0]):
        alone = with_gradients(lambda arrays: function(case.arrays | arrays))
        assert_close(jax.jit(alone)({name: case.arrays[name]})[1][name], expected[name])


def test_x64_changes_nothing(case):
    expected = plain(case)
    with jax.enable_x64():
        got = plain(case)
    assert jax.tree.map(jax.typeof, got) == jax.tree.map(jax.typeof, expected)
    assert_close(got, expected)


def test_vmap_over_each_array_and_over_all(case):
    both = functools.partial(plain, case)
    for names in [*([name] for name in case.arrays), list(case.arrays)]:
        arrays, axes = stacked(case, names, 3)
        assert_close(jax.jit(jax.vmap(both, (axes,)))(arrays), looped(both, arrays, axes))


def test_vmap_adds_no_native_call(case):
    arrays, axes = stacked(case, list(case.arrays)[:1], 3)
    text = jax.jit(jax.vmap(case.function(), (axes,))).lower(arrays).as_text()
    unmapped = jax.jit(case.function()).lower(case.arrays).as_text()
    assert text.count("custom_call @jaxops") == unmapped.count("custom_call @jaxops") > 0
    assert "while" not in text


@representatives
def test_gradient_of_nested_vmap_on_other_axes(case):
    """The levels alternate between two sets of arrays, so each set shares the axes between."""
    odd, even = list(case.arrays)[::2], list(case.arrays)[1::2] or list(case.arrays)
    arrays = dict(case.arrays)
    for names, size in ((odd, 2), (even, 3), (odd, 2)):
        for name in names:
            arrays[name] = np.stack([varied(arrays[name], -i) for i in range(size)], -1)

    def nested(module, **options):
        function = case.function(module)
        for names in (odd, even, odd):
            function = jax.vmap(function, ({n: -1 if n in names else None for n in arrays},), 1)
        return jax.jit(with_gradients(function), compiler_options=options)(arrays)

    # The reference's arrays get up to ten axes here, on which jaxlib 0.10.2's CPU library crashes.
    # That of 0.10.0 refuses over eight, which the dense deformable kernels reach at three levels.
    without_library = {"xla_cpu_experimental_ynn_fusion_type": ""}
    got = nested(jaxops, **(without_library if jax.__version__ == "0.10.0" else {}))
    assert_close(got, nested(jaxops.reference, **without_library))


def test_vmap_over_nothing(case):
    arrays = {name: array[None][:0] for name, array in case.arrays.items()}
    got = jax.jit(jax.vmap(with_gradients(case.function())))(arrays)
    assert_close(got, jax.tree.map(lambda leaf: leaf[None][:0], plain(case)))


@pytest.mark.gpu
def test_a_batch_beyond_one_axis_of_a_cuda_grid(case):
    copies, pair = 2**15 + 1, stacked(case, case.arrays, 2)[0]
    pair = {name: a if name in case.shared else a[:, :1] for name, a in pair.items()}
    both = jax.vmap(with_gradients(case.function()))

    @jax.jit
    def ends(pair):
        many = jax.tree.map(lambda array: jnp.repeat(array, copies, 0), pair)
        return jax.tree.map(lambda array: array[np.array([0, -1])], both(many))

    assert_close(ends(pair), jax.jit(both)(pair))


def test_scan(case):
    arrays, axes = stacked(case, case.arrays, 3)
    scanned = functools.partial(jax.lax.map, case.function())
    assert_close(
        jax.jit(with_gradients(scanned))(arrays),
        looped(functools.partial(plain, case), arrays, axes),
    )


@pytest.mark.gpu
def test_a_cuda_graph_holds_every_call_and_replays_on_new_data(
    case, tmp_path, no_compilation_cache
):
    options = {"xla_gpu_graph_min_graph_size": 1, "xla_dump_to": str(tmp_path)}
    graph = jax.jit(with_gradients(case.function())).lower(case.arrays).compile(options)
    (dump,) = tmp_path.glob("*thunk_sequence_after_thunk_passes.txt")
    outermost = re.findall(r"^\d+: (k\w+)", dump.read_text(), re.MULTILINE)
    assert "kCommandBuffer" in outermost and "kCustomCall" not in outermost
    expect = jax.jit(
        with_gradients(case.function()), compiler_options={"xla_gpu_enable_command_buffer": ""}
    )
    for step in (0, 1, 2, 0):
        arrays = {name: varied(array, step) for name, array in case.arrays.items()}
        assert_close(jax.device_get(graph(arrays)), expect(arrays))


@representatives
def test_checkpoint(case):
    assert_close(jax.jit(with_gradients(jax.checkpoint(case.function())))(case.arrays), plain(case))


def test_export_with_a_symbolic_batch(case):
    (batch,) = jax.export.symbolic_shape("batch")
    types = {
        name: jax.ShapeDtypeStruct(
            a.shape if name in case.shared else (batch, *a.shape[1:]), a.dtype
        )
        for name, a in case.arrays.items()
    }
    exported = jax.export.export(
        jax.jit(with_gradients(case.function())),
        platforms=("cpu", "cuda"),
        disabled_checks=jaxops.EXPORT_CHECKS,
    )(types)
    restored = jax.export.deserialize(exported.serialize())
    for size in (1, BATCH):
        arrays = {name: a if name in case.shared else a[:size] for name, a in case.arrays.items()}
        assert_close(restored.call(arrays), plain(case, arrays))


@representatives
def test_an_export_keeps_its_gradient(case):
    exported = jax.export.export(jax.jit(case.function()), disabled_checks=jaxops.EXPORT_CHECKS)
    restored = jax.export.deserialize(exported(case.arrays).serialize(vjp_order=1))
    assert_close(with_gradients(restored.call)(case.arrays), plain(case))


@pytest.mark.parametrize("name", CASES)
def test_other_platforms_are_sent_to_the_reference(name):
    case = CASES[name]
    op = name if name in jaxops.__all__ else case.op
    op = "sparse_kernel_map" if op == "sparse_conv3d_norm" else op  # its map is built first
    with pytest.raises(NotImplementedError, match=rf"jaxops\.reference\.{op}"):
        jax.jit(case.function()).trace(case.arrays).lower(lowering_platforms=("tpu",))
