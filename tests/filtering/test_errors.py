"""Wrong calls fail while tracing, and damaged ones in the handlers."""

import jax
import numpy as np
import pytest

import jaxops
from jaxops import CRFParams
from tests.helpers import abstract as f
from tests.helpers import assert_refused_while_tracing, call_target, damaged_calls

FILTER, CRF, BILATERAL = "permutohedral_filter", "dense_crf", "bilateral_filter"
GOOD = {
    FILTER: {"values": f(2, 6, 7, 3), "features": f(2, 6, 7, 4)},
    "permutohedral_lattice": {"features": f(2, 6, 4)},
    CRF: {"logits": f(2, 6, 7, 3), "image": f(2, 6, 7, 1)},
    "dense_crf_num_vertices": {"image": f(2, 6, 7, 1)},
    BILATERAL: {"x": f(2, 6, 7, 3), "spatial_sigma": 1.0, "color_sigma": 1.0},
}
WRONG = [
    (FILTER, {"values": f(2, 3, 6, 7), "features": f(2, 4, 6, 7)}, ValueError, "channels-first"),
    (FILTER, {"values": f(1, 6, 7, 3)}, ValueError, "values must be"),
    (FILTER, {"values": f(2, 6, 7, 3, dtype=np.int32)}, TypeError, "values must be float32"),
    (FILTER, {"features": f(2, 6, 7, 33)}, ValueError, "D from 1 to 32"),
    (FILTER, {"features": f(2, 6, 7, 0)}, ValueError, "D from 1 to 32"),
    (FILTER, {"mask": f(2, 6, 7)}, TypeError, "mask must be bool"),
    (FILTER, {"mask": f(6, 7, dtype=bool)}, ValueError, "mask must be"),
    (FILTER, {"normalization": "column"}, ValueError, "normalization"),
    (FILTER, {"capacity": 0}, ValueError, "capacity"),
    ("permutohedral_lattice", {"features": f(1, 2**30, 1)}, ValueError, r"under 2\*\*31"),
    (
        CRF,
        {"logits": f(1, 30000, 30000, 2), "image": f(1, 30000, 30000, 1)},
        ValueError,
        r"under 2\*\*31",
    ),
    (CRF, {"logits": f(2, 6, 7, 1)}, ValueError, r"\[0, z\]"),
    (CRF, {"logits": f(2, 3, 6, 7), "image": f(2, 1, 6, 7)}, ValueError, "channels-first"),
    (CRF, {"image": f(2, 6, 7, 31)}, ValueError, "at most 32 features"),
    (CRF, {"logits": f(1, 2, 2, 2, 2, 2)}, ValueError, "one to three axes"),
    (CRF, {"params": (1, 1, 1, 1, 1)}, TypeError, "CRFParams"),
    (
        CRF,
        {"params": CRFParams(bilateral_weight=(1, 2))},
        ValueError,
        r"bilateral_weight must be a scalar or \(3,\)",
    ),
    (
        CRF,
        {"params": CRFParams(bilateral_color_sigma=0)},
        ValueError,
        "bilateral_color_sigma must be positive",
    ),
    (CRF, {"params": CRFParams(compatibility=np.eye(2))}, ValueError, "compatibility"),
    (CRF, {"spacing": (1, np.nan)}, ValueError, "spacing must be positive"),
    (CRF, {"spacing": f(3, 2)}, ValueError, "spacing must be"),
    (CRF, {"num_iterations": -1}, ValueError, "num_iterations"),
    ("dense_crf_num_vertices", {"capacity": (1, 2, 3)}, ValueError, "capacity"),
    (BILATERAL, {"spatial_sigma": f()}, ValueError, "traced spatial_sigma"),
    (BILATERAL, {"spatial_sigma": np.inf}, ValueError, "explicit kernel_size"),
    (BILATERAL, {"spatial_sigma": -1.0}, ValueError, "positive"),
    (BILATERAL, {"color_sigma": (1, 1)}, ValueError, "color_sigma must be"),
    (BILATERAL, {"guide": f(2, 6, 8, 1)}, ValueError, "guide must be"),
    (BILATERAL, {"kernel_size": 4}, ValueError, "odd"),
    (BILATERAL, {"kernel_size": 4097}, ValueError, r"over 2\*\*24 taps"),
    (BILATERAL, {"capacity": 9}, ValueError, "capacity is for"),
    (BILATERAL, {"method": "lattice", "padding": "EDGE"}, ValueError, "are for"),
    (BILATERAL, {"padding": "VALID"}, ValueError, "padding"),
]


@pytest.mark.parametrize(("op", "changes", "error", "message"), WRONG)
def test_a_wrong_call_is_refused_while_tracing(op, changes, error, message):
    modules = (jaxops, jaxops.reference)
    assert_refused_while_tracing(op, GOOD[op] | changes, error, message, modules)


def test_a_built_lattice_takes_no_mask_and_serves_its_own_module():
    values, features = GOOD[FILTER].values()
    for one, other in ((jaxops, jaxops.reference), (jaxops.reference, jaxops)):
        lattice = jax.eval_shape(one.permutohedral_lattice, features)
        assert lattice.capacity == 6 * 7 * 5
        with pytest.raises(ValueError, match="both must be None"):
            jax.eval_shape(one.permutohedral_filter, values, lattice, f(2, 6, 7, dtype=bool))
        with pytest.raises(TypeError, match=r"jaxops\.reference"):
            jax.eval_shape(other.permutohedral_filter, values, lattice)


