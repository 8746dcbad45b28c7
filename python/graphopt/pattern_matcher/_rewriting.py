"""Rewrites an FX graph in place, by way of a copy that graphopt edits.

Each FX node is one node of the copy, which is opaque unless it is a plain call of a pure op. So a
node that no rule touches stays the FX node that it was, with all its meta.
"""

import collections
import glob
import logging
import operator
from collections.abc import Iterable, Sequence

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import Node

from graphopt import _core, _registry
from graphopt._errors import Error, UnsupportedError
from graphopt._fx.emitter import Emitter
from graphopt._fx.fakes import Fakes
from graphopt._fx.recording import Recording, mutates, operands_of
from graphopt.pattern_matcher._host import Host
from graphopt.pattern_matcher._layouts import Layouts
from graphopt.pattern_matcher._rule import Rule, with_rules
from graphopt.pattern_matcher._tracing import ATEN, EXPORT, INDUCTOR, inductor_decompositions

logger = logging.getLogger("graphopt")


def _fakes_of(graph: torch.fx.Graph) -> Fakes | None:
    """On the device that most tensors are on. None for a graph without tensors."""
    tensors = [v for node in graph.nodes if isinstance(v := node.meta.get("val"), torch.Tensor)]
    modes = {tensor.fake_mode for tensor in tensors if isinstance(tensor, FakeTensor)}
    if not any("val" in node.meta for node in graph.nodes):
        raise UnsupportedError("its nodes have no meta['val']")
    if not tensors:
        return None
    if not modes:
        raise UnsupportedError("its nodes' meta['val'] are not fake tensors")
    device = collections.Counter(tensor.device for tensor in tensors).most_common(1)[0][0]
    return Fakes(device, next(t.fake_mode for t in tensors if isinstance(t, FakeTensor)))


def _is_on_side_stream(node: Node) -> bool:
    custom = node.meta.get("custom", {})
    return bool(custom.get("stream") or custom.get("mempool"))


