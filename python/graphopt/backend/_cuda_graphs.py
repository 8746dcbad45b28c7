"""The modes that replay graphs, through PyTorch's trees of CUDA graphs.

The trees warm a function up, record it for each set of sizes, copy the inputs that move, and share
one pool of memory between all recordings.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._guards import TracingContext
from torch._inductor.cudagraph_utils import get_placeholder_info
from torch._inductor.utils import is_cudagraph_unsafe_fx_node
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_symbols, free_unbacked_symbols

from graphopt._fx.functionalized import op_of
from graphopt._fx.memory import mutates

from ._freezing import Function
from ._fx import aten, base_of, tensors, value
from ._options import Options
from ._runner import Work


def _may_wait(node: Node) -> bool:
    """Whether PyTorch may wait for the GPU in it, or do more than launch kernels."""
    op = op_of(node)
    waits = {torch.Tag.cudagraph_unsafe, torch.Tag.data_dependent_output}
    return (
        isinstance(op, torch._ops.HigherOrderOperator)
        or not waits.isdisjoint(getattr(op, "tags", ()))
        or is_cudagraph_unsafe_fx_node(node)
        or (mutates(node) and op is not aten.copy_.default)
    )


def _written(module: GraphModule) -> list[int]:
    copies = module.graph.find_nodes(op="call_function", target=aten.copy_.default)
    targets = {base_of(copy.args[0]) for copy in copies}
    inputs = module.graph.find_nodes(op="placeholder")
    return [i for i, node in enumerate(inputs) if node in targets]


def _takes_numbers(module: GraphModule) -> bool:
    """Whether an integer input is no size, such as a position. Each value would be a recording."""
    found = [tensor for node in module.graph.nodes for tensor in tensors(node)]
    sizes = free_symbols([size for tensor in found for size in (*tensor.shape, *tensor.stride())])
    return any(
        node.users and not free_symbols(value(node)) <= sizes
        for node in module.graph.find_nodes(op="placeholder")
        if isinstance(value(node), torch.SymInt)
    )


class CudaGraphs:
    """Of one captured graph, or of its forward and its backward graph."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._static: Sequence[int] = ()  # the first graph's parameters, buffers and the like
        self._gpu: int | None = None  # if the first graph is replayed

    def note_static_inputs(self) -> None:
        """Comes while AOTAutograd compiles the first graph, since only then it says."""
        if context := TracingContext.try_get():
            self._static = context.fw_metadata.static_input_indices

    def around(self, function: Function, module: GraphModule, kind: str, work: Work) -> Function:
        """If the graph cannot be replayed, the work's notes get the reason."""
        if not self._options.cuda_graphs:
            return function
        gpus = (t.device for node in module.graph.nodes for t in tensors(node) if t.is_cuda)
        if device := next(gpus, None):
            if not (reason := self._obstacle(module, kind, work, device)):
                self._gpu = device.index
                return self._replayed(function, module, kind)
            work.notes[f"it runs without a CUDA graph, because {reason}"] += 1
        if kind == "backward" and self._gpu is not None:
            return self._ending_step(function)
        return function

    def _static_inputs(self, module: GraphModule, kind: str) -> list[int]:
        """Those that are read where they lie. What a replayed forward graph saves does not move."""
        inputs = module.graph.find_nodes(op="placeholder")
        static = self._static
        if kind == "backward":
            static = [i for i, node in enumerate(inputs) if "tangents" not in node.name]
        return [i for i in static if tensors(inputs[i])]

    def _obstacle(self, module: GraphModule, kind: str, work: Work, gpu: torch.device) -> str:
        if kind == "backward" and self._gpu is None:
            return "its forward graph does"
        if self._options.device not in (None, "cuda"):
            return f"its plan runs on '{self._options.device}'"
        nodes = list(module.graph.nodes)
        if any("graphopt_bookkeeping" in node.meta for node in nodes):
            return "delayed scaling looks its state up in Python; capture the whole step instead"
        in_pytorch = {fallback.node for fallback in work.fallbacks}
        for node in nodes:
            if free_unbacked_symbols(tensors(node)):
                return f"a size of '{node.name}' depends on a tensor's values"
            if node.name in in_pytorch and _may_wait(node):
                return f"PyTorch cannot capture {node.target}"
            if isinstance(value(node), torch.SymFloat):
                return f"the number '{node.name}' may vary"
            if other := next((t.device for t in tensors(node) if t.device != gpu), None):
                return f"'{node.name}' is on {other}"
        if kind != "backward" and _takes_numbers(module):
            return "it takes an integer that varies and is no size; pass that in a tensor"
        if not set(_written(module)) <= set(self._static_inputs(module, kind)):
            return "it writes an input that may move; see torch._dynamo.mark_static_address"
        return ""

    def _replayed(self, function: Function, module: GraphModule, kind: str) -> Function:
        # Importing it takes a while, and gives this thread the trees that autograd's then share.
        from torch._inductor.cudagraph_trees import cudagraphify_impl

        static = self._static_inputs(module, kind)
        outputs = module.graph.output_node().args[0]
        settings = {
            "device_index": self._gpu,
            "is_backward": kind == "backward",
            "is_inference": kind == "inference",
            "stack_traces": [getattr(output, "stack_trace", None) for output in outputs],
            "constants": tuple(module.buffers()),
            "placeholders": tuple(get_placeholder_info(module.graph)),
            "mutated_input_idxs": tuple(_written(module)),
        }
        replay: Callable[[list[Any]], Any] | None = None

        def run(args: list[Any]) -> Any:
            nonlocal replay
            if torch.cuda.is_current_stream_capturing():
                return function(args)
            # It tells sizes from tensors by real arguments.
            replay = replay or cudagraphify_impl(function, args, static, **settings)
            return replay(args)

        return run

    def _ending_step(self, backward: Function) -> Function:
        """The trees keep a forward graph's results until they are told of its backward graph."""
        from torch._inductor.cudagraph_trees import get_manager

        gpu = self._gpu

        def run(args: list[Any]) -> Any:
            if manager := get_manager(gpu, create_if_none_exists=False):
                manager.set_to_running_backward()
            return backward(args)

        return run
