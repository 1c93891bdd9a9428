"""Random calls of the losses."""

import numpy as np

from tests.helpers import Case, uniform


def entropy(shape, seed=0, weighted=True, labels=np.int32, **options):
    rng = np.random.default_rng(seed)
    arrays = {
        "logits": 2 * rng.normal(size=shape).astype(np.float32),
        "labels": np.asarray(rng.integers(shape[-1], size=shape[:-1]), labels),
    }
    if weighted:
        arrays["class_weights"] = 0.5 + uniform(rng, shape[-1])
    return Case("cross_entropy", arrays, {"reduction": "none", **options}, ("class_weights",))


def photometric(shape, seed=0, **options):
    rng = np.random.default_rng(seed)
    x = uniform(rng, *shape)
    return Case("photometric_loss", {"x": x, "y": 0.6 * x + 0.4 * uniform(rng, *shape)}, options)


def smoothness(shape, seed=0, **options):
    rng = np.random.default_rng(seed)
    arrays = {"disparity": 0.1 + uniform(rng, *shape[:3]), "image": uniform(rng, *shape)}
    return Case("smoothness_loss", arrays, options)


def calls(batch):
    """One call of each native op, by name."""
    image = (batch, 4, 5, 3)
    table = [
        entropy((batch, 4, 5), ignore_index=1),
        photometric(image),
        smoothness(image),
    ]
    return {case.op: case for case in table}
