"""The code that PyTorch runs for a divided graph: it starts the plan, and takes its host steps."""

import operator
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import sympy
import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.graph import CodeGen

from graphopt import _core
from graphopt._arrays import library_at
from graphopt._fx.memory import is_dense
from graphopt._plans import Plans

from . import _kernels
from ._division import NUMBERS, Division, HostStep, is_size
from ._fx import is_view, tensors, value
from ._sizes import Sizes

_GENERATOR = "random.generator"


def _advance(call: _core.Call, results: list[Any]) -> list[Any]:
    return call.advance(results)


def _restrided(tensor: torch.Tensor, strides: Sequence[int]) -> torch.Tensor:
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


def _expr(size: Any) -> sympy.Expr:
    return size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)


class _Unpacking(CodeGen):
    """Writes a function that takes its arguments out of a list."""

    def gen_fn_def(self, free_vars: list[str], *_: Any, **__: Any) -> str:
        names = ", ".join(var.partition(":")[0] for var in free_vars if var != "self")
        return f"def forward(self, all_):\n    [{names}] = all_\n    all_.clear()"


class HostCode:
    """`view` shows the plan's graph."""

    def __init__(
        self, module: GraphModule, division: Division, view: _core.View, plans: Plans | None
    ) -> None:
        self._module, self._division, self._plans = module, division, plans
        self._device = division.recording.fakes.device
        self._graph = Graph()
        # The captured nodes that PyTorch has, and those that it has only during one step.
        self._has = {n: self._graph.node_copy(n) for n in module.graph.find_nodes(op="placeholder")}
        self._lent: dict[Node, Node] = {}
        self.repeated: dict[Node, None] = {}  # views
        self._sizes = Sizes(self._graph, self._has)
        self._alone: set[Node] = set()  # computed for one host step alone

        calls = [node for node in view.nodes() if view.op(node) == "graphopt.opaque"]
        handed = call = self._start(stepwise=bool(calls))
        results: list[Node] = []
        for node in calls:
            operands = self._advance(call, results)
            target, values, *_ = view.unknown_call(node)
            step = division.steps[target]
            pairs = zip(step.operands, values, strict=True)
            self._alone.update(n for n, held in pairs if _kernels.is_handed_alone(view, held))
            results = self._take(step, operands)
        self._take(division.epilogue, self._advance(call, results) if calls else handed)
        self._graph.node_copy(module.graph.output_node(), self._get)

    def function(self) -> Callable[[list[Any]], Any]:
        """It empties the list of its arguments, so that a backward pass frees what was saved."""
        self._graph.set_codegen(_Unpacking())
        forward = self._plan_alone() or GraphModule(self._module, self._graph).forward
        on_gpu = self._plans.on_gpu if self._plans else nullcontext
        if on_gpu is nullcontext:
            return partial(forward)  # which, unlike a method, takes attributes

        def run(args: list[Any]) -> Any:
            with on_gpu():
                return forward(args)

        return run

    def _plan_alone(self) -> Callable[..., Any] | None:
        """The plan, if the code would only hand it the arguments and return its results."""
        if self._plans is None:
            return None
        inputs = tuple(self._graph.find_nodes(op="placeholder"))
        listed, plan, *results, output = [*self._graph.nodes][len(inputs) :]
        if (listed.target, listed.args, plan.args) != (list, (inputs,), (listed, ())):
            return None
        taken = [(node.target, node.args) for node in results]
        if taken != [
            (operator.getitem, (plan, i)) for i in range(len(self._division.epilogue.operands))
        ]:
            return None
        return plan.target if list(output.args[0]) == results else None

    def _call(self, target: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
        return self._graph.call_function(target, args, kwargs)

    def _listed(self, items: Sequence[Node]) -> Node:
        """The plan empties such a list, and by then no variable holds what was in it."""
        return self._call(list, tuple(items))

    def _start(self, stepwise: bool) -> Node | None:
        if (plans := self._plans) is None:
            return None
        library = library_at(str(self._device))
        method = _core.Function.start if stepwise else _core.Function.run

        def plan(arguments: list[Any], sizes: Sequence[int] = ()) -> Any:
            return method(plans.current(), library, arguments, sizes)

        meanings = self._division.recording.fakes.symbols()
        exprs = [meanings[name] for name in plans.latest.symbols()]
        sizes = self._sizes.of(exprs) if exprs else ()
        # With its key from PyTorch's generator, whatever seeds, restores or captures that holds.
        arguments = [
            self._call(torch.randint, 2**62, (), device=self._device)
            if name == _GENERATOR
            else self._for_plan(self._division.inputs[name])
            for name, _ in plans.latest.arguments()
        ]
        return self._call(plan, self._listed(arguments), sizes)

    def _advance(self, call: Node | None, results: list[Node]) -> Node | None:
        return call and self._call(_advance, call, self._listed(results))

    def _for_plan(self, node: Node) -> Node:
        """A number, or a scalar from the CPU, is a launch argument of the kernel that stores it."""
        given, traced = self._get(node), value(node)
        if type(traced) in NUMBERS:
            dtype = getattr(torch, NUMBERS[type(traced)])
        elif traced.device != self._device:
            given, dtype = self._graph.call_method("item", (given,)), traced.dtype
        else:
            return given
        return self._call(torch.full, (), given, dtype=dtype, device=self._device)

    def _take(self, step: HostStep, operands: Node | None) -> list[Node]:
        self._lent = {}
        for i, node in enumerate(step.operands):
            if node in self._has:
                continue
            tensor = self._call(operator.getitem, operands, i)
            if not is_dense(value(node)):
                strides = self._sizes.of([_expr(stride) for stride in value(node).stride()])
                tensor = self._call(_restrided, tensor, strides)
            (self._has if step.keeps else self._lent)[node] = tensor
        for node in step.nodes:
            self._has[node] = copy = self._graph.node_copy(node, self._get)
            copy.kwargs = {**copy.kwargs, **_kernels.without_copies(node, self._is_shared)}
        return [self._for_plan(node) for node in step.results]

    def _is_shared(self, node: Node) -> bool:
        return node in self._division.computed and node not in self._alone

    def _size(self, size: Any) -> Node:
        return self._call(operator.getitem, self._sizes.of([_expr(size)]), 0)

    def _get(self, node: Node) -> Any:
        """Repeats the views and sizes that it takes to have the node."""
        if (known := self._has.get(node) or self._lent.get(node)) is not None:
            return known
        if node.target is operator.getitem and not tensors(node) and not is_size(node):
            return value(node)
        if is_size(node):
            self._has[node] = self._size(value(node))
            return self._has[node]
        if is_view(node):
            self.repeated[node] = None
        copy = self._graph.node_copy(node, self._get)
        (self._lent if is_view(node) else self._has)[node] = copy
        return copy