class Rewriting(Host):
    dialects = (INDUCTOR, ATEN, EXPORT)
    written = (INDUCTOR,)

    def __init__(self, graph: torch.fx.Graph) -> None:
        self._graph = graph
        # The FX node of each value, and of each node of the copy with its operands as they were.
        self._of_value: dict[int, Node] = {}
        self._of_node: dict[int, tuple[Node, list[int]]] = {}
        self._removable: set[Node] = set()

    def device(self, view: _core.View) -> torch.device:
        return self._recording.fakes.device

    def fakes(self, view: _core.View) -> Fakes:
        return self._recording.fakes

    def fx_node(self, value: int) -> Node | None:
        return self._of_value.get(value)

    def run(
        self, registry: _core.Registry, rules: Sequence[Rule], options: _core.OptimizeOptions
    ) -> dict[str, int]:
        """Rewrites the copy, and gives the count by rule. A check's exception passes."""
        try:
            fakes = _fakes_of(self._graph)
            if fakes is None:
                return {}
            self._record(fakes)
        except Exception as error:
            _leave_alone(error)
            return {}
        fired, refused = self._recording.draft.rewrite(with_rules(registry, rules, self), options)
        for rule, reason in refused.items():
            logger.warning("a rewrite by %s was refused: %s", rule, reason)
        return fired

    def _record(self, fakes: Fakes) -> None:
        self._recording = recording = Recording(fakes)
        draft = recording.draft
        # The copy's values never change, so rules stop where something is first written.
        self._barrier: Node = next(n for n in self._graph.nodes if n.op == "output" or mutates(n))
        pure = True
        for node in self._graph.nodes:
            pure = pure and node is not self._barrier
            if node.op in ("placeholder", "get_attr"):
                recording.add_input(node)
            elif recording.add_item(node):
                self._removable.add(node)
            else:
                made = self._add_known(node) if pure and not _is_on_side_stream(node) else None
                if made is None:
                    made = recording.add_unknown(node)
                draft.label(made, node.name)
                self._of_node[made] = node, operands_of(draft, made)
            if isinstance(value := recording.values.get(node), int):
                self._of_value.setdefault(value, node)

    def _add_known(self, node: Node) -> int | None:
        try:
            self._recording.add_known(node, one_node=True)
        except Error:
            return None
        self._removable.add(node)
        return self._recording.draft.producer(self._recording.all_values(node)[0])

    def commit(self) -> bool:
        """Makes the FX graph what the copy has become, or else leaves it as it was."""
        graph = self._graph
        before = {node: (node.args, node.kwargs) for node in graph.nodes}
        try:
            with graph.inserting_before(self._barrier):
                order = _in_order(self._transfer(before.keys()), self._head())
        except Exception as error:
            for node, (args, kwargs) in before.items():
                node.args, node.kwargs = args, kwargs
            for node in reversed(graph.nodes):
                if node not in before:
                    graph.erase_node(node)
            _leave_alone(error)
            return False
        for node in order:
            self._barrier.prepend(node)
        for node in reversed(graph.nodes):
            if not node.users and (node in self._removable or node not in before):
                graph.erase_node(node)
        if graph.owning_module is not None:
            graph.owning_module.recompile()
        return True

    def _head(self) -> list[Node]:
        nodes = list(self._graph.nodes)
        return [node for node in nodes[: nodes.index(self._barrier)] if node.op != "placeholder"]

    def _transfer(self, old_nodes: Iterable[Node]) -> list[Node]:
        """Adds the new nodes and rewires the others. Gives both in the order of the copy."""
        recording, draft = self._recording, self._recording.draft
        by_name = {node.name: node for node in old_nodes}
        emitter = Emitter(self._graph, recording.fakes, inductor_decompositions())

        layouts = Layouts(by_name.values(), self._removable, emitter)
        current = dict(self._of_value)
        wholes: dict[int, Node] = {}

        def node_of(value: int) -> Node:
            if value not in current:
                producer = draft.producer(value)
                assert producer is not None, "every input has its node"
                index = draft.results(producer).index(value)
                current[value] = emitter.item(wholes[producer], index)
            return current[value]

        for made in draft.nodes():
            if made not in self._of_node:
                source = by_name.get(draft.origin(made)[0].partition(", ")[0])
                results = emitter.emit(draft, made, node_of, source)
                current |= zip(draft.results(made), results, strict=False)
                wholes[made] = results[0]
                continue
            node, old = self._of_node[made]
            wholes[made] = node
            changed = {a: b for a, b in zip(old, operands_of(draft, made), strict=True) if a != b}
            for operand in node.all_input_nodes:
                value = recording.values.get(operand)
                if isinstance(value, int) and value in changed:
                    new = layouts.stand_in(operand, node_of(changed[value]))
                    node.replace_input_with(operand, new)
        return [n for whole in wholes.values() for n in (whole, *filter(_is_item, whole.users))]


def _is_item(node: Node) -> bool:
    return node.target is operator.getitem


def _in_order(preferred: Sequence[Node], nodes: Sequence[Node]) -> list[Node]:
    """`nodes`, each after its inputs, and otherwise in the order of `preferred`."""
    waiting = set(nodes)
    entered: set[Node] = set()
    order = []
    stack = [*reversed(nodes), *reversed(preferred)]
    while stack:
        node = stack[-1]
        inputs = [n for n in node.all_input_nodes if n in waiting] if node in waiting else []
        if inputs and node in entered:
            raise UnsupportedError(f"{node.name} would depend on itself")
        entered.add(node)
        stack += reversed(inputs)
        if not inputs and stack.pop() in waiting:
            waiting.remove(node)
            order.append(node)
    return order


def _leave_alone(error: Exception) -> None:
    logger.warning("graphopt left a graph as it was: %s", str(error) or repr(error))


def rewrite_by_rules(graph: torch.fx.Graph, rules: Sequence[Rule]) -> int:
    names = {rule.name for rule in rules}
    rewriting = Rewriting(graph)
    options = _core.OptimizeOptions()
    options.only = [*_core.builtin_rules("canonicalize"), *map(glob.escape, names)]
    fired = rewriting.run(_registry.registry(), rules, options)
    count = sum(fired.get(name, 0) for name in names)
    return count if count and rewriting.commit() else 0