def z(*shape, dtype=np.float32):
    return np.zeros((2, *shape), dtype)


def unsorted(dims):
    """A lattice's scales and arrays."""
    entries = 512 * (dims + 1)
    lists = [
        z(1, entries, dtype=np.uint16),
        z(1, 1, dtype=np.uint16),
        z(1, entries, dtype=np.int32),
    ]
    return [z(dims), *lists, z(dims + 1, 9, 2, dtype=np.int32), z(2, dtype=np.int32)]


def by_slot(arrays):
    return {slot: array for slot, array in enumerate(arrays) if array is not None}


SCRATCH = {"scratch": np.zeros((256, 256), np.uint8)}
CLOUD, VALUES, TABLE = [z(6, 1), z(2)], z(2, 6), z(1, 9, 8, dtype=np.uint8)
STRUCTURE = [
    z(1, 1536, dtype=np.uint16),
    z(1, 192, dtype=np.uint16),
    z(1, 1536, dtype=np.int32),
    z(3, 9, 2, dtype=np.int32),
    z(2, dtype=np.int32),
]
LAYOUT = {
    "extent_z": 1,
    "extent_y": 1,
    "extent_x": 6,
    "side_y": 0,
    "side_x": 9,
    "axes": 1,
    "colour_first": 0,
    "capacity": 9,
}
PIXELS, SUMS = [z(1, 1, 3, 4), z(1, 1, 3, 4), z(4)], z(2, 1, 3, 4)
WINDOW = {f"{name}_{axis}": 0 for name in ("radius", "margin") for axis in "zyx"}
UPDATE = {"by_mass": 1, "softmax": 1}
SCENE = [z(6, 1), *unsorted(3), None, *unsorted(2), z(6), z(3)]
TABLES = [z(3, 9, 4, dtype=np.uint8)] * 2
SWEEPS = LAYOUT | {"axes": 2, "gaussian_capacity": 9, "iterations": 2, "softmax": 1}
TARGETS = {
    "origins": ([z(6, 1), z(3), z(6, dtype=bool)], [z(3)], {"first_colour": 2}),
    "build": ([*CLOUD, z(6, dtype=bool)], [*STRUCTURE, z(6, dtype=bool)], LAYOUT | {"sorted": 1}),
    "binary_fwd": (SCENE, [z(6, 2), *TABLES], SWEEPS),
    "binary_bwd": (
        [*SCENE, *TABLES, z(6, 2)],
        [z(6), z(1, 8), z(6, 1)],
        SWEEPS | {"with_features": 1},
    ),
    "filter_fwd": ([*CLOUD, *STRUCTURE, VALUES], [VALUES, TABLE], LAYOUT),
    "filter_bwd": ([*CLOUD, *STRUCTURE, VALUES, TABLE, VALUES], [*CLOUD, VALUES], LAYOUT),
    "update_fwd": ([*[VALUES] * 3, z(2, 2)], [VALUES], UPDATE),
    "update_bwd": ([*[VALUES] * 3, z(2, 2), VALUES], [*[VALUES] * 3, z(1, 2, 2)], UPDATE),
    "window_fwd": (PIXELS, [SUMS], WINDOW),
    "window_bwd": ([*PIXELS, SUMS], [z(1, 7), *PIXELS[:2]], WINDOW),
}


@pytest.mark.hostile
@pytest.mark.parametrize("name", TARGETS)
def test_handlers_refuse_damaged_calls(name):
    target, (inputs, outputs, attributes) = f"jaxops_lattice_{name}_v1", TARGETS[name]
    inputs, outputs = by_slot(inputs), by_slot(outputs)
    call_target(target, inputs, outputs | SCRATCH, **attributes)
    calls = [(*sides, attributes) for sides in damaged_calls(inputs, outputs | SCRATCH)]
    calls += [(inputs, outputs | SCRATCH, attributes | {key: 2**31}) for key in attributes]
    calls += [(inputs, outputs, attributes)] if "capacity" in attributes else []
    for wrong_inputs, wrong_outputs, wrong_attributes in calls:
        with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=target):
            call_target(target, wrong_inputs, wrong_outputs, **wrong_attributes)


@pytest.mark.hostile
@pytest.mark.parametrize("name", ["binary_fwd", "binary_bwd"])
@pytest.mark.parametrize("bounds", [(-(2**31), 2**31), (-5, 12), (0, 300)])
def test_any_integers_in_a_crf_s_lattices_harm_only_their_item(name, bounds):
    (inputs, outputs, attributes), rng = TARGETS[name], np.random.default_rng(0)

    def first_items(inputs):
        results = call_target(
            f"jaxops_lattice_{name}_v1", inputs, by_slot(outputs) | SCRATCH, **attributes
        )
        return results[0][0]

    inputs = {slot: array.copy() for slot, array in by_slot(inputs).items()}
    expected = first_items(inputs)
    for slot, array in inputs.items():
        if array.dtype.kind != "f":
            array[1] = 9 if slot in (6, 13) else rng.integers(*bounds, array.shape[1:])
    np.testing.assert_array_equal(first_items(inputs), expected)
