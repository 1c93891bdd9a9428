"""Loads one of our layers, or a whole NNX model, in two steps: reading, and then storing.

Nothing is stored until all has been read without a fault.
"""

import dataclasses
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._src.convert.state_dict import Layer, Reader, Rule, StateDict, Variables, our_classes

if TYPE_CHECKING:
    from flax import nnx


class Weight(NamedTuple):
    collection: str
    path: tuple[str, ...]  # in Linen's tree of variables
    value: np.ndarray
    dtype: np.dtype  # that the value must get
    variable: "nnx.Variable[jax.Array] | None"  # to store it in; a Linen layer has none


@dataclasses.dataclass
class Loaded:
    weights: list[Weight] = dataclasses.field(default_factory=list)

    def add_layer(self, layer: object, path: tuple[str, ...], variables: Variables) -> None:
        """Adds what a rule has read."""
        for (collection, *keys), value in jax.tree.leaves_with_path(variables):
            names = tuple(key.key for key in keys)
            if our_classes(layer, "linen"):
                is_parameter = collection.key == "params"
                dtype = np.dtype(vars(layer)["param_dtype"] if is_parameter else np.float32)
                variable = None
            else:
                variable = _find(layer, names)
                dtype = variable.get_value().dtype
            self.weights.append(Weight(collection.key, (*path, *names), value, dtype, variable))

    def equals(self, other: "Loaded") -> bool:
        pairs = zip(self.weights, other.weights, strict=True)
        return all(np.array_equal(a.value, b.value, equal_nan=True) for a, b in pairs)

    def store(self) -> Variables:
        arrays = [_placed(weight) for weight in self.weights]
        variables: Variables = {}
        for weight, array in zip(self.weights, arrays, strict=True):
            if weight.variable is not None:
                weight.variable.set_value(array)
            tree = variables
            for name in (weight.collection, *weight.path[:-1]):
                tree = tree.setdefault(name, {})
            tree[weight.path[-1]] = array
        return variables


def _find(part: object, names: tuple[str, ...]) -> "nnx.Variable[jax.Array]":
    """The variable of an NNX layer at a path of Linen's, whose convs_3 is NNX's convs[3]."""
    for name in names:
        listed = re.fullmatch(r"(\w+)_(\d+)", name)
        part = getattr(part, listed[1])[int(listed[2])] if listed else getattr(part, name)
    return cast("nnx.Variable[jax.Array]", part)


def _placed(weight: Weight) -> jax.Array:
    """With the dtype and the sharding of the array that it replaces, which may be abstract."""
    if weight.variable is None:
        return jnp.asarray(weight.value, weight.dtype)
    old = weight.variable.get_value()
    value, sharding = weight.value.astype(weight.dtype), getattr(old, "sharding", None)
    mesh = getattr(sharding, "mesh", None)
    if sharding is not None and isinstance(mesh, jax.sharding.AbstractMesh):
        sharding = None if mesh.empty else sharding.spec
    # An array that was free to follow the others to any device stays so.
    return jax.device_put(value, sharding if getattr(old, "committed", True) else None)


def find_rule(rules: Mapping[str, Rule], layer: object) -> Rule | None:
    return next((rules[name] for name in our_classes(layer) if name in rules), None)


def read(op: str, rules: Mapping[str, Rule], layer: Layer, state: StateDict, prefix: str) -> Loaded:
    loaded, reader = Loaded(), Reader(op, state, prefix)
    if rule := find_rule(rules, layer):
        loaded.add_layer(layer, (), rule(layer, reader))
    elif not our_classes(layer):
        from jaxops._src.convert.model import read_model  # late, since it imports NNX

        read_model(rules, layer, reader, loaded)
    if not loaded.weights:
        raise TypeError(
            f"{op}: layer must be an instance of {' or '.join(rules)}, from jaxops.linen or "
            f"jaxops.nnx, or an NNX model with parameters; got {type(layer).__module__}."
            f"{type(layer).__name__}."
        )
    reader.finish()
    _check_shared(op, loaded)
    return loaded


def _check_shared(op: str, loaded: Loaded) -> None:
    """PyTorch lists a module that is used twice under both its names."""
    firsts = dict[int, Weight]()
    for weight in (w for w in loaded.weights if w.variable is not None):
        first = firsts.setdefault(id(weight.variable), weight)
        if first is not weight and not np.array_equal(first.value, weight.value, equal_nan=True):
            raise ValueError(
                f"{op}: {'.'.join(first.path)} and {'.'.join(weight.path)} are one variable in the "
                "model, but differ in the state dict. Build a layer for each."
            )


def convert(
    op: str, rules: Mapping[str, Rule], layer: Layer, state: StateDict, prefix: str
) -> Variables:
    return read(op, rules, layer, state, prefix).store()
