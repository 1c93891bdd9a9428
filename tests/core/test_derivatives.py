"""Forward mode and higher derivatives: of every op, and under each transformation."""

import collections
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxops
from jaxops._src.core.autodiff import differentiable
from jaxops._src.core.derivatives import with_all_derivatives
from tests.cases import CASES, stacked, with_gradients
from tests.helpers import TOLERANCE, assert_close, floats
from tests.meshes import batch_specs, make_mesh, place

pytestmark = pytest.mark.jax_internals
DISCRETE = (
    "convex_hull",
    "points_in_polygons",
    "polygon_nms",
    "rotated_box_nms",
    "box_nms",
    "box3d_nms",
    "points_in_boxes3d",
    "linear_sum_assignment",
    "dense_crf_num_vertices",
    "farthest_point_sample",
)
# An op that is linear in some arguments only, one in none, and one in all.
KINDS = ("conv_depthwise", "cross_entropy", "sparse_conv3d")
SECOND_ORDER = 2e-4  # in float32


def direction(arrays):
    """Zeros stay as they are, since they decide which sites a dense array has."""
    rng = np.random.default_rng(2)
    return {
        name: (rng.normal(size=a.shape) * (a != 0)).astype(a.dtype)
        for name, a in floats(arrays).items()
    }


def value_and_gradients(function, arrays, varied):
    (y, _), gradients = with_gradients(function)(arrays | varied)
    return y, floats(gradients)


def dot(a, b):
    return sum((a[name] * b[name]).sum() for name in a)


def second_order(function, arrays, v):
    """The value's tangent, and the Hessian times v by forward and by reverse mode over reverse."""
    both = functools.partial(value_and_gradients, function, arrays)
    tangent, by_forward_mode = jax.jvp(both, (floats(arrays),), (v,))[1]
    return tangent, by_forward_mode, jax.grad(lambda x: dot(both(x)[1], v))(floats(arrays))


@functools.cache
def by_reference(name):
    case = CASES[name]
    function = functools.partial(second_order, case.function(jaxops.reference))
    return jax.jit(function)(case.arrays, direction(case.arrays))


@pytest.mark.parametrize("name", [name for name in CASES if name not in DISCRETE])
def test_against_finite_differences(x64, name):
    case, step = CASES[name].astype(np.float64), 1e-7
    arrays = {key: a if key in case.shared else a[:2] for key, a in case.arrays.items()}
    v = direction(arrays)
    if "class_weights" in v:  # which are constants by definition
        v["class_weights"] *= 0
    both = jax.jit(functools.partial(value_and_gradients, case.function(), arrays))
    ahead, behind = (both({k: arrays[k] + h * v[k] for k in v}) for h in (step, -step))
    tangent, product = jax.tree.map(lambda a, b: (a - b) / (2 * step), ahead, behind)
    # At the suite's level of 0, jaxlib 0.11.2 miscompiles the Hessian of `convex_iou` for a GPU.
    level = {"xla_backend_optimization_level": 3} if jax.default_backend() == "gpu" else {}
    function = functools.partial(second_order, case.function())
    got = jax.jit(function, compiler_options=level)(arrays, v)
    assert_close(got, (tangent, product, product), 1e-5)


@pytest.mark.parametrize("name", [*KINDS, "dense_crf_binary"])
def test_in_float32(name):
    case = CASES[name]
    got = jax.jit(functools.partial(second_order, case.function()))(
        case.arrays, direction(case.arrays)
    )
    assert_close(got, by_reference(name), SECOND_ORDER)


def in_scan(function):
    """JAX 0.10 drops some custom rules inside a scan, and then gives wrong second derivatives."""
    return lambda arrays: jax.tree.map(
        lambda y: y[0], jax.lax.map(function, jax.tree.map(lambda a: a[None], arrays))
    )


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("transform", [in_scan, jax.checkpoint, jax.jit])
def test_through_a_transformation(name, transform):
    case = CASES[name]
    function = functools.partial(second_order, transform(case.function()))
    got = jax.jit(function)(case.arrays, direction(case.arrays))
    assert_close(got, by_reference(name), SECOND_ORDER)


def test_eagerly():
    case = CASES["conv_depthwise"]
    got = second_order(case.function(), case.arrays, direction(case.arrays))
    assert_close(got, by_reference("conv_depthwise"), SECOND_ORDER)


