"""Walks a whole NNX model, whose attribute names are those of the PyTorch model."""

import re
from collections.abc import Iterator, Mapping

import jax
from flax import nnx

from jaxops._src.convert.flax_layers import find_flax_rule
from jaxops._src.convert.loading import Loaded, Weight, find_rule
from jaxops._src.convert.state_dict import Reader, Rule, our_classes


def _parts(node: object) -> Iterator[tuple[str, object]]:
    """By PyTorch's names. The entries of a Sequential have no `layers` in theirs."""
    if isinstance(node, list | tuple | nnx.List):
        yield from ((str(number), part) for number, part in enumerate(node))
    elif isinstance(node, dict):
        yield from ((str(name), part) for name, part in node.items())
    elif isinstance(node, nnx.Module):
        for name, part in vars(node).items():
            is_entries = name == "layers" and isinstance(node, nnx.Sequential)
            yield from _parts(part) if is_entries else [(name, part)]


def _read_variable(
    variable: nnx.Variable[jax.Array], path: tuple[str, ...], reader: Reader
) -> list[Weight]:
    """A parameter must have a key. Other variables may be buffers, which PyTorch need not save."""
    is_parameter = isinstance(variable, nnx.Param)
    if not isinstance(variable, nnx.Param | nnx.BatchStat) and path[-1] not in reader.keys:
        return []
    value = reader.read_any(path[-1], tuple(variable.shape))
    collection = "params" if is_parameter else "batch_stats"
    return [Weight(collection, path, value, variable.get_value().dtype, variable)]


def read_model(rules: Mapping[str, Rule], model: object, reader: Reader, loaded: Loaded) -> None:
    """`rules` are those of one source, for our own layers."""

    def visit(node: object, path: tuple[str, ...], reader: Reader, above: set[int]) -> None:
        rule = find_rule(rules, node) or find_flax_rule(node)
        if rule is None and (ours := our_classes(node)):
            raise TypeError(
                f"{reader.op}: this function has no rule for {ours[0]}, only for "
                f"{', '.join(rules)}. Load each part of the model with its own function and prefix."
            )
        variables = rule(node, reader) if rule else {}
        loaded.add_layer(node, path, variables)
        # A subclass of a layer may have more parts than its rule reads.
        done = {re.sub(r"_\d+$", "", name) for tree in variables.values() for name in tree}
        for name, part in _parts(node):
            if name in done or id(part) in above:
                continue
            if isinstance(part, nnx.Variable):
                loaded.weights += _read_variable(part, (*path, name), reader)
            elif isinstance(part, nnx.Module | list | tuple | dict):
                visit(part, (*path, name), reader.within(name), above | {id(node)})

    if isinstance(model, nnx.Module):
        visit(model, (), reader, set())
