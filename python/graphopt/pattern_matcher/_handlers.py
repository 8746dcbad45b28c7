"""Patterns that are written by hand in Inductor's classes, with a handler that edits the graph."""

from collections.abc import Callable
from typing import Any

from torch._inductor import pattern_matcher as inductor
from torch.fx import Node

from graphopt._fx import memory
from graphopt.pattern_matcher._registration import PatternMatcherPass

# They change no value, and a cast's pattern may well be for every dtype.
_PLACEMENT = {"device", "layout", "memory_format", "pin_memory", "non_blocking", "dtype"}


def _ignores_an_argument(expression: Any, node: object) -> bool:
    """Inductor's matcher takes `add(a, b, alpha=2)` for `add(a, b)`."""
    if not isinstance(expression, inductor.CallFunction) or not isinstance(node, Node):
        return False
    params = node.target._schema.arguments if memory.is_op(node.target) else ()
    return any(
        node.kwargs[param.name] != param.default_value
        for param in params
        if param.name in node.kwargs.keys() - expression.kwargs.keys() - _PLACEMENT
        and param.has_default_value()
    )


def register_graph_pattern(
    pattern: Any,
    extra_check: Callable[[Any], object] | None = None,
    *,
    pass_dict: Any,
    prepend: bool = False,
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Inductor's decorator, but that a keyword which the pattern leaves out means its default."""

    def check(match: Any) -> Any:
        if any(map(_ignores_an_argument, *zip(*match.ctx.pattern_to_node.items(), strict=True))):
            return False
        return extra_check is None or extra_check(match)

    passes = pass_dict if isinstance(pass_dict, list | tuple) else [pass_dict]
    groups = [one._handlers if isinstance(one, PatternMatcherPass) else one for one in passes]
    return inductor.register_graph_pattern(pattern, check, pass_dict=groups, prepend=prepend)
