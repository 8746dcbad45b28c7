"""Raises written-out layers in the graph that Dynamo captured, before autograd sees them.

Once there is a backward pass, it reads what lies inside them, and no rule can fuse that any more.
So each region is traced to ATen and rewritten by the engine, and one call takes its root's place.
"""

import contextlib
import functools
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import Graph, GraphModule, Node, map_arg
from torch.fx.experimental.symbolic_shapes import guard_scalar
from torch.utils._pytree import tree_map_only

from graphopt import _core
from graphopt._errors import Error, UnsupportedError
from graphopt._fx import calls
from graphopt._fx.emitter import Emitter
from graphopt._fx.fakes import Fakes
from graphopt._fx.recording import Recording

from ._fx import aten
from ._layouts import example_of, in_order
from ._options import Options
from ._regions import (
    Autocast,
    Region,
    Regions,
    current_autocast,
    dropout_chance,
    kind_of,
    weight_behind,
)

# These keep every gradient, at corners and ties too.
_SPELLINGS = (
    "view.*",
    "broadcast.*",
    "cast.no_op",
    "cast.round_trip",
    "cast.merge",
    "clamp.masked_fill",
    "transpose.spelling",
    "transpose.compose",
    "transpose.as_reshape",
    "transpose.resolve_dims",
    "matmul.*",
    "statistic.*",
    "dropout.*",
    "data.*",
)
_RAISING = ("raise.*", "affine.*", "attention.*")
_SOFTMAXES = ("softmax", "exp")
# The engine takes this bound for a weight whose elements it is not given.
_LARGEST_BIAS = 256


class _Raised(NamedTuple):
    function: Callable[..., torch.Tensor]  # of the leaves that are tensors or sizes
    fired: Counter[str]


def _is_given(leaf: Node) -> bool:
    return isinstance(example_of(leaf), torch.Tensor | torch.SymInt)


def _is_passed(leaf: Node) -> bool:
    """A shape is traced as a constant, but its sizes may be needed to compute others."""
    return _is_given(leaf) or isinstance(example_of(leaf), torch.Size)


def _flat(values: Iterable[Any]) -> list[Any]:
    return [one for value in values for one in (value if isinstance(value, tuple) else [value])]


def _constant(leaf: Node) -> Any:
    value = example_of(leaf)
    if isinstance(value, torch.SymFloat) and value.node.has_hint():
        return value.node.hint
    if not isinstance(value, bool | int | float | torch.Size):
        raise UnsupportedError(f"{leaf.name} is neither a tensor, a size nor a constant")
    return value


def _is_learned(region: Region, leaf: Node) -> bool:
    """Whether it is a bias, and no stored mask, which a parameter without a gradient may be."""
    if region.seed not in _SOFTMAXES:
        return False
    sources = leaf.all_input_nodes if kind_of(leaf) == "embedding" else [leaf]
    weights = [weight for one in sources if (weight := weight_behind(one)) is not None]
    return any(weight.requires_grad and _is_moderate(weight) for weight in weights)


def _is_moderate(fake: torch.Tensor) -> bool:
    for node in InstructionTranslator.current_tx().output.placeholders:
        if example_of(node) is fake:
            with unset_fake_temporarily():
                real = node.meta["grapharg"].example.detach()
                return not real.is_meta and bool((real.abs() < _LARGEST_BIAS).all())
    return False


def _key(region: Region) -> str:
    """The same for the regions of two layers that are alike."""
    numbers = {node: i for i, node in enumerate((*region.leaves, *region.members))}
    values = [example_of(leaf) for leaf in region.leaves]
    types = [
        (v.dtype, v.shape, v.stride(), v.device) if isinstance(v, torch.Tensor) else v
        for v in values
    ]
    code = [
        (n.target, map_arg((n.args, n.kwargs), lambda one: f"%{numbers[one]}"))
        for n in region.members
    ]
    learned = [_is_learned(region, leaf) for leaf in region.leaves]
    return repr((types, learned, code, region.autocast))


def _run(region: Region, given: Sequence[Any]) -> torch.Tensor:
    rest = iter(given)
    values = {leaf: next(rest) if _is_given(leaf) else _constant(leaf) for leaf in region.leaves}
    with contextlib.ExitStack() as stack:
        for kind, dtype in region.autocast:
            stack.enter_context(torch.autocast(kind, dtype, cache_enabled=False))
        for node in region.members:
            args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
            if chance := map_arg(dropout_chance(node), values.__getitem__):
                values[node] = aten.native_dropout.default(args[0], chance, True)[0]
            elif isinstance(node.target, str):
                values[node] = getattr(args[0], node.target)(*args[1:], **kwargs)
            else:
                values[node] = node.target(*args, **kwargs)
    return values[region.members[-1]]


