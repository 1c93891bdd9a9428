"""What a family's benchmark file provides: a list `CASES` of these."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, TypeAlias

import jax

# A "step" brings its own gradients, and "penalty" is the gradient of a gradient penalty.
Pass = Literal["fwd", "fwd+bwd", "penalty", "step"]
PyTree: TypeAlias = Any  # nested containers of arrays, for which JAX has no type
Tensor: TypeAlias = Any  # PyTorch's, which is optional and so has no type here
Arrays = dict[str, Any]


def cast(tree: PyTree, old: str, new: str) -> PyTree:
    """Converts the arrays of one dtype, and leaves the others."""
    return jax.tree.map(lambda a: a.astype(new) if a.dtype == old else a, tree)


@dataclasses.dataclass(frozen=True)
class JaxContender:
    """A function of a dict of arrays. With backward, all but the constants get gradients.

    If the result is a tree, its first leaf is the one that is differentiated.
    """

    function: Callable[[Arrays], Any]
    arrays: Arrays
    constants: tuple[str, ...] = ()
    squared: bool = False  # take the gradient of sum(y²), not that for a random cotangent
    compiler_options: dict[str, Any] | None = None
    x64: bool = False
    # A network's own step, (loss, gradients, state), if it trains otherwise than it infers.
    with_backward: Callable[[Arrays], Any] | None = None
    penalised: tuple[str, ...] = ()  # the arrays whose gradients the pass "penalty" squares

    @classmethod
    def of(cls, op: Callable[..., Any], arrays: Arrays, options: dict[str, Any]) -> "JaxContender":
        return cls(lambda arrays: op(**arrays, **options), arrays)

    def in_float64(self) -> "JaxContender":
        """Its arguments and results stay float32."""

        def function(arrays: Arrays) -> PyTree:
            return cast(self.function(cast(arrays, "float32", "float64")), "float64", "float32")

        return dataclasses.replace(self, function=function, x64=True)


@dataclasses.dataclass(frozen=True)
class TorchContender:
    """The same in PyTorch. `build` runs only if PyTorch is installed."""

    build: Callable[[], tuple[Callable[..., Any], list[Any]]]
    constants: int = 0  # how many of the tensors, the last ones, get no gradient
    compiled: bool = False  # by torch.compile


@dataclasses.dataclass(frozen=True)
class Problem:
    """One input, and who is timed on it. `ours` is checked against `reference`, if there is one."""

    elements: int  # for comparing a case with its unaligned variant
    ours: JaxContender
    reference: JaxContender | None
    peers: dict[str, JaxContender | TorchContender]
    invariant: Callable[[Any], Any] | None = None  # what to check, if several results are right
    # Rounding may move a few points across a kink, where the gradient jumps: compare norms.
    has_kinks: bool = False
    # On a grid, rounding also decides which vertices a lattice has: the same for the value.
    has_ties: bool = False
    # The reference in float32, for a deep network. Its kinks add up, so that even the reference's
    # 16-bit gradients stray from these; ours may stray twice as far.
    exact: JaxContender | None = None


@dataclasses.dataclass(frozen=True)
class Size:
    small: bool  # for the CPU
    unaligned: bool  # odd sizes, a smaller batch, fewer channels, a wider spread
    scans: Path | None = None
    contended: bool = False  # everything meets in one place
    growth: int = 1  # times the pixels, pairs or voxels of one item

    @classmethod
    def of(cls, variant: str | None, scans: Path | None) -> "Size":
        small, growth = jax.default_backend() == "cpu", 10 if variant == "ten_times" else 1
        return cls(small, variant == "unaligned", scans, variant == "contended", growth)


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    dtypes: tuple[str, ...]
    build: Callable[[str, Size], Problem]
    passes: tuple[Pass, ...] = ("fwd", "fwd+bwd")
    uses_scans: bool = False  # without which it generates a scene, and has a name of its own
    can_contend: bool = False
    can_grow: bool = False
    penalised: tuple[str, ...] = ()

    def with_penalty(self, *penalised: str) -> "Case":
        """Adds the pass "penalty", on the gradients of these arrays."""
        return dataclasses.replace(self, penalised=penalised, passes=(*self.passes, "penalty"))

    def problem(self, dtype: str, size: Size) -> Problem:
        problem = self.build(dtype, size)
        if self.penalised and problem.reference:
            ours, reference = (
                dataclasses.replace(contender, penalised=self.penalised)
                for contender in (problem.ours, problem.reference)
            )
            problem = dataclasses.replace(problem, ours=ours, reference=reference)
        # At ten times the size, the reference may not fit in memory.
        return dataclasses.replace(problem, reference=None) if size.growth > 1 else problem
