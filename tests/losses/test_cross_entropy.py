"""Hostile labels and logits, and reductions across devices."""

import functools

import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxops
from tests.helpers import assert_close
from tests.losses import cases

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
INF, NAN = np.inf, np.nan


@pytest.mark.hostile
@pytest.mark.parametrize("dtype", INTEGERS)
def test_labels_are_compared_as_whole_numbers(x64, dtype):
    limits = np.iinfo(dtype)
    values = [0, 2, 3, limits.min, limits.max, limits.max - 1, limits.max // 2 + 1]
    values += [value for value in (-1, 2**8, 2**16, 2**32) if limits.min <= value <= limits.max]
    labels, logits = np.array(values, dtype), np.zeros((len(values), 3), np.float32)
    for ignored in (None, -1, 2, limits.max, limits.max + 1, 2**70):
        expected = [0 if v == ignored else np.log(3) if 0 <= v < 3 else NAN for v in values]
        for module in (jaxops, jaxops.reference):
            got = module.cross_entropy(logits, labels, ignore_index=ignored, reduction="none")
            assert_close(got, np.array(expected))
        count = jaxops.count_invalid_labels(labels, num_classes=3, ignore_index=ignored)
        assert count.item() == np.isnan(expected).sum() and count.dtype == np.int32


def test_more_classes_than_the_labels_dtype_holds():
    case = cases.entropy((4, 300)).replace(labels=np.uint8([0, 44, 254, 255]))
    assert_close(case.run(), case.expected())
    assert jaxops.count_invalid_labels(case.arrays["labels"], num_classes=300) == 0


@pytest.mark.large
def test_a_count_beyond_int32_stops_at_its_greatest():
    count = jax.jit(functools.partial(jaxops.count_invalid_labels, num_classes=1))
    assert count(jnp.ones((2**16, 2**15 + 1), np.uint8)) == 2**31 - 1
    assert count(jnp.zeros((2**16, 2**15 + 1), np.uint8).at[-1, -1].set(1)) == 1


def test_numpy_int64_labels_do_not_wrap_without_x64():
    labels, logits = np.array([1, 2**32, 2**33, -1]), jnp.zeros((4, 2))
    got = jaxops.cross_entropy(logits, labels, ignore_index=2**33, reduction="none")
    assert_close(got, np.array([np.log(2), NAN, 0, NAN]))
    assert jaxops.count_invalid_labels(labels, num_classes=2) == 3
    with pytest.raises(ValueError, match="would wrap"):
        jaxops.take_rows(logits, labels)


@pytest.mark.hostile
@pytest.mark.parametrize("classes", [3, 12, 2052])
def test_non_finite_logits(classes):
    rows = [
        [0, 0, -INF],
        [-INF, 0, 0],
        [0, NAN, 0],
        [0, INF, 0],
        [-INF] * 3,
        [NAN, INF, -INF],
        [3e38, -3e38, 0],
    ]
    logits = np.pad(np.float32(rows), ((0, 0), (0, classes - 3)), constant_values=-INF)
    case = cases.entropy(logits.shape, weighted=False, ignore_index=9)
    got = case.replace(logits=logits, labels=np.int32([0, 0, 0, 0, 0, 9, 0])).run(
        np.ones(7, np.float32)
    )
    assert_close(got["y"], np.array([np.log(2), INF, NAN, NAN, NAN, 0, 0]))
    expected = np.zeros(logits.shape)
    expected[:2, :3], expected[2:5] = [[-0.5, 0.5, 0], [-1, 0.5, 0.5]], NAN
    assert_close(got["logits"], expected)


def test_smoothing_drops_the_classes_of_weight_zero():
    loss = functools.partial(
        jaxops.cross_entropy, jnp.array([0, 0, -INF]), jnp.array(0), label_smoothing=0.3
    )
    assert_close(loss(jnp.array([1.0, 1, 0])), 0.9 * np.log(2))
    assert loss(jnp.ones(3)) == INF


def test_an_invalid_label_can_be_masked():
    case = cases.entropy((3, 4)).replace(labels=np.int32([7, 7, 1]))
    gradient = case.run(np.float32([0, 1, 1]))["logits"]
    assert not gradient[0].any() and np.isnan(gradient[1]).all() and np.isfinite(gradient[2]).all()
    case.options["reduction"] = "mean"
    assert not case.run(np.float32(0))["logits"].any()


@pytest.mark.hostile
@pytest.mark.parametrize("shape", [(0, 3), (2, 0, 3)])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_no_rows(shape, reduction):
    got = cases.entropy(shape, reduction=reduction).run()
    assert not got["y"].any() and got["logits"].shape == shape


@pytest.mark.hostile
@hypothesis.given(st.data())
def test_any_labels_agree_with_the_reference(data):
    shape = data.draw(st.lists(st.integers(1, 40), min_size=1, max_size=3))
    labels = st.integers(-2, shape[-1] + 1) | st.sampled_from([-(2**31), 2**31 - 1])
    case = cases.entropy(
        shape,
        weighted=data.draw(st.booleans()),
        ignore_index=data.draw(st.none() | labels),
        label_smoothing=data.draw(st.sampled_from([0, 0.1, 1])),
        reduction=data.draw(st.sampled_from(["none", "sum"])),
        invalid_labels=data.draw(st.sampled_from(["nan", "ignore"])),
    )
    pool = np.int32(data.draw(st.lists(labels, min_size=1, max_size=9)))
    case = case.replace(labels=np.asarray(np.random.default_rng(0).choice(pool, shape[:-1])))
    assert_close(case.run(), case.expected())


def uneven_shards():
    case = cases.entropy((8, 50, 5), reduction="mean", ignore_index=9)
    case.arrays["labels"][:3] = 9
    return case.arrays["logits"], case.arrays["labels"], case.arrays["class_weights"], case


@pytest.mark.parametrize("how", ["vmap", "shard_map", AxisType.Auto, AxisType.Explicit])
def test_a_mean_over_shards_is_that_of_the_whole(how):
    *arrays, case = uneven_shards()
    loss = functools.partial(
        jaxops.cross_entropy, ignore_index=9, axis_name="data" if isinstance(how, str) else None
    )
    kind = how if isinstance(how, AxisType) else AxisType.Auto
    mesh = jax.make_mesh((4,), ("data",), (kind,), devices=jax.devices("cpu")[:4])
    specs = (P("data"), P("data"), P())
    if how == "vmap":
        loss = jax.vmap(loss, (0, 0, None), None, axis_name="data")
    else:
        arrays = [
            jax.device_put(a, NamedSharding(mesh, s)) for a, s in zip(arrays, specs, strict=True)
        ]
    if how == "shard_map":
        loss = jax.shard_map(loss, mesh=mesh, in_specs=specs, out_specs=P())
    with jax.set_mesh(None if how == "vmap" else mesh):
        compiled = jax.jit(jax.value_and_grad(loss)).lower(*arrays).compile()
        got = compiled(*arrays)
    expected = case.expected(np.float32(1))
    assert_close(got, (expected["y"], expected["logits"]))
    assert "all-gather" not in compiled.as_text()


@pytest.mark.parametrize("axes", [(0, 0, None), (None, 0, 0), (0, None, None)])
def test_vmap_gives_a_mean_each(axes):
    arrays = cases.entropy((3, 2, 501, 5)).arrays
    stacks = (
        arrays["logits"],
        arrays["labels"],
        arrays["class_weights"] ** np.float32([[1], [2], [3]]),
    )
    stacks = [stack if axis == 0 else stack[0] for stack, axis in zip(stacks, axes, strict=True)]
    got, expected = (
        jax.jit(jax.vmap(jax.value_and_grad(module.cross_entropy), axes))(*stacks)
        for module in (jaxops, jaxops.reference)
    )
    assert_close(got, expected)


def test_a_mean_exports_with_a_symbolic_batch():
    logits, labels, weights, case = uneven_shards()
    (batch,) = jax.export.symbolic_shape("batch")
    types = [jax.ShapeDtypeStruct((batch, *a.shape[1:]), a.dtype) for a in (logits, labels)]
    loss = jax.jit(functools.partial(jaxops.cross_entropy, class_weights=weights, ignore_index=9))
    exported = jax.export.export(loss, disabled_checks=jaxops.EXPORT_CHECKS)(*types)
    assert_close(exported.call(logits, labels), case.value())
