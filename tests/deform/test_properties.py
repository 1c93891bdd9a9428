"""Random shapes, options and hostile values."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.deform.cases import make
from tests.helpers import assert_close

HOSTILE = np.float32([np.inf, -np.inf, 1e32, -1e32, 2**31, -(2**31), 2**24, -1, 0, 1, -1e-9, 0.5])


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


@st.composite
def cases(draw):
    op = draw(st.sampled_from(["conv", "kernel", "aggregate"]))
    channels = draw(st.sampled_from([1, 3, 4, 12, 16, 40]))
    divisors = st.sampled_from([d for d in range(1, channels + 1) if channels % d == 0])
    groups = draw(st.just(channels) | divisors)
    return make(
        op,
        (draw(st.integers(1, 3)), *draw(pairs(2, 20)), channels),
        window=draw(pairs(1, 4)),
        scope=draw(pairs(1, 6)),
        groups=groups,
        features=groups * draw(st.sampled_from([1, 1, 3])),
        offset_groups=draw(divisors),
        scope_groups=draw(divisors),
        offsets=op != "kernel" or draw(st.booleans()),
        mask=op == "aggregate" or draw(st.booleans()),
        local=draw(st.booleans()),
        strides=draw(pairs(1, 3)),
        kernel_dilation=draw(pairs(1, 2)),
        padding=draw(st.sampled_from(["SAME", "VALID"]) | st.tuples(pairs(0, 3), pairs(0, 3))),
        seed=draw(st.integers(0, 2**16)),
    )


def _sprinkle(case, names, values, share, seed):
    rng = np.random.default_rng(seed)
    return case.replace(
        **{
            name: np.where(rng.random(array.shape) < share, rng.choice(values, array.shape), array)
            for name, array in case.arrays.items()
            if name in names
        }
    )


@given(cases(), st.integers(0, 99))
def test_hostile_offsets_agree_with_the_reference(case, seed):
    case = _sprinkle(case, ["offsets"], HOSTILE, 0.3, seed)
    case = _sprinkle(case, ["kernel_offsets"], HOSTILE[np.float32(-1e-9) != HOSTILE], 0.2, seed)
    assert_close(case.run(), case.expected())


@given(cases(), st.integers(0, 99))
def test_nans_land_where_the_reference_puts_them(case, seed):
    case = _sprinkle(case, ["offsets", "kernel_offsets", "mask"], np.float32([np.nan]), 0.01, seed)
    assert_close(case.value(), case.expected()["y"])


@pytest.mark.hostile
@given(cases(), st.integers(0, 99))
def test_random_bits_in_one_image_leave_the_others_alone(case, seed):
    rng, noisy = np.random.default_rng(seed), {}
    for name in case.arrays.keys() - {"kernel"}:
        array = case.arrays[name]
        bits = rng.integers(0, 2**32, (1, *array.shape[1:]), np.uint32)
        noisy[name] = np.concatenate([array, bits.view(np.float32)])
    dy = case.cotangent()
    got, expected = case.replace(**noisy).run(np.concatenate([dy, dy[:1]])), case.run(dy)
    for name in ["y", *noisy]:
        assert_close(got[name][:-1], expected[name])
