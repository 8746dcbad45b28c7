"""Puts the products that graphopt's FP8 recipes make in place of an FX graph's own."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node, map_arg
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import CheckpointPolicy

from graphopt import Error, Fp8Product, _core
from graphopt._fx import calls
from graphopt._fx.emitter import Emitter
from graphopt._fx.fakes import Fakes
from graphopt._fx.memory import is_collective, same_sizes
from graphopt._fx.recording import Recording, operands_of

from . import _experts
from ._choices import Choice
from ._fx import (
    OF_RECIPE,
    add_call,
    aten,
    base_of,
    fake_mode,
    is_view,
    source_line,
    tensors,
    value,
)
from ._gemm_op import gemm, grouped_gemm
from ._placement import FROM_DATA, plan_device
from ._weights import Argument, layer_name

_PRODUCTS = (
    *(aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten._scaled_mm, aten.mv, aten.addmv),
    *(aten._grouped_mm, aten._scaled_grouped_mm, grouped_gemm.overloadpacket),
)
_GEMMS = {"graphopt.gemm": gemm, "graphopt.grouped_gemm": grouped_gemm}
_COPIES = (aten._to_copy.default, aten.clone.default)
_LOOKUPS = (aten.index.Tensor, aten.index_select.default)


class Host(NamedTuple):
    """What the recipes cannot tell from the graph."""

    choices: Sequence[Choice]  # by argument
    hinted: bool
    is_16_bit_model: bool
    picks_later: bool


class Recorded(NamedTuple):
    """An FX graph as the recipes get it."""

    draft: _core.Draft
    nodes: dict[int, Node]  # by value
    choices: dict[str, Choice]  # by the name of an input that may be a weight
    arguments: dict[str, int | None]  # by the name of a node
    symbols: dict[str, Any]


@dataclass(frozen=True)
class DelayedCast:
    argument: int  # the layer's weight
    part: str
    hint: Node
    amax: Node


@dataclass
class Conversion:
    converted: list[Fp8Product] = field(default_factory=list)
    skipped: list[Fp8Product] = field(default_factory=list)
    # By argument that is a layer's weight: why it is not in FP8, or nothing.
    reasons: dict[int, str] = field(default_factory=dict)
    # Likewise, for the matrices that are in no product.
    other_uses: dict[int, str] = field(default_factory=dict)
    # The weights of layers whose batch is empty, so that nothing is left out.
    idle: set[int] = field(default_factory=set)
    # The arguments that anything reads but a recipe's cast of the whole tensor.
    read_otherwise: set[int] = field(default_factory=set)
    # For delayed scaling: a new input, with the hint of each cast. Those of gradients come last.
    hints: Node | None = None
    casts: list[DelayedCast] = field(default_factory=list)


def add_primal(graph: Graph, name: str, length: int, dtype: torch.dtype, device: Any) -> Node:
    inputs = graph.find_nodes(op="placeholder")
    with graph.inserting_after([n for n in inputs if not n.name.startswith("tangents")][-1]):
        node = graph.placeholder(f"primals_{name}")
    with fake_mode():
        node.meta["val"] = torch.empty(length, dtype=dtype, device=device)
    return node


def _uses(weight: Node) -> Iterator[Node]:
    """The calls that compute with it, behind views and copies, and the choice of an expert."""
    moves = _COPIES + (_LOOKUPS if value(weight).dim() > 2 else ())
    pending = [weight]
    while pending:
        node = pending.pop()
        for user in node.users:
            if user.op != "call_function" or isinstance(value(user), torch.SymInt):
                continue
            if (
                user.args
                and user.args[0] is node
                and (is_view(user) or is_collective(user) or user.target in moves)
            ):
                pending.append(user)
            else:
                yield user


def _has_no_terms(node: Node) -> bool:
    """Whether it is a product with an empty operand."""
    operands = (tensor for operand in node.all_input_nodes for tensor in tensors(operand))
    is_product = getattr(node.target, "overloadpacket", None) in _PRODUCTS
    return is_product and any(statically_known_true(t.numel() == 0) for t in operands)


def _is_only_cast(weight: Node) -> bool:
    """A product that has been replaced has no users."""
    pending = [weight] if isinstance(value(weight), torch.Tensor) else []
    while pending:
        node = pending.pop()
        for user in node.users:
            is_dead = (not user.users and not user.is_impure()) or _has_no_terms(user)
            if is_dead or user.meta.get(OF_RECIPE) or isinstance(value(user), torch.SymInt):
                continue
            moves = is_view(user) or user.target in _COPIES
            if not moves or not isinstance(value(user), torch.Tensor):
                return False
            if not same_sizes(value(user).numel(), value(node).numel()):
                return False
            pending.append(user)
    return True


def _multiplies(node: Node, weight: Node) -> bool:
    """An op from outside ATen is taken to multiply by a stack of matrices."""
    if getattr(node.target, "overloadpacket", None) in _PRODUCTS or "grouped_mm" in node.name:
        return True
    is_stack = value(weight).dim() == 3 and not same_sizes(value(weight).shape[0], 1)
    return is_stack and getattr(node.target, "namespace", "") not in (
        "aten",
        "prims",
        "higher_order",
    )


class _Converter:
    def __init__(self, graph: Graph, arguments: Sequence[Argument]) -> None:
        self._graph, self._arguments = graph, arguments
        self._held = {one.target: i for i, one in enumerate(arguments) if one.target}
        self._recording = Recording(Fakes(plan_device(graph), fake_mode()))
        self._draft = self._recording.draft
        self._emitter = Emitter(graph, self._recording.fakes)
        self._nodes: dict[int, Node] = {}  # by value
        self._by_name = {node.name: node for node in graph.nodes}
        self._conversion = Conversion()
        self._layerless: dict[Node, str] = {}  # products, with why they are not converted
        self._notes: dict[str, str] = {}  # by product: what a GPU runs instead
        for node in graph.nodes:
            self._record(node)
            if isinstance(held := self._recording.values.get(node), int):
                self._nodes.setdefault(held, node)

    def _argument_index(self, node: Node) -> int | None:
        description: Any = node.meta.get("desc") if node.op == "placeholder" else None
        while hasattr(description, "base"):  # a part of a tensor subclass
            description = description.base
        if type(description).__name__ == "PlainAOTInput":
            return int(description.idx)
        return self._held.get(getattr(description, "target", ""))

    def _record(self, node: Node) -> None:
        if node.op in ("placeholder", "get_attr"):
            index = self._argument_index(node)
            is_weight = index is not None and self._arguments[index].anchor is None
            self._recording.add_input(node, is_weight)
        elif node.op == "output":
            for result in node.all_input_nodes:
                for held in self._recording.all_values(result):
                    self._draft.add_output(held)
        elif not self._recording.add_item(node):
            try:
                self._recording.add_known(node)
            except Error as error:
                # The size of a gradient is no gradient.
                if not isinstance(value(node), torch.SymInt):
                    self._recording.add_unknown(node)
                if getattr(node.target, "overloadpacket", None) in _PRODUCTS:
                    operands = [*map(tensors, node.all_input_nodes)]
                    reason = FROM_DATA if free_unbacked_symbols(operands) else str(error)
                    self._list(Fp8Product(node.name, "", "", "", "", "", False, reason))

    def _list(self, entry: Fp8Product, as_asked: bool = False) -> None:
        """Gives it the user's names. What is skipped `as_asked` is no fault of its layer."""
        node = self._by_name.get(entry.node)
        index = (
            self._argument_index(self._by_name[entry.layer])
            if entry.layer in self._by_name
            else None
        )
        if index is not None:
            entry = dataclasses.replace(entry, layer=layer_name(self._arguments[index].names[0]))
            if not self._conversion.reasons.get(index) and not as_asked:
                self._conversion.reasons[index] = entry.reason
        elif node:
            self._layerless[node] = entry.reason
        entry = dataclasses.replace(entry, source=source_line(node) if node else entry.source)
        (self._conversion.skipped if entry.reason else self._conversion.converted).append(entry)

    def _explain_other_uses(self) -> None:
        """Of weights, beside the products that the recipes take for their layers'."""
        reasons = self._conversion.reasons
        for weight in self._graph.find_nodes(op="placeholder"):
            index = self._argument_index(weight)
            if index is None or self._arguments[index].anchor or not tensors(weight):
                continue
            if value(weight).dim() < 2 or value(weight).dtype in (torch.int64, torch.bool):
                continue
            for node in _uses(weight):
                name = getattr(node.target, "__name__", node.name).partition(".")[0]
                reason = f"it goes into {name}, which no recipe converts"
                if _has_no_terms(node):
                    self._conversion.idle.add(index)
                elif node in self._layerless:
                    reasons[index] = reasons.get(index) or self._layerless[node]
                elif index not in reasons and _multiplies(node, weight):
                    self._list(Fp8Product(node.name, "", weight.name, "", "", "", False, reason))
                else:
                    self._conversion.other_uses.setdefault(index, reason)

    def recorded(self, host: Host) -> Recorded:
        inputs = {node.name: self._argument_index(node) for node in self._by_name.values()}
        by_input = {
            name: host.choices[index]
            for name, index in inputs.items()
            if index is not None and self._arguments[index].may_be_weight
        }
        return Recorded(self._draft, self._nodes, by_input, inputs, self._recording.fakes.symbols())

    def run(self, options: _core.Fp8Options, host: Host) -> Conversion:
        _, _, by_input, inputs, _ = self.recorded(host)
        converted, skipped, replacements, casts = _core.add_fp8_products(
            self._draft, options, by_input, host.hinted, host.is_16_bit_model, host.picks_later
        )
        for entry in itertools.starmap(Fp8Product, (*converted, *skipped)):
            self._list(entry, options.fp8_keep_weight_gradients and entry.role == "weight_gradient")
        self._explain_other_uses()
        casts.sort(key=lambda cast: cast[1] == "grad")
        if casts:
            self._add_hints([hint for _, _, hint, _ in casts])
        for old, new in replacements:
            self._replace(self._nodes[old], old, new)
        self._conversion.converted = list(map(self._with_note, self._conversion.converted))
        self._conversion.read_otherwise = {
            index
            for weight in self._graph.find_nodes(op="placeholder")
            if (index := inputs.get(weight.name)) is not None and not _is_only_cast(weight)
        }
        self._conversion.casts = [
            DelayedCast(inputs[layer] or 0, part, self._nodes[hint], self._nodes[amax])
            for layer, part, hint, amax in casts
        ]
        return self._conversion

    def _with_note(self, entry: Fp8Product) -> Fp8Product:
        notes = filter(None, (entry.note, self._notes.get(entry.node)))
        return dataclasses.replace(entry, note="; ".join(notes))

    def _add_hints(self, hints: Sequence[int]) -> None:
        device = self._recording.fakes.device
        whole = add_primal(self._graph, "fp8_hints", len(hints), torch.float32, device)
        self._conversion.hints = whole
        first = next(node for node in self._graph.nodes if node.op != "placeholder")
        with self._graph.inserting_before(first):
            for i, hint in enumerate(hints):
                self._nodes[hint] = add_call(self._graph, aten.select.int, (whole, 0, i))

    def _replace(self, product: Node, old: int, new: int) -> None:
        before = product.prev
        with self._graph.inserting_before(product):
            result = self._emit(new, product)
            if not same_sizes(value(result).stride(), value(product).stride()):
                dense = {"memory_format": torch.contiguous_format}
                result = add_call(self._graph, aten.clone.default, (result,), dense, product)
        product.replace_all_uses_with(result)
        self._nodes[old] = result
        # A checkpoint's policy speaks of the product's result. Of its casts, only scales are kept.
        node = before.next
        while node is not product:
            node.meta[OF_RECIPE] = True
            if "recompute" in node.meta and base_of(node) is not base_of(result):
                is_scale = isinstance(value(node), torch.Tensor) and value(node).dim() == 0
                policy = CheckpointPolicy.PREFER_RECOMPUTE
                node.meta["recompute"] = CheckpointPolicy.MUST_SAVE if is_scale else policy
            node = node.next

    def _emit(self, held: int, like: Node) -> Node:
        """A recipe's nodes are few in a row, and each has one result."""
        if held in self._nodes:
            return self._nodes[held]
        made = self._draft.producer(held)
        assert made is not None, "every input has its node"
        operands = {one: self._emit(one, like) for one in operands_of(self._draft, made)}
        name, fakes = self._draft.op(made), self._recording.fakes
        op = _GEMMS.get(name) or calls.find_op(name)
        args, kwargs = calls.decode(op, self._draft.args(made), fakes, operands.__getitem__)
        if not operands:
            kwargs["device"] = fakes.device
        if op is grouped_gemm and fakes.device.type == "cuda":
            add = functools.partial(self._add, like)
            node, self._notes[like.name] = _experts.by_pytorch(add, _experts.GroupedProduct(*args))
        else:
            node = self._add(like, op, *args, **kwargs)
        self._nodes[held] = node
        return node

    def _add(self, like: Node, op: Any, *args: Any, **kwargs: Any) -> Node:
        fakes = self._recording.fakes
        args = tree_map_only(torch.SymInt, lambda n: self._emitter.size(fakes.size(n)), args)
        # One of graphopt's ops stands for the overloads that take numbers, too.
        given = zip(op._schema.arguments, args, strict=False)
        if any("Tensor" in str(p.type) and isinstance(arg, int | float) for p, arg in given):
            overload = torch._C._jit_resolve_packet(
                op._schema.name, *map_arg(args, value), **kwargs
            )
            op = getattr(op.overloadpacket, overload)
        return add_call(self._graph, op, args, kwargs, like)


def convert(
    graph: Graph,
    arguments: Sequence[Argument],
    options: _core.Fp8Options,
    host: Host,
) -> Conversion:
    """Leaves the old products in the graph, without users."""
    return _Converter(graph, arguments).run(options, host)


def record(graph: Graph, arguments: Sequence[Argument], host: Host) -> Recorded:
    return _Converter(graph, arguments).recorded(host)
