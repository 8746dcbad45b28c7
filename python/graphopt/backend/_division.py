"""Divides an FX graph between one plan and PyTorch, whose nodes become the plan's host steps.

Nothing that PyTorch computes changes its order. Views and sizes cost nothing, so each side repeats
those that it needs. Only whole tensors then pass between them, and results alias what they did.
"""

import operator
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import free_symbols, free_unbacked_symbols

from graphopt import Error
from graphopt._fx.fakes import Fakes, Type
from graphopt._fx.memory import is_dense, mutates, same_sizes
from graphopt._fx.recording import Recording
from graphopt._torch.arrays import TorchArrays

from ._fx import aten, base_of, is_view, tensors, value
from ._options import Options
from ._placement import obstacle, only_reads

NUMBERS = {torch.SymInt: "int64", torch.SymFloat: "float64", torch.SymBool: "bool"}


@dataclass
class HostStep:
    """Nodes that PyTorch runs in a row."""

    keeps: bool = False  # as in GuestOptions::keeping_calls
    writes: bool = False
    nodes: list[Node] = field(default_factory=list)
    # What the plan hands over, and what it takes back.
    operands: list[Node] = field(default_factory=list)
    results: list[Node] = field(default_factory=list)


def is_size(node: Node) -> bool:
    """Whether it is an integer that the inputs' sizes decide."""
    return isinstance(value(node), torch.SymInt) and not free_unbacked_symbols(value(node))


def _is_input(node: Node) -> bool:
    return node.op in ("placeholder", "get_attr")


def _is_whole(view: Node) -> bool:
    """Whether it can stand for the tensor that it views."""
    seen, whole = value(view), value(base_of(view))
    return (
        isinstance(seen, torch.Tensor)
        and seen.dtype == whole.dtype
        and same_sizes(seen.numel(), whole.numel())
        and is_dense(seen)
        and is_dense(whole)
    )