def _record(region: Region, fakes: Fakes) -> _core.Draft:
    # Importing it takes a while.
    from graphopt.pattern_matcher._tracing import ATEN, Size, TensorType, trace

    def described(value: Any) -> TensorType | Size:
        if isinstance(value, torch.SymInt):
            return Size(fakes.size(value))
        return TensorType(*fakes.layout_of(value)[:3], device=str(value.device))

    given = [leaf for leaf in region.leaves if _is_given(leaf)]
    traced = trace(
        functools.partial(_run, region),
        [described(example_of(leaf)) for leaf in given],
        ATEN,
        fakes,
    )
    traced.keep([0])
    if any(traced.results[1:]):
        raise UnsupportedError("it writes a tensor that it did not make")
    recording = Recording(fakes, to_run=True)
    tensors = [leaf for leaf in given if isinstance(example_of(leaf), torch.Tensor)]
    for node, leaf in zip(traced.inputs, tensors, strict=True):
        recording.add_input(node, _is_learned(region, leaf))
    for node in traced.nodes:
        if not recording.add_item(node):
            recording.add_known(node)
    recording.draft.add_output(recording.value_of(traced.outputs[0]))
    return recording.draft


def _as_module(draft: _core.Draft, given: Sequence[Any], fakes: Fakes) -> GraphModule:
    graph = Graph()
    emitter = Emitter(graph, fakes)
    inputs = [graph.placeholder(f"leaf_{i}") for i in range(len(given))]
    for node, value in zip(inputs, given, strict=True):
        node.meta["val"] = value
    tensors = [node for node in inputs if isinstance(node.meta["val"], torch.Tensor)]
    nodes = dict(zip(draft.inputs(), tensors, strict=True))
    for call in draft.nodes():
        name, held = draft.op(call), draft.args(call)
        op = aten.detach.default if name == "graphopt.stop_gradient" else calls.find_op(name)
        if isinstance(op, str):
            raise UnsupportedError(f"PyTorch has no {op}")
        if not draft.results(call):
            continue
        args, kwargs = calls.decode(op, held, fakes, nodes.__getitem__)
        if not any(kind.startswith("value") for _, kind, _ in held):
            kwargs["device"] = fakes.device
        made = emitter.node(op.overloadpacket, *args, **kwargs)
        is_whole = isinstance(made.meta["val"], torch.Tensor)
        for i, result in enumerate(draft.results(call)):
            if draft.users(result):
                nodes[result] = made if is_whole else emitter.item(made, i)
    graph.output(nodes[draft.outputs()[0]])
    return GraphModule(torch.nn.Module(), graph)


class Raiser:
    """`fired` counts the rewrites by rule, and `notes` tells of regions that could not be read."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._known: dict[str, _Raised | None] = {}
        self.fired: Counter[str] = Counter()
        self.notes: Counter[str] = Counter()

    def edit(self, module: GraphModule, autocast: Autocast | None = None) -> None:
        regions = Regions(
            module.graph,
            current_autocast() if autocast is None else autocast,
            not self._options.fallback_random,
        )
        for node in module.graph.find_nodes(op="get_attr"):
            body = operator.attrgetter(str(node.target))(module)
            for user in node.users if isinstance(body, GraphModule) else ():
                if "checkpoint" in str(user.target):
                    self.edit(body, regions.autocast[user])
        before = self.fired.total()
        for region in regions:
            if self._options.rules.may_match(region.seed):
                continue
            if (key := _key(region)) not in self._known:
                self._known[key] = None
                try:
                    self._known[key] = self._raise(region)
                except (Error, RuntimeError) as error:
                    self.notes[f"the ops around a {region.seed} were not raised: {error}"] += 1
            if raised := self._known[key]:
                self._replace(region, raised)
        if self.fired.total() > before:
            module.recompile()

    def _raise(self, region: Region) -> _Raised | None:
        like = example_of(region.members[-1])
        # On the CPU, PyTorch takes attention with dropout apart again.
        if like.device.type == "cpu" and any(dropout_chance(node) != 0 for node in region.members):
            return None
        fakes = Fakes(like.device, like.fake_mode)
        draft = _record(region, fakes)
        fired = self._options.rules.rewrite(draft, _SPELLINGS, _RAISING)
        drawn = [call for call in draft.nodes() if "dropout" in draft.op(call)]
        wanted = "raise.attention" if region.seed in _SOFTMAXES else "raise."
        if drawn or not any(rule.startswith(wanted) for rule in fired):
            return None
        if draft.type(draft.outputs()[0]) != fakes.type_of(like):
            raise UnsupportedError("they give another type than PyTorch traced")
        given = _flat(map(example_of, filter(_is_passed, region.leaves)))
        module = _as_module(draft, given, fakes)
        strides = tree_map_only(torch.SymInt, lambda size: size.node.hint or 0, like.stride())
        order = sorted(range(like.dim()), key=lambda dim: -strides[dim])

        def raised(*leaves: Any) -> torch.Tensor:
            with torch._C._DisableAutocast():
                return in_order(module.forward(*_flat(leaves)), order)

        return _Raised(raised, fired)

    def _replace(self, region: Region, raised: _Raised) -> None:
        """The old nodes stay, for whoever asks for their sizes. Nothing computes them."""
        root = region.members[-1]
        for leaf in region.leaves:
            if isinstance(example_of(leaf), torch.SymFloat):
                guard_scalar(example_of(leaf))
        with root.graph.inserting_after(root):
            call = root.graph.call_function(
                raised.function, tuple(filter(_is_passed, region.leaves))
            )
        call.meta = dict(root.meta)
        root.replace_all_uses_with(call)
        for node in region.members:
            if dropout_chance(node) != 0:
                node.replace_all_uses_with(node.all_input_nodes[0])
                node.graph.erase_node(node)
        self.fired += raised.fired
