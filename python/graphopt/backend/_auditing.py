"""Shows the calls of one captured graph to an audit.

The compiled functions stay as they are. Before each, a shadow of the unconverted graph runs on the
same inputs.
"""

import threading
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch._guards import CompileContext
from torch.autograd.function import BackwardCFunction
from torch.fx import GraphModule

from graphopt._torch.arrays import TorchArrays

from ._audits import Ledger, ledger_for, lock
from ._freezing import Function
from ._fx import outside_tracing
from ._layers import Layers
from ._options import Options
from ._placement import plan_device
from ._shadow import Shadow
from ._weights import Weight, frames, layer_name


@dataclass
class _Entry:
    """The graph in a ledger."""

    number: int
    probes: list[tuple[int, list[int]]]
    layers: list[str]
    instances: dict[tuple[Weight, ...], int] = field(default_factory=dict)


def _autograd_context() -> Any:
    """The one object that a forward call and its backward call have in common."""
    contexts = (frame.f_locals.get("ctx") for frame in frames())
    return next(ctx for ctx in contexts if isinstance(ctx, BackwardCFunction))


class Auditing:
    def __init__(self, name: str, layers: Layers, options: Options, frozen: bool) -> None:
        self._name, self._layers, self._options, self._frozen = name, layers, options, frozen
        self._entries = weakref.WeakKeyDictionary[Ledger, _Entry]()
        self._call = threading.local()
        self._function = getattr(CompileContext.current_compile_id(), "frame_id", None)

    def take(self, module: GraphModule) -> None:
        """The joint graph, or the one for inference, before its conversion."""
        self._shadow = Shadow(module)
        self._device = plan_device(module.graph)
        self._recorded = self._layers.record(self._shadow.graph)
        arguments = self._layers.arguments
        self._names = {
            node: arguments[index].names[0]
            for node in self._shadow.graph.find_nodes(op="placeholder")
            if (index := self._recorded.arguments.get(node.name)) is not None
        }

    def around(self, compiled: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any) -> Any:
            self._call.args = args
            try:
                return compiled(*args)
            finally:
                self._call.args = None

        return run

    def before(self, function: Function, module: GraphModule, kind: str) -> Function:
        names = [node.name for node in module.graph.find_nodes(op="placeholder")]

        def run(args: list[Any]) -> Any:
            with lock, outside_tracing():
                self._show(dict(zip(names, args, strict=True)), kind)
            return function(args)

        return run

    def _show(self, inputs: dict[str, Any], kind: str) -> None:
        ledger = ledger_for(self._options, self._device)
        if self._shadow.has_effects:
            ledger.notes.add(f"{self._name} is not audited, since it has an op with side effects")
            return
        if kind == "backward":
            # A second backward pass through one call is not audited.
            if (kept := vars(_autograd_context()).pop("graphopt_audit", None)) is None:
                return
            weights, primals = kept
            inputs = primals | {name: x for name, x in inputs.items() if "tangents" in name}
        else:
            indices = {self._recorded.arguments.get(layer) for layer in self._entry(ledger).layers}
            weights = self._layers.weights_in(
                self._call.args, sorted(i for i in indices if i is not None)
            )
            if kind == "forward":
                _autograd_context().graphopt_audit = weights, self._shadow.kept(inputs)
        instance = self._instance(ledger, weights)
        symbols = self._shadow.sizes(inputs)
        sizes = {name: size.subs(symbols) for name, size in self._recorded.symbols.items()}
        sizes = {name: int(size) for name, size in sizes.items() if size.is_number}
        if kind != "backward":
            caller = self._function, frozenset(weights.values())
            ledger.calls[caller] += 1
            ledger.auditor.count_call(instance, sizes, ledger.calls[caller])

        def measure(probe: int, operands: list[torch.Tensor]) -> None:
            lent = [TorchArrays("cpu").lend(operand.cpu()) for operand in operands]
            ledger.auditor.measure(instance, probe, sizes, lent)

        nodes = self._recorded.nodes
        visits = {
            nodes[result]: ([nodes[operand] for operand in operands], partial(measure, probe))
            for probe, (result, operands) in enumerate(self._entry(ledger).probes)
        }
        ranges = self._shadow.run(inputs, kind == "backward", visits, self._names)
        ledger.auditor.note_ranges(instance, ranges)

    def _entry(self, ledger: Ledger) -> _Entry:
        if ledger not in self._entries:
            draft, nodes, choices, *_ = self._recorded
            host = self._layers.host(hinted=True)
            facts = self._frozen, host.is_16_bit_model, host.picks_later
            self._entries[ledger] = _Entry(
                *ledger.auditor.add_graph(draft, [*nodes], choices, *facts)
            )
        return self._entries[ledger]

    def _instance(self, ledger: Ledger, weights: Mapping[int, Weight]) -> int:
        entry, key = self._entry(ledger), tuple(weights.values())
        if key not in entry.instances:
            entry.instances[key] = instance = ledger.auditor.add_instance(entry.number)
            ledger.layers[instance] = layers = {}
            for layer in entry.layers:
                if (index := self._recorded.arguments.get(layer)) is not None:
                    name = weights[index].name or self._layers.arguments[index].names[0]
                    layers[layer] = weights[index], layer_name(name)
        return entry.instances[key]