class Division:
    """`frozen` has the tensors of the inputs that the plan may take for constants."""

    def __init__(
        self, graph: Graph, fakes: Fakes, options: Options, frozen: Mapping[Node, torch.Tensor]
    ) -> None:
        self.recording = Recording(fakes, to_run=True)
        self.inputs: dict[str, Node] = {}  # by name in the plan's graph
        self.steps: dict[str, HostStep] = {}  # by the target of the graphopt.opaque node
        self.epilogue = HostStep()  # it follows the plan, whose outputs are its operands
        self.reasons: dict[Node, str] = {}  # for each node that PyTorch runs
        self.computed: set[Node] = set()  # by the plan

        self._device, self._options, self._frozen = fakes.device, options, frozen
        self._pending = HostStep()
        self._handed: set[Node] = set()  # computed, and PyTorch's for good
        self._positions: dict[Node, int] = {}  # of the plan's inputs
        self._copies: dict[Node, Node] = {}  # into inputs, by input, which wait for the end
        self._held: set[Node] = set()  # inputs that PyTorch may still be using
        self._has_written = False
        self._survey(graph)
        for self._now, node in enumerate(graph.nodes):
            if node.op == "call_function" and node not in self.reasons:
                self._place(node)
        self._finish(graph.output_node())

    def _survey(self, graph: Graph) -> None:
        copies = graph.find_nodes(op="call_function", target=aten.copy_.default)
        for node in copies:
            node.replace_all_uses_with(node.args[0])
        self._written = {node.args[0] for node in copies if node.args[0].op == "placeholder"}
        self._order = {node: i for i, node in enumerate(graph.nodes)}
        # By tensor, with its views: the last node that uses it, and the last but the output.
        self._last_use: dict[Node, int] = defaultdict(int)
        self._last_call: dict[Node, int] = defaultdict(int)
        self._changed: set[Node] = set()
        for node, position in self._order.items():
            if is_view(node) or is_size(node):
                continue
            bases = [base_of(operand) for operand in node.all_input_nodes]
            self._last_use.update(dict.fromkeys(bases, position))
            if node.op != "output":
                self._last_call.update(dict.fromkeys(bases, position))
            if mutates(node):
                self._changed.update(bases[:1] if node.target is aten.copy_.default else bases)
        shapes = [tensor.shape for node in graph.nodes for tensor in tensors(node)]
        self._dims = free_symbols([size for shape in shapes for size in shape])

    def _place(self, node: Node) -> None:
        if is_view(node) or is_size(node):
            return
        if node.target is operator.getitem and node.args[0] in self.computed:
            return
        if node.target is aten.copy_.default and self._may_wait(node):
            self._copies[node.args[0]] = node
            self._last_use[base_of(node.args[1])] = len(self._order)
            return
        reason = obstacle(node, self._device, self._options) or self._try_to_record(node)
        if reason:
            self._leave(node, reason)
        else:
            self.computed.update([node, *filter(tensors, self._items(node))])

    @staticmethod
    def _items(node: Node) -> list[Node]:
        return [user for user in node.users if user.target is operator.getitem]

    def _may_wait(self, copy: Node) -> bool:
        """Whether nothing would notice if it came last."""
        target, source = copy.args[0], base_of(copy.args[1])
        return (
            target.op == "placeholder"
            and self._last_call[target] == self._order[copy]
            and source in self.computed
            and source not in self._changed
            and self._is_writable(target)
        )

    def _is_writable(self, node: Node) -> bool:
        return self._type_of(node) is not None and value(node).device == self._device

    # The plan's side.

    def _try_to_record(self, node: Node) -> str | None:
        """Gives the reason if it cannot."""
        operands = [operand for operand in node.all_input_nodes if tensors(operand)]
        # Dynamo does not guard an input's offset in its storage.
        if "as_strided" in str(node.target) and base_of(node.args[0]) not in self.computed:
            return "it addresses the storage of a tensor from PyTorch"
        try:
            for operand in operands:
                for tensor in tensors(operand):
                    self.recording.fakes.layout_of(tensor)
            self._flush()
            for operand in node.all_input_nodes:
                if operand in operands or self._is_number(operand, node):
                    self._provide(operand)
            self.recording.add_known(node)
        except Error as error:
            return str(error)
        for item in self._items(node):
            self.recording.add_item(item)
        return None

    def _is_number(self, operand: Node, user: Node) -> bool:
        """Whether kernels had better read it, since each new value of a size is a new plan."""
        if type(value(operand)) not in NUMBERS or torch.Tag.pointwise not in user.target.tags:
            return False
        return not is_size(operand) or not free_symbols(value(operand)) <= self._dims

    def _type_of(self, node: Node) -> Type | None:
        """Of the value that would stand for it in the plan."""
        if (dtype := NUMBERS.get(type(value(node)))) is not None:
            return dtype, ()
        try:
            type_ = self.recording.fakes.layout_of(value(node))[:2]
        except Error:
            return None
        return type_ if value(node).device == self._device or not type_[1] else None

    def _strides_of(self, node: Node) -> tuple[int, ...]:
        return self.recording.fakes.layout_of(value(node)).strides if tensors(node) else ()

    def _define(self, node: Node, held: int) -> None:
        if tensors(node):
            self.recording.values[node] = held
        else:
            self.recording.numbers[node] = held

    def _provide(self, node: Node) -> None:
        """Gives a tensor or a number its value in the plan."""
        views = []
        while is_view(node) and node not in self.recording.values:
            views.append(node)
            node = node.args[0]
        if node not in self.recording.values and node not in self.recording.numbers:
            self._take(node)
        for view in reversed(views):
            if view.target is operator.getitem:
                if not self.recording.add_item(view):
                    self._take(view)
            elif self._try_to_record(view) and isinstance(value(view), torch.Tensor):
                self._take(view)

    def _is_given(self, node: Node) -> bool:
        """A plan takes a complex input as its view in real numbers."""
        if node.target is aten.view_as_real.default:
            return _is_input(node.args[0]) and node.args[0] not in self._changed
        return _is_input(node)

    def _take(self, node: Node) -> None:
        """From PyTorch, as an input or by a host step."""
        if (type_ := self._type_of(node)) is None:
            return
        if self._has_written or not (self._is_given(node) or is_size(node)):
            self._begin(keeps=True)
            self._hand_over(self._pending, [node])
            self._add_step([node])
            return
        name, data = f"{node.name}_{len(self._positions)}", None
        if node in self._frozen and node not in self._changed:
            data = TorchArrays("cpu").lend(self._frozen[node].cpu())
        strides = () if data else self._strides_of(node)
        self._define(node, self.recording.draft.add_input(name, type_, data, strides))
        self.inputs[name] = node
        self._positions[node] = len(self._positions)

    # PyTorch's side.

    def _leave(self, node: Node, reason: str) -> None:
        keeps, writes = not only_reads(node), mutates(node)
        if not self._pending.writes and (writes or keeps != self._pending.keeps):
            self._begin(keeps or writes, writes)
        self._hand_over(self._pending, node.all_input_nodes)
        for part in (node, *self._items(node)):
            self._pending.nodes.append(part)
            self.reasons[part] = reason

    def _begin(self, keeps: bool, writes: bool = False) -> None:
        self._flush()
        self._pending.keeps, self._pending.writes = keeps, writes

    def _hand_over(self, step: HostStep, wanted: Iterable[Node]) -> None:
        """Makes operands of the step of what PyTorch needs for these nodes and lacks."""
        for node in wanted:
            base = base_of(node)
            if is_size(node) or base in self._handed:
                continue
            if base in self.computed and step.keeps:
                self._handed.add(base)
                step.operands.append(base)
            elif base in self.computed:
                step.operands.append(base)
            elif base in self._written and step.keeps:
                self._held.add(base)
            elif base in self._written and not self._has_written and self._is_writable(base):
                # The plan must know, so as not to write it too early.
                self._provide(base)
                step.operands.append(base)

    def _flush(self) -> None:
        """Adds the nodes that PyTorch is to run to the plan, before the present one."""
        step = self._pending
        # Work on numbers alone can wait for the next step.
        if not (step.operands or step.writes or any(map(tensors, step.nodes))):
            return
        if step.writes:
            # The plan's work may move, so none of it may be left that reads what this writes.
            wholes = (node for node in self.computed if isinstance(value(node), torch.Tensor))
            live = [node for node in wholes if self._last_use[node] >= self._now]
            self._hand_over(step, sorted(live, key=self._order.__getitem__))
        used = [node for node in step.nodes if self._last_call[node] >= self._now]
        results = [node for node in used if tensors(node) and self._type_of(node)]
        self._add_step(
            [] if step.writes else [n for n in results if value(n).device == self._device]
        )
        if step.writes:
            self._has_written = True
            self.recording.values.clear()

    def _add_step(self, results: list[Node]) -> None:
        step, self._pending = self._pending, HostStep()
        step.operands, step.results = list(dict.fromkeys(step.operands)), results
        target = f"{step.nodes[0].target if step.nodes else results[0].name} {len(self.steps)}"
        draft = self.recording.draft
        made = draft.add_unknown(
            target,
            [self.recording.value_of(operand) for operand in step.operands],
            "",
            (),
            [self._type_of(result) or ("", ()) for result in results],
            [self._strides_of(node) for node in (*step.operands, *results)],
        )
        for node, held in zip(results, draft.results(made), strict=False):
            self._define(node, held)
        self.steps[target] = step

    def _finish(self, output: Node) -> None:
        # What writes and is last need not be a step, and holds nothing up.
        if not self._pending.writes:
            self._flush()
        last, self._pending = self._pending, HostStep()
        last.keeps = True
        for target, copy in self._copies.items():
            if self._has_written or target in self._held or not self._try_to_write(copy):
                self._hand_over(last, copy.all_input_nodes)
                last.nodes.append(copy)
                self.reasons[copy] = "PyTorch holds or writes the input too"

        wanted = defaultdict(set)
        for node in output.all_input_nodes:
            wanted[base_of(node)].add(node)
        for base, (node, *others) in wanted.items():
            stands_in = base in self.computed and base not in self._handed and not others
            if stands_in and _is_whole(node) and self._can_provide(node):
                last.operands.append(node)
            elif base in self.computed:
                self._hand_over(last, [base])
        for node in last.operands:
            self.recording.draft.add_output(self.recording.value_of(node), self._strides_of(node))
        self.epilogue = last

    def _can_provide(self, view: Node) -> bool:
        """Records its views, unless one of them would take a host step."""
        chain = []
        while view not in self.recording.values:
            chain.append(view)
            view = view.args[0]
        return all(
            self.recording.add_item(view) or not self._try_to_record(view)
            for view in reversed(chain)
        )

    def _try_to_write(self, copy: Node) -> bool:
        target, source = copy.args[:2]
        if not self._can_provide(source):
            return False
        self._provide(target)
        held, type_ = self.recording.value_of(source), self._type_of(target)
        assert type_ is not None
        if self.recording.draft.type(held) != type_:
            args = [("self", "value", self.recording.value_of(target)), ("src", "value", held)]
            held = self.recording.add_call(aten.copy.default, args, type_)
        self.recording.draft.add_write_back(self._positions[target], held)
        return True
