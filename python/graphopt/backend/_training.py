"""Cuts a joint graph into a forward and a backward one, and connects both to the delayed state."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.fx import GraphModule, Node
from torch.utils._pytree import arg_tree_leaves
from torch.utils.checkpoint import CheckpointPolicy

from . import _delayed
from ._fp8 import Conversion, add_primal
from ._fx import add_call, aten, base_of, value
from ._weights import Argument


class _Anchor:
    """Holds the state of a weight that is a plain argument, and may be a new tensor every step."""


_anchors: dict[object, _Anchor] = {}


def _set_outputs(module: GraphModule, outputs: Sequence[Any], descriptions: Sequence[Any]) -> None:
    node = module.graph.output_node()
    node.args = (tuple(outputs),)
    node.meta["desc"] = list(descriptions)


def _outputs(module: GraphModule) -> tuple[list[Any], list[Any]]:
    node = module.graph.output_node()
    return arg_tree_leaves(*node.args), arg_tree_leaves(node.meta["desc"])


class DelayedLink:
    """The two passes get their scales, and give their amaxes, by calls that AOTAutograd never sees.

    While the graph is cut, these are extra inputs and outputs.
    """

    def __init__(
        self,
        joint: GraphModule,
        conversion: Conversion,
        arguments: Sequence[Argument],
        recipe: _delayed.Recipe,
        num_forward_outputs: int,
    ) -> None:
        assert conversion.scales is not None
        self.needs_agreement = False
        self._recipe = recipe
        self._device = value(conversion.scales).device
        self._position = num_forward_outputs
        self._call = threading.local()
        self._uses = [
            (
                cast.argument,
                None
                if arguments[cast.argument].is_weight
                else _anchors.setdefault(arguments[cast.argument].key, _Anchor()),
                cast.part,
            )
            for cast in conversion.casts
        ]

        graph = joint.graph
        serials = add_primal(graph, "fp8_serials", len(self._uses), torch.int64, "cpu")
        self._input_names = (conversion.scales.name, serials.name)
        joined = []
        for backward in (False, True):
            if amaxes := [c.amax for c in conversion.casts if (c.part == "grad") == backward]:
                with graph.inserting_after(max(amaxes)):
                    joined.append(add_call(graph, aten.cat.default, (amaxes,)))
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

    def connect(self, forward: GraphModule, backward: GraphModule) -> None:
        def fp8_scales() -> torch.Tensor:
            return torch.stack([slot.scale for slot in self._call.slots])

        def fp8_serials() -> torch.Tensor:
            return torch.tensor([slot.serial for slot in self._call.slots], device="cpu")

        def fp8_record(*operands: torch.Tensor) -> None:
            _delayed.record(self._recipe, *operands)

        inputs = {node.name: node for node in forward.graph.find_nodes(op="placeholder")}
        first = next(node for node in forward.graph.nodes if node.op != "placeholder")
        for name, function in zip(self._input_names, (fp8_scales, fp8_serials), strict=True):
            with forward.graph.inserting_before(first):
                call = _add_own_call(forward, function, ())
            call.meta["val"] = value(inputs[name])
            inputs[name].replace_all_uses_with(call)
            forward.graph.erase_node(inputs[name])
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

    def around(self, compiled: Callable[..., Any]) -> Callable[..., Any]:
        """Only here, outside AOTAutograd, are the weights the very objects that the model holds."""

        def run(*args: Any) -> Any:
            uses = [(anchor or args[index], part) for index, anchor, part in self._uses]
            self._call.slots = _delayed.slots_of(uses, self._device)
            try:
                if self.needs_agreement:
                    _delayed.make_agree(self._call.slots, self._recipe)
                return compiled(*args)
            finally:
                self._call.slots = None

        return run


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


def partition(
    joint: GraphModule, inputs: Any, link: DelayedLink | None, num_fwd_outputs: int, **kwargs: Any
) -> tuple[GraphModule, GraphModule]:
    extra = link.extra_forward_outputs if link else 0
    forward, backward = min_cut_rematerialization_partition(
        joint, inputs, num_fwd_outputs=num_fwd_outputs + extra, **kwargs
    )
    if link:
        link.connect(forward, backward)
    _save_before_writing(forward, backward, num_fwd_outputs)
    return forward, backward
