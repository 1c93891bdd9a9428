"""What a family's file provides: a dict `OPS` of functions from `Dice` to a `Draw`."""

import dataclasses
import math
from collections.abc import Callable

import numpy as np

from tests.helpers import DTYPES

NOT_FINITE = (np.nan, np.inf, -np.inf)
FAR = (1e32, -1e32, 2.0**31, -(2.0**31), 2.0**24, 65504)
INTEGERS = ("int32", "int32", "int8", "uint8", "int16", "uint16", "uint32", "int64", "uint64")


class Dice:
    def __init__(self, rng):
        self.rng = rng

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def chance(self, probability=0.5):
        return bool(self.rng.random() < probability)

    def between(self, least, most):
        return int(self.rng.integers(least, most + 1))

    def several(self, count, least, most):
        return tuple(self.between(least, most) for _ in range(count))

    def size(self, most, least=1):
        """Each order of magnitude is as likely as the next."""
        return int(math.exp(self.rng.uniform(math.log(least), math.log(most + 1))))

    def count(self, most):
        """A size that is now and then 0."""
        return 0 if self.chance(0.02) else self.size(most)

    def sides(self, axes, most, least=1):
        """Sizes whose product is at most `most`, unless `least` forces more."""
        sides = []
        for _ in range(axes):
            sides.append(self.size(max(most // math.prod(sides), least), least))
        return tuple(map(int, self.rng.permutation(sides)))

    def divisor(self, number):
        return self.pick(*(d for d in range(1, number + 1) if number % d == 0))

    def dtype(self):
        return self.pick(*DTYPES)

    def beside(self, dtype):
        """The dtype of a second array: mostly the first's, or float32."""
        return self.pick(dtype, dtype, dtype, "float32", "float32", self.dtype())


@dataclasses.dataclass
class Array:
    """One argument.

    Attributes:
        calm: `(rng, shape) -> ordinary values`, where the shape has one more axis, for problems.
        defined: Hostile values for which both the op and its reference define the answer.
    """

    shape: tuple
    dtype: str
    calm: Callable
    defined: tuple = ()


@dataclasses.dataclass
class Draw:
    """One call, with everything chosen but the arrays' values.

    Attributes:
        call: `(module, **arrays, **options)`, if it is not simply the op.
        atomic: The results that need not repeat bit for bit on a GPU, as "y" or "d_x".
        constant: Floating arrays that have no gradient.
        rounding: A dtype whose tolerance applies, if it is coarser than those of the arrays.
    """

    arrays: dict
    options: dict = dataclasses.field(default_factory=dict)
    call: Callable = None
    atomic: tuple = ()
    constant: tuple = ()
    rounding: str = "float64"

    def __post_init__(self):
        self.arrays = {name: array for name, array in self.arrays.items() if array}


def calling(op):
    """The `call` of a draw that is not named after its op."""
    return lambda module, **arguments: getattr(module, op)(**arguments)


def normal(shape, dtype, scale=1.0, defined=()):
    return Array(shape, dtype, lambda rng, shape: scale * rng.standard_normal(shape), defined)


def uniform(shape, dtype, low=0.0, high=1.0, defined=()):
    return Array(shape, dtype, lambda rng, shape: rng.uniform(low, high, shape), defined)


def integers(shape, dtype, end, defined=()):
    return Array(shape, dtype, lambda rng, shape: rng.integers(max(end, 1), size=shape), defined)


def mask(dice, shape):
    """Mostly absent."""
    share = dice.pick(0.1, 0.9)
    return dice.chance(0.4) and Array(shape, "bool", lambda rng, shape: rng.random(shape) < share)


def precision(dice, dtype):
    """The option, and the rounding that it allows. TF32 has the digits of float16."""
    chosen = dice.pick("default", "default", "default", "highest")
    return chosen, "float16" if (chosen, dtype) == ("default", "float32") else dtype


def image_sides(dice, axes=2, least=1):
    return dice.sides(axes, dice.pick(30, 30, 5000), least)


def image_channels(dice):
    return dice.pick(1, 2, 3, 3, 4, 5, 8, 8, 16, 24, dice.size(200))
