"""From the arguments of a call to a graph's flat inputs, and from its flat outputs back.

The nesting is pytree's, in the JSON that a graph's metadata holds. Built-in containers need no
torch.
"""

import json
import sys
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from graphopt import _core

Tree = dict[str, Any]
_LEAF: Tree = {"type": None, "context": None, "children_spec": []}
_SEQUENCES = {"builtins.tuple": tuple, "builtins.list": list}
_MAPPINGS = {"builtins.dict": dict, "collections.OrderedDict": OrderedDict}


class Slot(NamedTuple):
    """An input that the graph has no data for."""

    name: str
    # "user", "weight", "fixed" for a constant, and for a Python number that may vary either
    # "number", which is a 0-D tensor in the graph, or "size", the first dim of an empty one.
    kind: str
    dtype: str
    fixed: Any

    @property
    def is_number(self) -> bool:
        return self.kind in ("number", "size")


def kind_key(name: str) -> str:
    """The key in a graph's metadata that marks an input as a number or a size."""
    return f"torch.input.{name}.stands_for"


def _count(tree: Tree) -> int:
    return sum(map(_count, tree["children_spec"])) if tree["type"] else 1


def _keys(tree: Tree) -> list[Any]:
    context = tree["context"]
    return json.loads(context) if isinstance(context, str) else context


def _registered(tree: Tree) -> Any:
    """PyTorch's handler for a class, if the class has been registered with it."""
    pytree: Any = sys.modules.get("torch.utils._pytree")
    kind = pytree and pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE.get(tree["type"])
    if kind is None:
        return None
    if tree["type"] == "collections.namedtuple":
        return pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE.get(tree["context"])
    children = [_LEAF] * len(tree["children_spec"])
    return pytree.treespec_loads(json.dumps([1, {**tree, "children_spec": children}]))


def _children(tree: Tree, value: Any) -> Sequence[Any] | None:
    """None if the value has another form."""
    if tree["type"] in _MAPPINGS:
        keys = _keys(tree)
        fits = isinstance(value, Mapping) and set(value) == set(keys)
        return [value[key] for key in keys] if fits else None
    if isinstance(value, tuple | list):
        return value
    try:
        spec = _registered(tree) if tree["type"] not in _SEQUENCES else None
        return spec.flatten_up_to(value) if spec is not None else None
    except (ValueError, AttributeError):
        return None


def _flatten(tree: Tree, value: Any, name: str, leaves: list[Any]) -> None:
    if not tree["type"]:
        leaves.append(value)
        return
    subtrees = tree["children_spec"]
    children = _children(tree, value)
    if children is None or len(children) != len(subtrees):
        holding = _keys(tree) if tree["type"] in _MAPPINGS else f"{len(subtrees)} items"
        raise TypeError(f"input '{name}': expected a {tree['type'].split('.')[-1]} of {holding}")
    for subtree, child in zip(subtrees, children, strict=True):
        _flatten(subtree, child, name, leaves)


def _nest(tree: Tree, leaves: Iterator[Any]) -> Any:
    if not tree["type"]:
        return next(leaves)
    children = [_nest(child, leaves) for child in tree["children_spec"]]
    if tree["type"] in _SEQUENCES:
        return _SEQUENCES[tree["type"]](children)
    if tree["type"] in _MAPPINGS:
        return _MAPPINGS[tree["type"]](zip(_keys(tree), children, strict=True))
    handler = _registered(tree)
    if handler is None:
        return tuple(children)
    return handler(*children) if isinstance(handler, type) else handler.unflatten(children)


def _tree(metadata: Mapping[str, str], key: str) -> Tree | None:
    return json.loads(metadata[key])[1] if key in metadata else None


class Signature:
    def __init__(self, graph: _core.Graph) -> None:
        metadata = graph.metadata()
        slots = [
            Slot(name, metadata.get(kind_key(name), kind), dtype, fixed)
            for name, kind, dtype, fixed in graph.inputs()
        ]
        self.device = metadata.get("torch.device", "cpu")
        self.number_outputs = {
            f"output_{key.split('.')[2]}"
            for key in metadata
            if key.startswith("torch.output.") and key.endswith(".is_number")
        }
        self._returned = _tree(metadata, "torch.out_spec")
        # The leaves of the parameters, in order, are the slots.
        self.slots = slots
        self.parameters = {slot.name: _LEAF for slot in slots}
        if passed := _tree(metadata, "torch.in_spec"):
            self._read_nesting(passed, metadata.get("torch.forward_arg_names", "").split(","))
        self._flat = not any(tree["type"] for tree in self.parameters.values())

    def _read_nesting(self, passed: Tree, names: list[str]) -> None:
        positional, keywords = passed["children_spec"]
        parameters = {
            names[i] if i < len(names) and names[i] else f"args_{i}": tree
            for i, tree in enumerate(positional["children_spec"])
        }
        parameters.update(zip(_keys(keywords), keywords["children_spec"], strict=True))
        weights = [slot for slot in self.slots if slot.kind == "weight"]
        parameters.update((slot.name, _LEAF) for slot in weights)
        if sum(map(_count, parameters.values())) == len(self.slots):
            self.parameters = parameters
            self.slots = [slot for slot in self.slots if slot.kind != "weight"] + weights

    def flatten(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Sequence[Any]:
        """A value for each slot. A constant may be left out."""
        if self._flat and not kwargs and len(args) == len(self.slots):
            return args
        takes = f"the graph takes {', '.join(self.parameters) or 'none'}"
        if len(args) > len(self.parameters):
            raise TypeError(f"found {len(args)} inputs; {takes}")
        given = dict(zip(self.parameters, args, strict=False))
        for name in kwargs:
            if name in given:
                raise TypeError(f"the input '{name}' is given twice")
            if name not in self.parameters:
                raise TypeError(f"there is no input '{name}'; {takes}")
        given.update(kwargs)
        leaves: list[Any] = []
        for name, tree in self.parameters.items():
            if name in given:
                _flatten(tree, given[name], name, leaves)
                continue
            slots = self.slots[len(leaves) : len(leaves) + _count(tree)]
            if any(slot.kind != "fixed" for slot in slots):
                raise TypeError(f"the input '{name}' is missing; {takes}")
            leaves += [slot.fixed for slot in slots]
        return leaves

    def nest(self, outputs: Sequence[Any]) -> Any:
        """Without a recorded nesting, one output stands alone and others make a tuple."""
        if self._returned is not None and _count(self._returned) == len(outputs):
            return _nest(self._returned, iter(outputs))
        return outputs[0] if len(outputs) == 1 else tuple(outputs)
