"""DenseCRF and BilateralFilter, in Linen and NNX."""

import jax
import numpy as np
import pytest
from flax import nnx

import jaxops
from tests.filtering import cases
from tests.helpers import assert_close

LOGITS, IMAGE, *_ = cases.crf((2, 6, 7, 3), 2).arrays.values()
INITIAL = jaxops.CRFParams((1.0, 2.0, 0.5), 0.7, (2.13, 3.07), 0.437, 1.371)
# The layer, its arguments and options, its inputs, its parameters' shapes, and its function.
LAYERS = {
    "crf": (
        "DenseCRF",
        (3,),
        {"initial_params": INITIAL, "num_iterations": 2, "return_logits": True},
        (LOGITS, IMAGE, 1.3, IMAGE[..., 0] > 0.2),
        {
            "bilateral_weight": (3,),
            "gaussian_weight": (),
            "log_bilateral_spatial_sigma": (2,),
            "log_bilateral_color_sigma": (),
            "log_gaussian_spatial_sigma": (),
            "compatibility": (3, 3),
        },
        lambda z, image, *rest: jaxops.dense_crf(
            z, image, INITIAL, *rest, num_iterations=2, return_logits=True
        ),
    ),
    "exact": (
        "BilateralFilter",
        ((0.5, 1.0), 0.4),
        {"padding": "EDGE"},
        (LOGITS,),
        {"log_spatial_sigma": (2,), "log_color_sigma": ()},
        lambda x: jaxops.bilateral_filter(x, (0.5, 1), 0.4, kernel_size=(3, 5), padding="EDGE"),
    ),
    "lattice": (
        "BilateralFilter",
        (1.371, (0.4, 0.6)),
        {"method": "lattice"},
        (LOGITS, IMAGE),
        {"log_spatial_sigma": (), "log_color_sigma": (2,)},
        lambda x, guide: jaxops.bilateral_filter(x, 1.371, (0.4, 0.6), guide, method="lattice"),
    ),
}


@pytest.mark.parametrize("name", LAYERS)
def test_both_flavours_equal_the_function_and_learn_every_parameter(name):
    layer, arguments, options, inputs, shapes, function = LAYERS[name]
    linen, module = (
        getattr(flavour, layer)(*arguments, **options) for flavour in (jaxops.linen, jaxops.nnx)
    )
    variables = jax.jit(linen.init)(jax.random.key(0), *inputs)
    assert {key: value.shape for key, value in variables["params"].items()} == shapes
    assert_close(nnx.to_pure_dict(nnx.state(module)), variables["params"], 0)

    expected = (jax.jit(function)(*inputs) ** 2).sum()
    value, gradients = jax.jit(jax.value_and_grad(lambda v: (linen.apply(v, *inputs) ** 2).sum()))(
        variables
    )
    other_value, others = nnx.jit(nnx.value_and_grad(lambda m: (m(*inputs) ** 2).sum()))(module)
    assert_close([value, other_value], [expected] * 2)
    assert_close(nnx.to_pure_dict(others), gradients["params"], 1e-4)
    assert all(np.all(gradient != 0) for gradient in gradients["params"].values())


def test_a_layer_reports_an_overflow():
    y, overflow = jaxops.nnx.DenseCRF(3, num_iterations=1, capacity=[5, None], rngs=nnx.Rngs(0))(
        LOGITS, IMAGE, return_overflow=True
    )
    assert overflow.all() and np.isnan(y).all()


@pytest.mark.parametrize(
    ("layer", "arguments", "options", "message"),
    [
        ("DenseCRF", (1,), {}, "num_classes"),
        ("DenseCRF", (4,), {}, r"logits must be \(B, \*S, 4\)"),
        ("DenseCRF", (6,), {}, "channels-first"),
        ("DenseCRF", (2,), {"initial_params": INITIAL}, "bilateral_weight"),
        (
            "DenseCRF",
            (3,),
            {"initial_params": INITIAL._replace(bilateral_color_sigma=np.inf)},
            "finite",
        ),
        ("BilateralFilter", (0.0, 1.0), {}, "finite, positive"),
        ("BilateralFilter", (1.0, 1.0), {"capacity": 9}, "capacity"),
    ],
)
def test_wrong_layers_are_refused(layer, arguments, options, message):
    with pytest.raises(ValueError, match=f"{layer}: .*{message}"):
        getattr(jaxops.nnx, layer)(*arguments, **options)(LOGITS, IMAGE)
    with pytest.raises(ValueError, match=f"{layer}: .*{message}"):
        getattr(jaxops.linen, layer)(*arguments, **options).init(jax.random.key(0), LOGITS, IMAGE)


def test_a_narrow_bilateral_filter_still_learns():
    layer = jaxops.nnx.BilateralFilter(0.2, 0.5)
    gradients = nnx.grad(lambda layer: (layer(IMAGE) ** 2).sum())(layer)
    assert all(np.all(gradient != 0) for gradient in jax.tree.leaves(gradients))
