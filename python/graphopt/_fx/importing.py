"""Builds graphopt's graph for a whole program, with its views, writes, branches and unknown ops."""

import operator
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols
from torch.utils._pytree import tree_leaves

from graphopt import _core
from graphopt._errors import Error, UnsupportedError
from graphopt._fx import calls, unknown
from graphopt._fx.fakes import UNBOUNDED, Fakes, default_dtype

_COND = "torch.ops.higher_order.cond"
_AUTOCAST = "torch.ops.higher_order.wrap_with_autocast"
# Where each has its subgraph, which the operands follow.
_WRAPPERS = {_AUTOCAST: 4, "torch.ops.higher_order.wrap_with_set_grad_enabled": 1}
_DTYPES = {torch.SymInt: "int64", torch.SymFloat: "float64", torch.SymBool: "bool"}
# The example of a size that depends on data. Any will do that is not special.
_ORDINARY = 12


def _symbols(values: Any) -> Iterator[sympy.Symbol]:
    """Those in the shapes of the tensors."""
    for value in tree_leaves(values):
        for size in value.shape if isinstance(value, torch.Tensor) and not value.is_nested else ():
            yield from size.node.expr.free_symbols if isinstance(size, torch.SymInt) else ()


class _Sizes(Fakes):
    """A program's symbols have the ranges that it was exported for, and may depend on data."""

    def __init__(self, ranges: Mapping[Any, Any], names: Collection[str]) -> None:
        super().__init__(torch.device("cpu"))
        self._ranges = ranges
        self._names = names

    def size(self, value: Any) -> int:
        if type(value) in _DTYPES:
            self._env = value.node.shape_env
        return super().size(value)

    def name_of(self, symbol: sympy.Symbol) -> str:
        name = str(symbol)
        # In the text form, symbols and values share their names.
        while name in self._names:
            name += "_"
        return name

    def scope(self) -> dict[str, int]:
        return {str(symbol): size for symbol, size in self._sizes.items()}

    def _adopt(self, name: str, expr: Any) -> int:
        span = self._ranges.get(expr) or self._env.bound_sympy(expr)
        least, most = int(max(span.lower, 0)), int(min(span.upper, UNBOUNDED))
        # An export records 2 for a size that has no lower bound, and takes 0 and 1 all the same.
        if least == 2 and expr in self._ranges:
            least = 0
        example = self._example(expr)
        example = max(least, min(_ORDINARY, most)) if example is None else int(example)
        return self.held.size(self.name_of(expr), min(least, example), most, example)

    def _example(self, symbol: sympy.Symbol) -> Any:
        hints = self._env.backed_var_to_val
        # A loaded program may have one only for a size such as 2*s0.
        for size, hint in () if symbol in hints else hints.items():
            if size.free_symbols == {symbol} and size.is_polynomial() and sympy.degree(size) == 1:
                return sympy.solve(size - hint)[0]
        return hints.get(symbol)


