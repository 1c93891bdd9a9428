"""Random calls of deformable attention."""

import numpy as np

from tests.helpers import Case, uniform


def attention(
    batch=2, queries=3, heads=2, channels=4, shapes=((3, 4), (2, 1)), points=(2, 1), masked=False
):
    """Some of its points lie outside their level."""
    rng, pixels = np.random.default_rng(0), sum(h * w for h, w in shapes)
    rows = (batch, queries, heads, sum(points))
    arrays = {
        "value": rng.standard_normal((batch, pixels, heads, channels), np.float32),
        "locations": 1.6 * uniform(rng, *rows, 2) - 0.3,
        "weights": rng.standard_normal(rows, np.float32),
    }
    if masked:
        arrays["mask"] = uniform(rng, batch, pixels) < 0.8
    return Case("deform_attention2d", arrays, {"spatial_shapes": shapes, "num_points": points})
