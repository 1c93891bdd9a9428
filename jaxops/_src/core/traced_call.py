"""One call of an op, as a function of just those of its arguments that JAX is tracing."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from jaxops._src.core.promotion import standard_promotion


@dataclasses.dataclass(frozen=True, eq=False)
class TracedCall:
    """The static part of a call: its options, and the arrays that are concrete.

    Concrete arrays stay so, because an op checks their values, and may need their float64 digits.
    JAX runs derivative rules long after the call, so the settings that an op reads are kept too.
    """

    tree: jax.tree_util.PyTreeDef  # of (positional arguments, keywords)
    leaves: Sequence[object]  # with `None` in place of each tracer
    names: Sequence[str]  # for each tracer, the parameter or the record's field that holds it
    matmul_precision: str | None
    x64: bool

    @classmethod
    def split(
        cls,
        parameters: Mapping[int, str],
        arguments: tuple[object, ...],
        keywords: dict[str, object],
    ) -> tuple["TracedCall", list[jax.Array]]:
        """Returns the static part of a call, and its tracers.

        `parameters` has the names of the op's parameters, by their position.
        """
        found, tree = jax.tree.flatten_with_path((arguments, keywords))
        leaves, names, tracers = list[object](), list[str](), list[jax.Array]()
        for path, leaf in found:
            leaves.append(None if isinstance(leaf, jax.core.Tracer) else leaf)
            if isinstance(leaf, jax.core.Tracer):
                is_positional = len(path) == 2 and path[0].idx == 0
                field = jax.tree_util.keystr(path[-1:], simple=True)
                names.append(parameters.get(path[1].idx, "") if is_positional else field)
                tracers.append(leaf)
        precision, x64 = jax.default_matmul_precision.value, jax.enable_x64.value
        return cls(tree, leaves, names, precision, x64), tracers

    def arguments(self, arrays: Sequence[jax.Array]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        given = iter(arrays)
        leaves = [next(given) if leaf is None else leaf for leaf in self.leaves]
        return jax.tree.unflatten(self.tree, leaves)

    @standard_promotion
    def run(self, function: Callable[..., object], arrays: Sequence[jax.Array]) -> object:
        """Calls `function`, which has the op's signature, with `arrays` for the tracers."""
        arguments, keywords = self.arguments(arrays)
        with jax.default_matmul_precision(self.matmul_precision), jax.enable_x64(self.x64):
            return function(*arguments, **keywords)
