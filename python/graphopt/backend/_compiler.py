"""From the graph that Dynamo captured, through AOTAutograd, to segments."""

import itertools
import operator
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch._dynamo.backends.common import aot_autograd
from torch.fx import GraphModule, Node
from torch.fx.graph import _BoxedCodeGen

from graphopt import InvalidError, UnsupportedError

from . import _fp8, _gathers, _training
from ._fx import is_dense, is_view, outside_tracing, source_line, tensors
from ._options import Options, read_options
from ._placement import COLLECTIVE, find_staying
from ._reports import Fallback, GraphReport, publish
from ._runner import Runner, compile_segment
from ._segments import Segment, Split
from ._weights import describe_arguments

_numbers = itertools.count()


def _compile_segments(
    module: GraphModule, staying: dict[Node, str], options: Options
) -> tuple[Split, dict[Segment, Runner]]:
    """Adds to `staying` what only shows once the graph is cut."""
    compiled: dict[tuple[tuple[Node, ...], ...], Runner] = {}
    while True:
        split = Split(module, staying)
        gapped = [
            n for s in split.segments for n in s.outputs if not all(map(is_dense, tensors(n)))
        ]
        for node in gapped:
            producer = node.args[0] if node.target is operator.getitem else node
            parts = [user for user in producer.users if user.target is operator.getitem]
            staying.update(
                dict.fromkeys([producer, *parts], "its result must have gaps or overlap")
            )
        if gapped:
            continue
        runners = {}
        for segment in split.segments:
            key = (tuple(segment.nodes), tuple(segment.inputs), tuple(segment.outputs))
            try:
                if key not in compiled:
                    compiled[key] = compile_segment(segment, options)
                runners[segment] = compiled[key]
            except UnsupportedError as error:
                staying.update(dict.fromkeys(segment.members, f"its segment was refused: {error}"))
        if len(runners) == len(split.segments):
            return split, runners


def _fallback(node: Node, staying: Mapping[Node, str]) -> Fallback:
    if node in staying:
        reason = staying[node]
    elif is_view(node):
        reason = "it is a view that PyTorch needs, which moves no data"
    else:
        reason = "it is arithmetic on sizes, which moves no data"
    op = str(node.target) if hasattr(node.target, "namespace") else node.target.__name__
    return Fallback(node.name, op, reason, source_line(node))


class _Compilation:
    """Of one captured graph."""

    def __init__(self, captured: GraphModule, options: Options) -> None:
        self._name = f"graph {next(_numbers)}"
        self._options = options
        self._arguments = describe_arguments(captured, options.layers) if options.fp8 else []
        self._conversion = _fp8.Conversion()
        self._moved = 0
        self._notes: list[str] = []
        self.link: _training.DelayedLink | None = None

    def _convert(self, module: GraphModule, recipe: Mapping[str, Any]) -> None:
        if recipe:
            layers = self._options.layers
            self._conversion = _fp8.convert(module.graph, self._arguments, recipe, layers)

    def _move_quantizes(self, module: GraphModule) -> None:
        module.graph.eliminate_dead_code()
        if self._options.moves_quantize:
            delayed = self._options.delayed
            recorded = {cast.amax for cast in self._conversion.casts}
            self._moved, notes = _gathers.move_quantizes(
                module.graph, self._conversion.scales, recorded, delayed and delayed.group
            )
            self._notes += notes

    def partition(
        self, joint: GraphModule, inputs: Any, *, num_fwd_outputs: int, **kwargs: Any
    ) -> tuple[GraphModule, GraphModule]:
        self._convert(joint, self._options.fp8)
        if self._options.delayed and self._conversion.casts:
            self.link = _training.DelayedLink(
                joint, self._conversion, self._arguments, self._options.delayed, num_fwd_outputs
            )
        self._move_quantizes(joint)
        if self.link:
            self.link.needs_agreement = self._moved > 0
        return _training.partition(joint, inputs, self.link, num_fwd_outputs, **kwargs)

    def inference(self, module: GraphModule, _: Sequence[Any]) -> Callable[..., Any]:
        recipe = self._options.fp8
        if self._options.delayed:
            recipe = {"fp8": "current", "fp8_format": recipe.get("fp8_format", "auto")}
        self._convert(module, recipe)
        if self._options.delayed and self._conversion.converted:
            self._notes.append("without a backward pass there are no steps, so scales are current")
        self._move_quantizes(module)
        return self._compile(module, "inference")

    def forward(self, module: GraphModule, _: Sequence[Any]) -> Callable[..., Any]:
        return self._compile(module, "forward")

    def backward(self, module: GraphModule, _: Sequence[Any]) -> Callable[..., Any]:
        return self._compile(module, "backward")

    def _compile(self, original: GraphModule, kind: str) -> Callable[..., Any]:
        with outside_tracing():
            staying = find_staying(original, self._options.fallback_random)
            split, runners = _compile_segments(original, staying, self._options)
            linked = split.link({segment: runner.run for segment, runner in runners.items()})
        self._report(original, kind, split, staying, list(runners.values()))

        # With its arguments in a list that it empties, a backward pass frees what was saved.
        linked.graph.set_codegen(_BoxedCodeGen())
        linked.recompile()
        forward = linked.forward

        def run(args: list[Any]) -> Any:
            return forward(args)

        run._boxed_call = True  # type: ignore[attr-defined]
        return run

    def _report(
        self,
        module: GraphModule,
        kind: str,
        split: Split,
        staying: Mapping[Node, str],
        runners: Sequence[Runner],
    ) -> None:
        def counts(node: Node) -> bool:
            return node.op == "call_function" and "graphopt_bookkeeping" not in node.meta

        outside = list(filter(counts, split.outside()))
        rules = sum((Counter(runner.rules) for runner in runners), Counter[str]())
        notes = [note for runner in runners for note in runner.notes]
        # What was done before the graph was cut in two is told with its first half.
        first = kind != "backward"
        if first and self._moved:
            rules[_gathers.RULE] = self._moved
        report = GraphReport(
            name=self._name,
            kind=kind,
            nodes=sum(map(counts, module.graph.nodes)),
            segments=len(runners),
            fallbacks=tuple(_fallback(node, staying) for node in outside),
            rules=dict(sorted(rules.items())),
            fp8_converted=tuple(self._conversion.converted if first else ()),
            fp8_skipped=tuple(self._conversion.skipped if first else ()),
            notes=tuple(dict.fromkeys(self._notes + notes if first else notes)),
        )
        computes = [n for n in outside if tensors(n) and not is_view(n)]
        publish(report, warn=any(staying[node] != COLLECTIVE for node in computes))


def compile_graph(
    module: GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """The back end itself, which torch.compile also takes in place of its name."""
    if mode is not None:
        raise InvalidError(f"graphopt has no modes, found '{mode}'; it takes `options`")
    compilation = _Compilation(module, read_options(options or {}))
    compiled = aot_autograd(
        fw_compiler=compilation.forward,
        bw_compiler=compilation.backward,
        inference_compiler=compilation.inference,
        partition_fn=compilation.partition,
        keep_inference_input_mutations=True,
    )(module, example_inputs)
    return compilation.link.around(compiled) if compilation.link else compiled
