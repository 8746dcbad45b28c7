"""Builds FX graphs from the calls and layouts that graphopt's writer has chosen."""

import contextlib
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import compute_unbacked_bindings
from torch.utils._pytree import tree_map_only
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import ValueRanges

from graphopt import _core
from graphopt._errors import UnsupportedError
from graphopt._fx import calls, stored
from graphopt._fx.emitter import Emitter
from graphopt._fx.fakes import UNBOUNDED, Fakes, Symbol
from graphopt._fx.stored import Json

_SYMBOL = re.compile(r"Symbol\('(\w+)'")
# PyTorch tells the kinds of symbols apart by their names.
_FROM_DATA = re.compile(r"u\d+")


class _Name(str):
    """That of a result, as against a constant."""


class Building:
    """`symbols` has graphopt's size for each symbol of the program, by its name there."""

    def __init__(
        self, symbols: Mapping[str, int], read_meta: Callable[[Json], dict[str, Any]]
    ) -> None:
        self._read_meta = read_meta
        self._fakes = Fakes(torch.device("cpu"))
        self._env: Any = self._fakes.mode.shape_env
        self._symbols = symbols
        self._met: dict[str, int] = {}

    def ranges(self) -> dict[Any, ValueRanges]:
        ranges = {}
        for size in (size for name, size in self._symbols.items() if name in self._met):
            symbol, integer = Symbol(*_core.size_parts(size)), self._fakes.integer(size)
            if isinstance(integer, torch.SymInt):
                most = int_oo if symbol.most == UNBOUNDED else symbol.most
                ranges[integer.node._expr] = ValueRanges(symbol.least, most)
        return ranges

    def module(self, stored_graph: Json, input_names: Sequence[str] = ()) -> GraphModule:
        """Without `input_names`, a constant input gets a made-up one."""
        graph, bodies = torch.fx.Graph(), {}
        emitter = Emitter(graph, self._fakes)
        nodes: dict[str, Node] = {}

        def named(held: Any) -> Node:
            if isinstance(held, str):
                return nodes[held]
            bodies[held["name"]] = self.module(held["graph"])
            return graph.get_attr(held["name"])

        def add_items(node: Node, results: Any, meta: Mapping[str, Any]) -> None:
            node.meta |= {"nn_module_stack": {}, **meta}
            if isinstance(results, _Name):
                nodes[results] = node
            for i, item in enumerate(results if isinstance(results, list) else ()):
                if isinstance(item, list | _Name):
                    add_items(
                        emitter.item(node, i, item if isinstance(item, str) else None), item, meta
                    )

        for i, given in enumerate(stored_graph["inputs"]):
            held = stored.read_argument(given, _Name)
            name = held if isinstance(held, _Name) else input_names[i] if input_names else f"arg{i}"
            nodes[name] = node = graph.placeholder(str(name))
            # FX would avoid Python's own names, but callers know the input by this one.
            node.name = str(name)
            node.meta["val"] = self._values(stored_graph, held)
            self._bind_unbacked(node)
        for call in stored_graph["nodes"]:
            target = calls.function_named(call["target"])
            args, kwargs = stored.read_arguments(target, call, named)
            results: Any = [stored.read_argument(output, _Name) for output in call["outputs"]]
            if len(results) <= 1 and (
                call.get("is_hop_single_tensor_return") is not False or results == [None]
            ):
                results = results[0] if results else None
            name = results if isinstance(results, _Name) else call.get("name")
            if isinstance(results, _Name) and not self._is_declared(stored_graph, results):
                node = emitter.number(target, *args, name=str(name))
            else:
                value = self._values(stored_graph, results)
                node = emitter.add(target, args, kwargs, value, name and str(name))
            self._bind_unbacked(node)
            add_items(node, results, self._read_meta(call["metadata"]))
            if target is torch.ops.aten._assert_scalar.default and isinstance(args[0], Node):
                # Whoever traces the program again may need what it asserts.
                torch._check(args[0].meta["val"])
        outputs = tuple(stored.read_argument(output, named) for output in stored_graph["outputs"])
        output = graph.output(
            outputs[0] if stored_graph.get("is_single_tensor_return") else outputs
        )
        output.meta["val"] = torch.fx.map_arg(output.args[0], calls.value_of)
        return GraphModule(bodies, graph)

    @staticmethod
    def _is_declared(graph: Json, name: str) -> bool:
        return name in graph["tensor_values"] or name in graph["sym_int_values"]

    def _values(self, graph: Json, names: Any) -> Any:
        def value(name: str) -> Any:
            if name in graph["tensor_values"]:
                return self._tensor(graph["tensor_values"][name])
            if name in graph["sym_int_values"]:
                return self._integer(graph["sym_int_values"][name])
            is_bool = name in graph["sym_bool_values"]
            return (
                self._env.create_unbacked_symbool if is_bool else self._env.create_unbacked_symfloat
            )()

        values = tree_map_only(_Name, value, names)
        return tuple(values) if isinstance(values, list) else values

    def _tensor(self, meta: Json) -> torch.Tensor:
        shape, strides = ([*map(self._integer, meta[key])] for key in ("sizes", "strides"))
        dtype = stored.ENUMS["scalar_type"][meta["dtype"]]
        device = torch.device(meta["device"]["type"], meta["device"]["index"])
        with self._fakes.mode, self._env.suppress_guards():
            return torch.empty_strided(
                shape, strides, dtype=dtype, device=device, requires_grad=meta["requires_grad"]
            )

    def _integer(self, size: Json) -> Any:
        if "as_int" in size:
            return size["as_int"]
        text = size["as_expr"]["expr_str"]
        for name in _SYMBOL.findall(text):
            if name not in self._met:
                self._meet(name)
        try:
            parsed = _core.parse_size(text, self._met)
        except UnsupportedError:
            return self._env.create_unbacked_symint()
        return self._fakes.integer(parsed)

    def _meet(self, name: str) -> None:
        """A symbol that graphopt's graph does not have is a number from a tensor."""
        size = self._met[name] = self._symbols.get(name) or self._fakes.held.size(
            name, 0, UNBOUNDED, 0
        )
        if name in self._symbols and not _FROM_DATA.fullmatch(name):
            return
        made = self._env.create_unbacked_symint()
        if name in self._symbols:
            symbol = Symbol(*_core.size_parts(size))
            most = int_oo if symbol.most == UNBOUNDED else symbol.most
            self._env.constrain_symbol_range(made.node.expr, symbol.least, most)
        self._fakes.bind(size, made)

    def _bind_unbacked(self, node: Node) -> None:
        """Tells PyTorch of the new symbols that depend on data, where the node shows them."""
        if self._env.pending_fresh_unbacked_symbols:
            with contextlib.suppress(RuntimeError):
                node.meta["unbacked_bindings"] = compute_unbacked_bindings(
                    self._env, node.meta["val"]
                )
            self._env.pending_fresh_unbacked_symbols.clear()
