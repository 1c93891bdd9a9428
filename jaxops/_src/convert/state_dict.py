"""Reads a PyTorch state dict, and names whatever does not fit."""

import copy
import re
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np

from jaxops._src.core import checks
from jaxops._src.core.types import Shape

if TYPE_CHECKING:  # Loading weights must not import a framework that the user does not use.
    from flax import linen, nnx

Layer: TypeAlias = "linen.Module | nnx.Module"
StateDict: TypeAlias = Mapping[str, Any]  # its values are whatever `np.asarray` can read
Variables: TypeAlias = dict[str, Any]  # a tree of arrays for each collection, as in Linen


def our_classes(layer: object, framework: str = "(linen|nnx)") -> list[str]:
    """Those of ours that the layer derives from. By name, since this file knows no family."""
    pattern = rf"jaxops\._src\.[\w.]+\.{framework}"
    return [kind.__name__ for kind in type(layer).__mro__ if re.fullmatch(pattern, kind.__module__)]


class MisfitError(ValueError):
    """The keys or the shapes of a state dict are not those of the model."""

    faults = 0


class _Fault(NamedTuple):
    name: str
    wanted: Shape
    found: Shape | None  # or the key is missing


def _nearest(name: str, others: Iterable[str]) -> str | None:
    """The name with the most similar trigrams, by Jaccard's index. It is quick among thousands."""

    def trigrams(text: str) -> set[str]:
        return {f".{text}."[i : i + 3] for i in range(len(text))}

    def likeness(other: str) -> float:
        return len(own & (theirs := trigrams(other))) / max(len(own | theirs), 1)

    own = trigrams(name)
    return max((other for other in others if other != name), key=likeness, default=None)


def _hint(label: str, name: str, candidates: Iterable[str]) -> str:
    """The end of a message that suggests the nearest candidate, or "" if there is none."""
    nearest = _nearest(name, candidates)
    return f"; {label} is {nearest!r}" if nearest else ""


class Reader:
    """The keys under a prefix. Faults are gathered, so that one error lists them all."""

    def __init__(self, op: str, state: StateDict, prefix: str) -> None:
        if not isinstance(state, Mapping) or not isinstance(prefix, str):
            raise TypeError(
                f"{op}: expected a mapping from names to arrays and a str prefix, got "
                f"{type(state).__name__} and {type(prefix).__name__}."
            )
        self.op, self.is_nested = op, False
        self._function, self._state = op, state
        self._prefix = prefix and f"{prefix.removesuffix('.')}."
        self._names = {
            key.removeprefix(self._prefix): key
            for key in map(str, state)
            if key.startswith(self._prefix)
        }
        if not self._names:
            raise ValueError(
                f"{op}: no key starts with {self._prefix!r}. The first are {list(state)[:5]}."
            )
        # A reader shares these with the readers of its parts.
        self._unread = dict.fromkeys(self._names.values())
        self._wanted, self._faults = list[str](), list[_Fault]()

    def within(self, part: str) -> "Reader":
        """A reader for one part of the model. Its messages name that part."""
        inner, start = copy.copy(self), f"{part}."
        inner.op, inner.is_nested = f"{self._function}: at {self._prefix + part!r}", True
        inner._prefix = self._prefix + start
        inner._names = {
            k.removeprefix(start): v for k, v in self._names.items() if k.startswith(start)
        }
        return inner

    @property
    def keys(self) -> list[str]:
        return list(self._names)

    @property
    def is_intact(self) -> bool:
        """Whether all that was read here is real, and no stand-in for a faulty key."""
        return not any(fault.name.startswith(self._prefix) for fault in self._faults)

    def name(self, key: str) -> str:
        return self._names.get(key, self._prefix + key)

    def adopt(self, key: str, suffix: str) -> None:
        """Reads a missing key from beside the layer: from its own name followed by `suffix`."""
        name = self._prefix.removesuffix(".") + suffix
        if name in self._state:
            self._names.setdefault(key, name)

    def require(self, condition: object, remedy: str) -> None:
        """Refuses a layer whose options give other results than the original's."""
        if not condition:
            raise ValueError(f"{self.op}: {remedy}")

    def shape(self, key: str) -> Shape:
        return tuple(np.shape(self._state[self._names[key]])) if key in self._names else ()

    def in_features(self, layer: object, key: str, axis: int, groups: int = 1) -> int:
        """That of an NNX layer. A Linen layer has none yet, so an axis of a weight says."""
        if our_classes(layer, "nnx"):
            return _first_attribute(layer, "in_features", "num_features")
        shape = self.shape(key)
        return groups * max(shape[axis] if -len(shape) <= axis < len(shape) else 1, 1)

    def read_any(self, key: str, shape: Shape, *also: Shape) -> np.ndarray:
        """The array, which may `also` have other shapes of that size. After a fault, ones."""
        name = self.name(key)
        self.skip(key)
        self._wanted.append(name)
        array = np.asarray(self._state[name]) if key in self._names else None
        if array is None or array.shape not in (shape, *also):
            self._faults.append(_Fault(name, shape, None if array is None else array.shape))
            return np.ones(shape, np.float32)
        return array.reshape(shape)

    def read(self, key: str, shape: Shape, *also: Shape) -> np.ndarray:
        """The same for an array that must be floating."""
        array = self.read_any(key, shape, *also)
        if not jnp.issubdtype(array.dtype, jnp.floating):
            raise TypeError(f"{self.op}: {self.name(key)!r} must be floating, got {array.dtype}.")
        return array.astype(checks.accumulator(array.dtype), copy=False)

    def skip(self, key: str) -> None:
        self._unread.pop(self.name(key), None)

    def finish(self) -> None:
        extra = [name for name in self._unread if name.rpartition(".")[2] != "num_batches_tracked"]
        if not self._faults and not extra:
            return
        # A renamed key is both missing and extra, so those are the first to be compared.
        missing = [fault.name for fault in self._faults if fault.found is None]
        lines = [self._describe(fault, extra or self._names.values()) for fault in self._faults]
        for name in extra:
            hint = _hint("the model's nearest", name, missing or self._wanted)
            lines.append(f"{name!r} is extra{hint}")
        error = MisfitError(
            f"{self.op}: the state dict does not fit the model. Check the model's names and "
            "options, and the prefix." + "".join(f"\n  {line}" for line in lines)
        )
        error.faults = len(lines)
        raise error

    def _describe(self, fault: _Fault, candidates: Iterable[str]) -> str:
        if fault.found is None:
            return f"{fault.name!r} is missing{_hint('the nearest key', fault.name, candidates)}"
        fitting = [other.name for other in self._faults if other.found == fault.wanted]
        fitting += [name for name in self._unread if np.shape(self._state[name]) == fault.wanted]
        hint = _hint("the nearest key of that shape", fault.name, fitting)
        return f"{fault.name!r} has shape {fault.found}, not {fault.wanted}{hint}"


# Reads the variables of one class of layer.
Rule: TypeAlias = Callable[[Any, Reader], Variables]


def features(layer: object) -> int:
    return _first_attribute(layer, "out_features", "features")


def _first_attribute(layer: object, *names: str) -> int:
    """Linen and NNX name the widths of a layer differently."""
    return next(int(getattr(layer, name)) for name in names if hasattr(layer, name))


def read_kernel(reader: Reader, key: str, shape: Shape) -> np.ndarray:
    """PyTorch's weight `(outputs, inputs, *window)` as a kernel of `(*window, inputs, outputs)`."""
    return np.moveaxis(reader.read(key, (shape[-1], shape[-2], *shape[:-2])), (0, 1), (-1, -2))
