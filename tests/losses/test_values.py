"""Every variant of every kernel, against the reference in float64."""

import numpy as np
import pytest

from tests.helpers import DTYPES, assert_matches_reference
from tests.losses import cases


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("classes", [19, 20, 2051, 2052])
def test_cross_entropy_in_each_dtype(dtype, classes):
    assert_matches_reference(cases.entropy((3, 37, classes), ignore_index=3), dtype, ["logits"])


@pytest.mark.parametrize("classes", [1, 2, 7, 8, 32, 33, 150, 256, 1000, 1024])
def test_cross_entropy_with_any_number_of_classes(classes):
    assert_matches_reference(
        cases.entropy((2, 45, classes), weighted=classes % 2, label_smoothing=0.2)
    )


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("shape", [(5,), (9, 5), (3, 111, 113, 5)])
def test_cross_entropy_reductions(reduction, shape):
    assert_matches_reference(cases.entropy(shape, reduction=reduction, labels=np.uint8))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(2, 53, 67, 3), (1, 7, 31, 4), (3, 2, 3, 1), (1, 3, 2, 5)])
@pytest.mark.parametrize("make", [cases.photometric, cases.smoothness])
def test_image_losses(make, shape, dtype):
    assert_matches_reference(make(shape), dtype)


@pytest.mark.parametrize("shape", [(2, 1, 300, 2), (2, 9, 1, 2), (1, 1, 1, 1), (1, 70, 270, 3)])
@pytest.mark.parametrize("normalize", [False, True])
def test_smoothness_on_lines_and_on_many_parts(shape, normalize):
    assert_matches_reference(cases.smoothness(shape, normalize=normalize))


def test_smoothness_with_a_negative_mean():
    case = cases.smoothness((2, 5, 6, 3))
    assert_matches_reference(case.replace(disparity=-case.arrays["disparity"]))
