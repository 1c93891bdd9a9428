"""One random call of an op, compiled once and run on batches of problems. A seed fixes it all."""

import functools
import math
import zlib

import jax
import numpy as np

import jaxops
from tests.fuzz import deform, draw, filtering, geometry, losses, points, sampling, sparse, values
from tests.fuzz.values import Kind, is_floating
from tests.helpers import with_structures_rebuilt

OPS = deform.OPS | geometry.OPS | sampling.OPS | losses.OPS | filtering.OPS | sparse.OPS
OPS |= points.OPS

_BATCH_ELEMENTS, _MOST_PROBLEMS = 2**17, 512
_KINDS = {Kind.CALM: 0.3, Kind.DEFINED: 0.4, Kind.HOSTILE: 0.15, Kind.BITS: 0.15}


def parsed(name):
    """A program is called "op:seed", or "op:seed:the most problems in a batch"."""
    op, seed, *most = name.split(":")
    if op not in OPS or len(most) > 1 or not all(map(str.isdigit, [seed, *most])) or "0" in most:
        raise ValueError(f"{name!r} is no program's name; one is 'grid_sample:7'")
    return op, int(seed), int(most[0]) if most else _MOST_PROBLEMS


class Program:
    """Problems lie along a first axis, which `vmap` maps, unless there is only one.

    Attributes:
        specs: The arrays. That called "dy" is the cotangent of the first result.
        shared: The arrays that all problems of a batch have in common.
        varied: Those that get a gradient.
    """

    def __init__(self, name):
        self.op, self.seed, most_problems = parsed(name)
        dice = draw.Dice(self.rng("draw"))
        self.draw = OPS[self.op](dice)
        self.specs = dict(self.draw.arrays)

        types = {name: jax.ShapeDtypeStruct(a.shape, a.dtype) for name, a in self.specs.items()}
        y = jax.tree.leaves(jax.eval_shape(functools.partial(self._call, jaxops), types))[0]
        share = dice.pick(1, 1, 1, 1, 0.5, 0.5, 0) if is_floating(y.dtype) else 0
        self.varied = [
            name
            for name, array in self.specs.items()
            if is_floating(array.dtype) and name not in self.draw.constant and dice.chance(share)
        ]
        if self.varied:
            self.specs["dy"] = draw.normal(y.shape, y.dtype.name, defined=(0,))

        elements = y.size + sum(math.prod(array.shape) for array in self.specs.values())
        most = min(max(_BATCH_ELEMENTS // max(elements, 1), 1), _MOST_PROBLEMS)
        self.problems = 1 if dice.chance(0.1) else dice.between((most + 1) // 2, most)
        self.problems = min(self.problems, most_problems)
        others = list(self.draw.arrays)[1:] if self.problems > 1 else []
        self.shared = [name for name in others if dice.chance(0.25)]

    def __str__(self):
        arrays = ", ".join(f"{name}: {a.dtype}{list(a.shape)}" for name, a in self.specs.items())
        return (
            f"{self.op}({arrays}; {self.draw.options}), {self.problems} at a time, "
            f"sharing {self.shared}, with gradients of {self.varied}"
        )

    def rng(self, *purpose):
        return np.random.default_rng([self.seed, zlib.crc32(repr((self.op, purpose)).encode())])

    def _call(self, module, arrays):
        if self.draw.call:
            return self.draw.call(module, **arrays, **self.draw.options)
        return getattr(module, self.op)(**arrays, **self.draw.options)

    def _results(self, module, arrays):
        """ "y", then the other results by number, then the gradients by name."""

        def first_and_rest(arguments, varied):
            y, *rest = jax.tree.leaves(self._call(module, arguments | varied))
            return y, {str(number): result for number, result in enumerate(rest, 1)}

        def forward(arguments):
            varied = {name: arguments[name] for name in self.varied}
            return jax.vjp(functools.partial(first_and_rest, arguments), varied, has_aux=True)

        arguments = {name: arrays[name] for name in self.draw.arrays}
        if not self.varied:
            y, rest = first_and_rest(arguments, {})
            return {"y": y, **rest}
        y, pull_back, rest = forward(arguments)
        if module is jaxops:
            pull_back = with_structures_rebuilt(pull_back, forward, arguments)
        (gradients,) = pull_back(arrays["dy"].astype(y.dtype))
        return {"y": y, **rest, **{f"d_{name}": value for name, value in gradients.items()}}

    def arguments(self, batch):
        return {k: v[0] if k in self.shared or self.problems == 1 else v for k, v in batch.items()}

    @property
    def batched(self):
        function = functools.partial(self._results, jaxops)
        axes = {name: None if name in self.shared else 0 for name in self.specs}
        return jax.vmap(function, (axes,)) if self.problems > 1 else function

    @functools.cached_property
    def lowered(self):
        return jax.jit(self.batched).lower(self.arguments(self.batch(0)[0]))

    @functools.cached_property
    def compiled(self):
        return self.lowered.compile()

    def batch(self, number):
        """The arrays, and whether each problem has a defined answer."""
        rng = self.rng("batch", number)
        kinds = rng.choice(list(_KINDS), self.problems, p=list(_KINDS.values()))
        # A hostile shared array spoils every problem, so only each fourth batch has them.
        common = rng.choice([Kind.HOSTILE, Kind.BITS] if number % 4 == 1 else [Kind.CALM], 1)
        arrays = {
            name: values.filled(rng, spec, common).repeat(self.problems, 0)
            if name in self.shared
            else values.filled(rng, spec, kinds)
            for name, spec in self.specs.items()
        }
        return arrays, (kinds <= Kind.DEFINED) & (not self.shared or common[0] == Kind.CALM)

    def run(self, batch):
        results = jax.device_get(self.compiled(self.arguments(batch)))
        return results if self.problems > 1 else {k: v[None] for k, v in results.items()}

    @functools.cached_property
    def _reference(self):
        # XLA's CPU library crashes on some of the reference's arrays of many axes.
        options = {"xla_cpu_experimental_ynn_fusion_type": ""}
        function = jax.vmap(functools.partial(self._results, jaxops.reference))
        return jax.jit(function, compiler_options=options)

    def expected(self, batch, dtype=np.float64):
        """By `jaxops.reference`, on the CPU."""
        wide = {name: a.astype(dtype) if is_floating(a.dtype) else a for name, a in batch.items()}
        with jax.default_device(jax.devices("cpu")[0]):
            return jax.device_get(self._reference(wide))
