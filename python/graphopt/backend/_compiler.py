"""From the graph that Dynamo captured, through AOTAutograd, to plans."""

import itertools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._guards import TracingContext
from torch.fx import GraphModule, Node

from . import _complex, _flex, _gathers, _layouts, _losses, _norms, _training, _transformers
from ._aliasing import Aliasing
from ._auditing import Auditing
from ._cuda_graphs import CudaGraphs
from ._fp8 import Conversion
from ._freezing import Freezer, Function
from ._fx import mode_of, outside_tracing
from ._layers import Layers
from ._options import Options, read_options
from ._raising import Raiser
from ._reports import GraphReport, publish
from ._runner import Work, compile_module

_numbers = itertools.count()


class _Compilation:
    """Of one captured graph."""

    def __init__(self, captured: GraphModule, examples: Sequence[Any], options: Options) -> None:
        self._name = f"graph {next(_numbers)}"
        self._options = options
        layers = Layers(captured, examples, options) if options.fp8 or options.audit else None
        self.layers = layers if options.fp8 else None
        self._conversion = Conversion()
        freezes = options.freeze and not torch.is_grad_enabled()
        self.freezer = Freezer(examples) if freezes else None
        self.auditing = (
            Auditing(self._name, layers, options, freezes) if layers and options.audit else None
        )
        self._cuda_graphs = CudaGraphs(options)
        self._joint_rules: Counter[str] = Counter()
        self._notes: list[str] = []
        self.aliasing = Aliasing(self._name, captured, examples)

    def raise_layers(self, captured: GraphModule) -> None:
        raiser = Raiser(self._options)
        raiser.edit(captured)
        self._joint_rules += raiser.fired
        self._notes += raiser.notes

    def _convert(self, module: GraphModule, hinted: bool) -> _training.DelayedLink | None:
        _complex.use_real_numbers(module.graph)
        if self.auditing:
            self.auditing.take(module)
        if self.layers:
            self.layers.convert(module, hinted)
            self._conversion = self.layers.conversion
            notes = Counter(product.note for product in self._conversion.converted if product.note)
            self._notes += [f"{count} x grouped product: {note}" for note, count in notes.items()]
        return self.layers.link if self.layers else None

    def _move_quantizes(self, module: GraphModule) -> None:
        module.graph.eliminate_dead_code()
        if self._options.moves_quantize:
            hints = {cast.hint for cast in self._conversion.casts}
            moved, notes = _gathers.move_quantizes(module.graph, hints)
            self._joint_rules += Counter({_gathers.RULE: moved})
            self._notes += notes

    def partition(
        self, joint: GraphModule, inputs: Any, *, num_fwd_outputs: int, **kwargs: Any
    ) -> tuple[GraphModule, GraphModule]:
        self._joint_rules += self._options.rules.apply(joint, joint=True)
        if link := self._convert(joint, True):
            link.expose(joint, self._conversion, num_fwd_outputs)
        self._move_quantizes(joint)
        _losses.mark_recomputed(joint.graph)
        return _training.partition(joint, inputs, link, num_fwd_outputs, **kwargs)

    def inference(self, module: GraphModule, _: Sequence[Any]) -> Callable[..., Any]:
        link = self._convert(module, not self.freezer)
        self._move_quantizes(module)
        if link:
            link.feed(module)
        return self._compile(module, "inference")

    def forward(self, module: GraphModule, _: Sequence[Any]) -> Callable[..., Any]:
        return self._compile(module, "forward")

    def backward(self, module: GraphModule, _: Sequence[Any]) -> Callable[..., Any]:
        return self._compile(module, "backward")

    def _compile(self, module: GraphModule, kind: str) -> Callable[..., Any]:
        if kind != "backward":
            self.aliasing.note_writes()
            self._cuda_graphs.note_static_inputs()
        mode = mode_of(module)
        fired = self._options.rules.apply(module)
        _flex.keep_memory_linear(module)

        def compile_with(frozen: Mapping[Node, torch.Tensor]) -> Function:
            with outside_tracing():
                function, work = compile_module(module, mode, self._options, frozen)
            function = self._cuda_graphs.around(function, module, kind, work)
            work.rules += fired
            self._report(kind, work)
            return function

        if kind == "inference" and self.freezer and (context := TracingContext.try_get()):
            traced = context.fw_metadata
            static = [
                i for i in traced.static_input_indices if not traced.input_info[i].mutates_data
            ]
            run = self.freezer.compile(module, static, compile_with)
        else:
            run = compile_with({})
        if self.auditing:
            run = self.auditing.before(run, module, kind)
        run._boxed_call = True  # type: ignore[attr-defined]
        return run

    def _report(self, kind: str, work: Work) -> None:
        # What was done before the graph was cut in two is told with its first half.
        first = kind != "backward"
        if first:
            work.rules += self._joint_rules
        notes = [f"{count} x {note}" for note, count in work.notes.items()]
        report = GraphReport(
            name=self._name,
            kind=kind,
            nodes=work.nodes,
            segments=work.segments,
            fallbacks=tuple(work.fallbacks),
            rules=dict(sorted(work.rules.items())),
            fp8_converted=tuple(self._conversion.converted if first else ()),
            fp8_skipped=tuple(self._conversion.skipped if first else ()),
            notes=tuple(self._notes + notes if first else notes),
        )
        publish(report, warn=work.pytorch_computes)


def compile_graph(
    module: GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """The back end itself, which torch.compile also takes in place of its name."""
    compilation = _Compilation(module, example_inputs, read_options(options or {}, mode))
    _layouts.follow_eager(module)
    _transformers.take_grouped_products(module)
    compilation.raise_layers(module)
    compiled = aot_autograd(
        fw_compiler=compilation.forward,
        bw_compiler=compilation.backward,
        inference_compiler=compilation.inference,
        partition_fn=compilation.partition,
        decompositions=_norms.decompositions() | _losses.decompositions(),
        keep_inference_input_mutations=True,
    )(module, example_inputs)
    if compilation.auditing:
        compiled = compilation.auditing.around(compiled)
    if compilation.layers:
        compiled = compilation.layers.around(compiled)
    compiled = compilation.aliasing.around(compiled)
    if compilation.freezer:
        compiled = compilation.freezer.around(compiled, compilation.aliasing.written)
    return compiled