class Importing:
    """Takes the inputs, then the calls in order, and then the outputs.

    A number that the shapes decide is a size. Any other is a 0-D tensor.
    """

    def __init__(self, nodes: Collection[Node], ranges: Mapping[Any, Any] | None = None) -> None:
        self._importer = _core.Importer(default_dtype())
        self._nodes = {node: position for position, node in enumerate(nodes)}
        self._sizes = _Sizes(ranges or {}, {node.name for node in nodes})
        # The importer's tensor for a node, a list for one with several results, or a constant None.
        self._held: dict[Node, Any] = {}
        self._last_uses: dict[int, int] = {}
        self._scope = ""
        # The sizes whose recorded expressions are wrong where a symbol is 0 or 1.
        self._corrected: dict[Node, int] = {}
        # The symbols that some tensor has in its shape so far. The others are values of tensors.
        self._sized: set[sympy.Symbol] = set()

    def add_input(
        self,
        node: Node,
        value: Any,
        kind: str = "user_input",
        weight: Any = None,
        requires_grad: bool | None = None,
    ) -> str | None:
        """For a number that may vary, gives what its tensor stands for: a "size" or a "number"."""
        if isinstance(value, torch.Tensor):
            tensor = self._declare(node, node.name, value)
            trains = value.requires_grad if requires_grad is None else requires_grad
            self._importer.add_input(tensor, kind, trains, weight)
            self._hold(node, tensor)
            self._sized.update(_symbols(value))
            return None
        if type(value) not in _DTYPES or value.node.expr.is_Integer:
            self._importer.add_fixed_input(self._argument(node.name, value))
            return None
        # Each value of a size gets a plan of its own, while a number is read by the kernels.
        if isinstance(value, torch.SymInt) and (
            value.node.shape_env.bound_sympy(value.node.expr).lower >= 0
            or value.node.expr in _symbols([n.meta.get("val") for n in self._nodes])
        ):
            shape = self._sizes.size(value), 0
            self._importer.add_input(
                self._importer.declare(node.name, "uint8", shape, (1, 1), 0, "cpu")
            )
            self._sized |= value.node.expr.free_symbols
            return "size"
        dtype = _DTYPES[type(value)]
        tensor = self._importer.declare(node.name, dtype, (), (), 0, "cpu")
        self._importer.add_input(tensor)
        args = [("self", "value", tensor)]
        self._held[node] = self._importer.add_number("_operator.pos", args, "", dtype, "")
        return "number"

    def track_tensors(self) -> None:
        """Comes first, for a program that may be handed back."""
        self._importer.track_tensors()

    def add_same_input(self, node: Node, first: Node) -> None:
        self._hold(node, self._held[first])

    def assume_inputs_for(self, values: Sequence[Any]) -> None:
        """For a part of a graph: inputs outside it give the sizes in these that no data decides."""
        self._sized.update(s for s in _symbols(values) if not has_free_unbacked_symbols(s))
        for number in (value for value in values if type(value) in _DTYPES):
            env = number.node.shape_env
            backed = (s for s in number.node.expr.free_symbols if s in env.backed_var_to_val)
            self._sized.update(s for s in backed if s.is_integer and env.bound_sympy(s).lower >= 0)

    def add_guard(self, text: str) -> None:
        self._importer.add_input_guard(text, self._sizes.scope())

    def add_call(self, node: Node) -> None:
        if node in self._nodes:
            self._importer.set_position(self._nodes[node])
        try:
            self._add_call(node, calls.name_of(node.target), node.meta.get("val"))
        except Error as error:
            place = " at ".join(filter(None, (calls.name_of(node.target), calls.source_of(node))))
            raise type(error)(f"{place}: {error}") from None

    def add_output(self, arg: Any, kind: str = "user_output", target: str = "") -> None:
        """Gives a node with several results an output for each."""
        if isinstance(arg, Node) and isinstance(self._held.get(arg), list):
            for tensor in tree_leaves(self._held[arg]):
                self._importer.add_output(
                    kind, (target, "none" if tensor is None else "value", tensor)
                )
        else:
            self._importer.add_output(kind, self._argument(target, arg))

    def finish(self, **convention: Any) -> _core.Draft:
        draft = self._importer.finish(**convention)
        for name in sorted(set(draft.symbols()) - set(map(self._sizes.name_of, self._sized))):
            raise UnsupportedError(f"the size {name} depends on a tensor's values")
        return draft

    def is_size(self, value: Any) -> bool:
        # The range of a tensor's value is only asserted, so it must not simplify anything.
        if not isinstance(value, torch.SymInt | torch.SymBool) or not self._sized.issuperset(
            value.node.expr.free_symbols
        ):
            return False
        try:
            self._sizes.size(value)
        except UnsupportedError:
            return False
        return True

    def _add_call(self, node: Node, target: str, value: Any) -> None:
        is_users = (
            isinstance(node.target, torch._ops.OpOverload) and node.target.namespace != "aten"
        )
        if self.is_size(value) or (isinstance(value, int | float) and not is_users):
            self._correct_size(node, target, value)
            return
        if node.target is operator.getitem:
            if not isinstance(whole := self._held.get(node.args[0]), list):
                raise UnsupportedError("it picks from what is no list of results")
            self._hold(node, whole[node.args[1]])
        elif target in _WRAPPERS:
            if target == _AUTOCAST:
                self._importer.enter_autocast(node.args[0], node.args[2])
            body, *operands = node.args[_WRAPPERS[target] :]
            outer, self._scope = self._scope, f"{self._scope}{body.target}/"
            self._importer.set_scope(self._scope)
            results = [self._held.get(result) for result in self._inline(body, operands)]
            self._scope = outer
            self._importer.set_scope(outer)
            if target == _AUTOCAST:
                self._importer.leave_autocast()
            self._hold(node, results if isinstance(value, list | tuple | None) else results[0])
        elif type(value) in _DTYPES:
            args = [self._argument("", arg) for arg in node.args]
            dtype, source = _DTYPES[type(value)], calls.source_of(node)
            self._hold(node, self._importer.add_number(target, args, node.name, dtype, source))
        else:
            held = self._declare(node, node.name, value)
            results = [] if value is None else tree_leaves(held)
            attempt = self._try_cond if target == _COND else self._try_known
            if (reason := attempt(node, target, results)) is not None:
                self._add_unknown(node, target, results, reason)
            self._hold(node, held)

    def _correct_size(self, node: Node, target: str, value: Any) -> None:
        operands = self._resolved(node.args)
        if all(isinstance(x, int) or self.is_size(x) for x in (value, *operands)):
            recorded = self._sizes.size(value)
            size = _core.size_of_call(target, [*map(self._sizes.size, operands)], recorded)
            if size != recorded:
                self._corrected[node] = size

    def _try_known(self, node: Node, target: str, results: list[int | None]) -> str | None:
        """Gives None, or else does nothing and gives what is not supported about a known op."""
        if not isinstance(node.target, torch._ops.OpOverload) or not self._importer.knows(target):
            return ""
        self._check_lists(node)
        named, positional = calls.named_arguments(node)
        try:
            args = calls.encode(self._resolved(named), self._sizes, self._tensor_of)
        except UnsupportedError as error:
            return str(error)
        source = calls.source_of(node)
        return self._importer.try_call(target, args, positional, results, source) or None

    def _try_cond(self, node: Node, _: str, results: list[int | None]) -> str | None:
        # An unknown op may have effects, so it must not run in the branch that is not taken.
        if inside := sorted(set(self._unknown_ops_in(node))):
            return f"it holds {', '.join(inside)}"
        if not self._sized.issuperset(_symbols(node.meta.get("val"))):
            return "its branches give different shapes"
        predicate, branches = self._argument("", node.args[0]), []
        for when, body in zip((True, False), node.args[1:3], strict=True):
            self._importer.enter_branch(predicate, when)
            branches.append([self._argument("", arg) for arg in self._inline(body, node.args[3])])
            self._importer.leave_branch()
        self._importer.join_branches(predicate, branches[0], branches[1], results)
        return None

    def _unknown_ops_in(self, node: Node) -> Iterator[str]:
        for body in map(calls.value_of, node.all_input_nodes):
            for inner in body.graph.nodes if isinstance(body, GraphModule) else ():
                if not isinstance(inner.target, torch._ops.OperatorBase):
                    continue
                target = calls.name_of(inner.target)
                if target == _COND or target in _WRAPPERS:
                    yield from self._unknown_ops_in(inner)
                elif type(inner.meta.get("val")) not in _DTYPES and not self._importer.knows(
                    target
                ):
                    yield target.removeprefix("torch.ops.")

    def _inline(self, body: Node, operands: Sequence[Any]) -> list[Any]:
        """Gives the subgraph's outputs."""
        graph = calls.value_of(body).graph
        for inner, outer in zip(graph.find_nodes(op="placeholder"), operands, strict=True):
            self._hold(inner, self._held.get(outer))
            if outer in self._corrected:
                self._corrected[inner] = self._corrected[outer]
        for node in graph.nodes:
            if node.op == "call_function":
                self.add_call(node)
        return tree_leaves(graph.output_node().args[0])

    def _add_unknown(self, node: Node, target: str, results: list[int | None], reason: str) -> None:
        if not target.startswith("torch.ops."):
            raise UnsupportedError("it is not an operator")
        for operand in node.all_input_nodes:
            if self._is_number(operand):
                raise UnsupportedError(
                    f"'{operand.name}' is a number that is computed from a tensor or is no "
                    "integer, and can be used only in arithmetic on tensors"
                )
        operands: dict[int, int] = {}
        text, sizes = unknown.write(
            node, lambda x: operands.setdefault(self._tensor_of(x), len(operands)), self._sizes
        )
        self._sized.update(_symbols(node.meta.get("val")))
        tensors = [result for result in results if result is not None]
        source = calls.source_of(node)
        self._importer.add_unknown(target, text, list(operands), tensors, sizes, source, reason)

    def _declare(self, node: Node | None, name: str, value: Any) -> Any:
        if isinstance(value, list | tuple):
            users = reversed(node.users) if node else ()
            items = {user.args[1]: user for user in users if user.target is operator.getitem}
            names = {index: item.name for index, item in items.items()}
            return [
                self._declare(items.get(i), names.get(i, f"{name}_unused_{i}"), item)
                for i, item in enumerate(value)
            ]
        if not isinstance(value, torch.Tensor):
            return None
        try:
            return self._importer.declare(name, *self._sizes.layout_of(value))
        except Error as error:
            raise type(error)(f"'{name}': {error}") from None

    def _hold(self, node: Node, held: Any) -> None:
        self._held[node] = held
        if node in self._nodes:
            self._note_uses(node, held)

    def _note_uses(self, node: Node, held: Any) -> None:
        """So that unknown ops are not tied to tensors that nothing needs any more."""
        last = self._nodes.get(node, len(self._nodes))
        for user in node.users:
            if isinstance(held, list) and user.target is operator.getitem:
                self._note_uses(user, held[user.args[1]])
            else:
                last = max(last, self._nodes.get(user, len(self._nodes)))
        for tensor in tree_leaves(held) if isinstance(held, list) else [held]:
            if tensor is not None and last >= self._last_uses.get(tensor, 0):
                self._last_uses[tensor] = last
                self._importer.set_last_use(tensor, last)

    def _is_number(self, node: Any) -> bool:
        held = isinstance(node, Node) and self._held.get(node) is not None
        return held and type(calls.value_of(node)) in _DTYPES

    def _check_lists(self, node: Node) -> None:
        for arg in (*node.args, *node.kwargs.values()):
            for item in filter(self._is_number, arg if isinstance(arg, list | tuple) else ()):
                raise UnsupportedError(f"a size depends on a tensor's values, through '{item}'")

    def _tensor_of(self, node: Node) -> int:
        if not isinstance(tensor := self._held.get(node), int):
            raise UnsupportedError(f"'{node.name}' is not a tensor that graphopt can hold")
        return tensor

    def _resolved(self, args: Any) -> Any:
        """With sizes and constants in place of their nodes."""

        def resolve(node: Node) -> Any:
            value = calls.value_of(node)
            stays = self._held.get(node) is not None or isinstance(value, torch.Tensor)
            return node if stays else self._corrected.get(node, value)

        return torch.fx.map_arg(args, resolve)

    def _argument(self, name: str, arg: Any) -> calls.Argument:
        return calls.encode_one(name, self._resolved(arg), self._sizes, self._tensor_of)
