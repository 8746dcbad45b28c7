"""Finds the places in an FX graph at which a rule's search_fn is computed."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node

from graphopt import _core
from graphopt._errors import Error
from graphopt._fx import memory
from graphopt._fx.fakes import Fakes
from graphopt.pattern_matcher._mirror import Mirror
from graphopt.pattern_matcher._pattern import Pattern, root_name
from graphopt.pattern_matcher._rule import Bound, Leaves, Rule
from graphopt.pattern_matcher._tracing import Dialect, Form, TensorType, Trace, in_form

aten = torch.ops.aten
# In a node's meta: the names of the rules that led to it, none of which fires on it again.
MADE_BY = "graphopt_made_by"
# A site has no more nodes than this many times its pattern's, views and copies included.
_SLACK = 8


class Stale(Exception):
    """An earlier rewrite has changed the place, which a new mirror will show."""


class Reflection:
    """A mirror in one form. Several FX nodes may hold one value, such as a tensor and its copy."""

    def __init__(self, mirror: Mirror, form: Form) -> None:
        self.mirror, self.form = mirror, form
        self.draft = in_form(mirror.draft(), form)
        self.holders: dict[int, list[Node]] = collections.defaultdict(list)
        for node, (value, _) in mirror.follow(self.draft).items():
            self.holders[value].append(node)

    def heads(self, value: int) -> list[Node]:
        """Those that compute it, as against copying another."""
        held = {*self.holders.get(value, ())}
        return sorted(
            n
            for n in held
            if n in self.mirror.nodes
            and not (n.args and isinstance(n.args[0], Node) and n.args[0] in held)
        )

    @functools.cached_property
    def dtypes(self) -> set[str]:
        return {self.draft.type(value)[0] for value in self.holders}


@dataclasses.dataclass
class Site:
    arguments: list[Any]  # by position, with a node for each tensor
    leaves: Leaves
    roots: list[Node | None]
    nodes: list[Node]  # in the graph's order
    searched: Trace
    # Whether an argument lies otherwise in memory than the copy of it that the graph read.
    skips_copy: bool


@dataclasses.dataclass
class Candidate:
    rule: Rule
    dialect: Dialect
    reflection: Reflection
    pattern: Pattern
    found: Mapping[str, Bound]
    roots: list[Node | None]

    def position(self) -> int:
        return max(self.reflection.mirror.nodes[root] for root in self.roots if root)

    def sites(self, fakes: Fakes) -> Iterator[Site]:
        """The ways to bind the arguments for which the rule's own trace is what the graph has."""
        for binding in self.rule.bindings(self.pattern, self.found.__getitem__):
            values = {i: held for i, (kind, held) in enumerate(binding) if kind == "value"}
            holders = {i: self.reflection.holders.get(value, []) for i, value in values.items()}
            walked = self._walk(holders) if all(holders.values()) else None
            if walked is None:
                continue
            inner, reached = walked
            chains = {i: _chains(held, reached) for i, held in holders.items()}
            for chosen, skips_copy in self._choices({i: of_one[0] for i, of_one in chains.items()}):
                if any(node._erased for node in chosen.values()):
                    raise Stale
                if not (traced := self._confirm(binding, chosen, fakes)):
                    continue
                between = [
                    node
                    for i, of_one in chains.items()
                    for chain in of_one
                    if chosen[i] in chain
                    for node in chain[: chain.index(chosen[i])]
                ]
                arguments = [
                    chosen[i] if kind == "value" else fakes.integer(held) if kind == "int" else held
                    for i, (kind, held) in enumerate(binding)
                ]
                nodes = sorted({*inner, *between} - {*chosen.values()})
                yield Site(arguments, traced[0], self.roots, nodes, traced[1], skips_copy)

    def _walk(self, holders: Mapping[int, Sequence[Node]]) -> tuple[set[Node], set[Node]] | None:
        """The nodes between the roots and the arguments, and the holders at which they end."""
        ends = {node for held in holders.values() for node in held}
        # Canonicalizing lets a node read past an argument that is a view.
        bases = {base for node in ends if (base := memory.viewed(node))}
        known = self.reflection.mirror.nodes
        limit = _SLACK * (self.pattern.text.count("(") + len(holders))
        inner = {root for root in self.roots if root}
        pending, reached = list(inner), set()
        while pending:
            node = pending.pop()
            if node._erased:
                raise Stale
            if node not in known or len(inner) > limit:
                return None
            for operand in () if memory.reads_only_shape(node.target) else node._input_nodes:
                if operand in ends:
                    reached.add(operand)
                elif operand not in inner and isinstance(
                    operand.meta.get("val"), torch.Tensor | list | tuple
                ):
                    if operand in bases:
                        continue
                    if operand not in known and MADE_BY in operand.meta:
                        raise Stale
                    inner.add(operand)
                    pending.append(operand)
        return inner, reached

    def _choices(self, chains: Mapping[int, list[Node]]) -> Iterator[tuple[dict[int, Node], bool]]:
        """A holder for each argument. Those before a copy come first, since they save it."""

        def keeps_layout(chain: list[Node]) -> Node:
            alike = (memory.same_layout(n.meta["val"], chain[0].meta["val"]) for n in chain)
            return [*itertools.compress(chain, alike)][-1] if len(chain) > 1 else chain[0]

        farthest = {i: chain[-1] for i, chain in chains.items()}
        alike = {i: keeps_layout(chain) for i, chain in chains.items()}
        meant = {
            i: farthest[i] if farthest[i] is not node and self.rule.copies(i) else node
            for i, node in alike.items()
        }
        if farthest != meant:
            yield farthest, True
        yield meant, False
        if alike != meant:
            yield alike, False

    def _confirm(
        self, binding: Sequence[Bound], chosen: Mapping[int, Node], fakes: Fakes
    ) -> tuple[Leaves, Trace] | None:
        try:
            types = {i: _type_of(node.meta["val"], fakes) for i, node in chosen.items()}
            leaves = self.rule.leaves(binding, types)
            searched = self.rule.sound_trace("search_fn", leaves, self.dialect, fakes.device)
            draft = searched.draft(self.reflection.form)
        except Exception:  # These are not types that the function is for.
            return None
        values = [held for kind, held in binding if kind == "value"]
        roots = [self.found[root_name(i)][1] for i in range(len(self.roots))]
        return (leaves, searched) if draft.computes(self.reflection.draft, values, roots) else None


