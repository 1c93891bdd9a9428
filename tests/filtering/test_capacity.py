"""By default no lattice overflows, its count is exact, and its memory stays within bounds."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from skimage import data

import jaxops
from jaxops._src.filtering.permutohedral import memory
from tests.filtering import cases
from tests.filtering.test_numbering import ORDER
from tests.helpers import abstract, assert_close

GB = 1e9


def noise(high, dtype, *shape):
    return np.random.default_rng(0).integers(high, size=shape).astype(dtype)


IMAGES = {
    "hubble": data.hubble_deep_field,
    "720p": lambda: noise(256, np.uint8, 720, 1280, 3),
    "ct": lambda: noise(3000, np.int16, 512, 512, 32, 1),
    "mri": lambda: noise(1000, np.int16, 128, 128, 128, 4),
    "12 megapixels": lambda: noise(256, np.uint8, 3000, 4000, 3),
}


@pytest.mark.parametrize(
    ("name", "classes"),
    [
        ("hubble", 2),
        *(pytest.param(name, k, marks=pytest.mark.large) for name in IMAGES for k in (2, 3)),
    ],
)
def test_an_image_in_its_own_units_fits(name, classes):
    image = IMAGES[name]()[None]
    logits = jax.random.normal(jax.random.key(0), (*image.shape[:-1], classes))
    crf = functools.partial(jaxops.dense_crf, num_iterations=1, return_overflow=True)
    y, overflow = jax.jit(crf)(logits, image, jaxops.CRFParams())  # with the sigmas traced
    assert not overflow and jnp.abs(y.sum(-1) - 1).max() < 1e-5


@pytest.mark.large
def test_the_count_is_the_least_capacity_that_serves():
    image, params = IMAGES["12 megapixels"]()[None], jaxops.CRFParams(4, 3, 67, 3, 1)
    needs = jaxops.dense_crf_num_vertices(image, params)[0].tolist()
    assert needs[0] > 15e6
    for slack in (0, -1):
        capacity = needs[0] + slack, needs[1] + slack
        logits = jnp.zeros((*image.shape[:-1], 2))
        _, overflow = jaxops.dense_crf(
            logits, image, params, capacity=capacity, return_overflow=True
        )
        assert overflow == (slack < 0)


def test_points_that_share_no_vertex_are_all_counted():
    image = 50 * np.arange(2**21, dtype=np.float32).reshape(1, 2**7, 2**14, 1) % 2**18
    params = jaxops.CRFParams(1.0, 1.0, 0.1, 1.0, 0.1)
    assert jaxops.dense_crf_num_vertices(image, params).tolist() == [[4 * 2**21, 3 * 2**21]]


@pytest.mark.parametrize("shape", [(300,), (1, 90), (37, 41), (2, 3, 50), (17, 19, 23)])
@pytest.mark.parametrize("sigma", [0.3, 0.77, 1, 2.9, 100])
def test_the_bound_on_a_grid_s_vertices_holds(shape, sigma):
    places = np.moveaxis(np.indices(shape, np.float32), 0, -1)[None] / np.float32(sigma)
    count = jaxops.permutohedral_lattice(places).num_vertices
    assert count.item() <= memory.grid_vertices(shape, np.full(len(shape), 1 / sigma))


def tight(case, sigma):
    return case.replace(bilateral_color_sigma=np.float32(sigma))


FRUGAL = {
    "few vertices": cases.filtering((2, 700, 9), 3),
    "one-way links": cases.filtering((2, 700, 9), 3, spread=14, normalization="symmetric"),
    "saved tables": cases.crf((2, 40, 41, 2), num_iterations=3),
    "saved logits": tight(cases.crf((2, 40, 41, 2), 2, num_iterations=3), 0.013),
    "many classes": tight(cases.crf((1, 20, 21, 9), 3), 0.05),
}


@pytest.mark.hostile
@pytest.mark.parametrize("name", FRUGAL)
def test_saving_memory_changes_no_result(name):
    case = FRUGAL[name]
    expected = case.run()
    with cases.short_of_memory():
        assert_close(case.run(), expected, ORDER)


@pytest.mark.hostile
@pytest.mark.parametrize("sigma", [0.437, 0.013], ids=["saved tables", "saved probabilities"])
def test_saving_memory_changes_no_result_of_many_fused_classes(sigma):
    case = tight(cases.crf((2, 40, 41, 6), 2, num_iterations=3), sigma)
    expected = case.run()
    with cases.short_of_memory(2**19):  # which one table fits into, and three do not
        assert "saved_rows=410" in str(jax.make_jaxpr(case.function())(case.arrays))
        assert_close(case.run(), expected, ORDER)


def crf_temporaries(logits, image, with_gradient, **options):
    def loss(logits, params, image):
        return (jaxops.dense_crf(logits, image, params, **options) ** 2).sum()

    function = jax.value_and_grad(loss, (0, 1)) if with_gradient else loss
    params = jaxops.CRFParams(*[abstract()] * 5)
    compiled = jax.jit(function).lower(abstract(*logits), params, abstract(*image)).compile()
    return compiled.memory_analysis().temp_size_in_bytes


VOLUME = (1, 512, 512, 96, 2), (1, 512, 512, 96, 1)
PHOTOGRAPH = (1, 1080, 1920, 21), (1, 1080, 1920, 3)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shapes", "with_gradient", "capacity", "limit"),
    [
        (VOLUME, False, None, 10 * GB),
        (VOLUME, True, None, 12 * GB),
        (VOLUME, False, 2**21, 3 * GB),
        (VOLUME, True, 2**21, 4 * GB),
        (PHOTOGRAPH, True, None, 6 * GB),
    ],
)
def test_memory_with_traced_sigmas(shapes, with_gradient, capacity, limit):
    assert crf_temporaries(*shapes, with_gradient, capacity=capacity) <= limit
