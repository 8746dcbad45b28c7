"""Counts the layers that a program writes out, without asking graphopt."""

from collections import Counter
from collections.abc import Callable
from pathlib import Path

import torch
from torch.fx import GraphModule, Node

KINDS = ("attention", "norm", "GELU")
_PRODUCTS = ("matmul", "bmm", "baddbmm", "einsum")
_WEIGHTED = ("linear", "mm", "addmm", "convolution", "embedding")


def _name(node: Node) -> str:
    return getattr(node.target, "__name__", "").partition(".")[0].strip("_")


def _reaches(node: Node, steps: int, fits: Callable[[Node], bool], forward: bool = False) -> bool:
    near = [
        one
        for one in (node.users if forward else node.all_input_nodes)
        if _name(one) not in _WEIGHTED
    ]
    return steps > 0 and any(fits(one) or _reaches(one, steps - 1, fits, forward) for one in near)


def _is_product(node: Node) -> bool:
    return _name(node) in _PRODUCTS


def _is_statistic_of_a_sample(node: Node) -> bool:
    return (
        _name(node) in ("mean", "var", "var_mean") and len(node.args) > 1 and 0 not in node.args[1]
    )


def _kind(node: Node) -> str | None:
    name = _name(node)
    if name == "softmax" and node.args[1] in (-1, node.meta["val"].dim() - 1):
        is_between = _reaches(node, 9, _is_product) and _reaches(node, 6, _is_product, True)
        return "attention" if is_between else None
    if name in ("rsqrt", "sqrt") and _reaches(node, 3, _is_statistic_of_a_sample):
        return "norm"
    is_cubic = name == "tanh" and _reaches(node, 5, lambda one: 0.044715 in one.args)
    return "GELU" if name == "erf" or is_cubic else None


def written_out(path: Path) -> Counter[str]:
    modules = (
        m for m in torch.export.load(path).graph_module.modules() if isinstance(m, GraphModule)
    )
    return Counter(filter(None, (_kind(node) for module in modules for node in module.graph.nodes)))


def print_table(sites: dict[str, dict[str, tuple[Counter[str], Counter[str]]]]) -> float:
    """Takes those before and after, by form and architecture. Gives the least share of a form."""
    print(f"| Form | {' | '.join(KINDS)} | Left |\n|{'---|' * (len(KINDS) + 2)}")
    shares = [1.0]
    for form, counts in sites.items():
        before, after = (sum((pair[i] for pair in counts.values()), Counter()) for i in (0, 1))
        cells = (f"{before[kind] - after[kind]} of {before[kind]}" for kind in KINDS)
        left = ", ".join(f"{name}: {kind}" for name, (_, rest) in counts.items() for kind in rest)
        print(f"| {form} | {' | '.join(cells)} | {left} |")
        shares.append(1 - after.total() / max(before.total(), 1))
    return min(shares)
