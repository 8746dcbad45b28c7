"""Builds graphopt's graph for a functional FX graph."""

import operator
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.utils import _pytree as pytree

from graphopt import _core
from graphopt._errors import Error, UnsupportedError
from graphopt._fx import calls, declared, functions
from graphopt._fx.fakes import Fakes, Layout, Type, device_of, row_major
from graphopt._registry import registry

_aten = torch.ops.aten
# The type of what is no tensor, which is there only to be depended on.
_TOKEN: Type = ("bool", ())
# Their results depend on strides or on fresh memory, which graphopt's values do not have.
_OF_MEMORY = ("as_strided", "empty", "_reshape_alias")
_NORM = re.compile("(batch|layer)_norm")


def values_in(arg: calls.Argument) -> list[int]:
    _, kind, held = arg
    return [held] if kind == "value" else list(held) if kind == "values" else []


def operands_of(view: _core.View, node: int) -> list[int]:
    return [value for arg in view.args(node) for value in values_in(arg)]


def _draws(op: Any, named: dict[str, Any]) -> bool:
    if any(param.name == "dropout_p" for param in op._schema.arguments):
        return named.get("dropout_p", 0) != 0
    if "dropout" in op.name() and (named.get("train") is False or named.get("p") == 0):
        return False
    return torch.Tag.nondeterministic_seeded in op.tags


def _base_of(node: Node) -> Node:
    """The first node on the way to this one whose memory it views, with the same dtype."""
    while True:
        view = node.args[0] if node.target is operator.getitem else node
        if view.target is _aten.view.dtype or not getattr(view.target, "is_view", False):
            return node
        node = view.args[0]


