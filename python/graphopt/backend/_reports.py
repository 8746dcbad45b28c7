"""What ran where, for each graph that was compiled."""

import logging
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from graphopt import Fp8Product


@dataclass(frozen=True)
class Fallback:
    """A node that stays in PyTorch."""

    node: str
    op: str
    reason: str
    source: str


@dataclass(frozen=True)
class GraphReport:
    name: str
    kind: str  # "inference", "forward" or "backward", or "eager" for calls that PyTorch runs whole
    nodes: int
    segments: int  # the stretches of its plan between host steps
    fallbacks: tuple[Fallback, ...]
    rules: Mapping[str, int]
    fp8_converted: tuple[Fp8Product, ...]
    fp8_skipped: tuple[Fp8Product, ...]
    # What else differs from what was asked, such as a matmul that a library refused.
    notes: tuple[str, ...]

    def __str__(self) -> str:
        ran = self.nodes - len(self.fallbacks)
        lines = [f"{self.name} {self.kind}: graphopt runs {ran} of {self.nodes} nodes"]
        stayed = Counter((fallback.op, fallback.reason) for fallback in self.fallbacks)
        lines += [f"in PyTorch: {n} x {op}: {reason}" for (op, reason), n in stayed.items()]
        if self.fp8_converted:
            lines.append(f"in FP8: {len(self.fp8_converted)} x matrix product")
        skipped = Counter(product.reason for product in self.fp8_skipped)
        lines += [f"not in FP8: {n} x matrix product: {reason}" for reason, n in skipped.items()]
        if self.rules:
            lines.append("rules: " + ", ".join(f"{n} x {rule}" for rule, n in self.rules.items()))
        return "\n  ".join([*lines, *self.notes])


@dataclass(frozen=True)
class Report:
    graphs: tuple[GraphReport, ...]

    @property
    def share(self) -> float:
        """The share of all nodes that graphopt runs, from 0 to 1. It is 0 if there are none."""
        nodes = sum(graph.nodes for graph in self.graphs)
        return (nodes - len(self.fallbacks)) / max(nodes, 1)

    @property
    def fallbacks(self) -> tuple[Fallback, ...]:
        return tuple(fallback for graph in self.graphs for fallback in graph.fallbacks)

    @property
    def rules(self) -> dict[str, int]:
        return dict(sum((Counter(graph.rules) for graph in self.graphs), Counter[str]()))

    def __str__(self) -> str:
        total = f"graphopt runs {self.share:.1%} of the nodes of {len(self.graphs)} graphs"
        skipped = (product for graph in self.graphs for product in graph.fp8_skipped)
        # A layer that is left out has its other products skipped too.
        left = {p.layer for p in skipped if p.layer and p.role != "weight_gradient"}
        if left:
            total += f", and leaves {len(left)} layers out of FP8"
        return "\n".join([*map(str, self.graphs), total])


_graphs: list[GraphReport] = []
_warnings: set[str] = set()


def publish(graph: GraphReport, *, warn: bool) -> None:
    _graphs.append(graph)
    logging.getLogger("graphopt").log(logging.WARNING if warn else logging.INFO, "%s", graph)


def warn_once(text: str) -> None:
    """Blocks that are compiled one by one would each say the same."""
    if text not in _warnings:
        _warnings.add(text)
        logging.getLogger("graphopt").warning("%s", text)


def report() -> Report:
    """Of all graphs compiled since `clear_report`. A backward graph comes when it first runs."""
    return Report(tuple(_graphs))


def clear_report() -> None:
    _graphs.clear()
    _warnings.clear()
