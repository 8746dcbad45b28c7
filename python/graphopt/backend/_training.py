"""Cuts a joint graph into a forward and a backward one, and connects both to the delayed state."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch._functorch.partitioners import min_cut_rematerialization_partition, must_recompute
from torch.fx import GraphModule, Node
from torch.utils._pytree import arg_tree_leaves
from torch.utils.checkpoint import CheckpointPolicy

from . import _delayed
from ._fp8 import Conversion, add_primal
from ._fx import add_call, aten, base_of, value
from ._placement import draws
from ._saved_orders import save_in_order
from ._weights import Weight


def _set_outputs(module: GraphModule, outputs: Sequence[Any], descriptions: Sequence[Any]) -> None:
    node = module.graph.output_node()
    node.args = (tuple(outputs),)
    node.meta["desc"] = list(descriptions)


def _outputs(module: GraphModule) -> tuple[list[Any], list[Any]]:
    node = module.graph.output_node()
    return arg_tree_leaves(*node.args), arg_tree_leaves(node.meta["desc"])


class DelayedLink:
    """Graphs get their hints, and give their amaxes, by calls that AOTAutograd never sees.

    While a joint graph is cut, these are extra inputs and outputs.
    """

    def __init__(self, conversion: Conversion, recipe: _delayed.Recipe) -> None:
        assert conversion.hints is not None
        self._casts = [(cast.argument, cast.part) for cast in conversion.casts]
        self._recipe = recipe
        self._device = value(conversion.hints).device
        self._call = threading.local()

    def expose(self, joint: GraphModule, conversion: Conversion, num_forward_outputs: int) -> None:
        self._position = num_forward_outputs
        graph = joint.graph
        serials = add_primal(graph, "fp8_serials", len(self._casts), torch.int64, "cpu")
        joined = []
        for backward in (False, True):
            if amaxes := [c.amax for c in conversion.casts if (c.part == "grad") == backward]:
                with graph.inserting_after(max(amaxes)):
                    joined.append(add_call(graph, aten.stack.default, (amaxes,)))
        # The backward pass would else read the weights again for their amaxes.
        forward = [] if conversion.casts[0].part == "grad" else joined[:1]
        for node in forward:
            node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
        self.extra_forward_outputs = len(forward)
        self._extra_backward_outputs = 1 + len(joined)
        outputs, descriptions = _outputs(joint)
        outputs[self._position : self._position] = forward
        descriptions[self._position : self._position] = [None] * len(forward)
        _set_outputs(joint, [*outputs, serials, *joined], descriptions + [None] * (1 + len(joined)))

    def feed(self, module: GraphModule) -> None:
        """Puts calls in place of the extra inputs."""

        def fp8_hints() -> torch.Tensor:
            return torch.stack([slot.scale for slot in self._call.slots])

        def fp8_serials() -> torch.Tensor:
            return torch.tensor([slot.serial for slot in self._call.slots], device="cpu")

        inputs = {node.name: node for node in module.graph.find_nodes(op="placeholder")}
        first = next(node for node in module.graph.nodes if node.op != "placeholder")
        for function in (fp8_hints, fp8_serials):
            if extra := inputs.get(f"primals_{function.__name__}"):
                with module.graph.inserting_before(first):
                    call = _add_own_call(module, function, ())
                call.meta["val"] = value(extra)
                extra.replace_all_uses_with(call)
                module.graph.erase_node(extra)

    def connect(self, forward: GraphModule, backward: GraphModule) -> None:
        def fp8_record(*operands: torch.Tensor) -> None:
            _delayed.record(self._recipe, *operands)

        self.feed(forward)
        outputs, descriptions = _outputs(forward)
        extra = slice(self._position, self._position + self.extra_forward_outputs)
        del outputs[extra], descriptions[extra]
        _set_outputs(forward, outputs, descriptions)

        outputs, descriptions = _outputs(backward)
        count = self._extra_backward_outputs
        with backward.graph.inserting_before(backward.graph.output_node()):
            _add_own_call(backward, fp8_record, tuple(outputs[-count:]))
        _set_outputs(backward, outputs[:-count], descriptions[:-count])
        forward.recompile()
        backward.recompile()

    @contextlib.contextmanager
    def calling(self, weights: Mapping[int, Weight]) -> Iterator[None]:
        uses = [(weights[argument], part) for argument, part in self._casts]
        self._call.slots = _delayed.slots_of(uses, self._device)
        try:
            yield
        finally:
            self._call.slots = None


def _add_own_call(
    module: GraphModule, function: Callable[..., Any], args: tuple[Node, ...]
) -> Node:
    node = module.graph.call_function(function, args)
    node.meta["graphopt_bookkeeping"] = True
    return node


def _writes(module: GraphModule) -> list[Node]:
    return list(module.graph.find_nodes(op="call_function", target=aten.copy_.default))


def _save_before_writing(forward: GraphModule, backward: GraphModule, first_saved: int) -> None:
    """The partitioner may save an input to recompute from, although the forward pass writes it."""
    # The backward pass needs the very input that it writes too.
    shared = {write.args[0].name for write in _writes(backward)}
    writes = [write for write in _writes(forward) if write.args[0].name not in shared]
    written = {write.args[0] for write in writes}
    output = forward.graph.output_node()
    outputs = list(output.args[0])
    stale = [i for i in range(first_saved, len(outputs)) if base_of(outputs[i]) in written]
    if not stale:
        return
    for i in stale:
        with forward.graph.inserting_before(output):
            copy = forward.graph.call_function(aten.clone.default, (outputs[i],))
        copy.meta["val"] = value(outputs[i]).detach().clone()
        outputs[i] = copy
    for write in writes:
        output.prepend(write)
    output.args = (tuple(outputs),)
    forward.recompile()


def _draws_in(module: GraphModule) -> set[str]:
    return {node.name for node in module.graph.nodes if draws(node)}


def partition(
    joint: GraphModule, inputs: Any, link: DelayedLink | None, num_fwd_outputs: int, **kwargs: Any
) -> tuple[GraphModule, GraphModule]:
    extra = link.extra_forward_outputs if link else 0
    while True:
        forward, backward = min_cut_rematerialization_partition(
            joint, inputs, num_fwd_outputs=num_fwd_outputs + extra, **kwargs
        )
        # A memory budget may repeat a random op. The partitioner gives it the same state of the
        # generator only if it was asked to repeat it.
        twice = _draws_in(forward) & _draws_in(backward)
        repeated = [n for n in joint.graph.nodes if n.name in twice and not must_recompute(n)]
        if not repeated:
            break
        for node in repeated:
            node.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
            node.meta.pop("ac_graph_id", None)
            node.meta.pop("has_backward_hook", None)
    if link:
        link.connect(forward, backward)
    _save_before_writing(forward, backward, num_fwd_outputs)
    save_in_order(forward, backward, num_fwd_outputs)
    return forward, backward
