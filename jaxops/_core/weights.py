"""Reads a PyTorch state dict for one of our layers, and names whatever does not fit."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._core import checks

StateDict = Mapping[str, Any]
Variables = dict[str, Any]  # by collection, as in Linen


def _classes(layer: Any, framework: str = "(linen|nnx)") -> list[str]:
    """Those of ours that the layer derives from. By name, since this file knows no family."""
    pattern = rf"jaxops\.\w+\.{framework}"
    return [kind.__name__ for kind in type(layer).__mro__ if re.fullmatch(pattern, kind.__module__)]


class Reader:
    """The keys under a prefix. Faults are gathered, so that one error lists them all."""

    def __init__(self, op: str, state: StateDict, prefix: str) -> None:
        if not isinstance(state, Mapping) or not isinstance(prefix, str):
            raise TypeError(
                f"{op}: expected a mapping from names to arrays and a str prefix, got "
                f"{type(state).__name__} and {type(prefix).__name__}."
            )
        self.op, self._state = op, state
        self._prefix = prefix and f"{prefix.removesuffix('.')}."
        self.keys = [
            str(key).removeprefix(self._prefix)
            for key in state
            if str(key).startswith(self._prefix)
        ]
        if not self.keys:
            raise ValueError(
                f"{op}: no key starts with {self._prefix!r}. The first are {list(state)[:5]}."
            )
        self._names = {key: self._prefix + key for key in self.keys}
        self._unread, self._faults = set(self.keys), list[str]()

    def adopt(self, key: str, suffix: str) -> None:
        """Reads a missing key from beside the layer: from its own name followed by `suffix`."""
        name = self._prefix.removesuffix(".") + suffix
        if key not in self.keys and name in self._state:
            self.keys.append(key)
            self._names[key] = name

    def require(self, condition: Any, remedy: str) -> None:
        """Refuses a layer whose options give other results than the original's."""
        if not condition:
            raise ValueError(f"{self.op}: {remedy}")

    def shape(self, key: str) -> tuple[int, ...]:
        return np.shape(self._state[self._names[key]]) if key in self.keys else ()

    def in_features(self, layer: Any, key: str, axis: int, groups: int = 1) -> int:
        """That of an NNX layer. A Linen layer has none yet, so an axis of a weight says."""
        if _classes(layer, "nnx"):
            return getattr(layer, "in_features", None) or layer.num_features
        shape = self.shape(key)
        return groups * max(shape[axis] if -len(shape) <= axis < len(shape) else 1, 1)

    def read(self, key: str, shape: tuple[int, ...], *also: tuple[int, ...]) -> np.ndarray:
        """The array, which may `also` have other shapes of that size. After a fault, ones."""
        name = repr(self._names.get(key, self._prefix + key))
        self._unread.discard(key)
        if key not in self.keys:
            self._faults.append(f"{name} is missing")
            return np.ones(shape)
        array = np.asarray(self._state[self._names[key]])
        if not jnp.issubdtype(array.dtype, jnp.floating):
            raise TypeError(f"{self.op}: {name} must be floating, got {array.dtype}.")
        if array.shape not in (shape, *also):
            self._faults.append(f"{name} has shape {array.shape}, not {shape}")
            return np.ones(shape)
        return array.reshape(shape).astype(checks.accumulator(array.dtype))

    def skip(self, key: str) -> None:
        self._unread.discard(key)

    def finish(self) -> None:
        extra = [f"{self._prefix + key!r} is extra" for key in self.keys if key in self._unread]
        if faults := [*self._faults, *extra]:
            raise ValueError(
                f"{self.op}: the state dict does not fit the layer. Check the layer's options and "
                "the prefix." + "".join(f"\n  {fault}" for fault in faults)
            )


Rule = Callable[[Any, Reader], Variables]


def features(layer: Any) -> int:
    return layer.out_features if hasattr(layer, "out_features") else layer.features


def _assign(target: Any, tree: Any) -> None:
    if not isinstance(tree, dict):
        target[...] = tree
        return
    for name, value in tree.items():
        listed = re.fullmatch(r"(\w+)_(\d+)", name)  # Linen's convs_3 is NNX's convs[3]
        part = getattr(target, listed[1])[int(listed[2])] if listed else getattr(target, name)
        _assign(part, value)


def convert(
    op: str, rules: Mapping[str, Rule], layer: Any, state: StateDict, prefix: str
) -> Variables:
    """Applies the rule for the layer's class. An NNX layer changes only if all is well."""
    rule = next((rules[name] for name in _classes(layer) if name in rules), None)
    if rule is None:
        raise TypeError(
            f"{op}: layer must be an instance of {' or '.join(rules)}, from jaxops.linen or "
            f"jaxops.nnx, got {type(layer).__module__}.{type(layer).__name__}."
        )
    reader = Reader(op, state, prefix)
    variables = rule(layer, reader)
    reader.finish()
    dtypes = {"params": layer.param_dtype, "batch_stats": np.float32}
    for name, tree in variables.items():
        variables[name] = jax.tree.map(lambda a, name=name: jnp.asarray(a, dtypes[name]), tree)
        if _classes(layer, "nnx"):
            _assign(layer, variables[name])
    return variables
