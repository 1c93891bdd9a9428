import numpy as np
import pytest

import jaxops
from tests.helpers import abstract, abstract_ints, assert_refused_while_tracing

PAIR = {"queries": abstract(2, 5, 3), "points": abstract(2, 7, 3)}
GOOD = {
    "knn": PAIR | {"k": 2},
    "ball_query": PAIR | {"k": 2, "radius": 1},
    "knn_interpolate": PAIR | {"features": abstract(2, 7, 4)},
    "chamfer_distance": {"points1": PAIR["queries"], "points2": PAIR["points"]},
    "farthest_point_sample": {"points": PAIR["points"], "num_samples": 2},
    "take_neighbors": {"x": abstract(2, 7, 4), "indices": abstract_ints(2, 5, 3)},
}
FIRST = {"queries": abstract(2, 3, 5), "points": abstract(2, 3, 7)}
REFUSED = [
    ("knn", {"queries": abstract_ints(2, 5, 3)}, TypeError, "queries must be float32"),
    ("knn", {"point_mask": abstract_ints(2, 7)}, TypeError, "point_mask must be bool"),
    ("knn", {"point_mask": abstract(2, dtype=np.bool_)}, ValueError, "For lengths, pass"),
    ("knn", {"points": abstract(3)}, ValueError, r"points must be \(..., N, D\)"),
    ("knn", {"points": abstract(2, 7, 0)}, ValueError, "D of at least 1"),
    ("knn", {"points": abstract(2**31, 3)}, ValueError, r"under 2\*\*31 points"),
    ("knn", {"points": abstract(3, 7, 3)}, ValueError, "do not broadcast"),
    ("knn", FIRST, ValueError, "look channels-first"),
    ("knn", {"k": 0}, ValueError, "k must be a positive"),
    ("knn", {"exclude_self": True}, ValueError, "as many queries as points"),
    ("ball_query", {"radius": 0}, ValueError, "radius must be .* positive"),
    ("ball_query", {"radius": np.inf}, ValueError, "radius must be .* finite"),
    ("ball_query", {"keep": "last"}, ValueError, "keep must be one of"),
    ("knn_interpolate", {"features": abstract(2, 4, 7)}, ValueError, "looks channels-first"),
    ("knn_interpolate", {"epsilon": 0.0}, ValueError, "epsilon must be"),
    ("chamfer_distance", {"points2": abstract(2, 7, 2)}, ValueError, "points1 .* and points2"),
    ("farthest_point_sample", {"num_samples": -1}, ValueError, "num_samples must be"),
    ("farthest_point_sample", {"start": abstract_ints(3)}, ValueError, r"broadcasts to \(2,\)"),
    ("farthest_point_sample", {"start": abstract(2)}, TypeError, "start must be integers"),
    ("take_neighbors", {"x": abstract(7, 4)}, ValueError, "the same leading axes"),
    ("take_neighbors", {"indices": abstract_ints(5)}, ValueError, r"must be \(..., M, k\)"),
]


@pytest.mark.parametrize(("op", "changes", "error", "message"), REFUSED)
def test_a_wrong_call_is_refused(op, changes, error, message):
    modules = [jaxops] if op == "take_neighbors" else [jaxops, jaxops.reference]
    assert_refused_while_tracing(op, GOOD[op] | changes, error, message, modules)
