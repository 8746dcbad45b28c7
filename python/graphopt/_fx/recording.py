"""Builds graphopt's graph for a functional FX graph."""

import operator
from typing import Any

import torch
from torch.fx import Node

from graphopt import _core
from graphopt._errors import Error, UnsupportedError
from graphopt._fx import calls
from graphopt._fx.fakes import Fakes, Type

# The type of what is no tensor, which is there only to be depended on.
_TOKEN: Type = ("bool", ())
# Their results depend on strides or on fresh memory, which graphopt's values do not have.
_OF_MEMORY = ("as_strided", "empty", "_reshape_alias")


def values_in(arg: calls.Argument) -> list[int]:
    _, kind, held = arg
    return [held] if kind == "value" else held if kind == "values" else []


def operands_of(view: _core.View, node: int) -> list[int]:
    return [value for arg in view.args(node) for value in values_in(arg)]


def mutates(node: Node) -> bool:
    if isinstance(node.target, torch._ops.OpOverload):
        return bool(node.target._schema.is_mutable)
    name = str(getattr(node.target, "__name__", node.target))
    writing = name.endswith(("_mutation", "setitem")) or "out" in node.kwargs
    in_place = name.endswith("_") and getattr(node.target, "__module__", "") != "_operator"
    return node.op == "call_module" or (node.op.startswith("call_") and (writing or in_place))


def _draws(op: Any, named: dict[str, Any]) -> bool:
    if any(param.name == "dropout_p" for param in op._schema.arguments):
        return named.get("dropout_p", 0) != 0
    if "dropout" in op.name() and (named.get("train") is False or named.get("p") == 0):
        return False
    return torch.Tag.nondeterministic_seeded in op.tags


class Recording:
    """`values` has the value of each FX node, or those of its items. None is an absent item."""

    def __init__(self, fakes: Fakes) -> None:
        self.fakes = fakes
        self.draft = _core.Draft()
        self.values: dict[Node, int | list[int | None]] = {}
        self._tokens: set[int] = set()

    def value_of(self, node: Node) -> int:
        value = self.values.get(node)
        if not isinstance(value, int) or value in self._tokens:
            raise UnsupportedError(f"{node.name} is not a tensor that graphopt can hold")
        return value

    def all_values(self, node: Node) -> list[int]:
        held = self.values.get(node, [])
        return [held] if isinstance(held, int) else [item for item in held if item is not None]

    def add_input(self, node: Node) -> None:
        type_ = self._type_or_none(node.meta.get("val"))
        self.values[node] = value = self.draft.add_input(node.name, type_ or _TOKEN)
        if type_ is None:
            self._tokens.add(value)

    def add_item(self, node: Node) -> bool:
        """Whether the node only picks one of the results of another."""
        if node.target is not operator.getitem or not isinstance(node.args[0], Node):
            return False
        items, index = self.values.get(node.args[0]), node.args[1]
        item = items[index] if isinstance(items, list) and isinstance(index, int) else None
        if item is not None:
            self.values[node] = item
        return item is not None

    def add_known(self, node: Node, one_node: bool) -> None:
        """Raises an Error, and adds nothing, unless graphopt has a pure op for the call."""
        op = node.target
        if not isinstance(op, torch._ops.OpOverload):
            raise UnsupportedError("it is not an operator")
        named, positional = calls.given_arguments(node)
        if _draws(op, named):
            raise UnsupportedError("it draws random numbers")
        if any(word in op.name() for word in _OF_MEMORY):
            raise UnsupportedError("its result depends on memory")
        if op is torch.ops.prims.convert_element_type.default:
            op, named = (
                torch.ops.aten._to_copy.default,
                {"self": named["a"], "dtype": named["dtype"]},
            )
        value = node.meta.get("val")
        results = value if isinstance(value, list | tuple) else [value]
        types = [None if item is None else self.fakes.type_of(item) for item in results]
        args = calls.encode(named, self.fakes, self.value_of)
        tensors = [*results, *(operand.meta.get("val") for operand in node.all_input_nodes)]
        # A traced function may make a scalar on the CPU, which any device can take.
        placed = [t for t in tensors if isinstance(t, torch.Tensor) and (one_node or t.dim())]
        if not any(types) or any(tensor.device != self.fakes.device for tensor in placed):
            raise UnsupportedError(f"it does not compute a tensor on {self.fakes.device} alone")
        made = iter(self.draft.add_call(f"torch.ops.{op}", args, positional, types, one_node))
        self._define(node, [next(made) if type_ else None for type_ in types])

    def add_unknown(self, node: Node, call: str = "", sizes: list[int] | None = None) -> int:
        """Gives the graphopt.opaque node. Nothing uses the new versions of its operands."""
        value = node.meta.get("val")
        results = value if isinstance(value, list | tuple) else [value]
        types = [self._type_or_none(item) for item in results]
        inputs = self.tensor_inputs(node) if call else node.all_input_nodes
        operands = [item for operand in inputs for item in self.all_values(operand)]
        target = str(node.target) if call else node.name
        made = self.draft.add_unknown(
            target, operands, call, sizes or [], [type_ or _TOKEN for type_ in types]
        )
        values = self.draft.results(made)[: len(types)]
        self._tokens.update(v for v, type_ in zip(values, types, strict=True) if type_ is None)
        self._define(node, list(values))
        return made

    @staticmethod
    def tensor_inputs(node: Node) -> list[Node]:
        return [n for n in node.all_input_nodes if isinstance(n.meta.get("val"), torch.Tensor)]

    def _define(self, node: Node, values: list[Any]) -> None:
        self.values[node] = values if isinstance(node.meta.get("val"), list | tuple) else values[0]

    def _type_or_none(self, value: object) -> Type | None:
        try:
            return self.fakes.type_of(value)
        except Error:
            return None
