"""Applies registered rules to an FX graph, in place. A node that none touches stays as it was."""

import collections
import contextlib
import logging
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from graphopt._errors import Error, UnsupportedError
from graphopt._fx import functionalized, in_place, memory
from graphopt._fx.emitter import Emitter
from graphopt.pattern_matcher import _residuals, _sieve
from graphopt.pattern_matcher._match import Match
from graphopt.pattern_matcher._mirror import Mirror, fakes_of, stretches
from graphopt.pattern_matcher._rule import Rule
from graphopt.pattern_matcher._sites import MADE_BY, Candidate, Reflection, Site, Stale, candidates
from graphopt.pattern_matcher._splice import Splice
from graphopt.pattern_matcher._tracing import ATEN, EXPORT, INDUCTOR, Dialect

logger = logging.getLogger("graphopt")
Counts = collections.Counter[str]
Search = tuple[Rule, Dialect, _sieve.Sieve]


class Host(NamedTuple):
    """Whose graph it is."""

    dialect: Dialect  # of new nodes
    # A compiler has differentiated it, and itself finds the calls that may write in place.
    is_compiler: bool = True


def edit(
    graph: Graph, host: Host, opens: Callable[[Any], bool], work: Callable[[Emitter], Counts]
) -> Counts:
    """Runs `work` while the calls of some mutating ops are pure."""
    try:
        fakes = fakes_of(graph)
    except UnsupportedError as error:
        logger.warning("graphopt left a graph as it was: %s", error)
        return Counts()
    if fakes is None:
        return Counts()
    emitter = Emitter(
        graph, fakes, host.dialect.decompositions(), reshapes=host.dialect is INDUCTOR
    )
    opening = in_place.Opening(graph, emitter, opens)
    try:
        return work(emitter)
    finally:
        is_direct = opening.had_direct_calls or not host.is_compiler
        opening.close(is_direct, for_inductor=host.is_compiler and host.dialect is INDUCTOR)


def _searches(graph: Graph, rules: Sequence[Rule]) -> list[Search]:
    """The rules whose ops the graph has, each in the dialects that the graph may be in."""
    targets = {node.target for node in graph.nodes}
    if functionalized.V1 in targets or functionalized.V2 in targets:
        targets.update(map(functionalized.op_of, in_place.wrappers(graph)))
        targets.add(torch.ops.aten.slice_scatter.default)  # once its windows are open
    if torch.ops.aten.addmm.default in targets:
        targets.add(torch.ops.aten.add.Tensor)
    kinds, is_exported = _sieve.kinds_of(targets), any(map(memory.is_composite, targets))
    found = []
    for rule in rules:
        dialects = [rule.dialect, INDUCTOR]
        searched = rule.searched(INDUCTOR)
        if searched is None or not targets.isdisjoint(searched.decomposed):
            dialects.append(ATEN)
        if is_exported and not rule.definition.joint:
            dialects.append(EXPORT)
        for dialect in dict.fromkeys(dialects):
            if (sieve := rule.sieve(dialect)) and sieve.kinds <= kinds:
                found.append((rule, dialect, sieve))
    return found


def _made_by(nodes: Iterable[Node | None]) -> frozenset[str]:
    return frozenset().union(*(node.meta.get(MADE_BY, ()) for node in nodes if node))


