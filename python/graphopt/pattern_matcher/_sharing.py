"""Whether a rewrite would leave work to be done twice."""

from collections.abc import Iterable, Sequence

from graphopt import _core
from graphopt._fx.recording import values_in

# These cost next to nothing, and canonicalizing merges their equals.
_FREE = ("aten.reshape.", "aten.permute.", "aten.expand.", "aten._to_copy.", "aten.full.")


def escaping(view: _core.LiveMatch, roots: Sequence[int]) -> list[int]:
    """The inner values of a match that have a user outside it, and so would stay."""
    matched = set(view.matched())
    inner = matched - {view.producer(root) for root in roots}
    return [
        value
        for node in sorted(inner)
        for value in view.results(node)
        if not view.op(node).startswith(_FREE) and not matched.issuperset(view.users(value))
    ]


class Numbering:
    """Gives equal numbers to values, of any graphs, that the same calls make of the arguments."""

    def __init__(self) -> None:
        self._numbers: dict[str, int] = {}

    def number(
        self, view: _core.View, arguments: Sequence[int], nodes: Iterable[int]
    ) -> dict[int, int]:
        """By value, for the results of `nodes`."""
        known = {value: -1 - position for position, value in enumerate(arguments)}
        inside = set(nodes)

        def of(value: int) -> int | str:
            node = view.producer(value)
            if value not in known and node is not None and node in inside:
                args = [list(map(of, values_in(arg))) or arg for arg in view.args(node)]
                text = repr((view.op(node), args, view.results(node).index(value)))
                known[value] = self._numbers.setdefault(text, len(self._numbers))
            return known.get(value, "other")

        for node in inside:
            for value in view.results(node):
                of(value)
        return known
