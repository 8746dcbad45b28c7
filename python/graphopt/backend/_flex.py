"""flex_attention in memory that is linear in its lengths.

PyTorch's eager op holds the whole score matrix. On a GPU, Inductor compiles the op alone instead.
Elsewhere the eager op gets a few queries at a time, since each query's result is its own.
"""

import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._higher_order_ops.flex_attention import (
    _permute_strides,
    flex_attention,
    flex_attention_backward,
)
from torch.fx import Graph, GraphModule, Node
from torch.utils._triton import has_triton

from ._fx import tensors, value
from ._placement import BETTER, REASON

# The eager op holds several tensors of a block's scores. A GPU needs more work for each launch.
_SCORES_ON_A_CPU = 2**20
_SCORES_ON_A_GPU = 2**25
_LEAST_ROWS = 16
_IN_BLOCKS = "PyTorch computes it for a block of queries at a time"


def _blocks(query: torch.Tensor, key: torch.Tensor) -> Iterator[slice]:
    batch, heads, length, _ = query.shape
    scores = _SCORES_ON_A_CPU if query.is_cpu else _SCORES_ON_A_GPU
    rows = max(scores // max(batch * heads * key.shape[2], 1), _LEAST_ROWS)
    return (slice(start, start + rows) for start in range(0, max(length, 1), rows))


def _from(rows: slice, function: Callable[..., Any], position: int) -> Callable[..., Any]:
    """For a function whose argument at `position` is the index of a query."""

    def shifted(*args: Any) -> Any:
        return function(*args[:position], args[position] + rows.start, *args[position + 1 :])

    return shifted


def _mask_from(rows: slice, block_mask: tuple[Any, ...]) -> tuple[Any, ...]:
    """The eager op reads only the function at its end."""
    return (*block_mask[:-1], _from(rows, block_mask[-1], 2))


def _empty_like(first: torch.Tensor, query: torch.Tensor) -> torch.Tensor:
    """For all the queries, given a result for some, with the strides that PyTorch traces."""
    whole = first.new_empty((*query.shape[:3], *first.shape[3:]))
    return _permute_strides(whole, query.stride()) if whole.dim() == query.dim() else whole


def flex_attention_in_blocks(
    query: torch.Tensor,
    key: torch.Tensor,
    values: torch.Tensor,
    score_mod: Any,
    block_mask: tuple[Any, ...],
    *rest: Any,
) -> tuple[torch.Tensor, ...]:
    results: list[torch.Tensor] = []
    for rows in _blocks(query, key):
        shifted = _from(rows, score_mod, 3), _mask_from(rows, block_mask)
        parts = flex_attention(query[:, :, rows], key, values, *shifted, *rest)
        results = results or [_empty_like(part, query) for part in parts]
        for whole, part in zip(results, parts, strict=True):
            whole[:, :, rows] = part
    return tuple(results)


def flex_attention_backward_in_blocks(
    query: torch.Tensor, key: torch.Tensor, values: torch.Tensor, *args: Any
) -> tuple[Any, ...]:
    by_query, (score_mod, joint, block_mask, *rest) = args[:4], args[4:]
    query_grad = _empty_like(query, query)
    sums: list[Any] = []
    for rows in _blocks(query, key):
        parts = (None if tensor is None else tensor[:, :, rows] for tensor in by_query)
        shifted = _from(rows, score_mod, 3), _from(rows, joint, 3), _mask_from(rows, block_mask)
        query_grad[:, :, rows], *shared, captured = flex_attention_backward(
            query[:, :, rows], key, values, *parts, *shifted, *rest
        )
        terms = [*shared, *captured]
        if not sums:
            sums = [
                t if t is None else t.to(torch.promote_types(t.dtype, torch.float32)) for t in terms
            ]
            continue
        for total, term in zip(sums, terms, strict=True):
            if term is not None:
                total.add_(term)
    grads = [t if t is None else s.to(t.dtype) for s, t in zip(sums, terms, strict=True)]
    return query_grad, *grads[:2], tuple(grads[2:])


_BY_BLOCKS: dict[Any, Any] = {
    flex_attention: flex_attention_in_blocks,
    flex_attention_backward: flex_attention_backward_in_blocks,
}
for _function in _BY_BLOCKS.values():
    _function.tags = (torch.Tag.cudagraph_unsafe,)


def _with_items(node: Node) -> list[Node]:
    found = [node]
    for one in found:
        found += [user for user in one.users if user.target is operator.getitem]
    return sorted(found)


def _compile_alone(module: GraphModule, node: Node) -> None:
    """After an error the graph is as it was."""
    inputs = [one for one in node.all_input_nodes if one.op != "get_attr" or tensors(one)]
    nodes, graph, copies = _with_items(node), Graph(), {}
    results = [one for one in nodes if isinstance(value(one), torch.Tensor)]
    for one in inputs:
        copies[one] = graph.placeholder(one.name)
        copies[one].meta["val"] = value(one)
    for one in (*node.all_input_nodes, *nodes):
        if one not in copies:
            copies[one] = graph.node_copy(one, copies.__getitem__)
    graph.output(tuple(copies[one] for one in results))
    kernel = torch._inductor.standalone_compile(
        GraphModule(module, graph), [*map(value, inputs)], dynamic_shapes="from_tracing_context"
    )

    def compiled_flex_attention(*args: Any) -> Any:
        return kernel(*args)

    with module.graph.inserting_before(node):
        call = module.graph.call_function(compiled_flex_attention, tuple(inputs))
        call.meta = {**node.meta, "val": [*map(value, results)], REASON: BETTER}
        for i, result in enumerate(results):
            item = module.graph.call_function(operator.getitem, (call, i))
            result.replace_all_uses_with(item, propagate_meta=True)
    for one in reversed(nodes):
        module.graph.erase_node(one)


def _has_kernel(node: Node) -> bool:
    return value(node.args[0]).is_cuda and has_triton()


def keep_memory_linear(module: GraphModule, may_compile: bool = True) -> None:
    for op, in_blocks in _BY_BLOCKS.items():
        for node in module.graph.find_nodes(op="call_function", target=op):
            reason = _IN_BLOCKS
            if may_compile and _has_kernel(node):
                try:
                    _compile_alone(module, node)
                    continue
                except Exception as error:  # Its kernel does not take every size and dtype.
                    said = str(error).strip().partition("\n")[0]
                    reason += f", since Inductor does not compile it ({said})"
            with module.graph.inserting_before(node):
                call = module.graph.call_function(in_blocks, node.args, node.kwargs)
            call.meta = {**node.meta, REASON: reason}
            node.replace_all_uses_with(call)
            module.graph.erase_node(node)