def test_through_vmap_with_a_shared_kernel():
    case = CASES["conv_depthwise"]
    arrays, axes = stacked(case, ["x", "offsets"], 2)

    def derivatives(module):
        function = jax.vmap(case.function(module), (axes,))
        return jax.jit(functools.partial(second_order, function))(arrays, direction(arrays))

    assert_close(derivatives(jaxops), derivatives(jaxops.reference), SECOND_ORDER)


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("how", ["Auto", "Explicit", "shard_map"])
def test_on_a_mesh(name, how):
    case, expected = CASES[name], by_reference(name)
    mesh = make_mesh(AxisType.Auto if how == "Auto" else AxisType.Explicit)
    function, specs = case.function(), batch_specs(case)
    if how == "shard_map":
        function = jax.shard_map(function, mesh=mesh, in_specs=(specs,), out_specs=P("data"))
    arrays, v = (place(tree, mesh, specs) for tree in (case.arrays, direction(case.arrays)))
    with jax.set_mesh(mesh):
        got = jax.jit(functools.partial(second_order, function))(arrays, v)
    assert_close(got, expected, SECOND_ORDER)


def test_hessians_and_the_third_order():
    x = np.random.default_rng(0).random((1, 3, 4, 1), np.float32)
    grid = np.float32([[[0.1, 0.2], [-0.3, 0.45]]])

    def derivatives(module):
        def loss(x, grid):
            return jnp.sin(module.grid_sample(x, grid, mode="bicubic")).sum()

        def curvature(x, grid):
            return jnp.square(jax.jacrev(jax.jacfwd(loss, 1), 1)(x, grid)).sum()

        return jax.hessian(loss, (0, 1))(x, grid), jax.grad(curvature, (0, 1))(x, grid)

    got, expected = (jax.jit(derivatives, static_argnums=0)(m) for m in (jaxops, jaxops.reference))
    assert_close(got, expected, SECOND_ORDER)


def test_a_mean_over_a_named_axis_has_second_derivatives():
    case = CASES["cross_entropy"]
    logits, labels = case.arrays["logits"], case.arrays["labels"]
    in_parts = jax.vmap(
        functools.partial(jaxops.cross_entropy, axis_name="part"), axis_name="part", out_axes=None
    )

    def product(loss):
        return jax.jvp(jax.grad(lambda logits: loss(logits, labels)), (logits,), (logits,))

    got, expected = (
        jax.jit(product, static_argnums=0)(f) for f in (in_parts, jaxops.reference.cross_entropy)
    )
    assert_close(got, expected, SECOND_ORDER)


def test_a_16_bit_layer_has_second_derivatives():
    x = CASES["conv_depthwise"].arrays["x"]

    def derivatives(dtype):
        layer = jaxops.linen.DeformConv(8, 3, feature_group_count=8, modulated=True, dtype=dtype)
        # Off the kinks of the interpolation, where a fresh layer's offsets lie.
        variables = jax.tree.map(lambda a: a + 0.005, layer.init(jax.random.key(0), x))
        variables["params"]["offset_predictor"]["bias"] += 0.5
        arrays = {"x": x.astype(jnp.bfloat16).astype(dtype)}
        v = {"x": jnp.ones_like(arrays["x"])}
        return second_order(lambda arrays: layer.apply(variables, arrays["x"]), arrays, v)

    got, expected = (jax.jit(derivatives, static_argnums=0)(d) for d in ("bfloat16", "float32"))
    assert_close(got, expected, TOLERANCE["bfloat16"])


def penalty_gradients(function, arrays, name):
    """The gradients of the squared norm of one gradient, with any NaN in the value masked."""

    def loss(varied):
        y = jax.tree.leaves(function(arrays | varied))[0]
        return jnp.sin(jnp.where(jnp.isnan(y), 0, y)).sum()

    return jax.grad(lambda x: jnp.square(jax.grad(loss)(x)[name]).sum())(floats(arrays))


