"""What an extra check sees: the part of Inductor's Match that only reads."""

from collections.abc import Sequence
from typing import Any

from torch.fx import Graph, Node

from graphopt._fx import memory

_REARRANGING = (
    "view",
    "_unsafe_view",
    "reshape",
    "permute",
    "t",
    "transpose",
    "alias",
    "squeeze",
    "unsqueeze",
)


class Match:
    """A match that `extra_check` may refuse.

    `kwargs` has what it bound to each parameter of `search_fn`, and `nodes` all that it matched.
    """

    def __init__(self, kwargs: dict[str, Any], nodes: Sequence[Any], roots: Sequence[Any]) -> None:
        self.args: list[Any] = []
        self.kwargs = kwargs
        self.nodes = list(nodes)
        self._roots = list(roots)

    @property
    def graph(self) -> Graph:
        return self.output_node().graph

    def output_nodes(self) -> list[Any]:
        """The results of `search_fn`, with None for one that the graph does not take."""
        return list(self._roots)

    def output_node(self) -> Node:
        return next(root for root in self._roots if root is not None)

    def depends_on(self, node: Any, source: Any) -> bool:
        """Whether `node` is `source` or is computed from it, at any distance.

        If `source` is a reshape or permute, what it views counts too: it has the same elements.
        """
        if not isinstance(node, Node) or not isinstance(source, Node):
            return False
        while memory.is_op(source.target) and source.target._opname in _REARRANGING:
            source = source.all_input_nodes[0]
        seen, pending = {node}, [node]
        while pending and source not in seen:
            reached = pending.pop()
            if reached > source:
                found = [] if memory.reads_only_shape(reached.target) else reached.all_input_nodes
            else:
                found = []
            found += [u for u in reached.users if source < u < node and memory.mutates(u)]
            pending += set(found) - seen
            seen.update(found)
        return source in seen
