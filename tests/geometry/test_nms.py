import jax
import numpy as np
import pytest

import jaxops
from tests.geometry import cases


def greedy(boxes, scores, labels, threshold):
    """The definition, on the host."""
    kept, waiting = [], np.ones(len(boxes), bool)
    for start in range(0, len(boxes), 1000):
        order = np.argsort(-scores, kind="stable")[start : start + 1000]
        overlaps = np.asarray(jaxops.rotated_box_iou(boxes[order], boxes))
        for index, row in zip(order, overlaps, strict=True):
            if waiting[index]:
                kept.append(index)
                waiting &= ~((row > threshold) & (labels == labels[index]))
    return kept


@pytest.mark.parametrize(
    ("count", "spread"), [(1, 1), (33, 1), (1100, 0.1), (2100, 15), (17000, 60)]
)
def test_against_the_definition(count, spread):
    rng = np.random.default_rng(0)
    boxes = cases.boxes(rng, 2, count, spread=spread)
    scores, labels = np.float32(rng.integers(-20, 20, (2, count))), rng.integers(0, 2, count)
    expected = [greedy(*item, labels, 0.2) for item in zip(boxes, scores, strict=True)]
    for size in (0, len(expected[0]) - 1, len(expected[0]), count + 3):
        result = jaxops.rotated_box_nms(
            boxes, scores, labels, iou_threshold=0.2, max_output_size=size
        )
        for (indices, found, overflow), kept in zip(
            zip(*result, strict=True), expected, strict=True
        ):
            np.testing.assert_array_equal(indices, (kept + [-1] * size)[:size])
            assert (found, overflow) == (min(len(kept), size), len(kept) > size)


def survivors(boxes, scores, *arguments, module=jaxops, **options):
    options = {"iou_threshold": 0.5, "max_output_size": 99, **options}
    result = module.rotated_box_nms(np.float32(boxes), np.float32(scores), *arguments, **options)
    return result.indices[: result.count].tolist()


BOX = (0, 0, 2, 2, 0)


def test_a_chain_in_which_each_box_suppresses_only_the_next():
    boxes = [(0.5 * i, 0, 2, 2, 0) for i in range(100)]
    assert survivors(boxes, np.zeros(100)) == list(range(0, 100, 2))


@pytest.mark.hostile
@pytest.mark.parametrize("module", [jaxops, jaxops.reference])
def test_bad_entries_show_in_the_result(module):
    boxes = [BOX] * 4 + [(0, 0, np.inf, 2, 0), (9, 9, 1, 1, 0)]
    scores = [1, np.nan, np.inf, -np.nan, 0.5, -np.inf]
    assert survivors(boxes, scores, module=module) == [1, 3, 2, 4, 5]
    assert survivors(boxes, scores, module=module, score_threshold=0.5) == [1, 3, 2]
    assert survivors(boxes, scores, None, np.arange(6) % 3 == 0, module=module) == [3, 0]


def test_ties_and_the_ends_of_the_threshold():
    assert survivors([BOX] * 3, [-0.0, 0.0, -0.0], iou_threshold=1) == [0, 1, 2]
    assert survivors([BOX, (2, 0, 2, 2, 0), (0, 1.9, 2, 2, 0)], [3, 2, 1], iou_threshold=0) == [
        0,
        1,
    ]
    assert survivors(np.zeros((0, 5)), []) == []


@pytest.mark.parametrize("module", [jaxops, jaxops.reference])
def test_thresholds_may_be_traced_and_mapped(module):
    boxes, scores = np.float32([BOX, (1, 0, 2, 2, 0), (9, 9, 1, 1, 0)]), np.float32([3, 2, 1])

    def kept(iou_threshold, score_threshold):
        thresholds = {"iou_threshold": iou_threshold, "score_threshold": score_threshold}
        return module.rotated_box_nms(boxes, scores, max_output_size=3, **thresholds).indices

    # The first two boxes have an IoU of 1/3.
    table = [
        (0.3, 0, [0, 2, -1]),
        (0.4, 0, [0, 1, 2]),
        (0.4, 1, [0, 1, -1]),
        (-1, 0, [0, 2, -1]),
        (np.nan, np.nan, [0, 1, 2]),
    ]
    overlaps, least, expected = zip(*table, strict=True)
    assert jax.jit(jax.vmap(kept))(np.float32(overlaps), np.float32(least)).tolist() == [*expected]
    assert kept(np.array(0.3), jax.numpy.float32(0)).tolist() == expected[0]
    with pytest.raises(TypeError, match="iou_threshold must be a real scalar"):
        kept(np.float32([0.3, 0.4]), 0)


@pytest.mark.parametrize(
    "labels",
    [np.int8([-1, 127, -1]), np.uint32([2**32 - 1, 0, 2**32 - 1]), np.int64([5, 5 + 2**32, 5])],
)
def test_labels_may_have_any_values(labels):
    with jax.enable_x64():
        assert survivors([BOX] * 3, [3, 2, 1], labels) == [0, 1]


def test_a_hundred_thousand_boxes_fit_256_mib():
    types = [jax.ShapeDtypeStruct(shape, np.float32) for shape in ((100_000, 5), (100_000,))]
    nms = jax.jit(lambda *a: jaxops.rotated_box_nms(*a, iou_threshold=0.5, max_output_size=100_000))
    assert nms.lower(*types).compile().memory_analysis().temp_size_in_bytes < 256 << 20


def test_an_eager_call_compiles_one_program(caplog):
    boxes, scores, mask = jax.device_put(
        (np.ones((13, 5), "f"), np.ones(13, "f"), np.ones(13, bool))
    )
    with jax.log_compiles():
        jaxops.rotated_box_nms(
            boxes, scores, mask=mask, iou_threshold=0.123, max_output_size=3, score_threshold=0.5
        )
    assert sum(message.startswith("Compiling") for message in caplog.messages) == 1