@pytest.mark.parametrize(
    ("name", "linear", "positions"),
    [
        ("conv_depthwise", "x", "offsets"),
        ("deform_attention2d", "value", "locations"),
        ("roi_align", "boxes", "boxes"),
        ("grid_sample", "x", "grid"),
        ("grid_sample", "grid", "grid"),
        ("permutohedral_filter", "values", "features"),
    ],
)
def test_a_masked_nan_stays_out_of_second_derivatives(name, linear, positions):
    case = CASES[name]
    array = case.arrays[positions].copy()
    array.flat[0] = np.nan
    function = functools.partial(penalty_gradients, case.function(), name=linear)
    gradients = jax.jit(function)(case.arrays | {positions: array})
    assert all(np.isfinite(g).all() and np.any(g) for g in gradients.values())


def test_padding_rows_stay_out_of_second_derivatives():
    case = CASES["sparse_batch_norm"]
    features = case.arrays["features"].copy()
    features[:, -2:] = 1e30
    function = jax.jit(functools.partial(penalty_gradients, case.function(), name="scale"))
    got, expected = function(case.arrays | {"features": features}), function(case.arrays)
    assert_close(got, expected, 0)


Factors = collections.namedtuple("Factors", ["x", "angle"])


def traced_references(derivative):
    """How often a derivative of x sin(angle) traces the reference."""
    traces = []

    def backward(_, needs_grad, dy, given):
        return {"x": dy * jnp.sin(given.angle), "angle": dy * given.x * jnp.cos(given.angle)}

    def forward(_, given):
        return given.x * jnp.sin(given.angle)

    def reference(*arguments):
        traces.append(None)
        return forward(*arguments)

    op = with_all_derivatives(reference, linear_in=("x",))(differentiable(forward, backward))
    got, expected = (
        jax.jit(derivative(lambda x, angle, f=f: f(None, Factors(x, angle)) ** 2))(0.7, 0.3)
        for f in (op, forward)
    )
    assert_close(got, expected)
    return len(traces)


def test_the_gradient_of_a_jitted_vmap_whose_axis_does_not_come_first():
    def forward(_, given):
        return jnp.stack([x * jnp.sin(given.angle) for x in given.x])

    def backward(_, needs_grad, dy, given):
        return jax.vjp(functools.partial(forward, None), given)[1](dy)[0]._asdict()

    def gradient(op):
        def of_angle(x, angle):
            return op(None, Factors(x, angle))

        mapped = jax.jit(jax.vmap(of_angle, (None, 0)))
        angles = np.arange(4, dtype=np.float32).reshape(2, 2)
        return jax.value_and_grad(lambda a: jnp.sin(mapped(angles[1], a)[0]).sum())(angles)

    op = with_all_derivatives(forward)(differentiable(forward, backward))
    assert_close(gradient(op), gradient(forward))


def test_only_nonlinear_higher_derivatives_trace_the_reference():
    assert traced_references(lambda f: jax.grad(f, (0, 1))) == 0
    assert traced_references(lambda f: jax.jacfwd(jax.jacfwd(jax.grad(f)))) == 0
    assert traced_references(lambda f: jax.grad(jax.grad(f), (0, 1))) == 0  # a penalty on d x
    assert traced_references(lambda f: jax.jacfwd(f, 1)) > 0


@pytest.mark.parametrize(
    ("name", "linear"),
    [
        ("conv_depthwise", "x"),
        ("deform_attention2d", "value"),
        ("roi_align", "features1"),
        ("grid_sample", "x"),
        ("grid_sample", "grid"),
        ("sparse_conv3d", "features"),
    ],
)
def test_a_penalty_on_a_linear_argument_or_a_grid_runs_on_the_kernels(name, linear):
    case = CASES[name]
    function = functools.partial(penalty_gradients, case.function(), name=linear)
    text = jax.jit(function).lower(case.arrays).as_text()
    assert "custom_call @jaxops" in text
    assert not re.search(r"stablehlo\.(gather|scatter|dot_general)", text)


def test_a_later_derivative_keeps_the_precision_of_the_call():
    case = CASES["conv_dense"]

    @jax.jit
    def function(arrays):
        with jax.default_matmul_precision("high"):  # the suite's is "highest"
            return case.function()(arrays)

    derivatives = functools.partial(second_order, function)
    text = jax.jit(derivatives).lower(case.arrays, direction(case.arrays)).as_text()
    assert "HIGH," in text and "HIGHEST" not in text
