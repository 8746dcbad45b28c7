"""Applies the built-in rules and those of files to an FX graph, in place.

The engine rewrites a mirror. Only the values that a rule improved are then made anew.
"""

import logging
from collections.abc import Callable, Collection

import torch
from torch.fx import Graph, Node

from graphopt import _core
from graphopt._errors import Error, UnsupportedError
from graphopt._fx import calls, declared, functionalized, memory
from graphopt._fx.emitter import Emitter
from graphopt._fx.recording import Recording
from graphopt.pattern_matcher._layouts import Layouts, erase_dead
from graphopt.pattern_matcher._mirror import Mirror, stretches
from graphopt.pattern_matcher._rewriting import Counts, Host, edit
from graphopt.pattern_matcher._sites import MADE_BY
from graphopt.pattern_matcher._splice import hoist, to_hoist

logger = logging.getLogger("graphopt")
FOR_ATTENTION = ("raise.softmax", "raise.safe_softmax")


class _HandBack:
    def __init__(self, mirror: Mirror, draft: _core.Draft, emitter: Emitter) -> None:
        self._draft, self._emitter = draft, emitter
        now = dict(sorted(mirror.follow(draft).items()))
        self._changed = {
            n: value for n, (value, changed) in now.items() if changed and n in mirror.nodes
        }
        # Only the first holder of a value is sure not to be computed from one that has changed.
        first = {value: node for node, (value, _) in reversed(now.items())}
        self._nodes = {value: node for value, node in first.items() if node not in self._changed}
        self._known = mirror.nodes

    def run(self) -> None:
        start = len(self._emitter.made)
        fresh: set[Node] = set()
        layouts = Layouts(self._emitter, fresh)
        for old, value in self._changed.items():
            before = len(self._emitter.made)
            try:
                with self._emitter.at(old, old):
                    new = self._node_of(value, old) if old.users else old
                Layouts.check(old, new, ())
            except (Error, RuntimeError) as error:
                if len(self._emitter.made) > before or value not in self._nodes:
                    logger.warning("graphopt left %s as it was: %s", old.name, error)
                continue
            fresh.update(self._emitter.made[before:])
            is_needed_copy = old.target is torch.ops.aten.clone.default and (
                layouts.needs_copy(old, new)
                or not memory.same_strides(old.meta["val"], new.meta["val"])
            )
            if new is not old and not is_needed_copy:
                layouts.hand_over(old, new, old.users)
        made = self._emitter.made[start:]
        erase_dead([*layouts.touched, *made], {*self._known, *made})

    def _node_of(self, value: int, place: Node) -> Node:
        if value in self._nodes:
            hoist(to_hoist([self._nodes[value]], place, [place]), place)
            return self._nodes[value]
        draft, node = self._draft, self._draft.producer(value)
        assert node is not None, "every input has its node"
        emit = declared.emit if draft.declared_target(node) else _emit
        results = emit(self._emitter, draft, node, lambda operand: self._node_of(operand, place))
        for result, own in zip(results, draft.results(node), strict=False):
            if self._emitter.fakes.type_of(result.meta["val"]) != draft.type(own):
                raise UnsupportedError(
                    f"in PyTorch, {draft.op(node)} does not give {draft.type_text(own)}"
                )
        self._nodes |= zip(draft.results(node), results, strict=False)
        if value not in self._nodes:
            raise UnsupportedError(f"in PyTorch, {draft.op(node)} has fewer results")
        return self._nodes[value]


def _emit(
    emitter: Emitter, view: _core.View, node: int, node_of: Callable[[int], Node]
) -> list[Node]:
    op, given = calls.find_op(view.op(node)), view.args(node)
    if isinstance(op, str):
        raise UnsupportedError(f"PyTorch has no {op}")
    args, kwargs = calls.decode(op, given, emitter.fakes, node_of)
    if not any(kind.startswith("value") for _, kind, _ in given):
        kwargs["device"] = emitter.fakes.device
    # One of graphopt's ops stands for the overloads that take numbers, too.
    return emitter.call(lambda a, k: op.overloadpacket(*a, **k), (args, kwargs))


def _recorder(targets: Collection[str]) -> Callable[[Recording, Node], None]:
    def add(recording: Recording, node: Node) -> None:
        op = functionalized.op_of(node)
        if MADE_BY in node.meta:
            raise UnsupportedError("a rule of the user's chose this spelling")
        if str(op) in targets or (targets and declared.is_empty(op)):
            recording.add_declared(node)
        elif not recording.add_item(node):
            recording.add_known(node)

    return add


def _rewritten(
    mirror: Mirror, registry: _core.Registry, options: _core.OptimizeOptions, device: torch.device
) -> tuple[_core.Draft, list[tuple[str, str]], dict[str, str]]:
    """A softmax is raised only for an attention's sake, since a compiler takes it apart again."""
    disabled = options.disable
    try:
        while True:
            draft = mirror.draft()
            draft.set_metadata("torch.device", str(device))
            rewrites, refused = _core.rewrite_and_lower(draft, registry, options, False)
            fired = {rule for rule, _ in rewrites}
            if "raise.attention" in fired or fired.isdisjoint(FOR_ATTENTION):
                return draft, rewrites, refused
            options.disable = [*disabled, *FOR_ATTENTION]
    finally:
        options.disable = disabled


def apply_engine_rules(
    graph: Graph, registry: _core.Registry, options: _core.OptimizeOptions, host: Host
) -> Counts:
    """Counts the rewrites that have removed a node."""
    targets = set(_core.declared_targets(registry))

    def work(emitter: Emitter) -> Counts:
        fired = Counts()
        for nodes in stretches(graph):
            mirror = Mirror(nodes, emitter.fakes, _recorder(targets), whole=True)
            by_name = {node.name: node for node in nodes}
            draft, rewrites, refused = _rewritten(mirror, registry, options, emitter.fakes.device)
            for rule, reason in refused.items():
                logger.warning("a rewrite by %s was refused: %s", rule, reason)
            _HandBack(mirror, draft, emitter).run()
            for rule, sources in rewrites:
                if any(by_name[name]._erased for name in sources.split(", ") if name in by_name):
                    fired[rule] += 1
        return fired

    return edit(graph, host, lambda op: str(op) in targets, work)