class Recording:
    """`values` has the value of each FX node, or those of its items. None is an absent item.

    A graph that is `to_run` never goes back to FX. So it takes random ops, those that depend on
    memory, and every size that the inputs decide, but only calls that the runtime can run.
    `numbers` has the 0-D tensors that stand for Python's numbers.
    """

    def __init__(
        self, fakes: Fakes, to_run: bool = False, source_of: Callable[[Node], str] = calls.source_of
    ) -> None:
        self.fakes = fakes
        self.schemas: set[str] = set()  # of the declared ops
        self._source_of = source_of
        self.draft = _core.Draft()
        self.values: dict[Node, int | list[Any]] = {}
        self.numbers: dict[Node, int] = {}
        self._to_run = to_run
        self._tokens: set[int] = set()
        # The f32 statistics of norms, by the rounded values that PyTorch recorded.
        self._precise: dict[int, int] = {}
        if to_run:
            fakes.every_size = True
            self.draft.set_metadata("torch.device", str(fakes.device))

    def value_of(self, node: Node) -> int:
        value = self.values.get(node)
        if not isinstance(value, int) or value in self._tokens:
            raise UnsupportedError(f"{node.name} is not a tensor that graphopt can hold")
        return value

    def all_values(self, node: Node) -> list[int]:
        held = self.values.get(node, [])
        return [item for item in pytree.tree_leaves(held) if item is not None]

    def add_input(self, node: Node, is_weight: bool = False) -> None:
        type_ = self._type_or_none(node.meta.get("val"))
        value = self.draft.add_input(node.name, type_ or _TOKEN, is_weight=is_weight)
        self.values[node] = value
        if type_ is None:
            self._tokens.add(value)

    def add_item(self, node: Node) -> bool:
        """Whether the node only picks one of the results of another."""
        if node.target is not operator.getitem or not isinstance(node.args[0], Node):
            return False
        items, index = self.values.get(node.args[0]), node.args[1]
        if not isinstance(items, list) or not isinstance(index, int):
            return False
        if (item := items[index]) is not None:
            self.values[node] = item
        return item is not None or self._to_run

    def add_known(self, node: Node) -> None:
        """Raises an Error, and adds nothing, unless graphopt has a pure op for the call."""
        if not isinstance(node.target, torch._ops.OpOverload):
            raise UnsupportedError("it is not an operator")
        numbers = [n for n in node.all_input_nodes if n in self.numbers]
        sizes = [n for n in numbers if isinstance(n.meta.get("val"), torch.SymInt)]
        try:
            call, operands = self._describe(node, numbers)
            function = functions.function_of(call, registry() if self._to_run else None)
        except Error:
            if not sizes:
                raise
            # Where an op takes only a constant, a size will do.
            call, operands = self._describe(node, set(numbers) - set(sizes))
            function = functions.function_of(call, registry() if self._to_run else None)
        made = iter(self.draft.add_inlined(function, operands, node.name, self._source_of(node)))
        values = [next(made) if layout else None for layout in call.results]
        if _NORM.search(call.target) and "backward" not in call.target:
            values[1:] = map(self._statistic, values[1:], call.results[1:])
        self._define(node, values)

    def add_pure(self, node: Node) -> None:
        """The same for an item, a known op or else a declared one."""
        if self.add_item(node):
            return
        try:
            self.add_known(node)
        except Error:
            self.add_declared(node)

    def add_declared(self, node: Node) -> None:
        """The same for a call of an op that is known only by its schema."""
        call = declared.describe(node, self.fakes, self.value_of)
        types = [*map(self.fakes.type_of, call.results)]
        values = self.draft.add_declared(call.schema, call.args, types)
        self.draft.label(self.draft.producer(values[0]) or 0, node.name, self._source_of(node))
        self.schemas.add(call.schema)
        by_id = dict(zip(map(id, call.results), values, strict=True))

        def placed(value: Any) -> Any:
            return (
                [*map(placed, value)] if isinstance(value, list | tuple) else by_id.get(id(value))
            )

        self.values[node] = placed(node.meta["val"])

    def _describe(self, node: Node, numbers: Collection[Node]) -> tuple[functions.Call, list[int]]:
        """The call, and the values of its operands."""
        op, value = node.target, node.meta.get("val")
        named, positional = calls.given_arguments(node, numbers)
        results = value if isinstance(value, list | tuple) else [value]
        layouts = tuple(None if item is None else self.fakes.layout_of(item) for item in results)
        if not self._to_run and _draws(op, named):
            raise UnsupportedError("it draws random numbers")
        if named.get("pin_memory") or (
            not self._to_run and any(w in op.name() for w in _OF_MEMORY)
        ):
            raise UnsupportedError("its result depends on memory")
        if op is _aten.as_strided.default:
            named |= {"self": _base_of(named["self"]), "storage_offset": value.storage_offset()}
        # Any device can take a scalar from the CPU, and a traced function may make one.
        operands = [n.meta.get("val") for n in node.all_input_nodes]
        placed = [t for t in operands if isinstance(t, torch.Tensor) and t.dim()]
        placed += [t for t in results if t is not None and (self._to_run or t.dim())]
        if not any(layouts) or any(device_of(tensor) != self.fakes.device for tensor in placed):
            raise UnsupportedError(f"it does not compute a tensor on {self.fakes.device} alone")

        takes_statistics = _NORM.search(op.name()) and "backward" in op.name()
        values: list[int] = []
        given: list[Layout] = []
        scalars: list[int] = []

        def position_of(operand: Node) -> int:
            if operand in numbers:
                scalars.append(len(values))
                values.append(self.numbers[operand])
                given.append(Layout(*self.draft.type(values[-1]), ()))
                return len(values) - 1
            held, layout = self.value_of(operand), self.fakes.layout_of(operand.meta.get("val"))
            values.append(self._unrounded(held) if takes_statistics else held)
            dtype, shape = self.draft.type(values[-1])
            if shape != layout.shape:
                raise UnsupportedError(f"{operand.name} has other sizes than it had at first")
            given.append(layout._replace(dtype=dtype))
            return len(values) - 1

        args = tuple(calls.encode(named, self.fakes, position_of))
        target = calls.name_of(op)
        return functions.Call(
            target, args, positional, tuple(given), tuple(scalars), layouts
        ), values

    def add_call(self, op: Any, args: Sequence[calls.Argument], result: Type) -> int:
        """Adds a call of an op with one result, for which there is no FX node."""
        operands = [value for arg in args for value in values_in(arg)]
        placed = tuple(calls.renumbered(args, operands.index))
        types = [*map(self.draft.type, operands), result]
        *given, made = (Layout(dtype, shape, row_major(shape)) for dtype, shape in types)
        call = functions.Call(calls.name_of(op), placed, 0, tuple(given), (), (made,))
        return self.draft.add_inlined(functions.function_of(call, None), operands, "", "")[0]

    def _statistic(self, value: int | None, layout: Layout | None) -> int | None:
        """A norm's side result in its recorded dtype, which a backward pass looks behind."""
        if value is None or layout is None:
            return None
        if self.draft.type(value)[0] != layout.dtype:
            args = [("self", "value", value), ("dtype", "dtype", layout.dtype)]
            value = self.add_call(_aten._to_copy.default, args, (layout.dtype, layout.shape))
        if (precise := self._operand_if(value, "aten._to_copy.")) is not None:
            self._precise[value] = precise
        return value

    def _unrounded(self, value: int) -> int:
        seen = value
        while (viewed := self._operand_if(seen, "aten.alias.")) is not None:
            seen = viewed
        return self._precise.get(seen, value)

    def _operand_if(self, value: int, op: str) -> int | None:
        node = self.draft.producer(value)
        if node is None or not self.draft.op(node).startswith(op):
            return None
        return operands_of(self.draft, node)[0]

    def add_unknown(self, node: Node, call: str = "", sizes: Sequence[int] = ()) -> int:
        """Gives the graphopt.opaque node. Nothing uses the new versions of its operands.

        With the text of a `call`, its operands and results are the tensors, with traced strides.
        """
        value = node.meta.get("val")
        items = value if isinstance(value, list | tuple) else [value]
        results = [item for item in items if item is not None or not call]
        types = [self._type_or_none(item) for item in results]
        inputs = self.tensor_inputs(node) if call else node.all_input_nodes
        operands = [item for operand in inputs for item in self.all_values(operand)]
        tensors = [*(operand.meta["val"] for operand in inputs), *results] if call else []
        strides = [self.fakes.strides_of(t) if self._type_or_none(t) else () for t in tensors]
        target = str(node.target) if call else node.name
        made = self.draft.add_unknown(
            target, operands, call, sizes, [type_ or _TOKEN for type_ in types], strides
        )
        values = self.draft.results(made)[: len(types)]
        self._tokens.update(v for v, type_ in zip(values, types, strict=True) if type_ is None)
        own = iter(values)
        self._define(node, [None if call and item is None else next(own) for item in items])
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
