import numpy as np

from tests.fuzz.draw import (
    INTEGERS,
    NOT_FINITE,
    Array,
    Draw,
    calling,
    image_sides,
    integers,
    normal,
    uniform,
)


def _entropy(dice):
    dtype = dice.dtype()
    classes = dice.pick(
        dice.size(40),
        dice.size(64, 8),
        dice.size(5000),
        8 * dice.size(600),
        dice.between(999, 5000),
    )
    lead = dice.pick((), *[(dice.count(3), dice.count(max(30_000 // classes, 1)))] * 5)
    wrong = (-1, -100, 255, classes, 2**31 - 1, -(2**31), 2**32, 2**63)
    arrays = {
        "logits": normal((*lead, classes), dtype, 3, (*NOT_FINITE, -np.inf, -np.inf, 1e4)),
        "labels": integers(lead, dice.pick(*INTEGERS), min(classes, 127), wrong),
        "class_weights": dice.chance() and uniform((classes,), dice.beside(dtype), 0.5, 1.5, (0,)),
    }
    options = {
        "ignore_index": dice.pick(None, 0, -100, 255),
        "label_smoothing": dice.pick(0.0, 0.0, 0.1, 1.0),
        "reduction": dice.pick("none", "none", "sum", "mean"),
        "invalid_labels": dice.pick("nan", "ignore"),
    }
    return Draw(arrays, options, constant=("class_weights",))


def _photometric(dice):
    dtype, shape = (
        dice.dtype(),
        (dice.count(3), *image_sides(dice, least=2), dice.pick(1, 2, 3, 4, 5, 9)),
    )
    x, y = (uniform(shape, own, defined=(np.nan, 0, 1)) for own in (dtype, dice.beside(dtype)))
    options = {"ssim_weight": dice.pick(0.85, 0.85, 0.0, 1.0), "data_range": dice.pick(1.0, 2.0)}
    return Draw({"x": x, "y": y}, options)


def _masked_photometric(dice):
    plain, share = _photometric(dice), dice.pick(0.1, 0.9, 0.9)
    mask = Array(plain.arrays["x"].shape[:3], "bool", lambda rng, shape: rng.random(shape) < share)
    return Draw(plain.arrays | {"mask": mask}, plain.options, calling("photometric_loss"))


def _smoothness(dice):
    dtype, shape = dice.dtype(), (dice.count(3), *image_sides(dice))
    arrays = {
        "disparity": uniform(shape, dice.beside(dtype), 0.1, 1, (np.nan, 0.5)),
        "image": uniform((*shape, dice.pick(1, 3, 3, 4, 9)), dtype, defined=(np.nan, 0, 1)),
    }
    return Draw(arrays, {"normalize": dice.chance()})


OPS = {
    "cross_entropy": _entropy,
    "photometric_loss": _photometric,
    "photometric_loss_masked": _masked_photometric,
    "smoothness_loss": _smoothness,
}