class _Round:
    """One sweep from the end of the graph, so that the longer of two patterns comes first."""

    def __init__(self, emitter: Emitter, host: Host, warned: set[str]) -> None:
        self._emitter, self._host, self._warned = emitter, host, warned
        self._asked: set[object] = set()
        self.fired = Counts()
        self._new_kinds: set[str] = set()
        # Those that another rewrite stood in the way of, or may help.
        self._unsettled: set[Rule] = set()

    def may_have_helped(self, rule: Rule, sieve: _sieve.Sieve) -> bool:
        return rule in self._unsettled or not sieve.kinds.isdisjoint(self._new_kinds)

    def sweep(self, census: _sieve.Census, searches: Collection[Search]) -> None:
        mirror = Mirror(census.around([sieve for *_, sieve in searches]), self._emitter.fakes)
        reflections = [Reflection(mirror, "literal"), Reflection(mirror, "canonical")]
        found = [
            candidate
            for rule, dialect, _ in searches
            for reflection in reflections
            for candidate in candidates(rule, dialect, reflection)
        ]
        for candidate in sorted(found, key=Candidate.position, reverse=True):
            rule, roots = candidate.rule, [root for root in candidate.roots if root]
            if any(root._erased for root in roots) or rule.name in _made_by(roots):
                continue
            try:
                any(self._try(rule, site) for site in candidate.sites(self._emitter.fakes))
            except Stale:
                self._unsettled.add(rule)

    def _try(self, rule: Rule, site: Site) -> bool:
        definition = rule.definition
        key = (
            rule,
            *site.roots,
            *(arg if isinstance(arg, Node) else repr(arg) for arg in site.arguments),
        )
        if key in self._asked or (not self._host.is_compiler and _drops_detach(rule, site)):
            return False
        self._asked.add(key)
        for position, label in rule.labels.items():
            arg = site.arguments[position]
            if label in definition.exclusive and isinstance(arg, Node) and len(arg.users) > 1:
                return _miss(
                    rule, site, f"{label} is in exclusive_arg_names, and has several users"
                )
        match = Match(rule.arguments(site.arguments), site.nodes, site.roots)
        if definition.extra_check is not None and not definition.extra_check(match):
            return _miss(rule, site, "extra_check is false")
        made_by = _made_by(site.nodes) | {rule.name}
        try:
            new = rule.replacement(
                site.leaves, (*definition.dialects, self._host.dialect)[0], site.searched
            )
        except Exception as error:
            return not site.skips_copy and self._refuse(rule, f"replace_fn fails: {error}")
        if site.skips_copy and new.reads_layouts:
            return False
        splice = Splice(site, new, self._emitter)
        if not definition.shared and (wasted := splice.wasted()):
            self._unsettled.add(rule)
            return _miss(
                rule, site, f"{_shown(wasted[-1])} has another user, and the rule is not shared"
            )
        for traced in site.searched, new:
            if not self._emitter.fakes.assume_guards_of(traced.fakes, self._host.is_compiler):
                return _miss(
                    rule, site, f"it is traced only for sizes at which {traced.fakes.guarded()}"
                )
        try:
            made = splice.apply()
        except (Error, RuntimeError) as error:
            return self._refuse(rule, str(error))
        for node in made:
            node.meta[MADE_BY] = made_by
        self._new_kinds.update(map(_sieve.kind_of, made))
        self.fired[rule.name] += 1
        return True

    def _refuse(self, rule: Rule, reason: str) -> bool:
        if rule.name not in self._warned:
            self._warned.add(rule.name)
            logger.warning("a rewrite by %s was refused: %s", rule.name, reason)
        return False


def _shown(node: Node) -> str:
    op = functionalized.op_of(node)
    return node.name if op is node.target else f"a tensor that {op} gives or writes"


def _miss(rule: Rule, site: Site, reason: str) -> bool:
    logger.info("%s does not fire at %s: %s", rule.name, site.nodes[-1].name, reason)
    return False


def _drops_detach(rule: Rule, site: Site) -> bool:
    detach = torch.ops.aten.detach.default
    own, found = (
        sum(n.target is detach for n in side) for side in (site.searched.nodes, site.nodes)
    )
    return found > own and not rule.definition.joint


def _rounds(graph: Graph, rules: Sequence[Rule], host: Host, emitter: Emitter) -> Counts:
    fired = Counts()
    warned: set[str] = set()
    seen: set[_sieve.Edge] = set()
    last: _Round | None = None
    while last is None or last.fired:
        this, before, searches = _Round(emitter, host, warned), set(seen), _searches(graph, rules)
        for nodes in stretches(graph) if searches else ():
            census = _sieve.Census(nodes)
            seen.update(census.edges)
            possible = [
                (rule, dialect, sieve)
                for rule, dialect, sieve in searches
                if census.may_have(sieve)
                if last is None or last.may_have_helped(rule, sieve) or not sieve.edges <= before
            ]
            if possible:
                this.sweep(census, possible)
        fired, last = fired + this.fired, this
    return fired


def apply_rules(graph: Graph, rules: Sequence[Rule], host: Host) -> Counts:
    """Rewrites until no rule fires, and gives the count by rule. A check's exception passes."""
    searches = _searches(graph, rules)
    kinds = {kind for *_, sieve in searches for kind in sieve.kinds}
    # Taking a product apart may change how it rounds.
    adds = any("add" in s.kinds and rule.definition.numerics != "exact" for rule, _, s in searches)

    def work(emitter: Emitter) -> Counts:
        with _residuals.taken_apart(graph, emitter) if adds else contextlib.nullcontext():
            return _rounds(graph, rules, host, emitter)

    def opens(op: Any) -> bool:
        return not kinds.isdisjoint(_sieve.kinds_of([op]))

    return edit(graph, host, opens, work) if searches else Counts()
