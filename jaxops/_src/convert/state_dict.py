"""Reads a PyTorch state dict for one of our layers, and names whatever does not fit."""

import re
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxops._src.core import checks

if TYPE_CHECKING:  # Loading weights must not import a framework that the user does not use.
    from flax import linen, nnx

Layer: TypeAlias = "linen.Module | nnx.Module"
StateDict: TypeAlias = Mapping[str, Any]  # its values are whatever `np.asarray` can read
Variables: TypeAlias = dict[str, Any]  # a tree of arrays for each collection, as in Linen


def _classes(layer: object, framework: str = "(linen|nnx)") -> list[str]:
    """Those of ours that the layer derives from. By name, since this file knows no family."""
    pattern = rf"jaxops\._src\.[\w.]+\.{framework}"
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

    def require(self, condition: object, remedy: str) -> None:
        """Refuses a layer whose options give other results than the original's."""
        if not condition:
            raise ValueError(f"{self.op}: {remedy}")

    def shape(self, key: str) -> tuple[int, ...]:
        return np.shape(self._state[self._names[key]]) if key in self.keys else ()

    def in_features(self, layer: object, key: str, axis: int, groups: int = 1) -> int:
        """That of an NNX layer. A Linen layer has none yet, so an axis of a weight says."""
        if _classes(layer, "nnx"):
            return _first_attribute(layer, "in_features", "num_features")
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


class _HasParameters(Protocol):
    param_dtype: DTypeLike


# Reads the variables of one class of layer.
Rule: TypeAlias = Callable[[Any, Reader], Variables]


def features(layer: object) -> int:
    return _first_attribute(layer, "out_features", "features")


def _first_attribute(layer: object, *names: str) -> int:
    """Linen and NNX name the widths of a layer differently."""
    return next(int(getattr(layer, name)) for name in names if hasattr(layer, name))


def _assign(module: object, tree: Variables) -> None:
    """Writes a Linen tree into the variables of an NNX module."""
    for name, value in tree.items():
        listed = re.fullmatch(r"(\w+)_(\d+)", name)  # Linen's convs_3 is NNX's convs[3]
        part = getattr(module, listed[1])[int(listed[2])] if listed else getattr(module, name)
        if isinstance(value, dict):
            _assign(part, value)
        else:
            part[...] = value


def convert(
    op: str, rules: Mapping[str, Rule], layer: Layer, state: StateDict, prefix: str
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
    dtypes = {"params": cast(_HasParameters, layer).param_dtype, "batch_stats": np.float32}
    for name, tree in variables.items():
        variables[name] = jax.tree.map(lambda a, name=name: jnp.asarray(a, dtypes[name]), tree)
        if _classes(layer, "nnx"):
            _assign(layer, variables[name])
    return variables