def _type_of(tensor: torch.Tensor, fakes: Fakes) -> TensorType:
    return TensorType(*fakes.layout_of(tensor))


def _chains(holders: Sequence[Node], reached: set[Node]) -> list[list[Node]]:
    """From each holder that the site reads, back through those that it copies. Earliest first."""
    chains = []
    for node in sorted(reached.intersection(holders)) or [min(holders)]:
        chains.append(chain := [node])
        while (
            node.args
            and node.args[0] in holders
            and node.target is not aten.detach.default
            and (memory.viewed(node) or node.target is aten.clone.default)
            and not memory.mutates(node)
        ):
            chain.append(node := node.args[0])
    return chains


def candidates(rule: Rule, dialect: Dialect, reflection: Reflection) -> Iterator[Candidate]:
    for pattern in rule.patterns(dialect, reflection.form, reflection.dtypes):
        if not pattern.schemas <= reflection.mirror.schemas:
            continue
        try:
            matches = _core.find_matches(reflection.draft, pattern.text)
        except Error:  # At types that we made up, its results may have nothing in common.
            continue
        for found in matches:
            heads = [reflection.heads(found[root_name(i)][1]) for i in range(len(rule.picks))]
            # The graph may compute the same thing several times.
            for turn in range(min(filter(None, map(len, heads)), default=0)):
                roots = [of_one[turn] if of_one else None for of_one in heads]
                yield Candidate(rule, dialect, reflection, pattern, found, roots)
