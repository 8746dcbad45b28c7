"""Traces a Python function, for given types, into a functional FX graph and into graphopt's."""

import contextlib
import dataclasses
import functools
import logging
import operator
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import tracing
from torch._subclasses.functional_tensor import FunctionalTensorMode, dispatch_functionalize
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.node import map_aggregate
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes

from graphopt import _core
from graphopt._errors import Error, InvalidError, UnsupportedError
from graphopt._fx import functionalized, memory, unknown
from graphopt._fx.emitter import Emitter
from graphopt._fx.fakes import Fakes
from graphopt._fx.in_place import Opening
from graphopt._fx.recording import Recording
from graphopt._fx.tracer import Tracer, as_full

aten = torch.ops.aten
Decompositions = Callable[[], Mapping[Any, Any]]
# A literal graph has one spelling for each view, but no two of its nodes are joined.
Form = Literal["written", "literal", "canonical"]


@dataclasses.dataclass(frozen=True)
class Dialect:
    """How far PyTorch has taken a graph's ops apart."""

    decompositions: Decompositions = dict
    pre_dispatch: bool = False


@functools.cache
def _core_aten() -> Mapping[Any, Any]:
    return torch._decomp.core_aten_decompositions()


@functools.cache
def inductor_decompositions() -> Mapping[Any, Any]:
    from torch._inductor.decomposition import select_decomp_table

    return select_decomp_table()


ATEN = Dialect()
EXPORT = Dialect(pre_dispatch=True)
CORE_ATEN = Dialect(_core_aten)
INDUCTOR = Dialect(inductor_decompositions)


@dataclasses.dataclass(frozen=True)
class TensorType:
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None = None  # row-major
    offset: int = 0
    device: str = ""  # that of the graph
    requires_grad: bool = False


@dataclasses.dataclass(frozen=True)
class Size:
    """An integer argument that is symbolic."""

    size: int


def is_size(node: Node) -> bool:
    return isinstance(node.meta.get("val"), torch.SymInt)


class Trace:
    """The inputs of its graphs are the tensors among the arguments, and then any tangents.

    `results` has what the function returns, then any gradients, and then for each input the last
    version that it wrote. Where there is no tensor it has None.
    """

    def __init__(self, graph: Graph, fakes: Fakes, decomposed: set[Any]) -> None:
        self.fakes, self.decomposed = fakes, decomposed
        self.inputs: list[Node] = list(graph.find_nodes(op="placeholder"))
        self._graph = graph
        writes = [node for node in graph.nodes if memory.mutates(node)]
        last = {write.args[0]: write.args[1] for write in writes}
        last |= {write: write.args[1] for write in writes}
        returned = pytree.tree_leaves(graph.output_node().args)
        self.results: list[Node | None] = [last.get(node, node) for node in returned]
        self.results += map(last.get, self.inputs)
        self.outputs: list[Node] = []
        self.nodes: list[Node] = []
        self._drafts: dict[object, _core.Draft] = {}

    def keep(self, picks: Sequence[int]) -> None:
        """Says which of the results are the outputs. `nodes` has the calls that they need."""
        outputs = [self.results[i] if i < len(self.results) else None for i in picks]
        self.outputs = [node for node in outputs if node is not None]
        if len(self.outputs) < len(picks):
            raise InvalidError(f"expected {len(picks)} tensors, found {len(self.outputs)}")
        needed = set(self.outputs)
        for node in reversed(self._graph.nodes):
            if node in needed and not is_size(node):
                needed.update(node.all_input_nodes)
        calls = (node for node in self._graph.nodes if node.op == "call_function")
        self.nodes = [node for node in calls if node in needed and not is_size(node)]

    def output_types(self) -> list[tuple[str, tuple[int, ...]]]:
        return [self.fakes.type_of(node.meta["val"]) for node in self.outputs]

    @functools.cached_property
    def reads_layouts(self) -> bool:
        """Whether its values may depend on how its arguments lie in memory."""
        ops = (functionalized.op_of(node) for node in self.nodes)
        names = (op.name() for op in ops if memory.is_op(op))
        return any("strided" in name or not name.startswith(("aten:", "prims:")) for name in names)

    @functools.cached_property
    def _recorded(self) -> tuple[Recording, list[str]]:
        return self._record(self.fakes)

    @property
    def unknown(self) -> list[str]:
        """Why, for each call that graphopt has no op for."""
        return self._recorded[1]

    @property
    def schemas(self) -> frozenset[str]:
        return frozenset(self._recorded[0].schemas)

    def draft(self, form: Form) -> _core.Draft:
        if form not in self._drafts:
            self._drafts[form] = in_form(self._recorded[0].draft, form)
        return self._drafts[form]

    def at(self, fixed: dict[int, int]) -> _core.Draft:
        """The canonical graph with numbers for some symbols. Raises if an op refuses them."""
        if repr(fixed) not in self._drafts:
            case, unknown = self._record(self.fakes.with_numbers(fixed))
            if len(unknown) > len(self.unknown) or case.schemas != self.schemas:
                raise InvalidError("an op refuses these sizes")
            self._drafts[repr(fixed)] = in_form(case.draft, "canonical")
        return self._drafts[repr(fixed)]

    def _record(self, fakes: Fakes) -> tuple[Recording, list[str]]:
        recording, reasons = Recording(fakes, source_of=lambda _: ""), []
        for node in self.inputs:
            recording.add_input(node)
        for node in self.nodes:
            try:
                recording.add_pure(node)
            except Error as error:
                if not memory.is_op(node.target):
                    raise UnsupportedError(f"graphopt cannot hold {node.name}: {error}") from error
                position_of = recording.tensor_inputs(node).index
                recording.add_unknown(node, *unknown.write(node, position_of, fakes))
                reasons.append(f"graphopt cannot match {node.target}: {error}")
        for node in self.outputs:
            recording.draft.add_output(recording.value_of(node))
        return recording, reasons


def in_form(written: _core.Draft, form: Form) -> _core.Draft:
    draft = written.copy()
    if form == "literal":
        draft.respell()
    elif form == "canonical":
        draft.canonicalize()
    return draft


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Fake tensors log each error that they raise, and a rule is tried on types that it refuses."""
    logger, thread = logging.getLogger("torch._subclasses.fake_tensor"), threading.get_ident()

    def is_elsewhere(record: logging.LogRecord) -> bool:
        return record.thread != thread

    logger.addFilter(is_elsewhere)
    try:
        yield
    finally:
        logger.removeFilter(is_elsewhere)


@contextlib.contextmanager
def _alone() -> Iterator[None]:
    """A rule is traced in the midst of other compilations, whose modes must not reach it."""
    with (
        _quietly(),
        tracing(None),
        _disable_current_modes(),
        torch._C._DisableAutocast(),
        torch.inference_mode(False),
        torch.no_grad(),
        enable_python_dispatcher(),
    ):
        yield


def _a_size() -> None:
    """The target of the nodes whose values are symbolic sizes."""


class _Call:
    """Of a function on its leaves. With `joint`, the leaves may be followed by the tangents."""

    def __init__(
        self, function: Callable[[list[Any]], Any], leaves: Sequence[Any], joint: int, fakes: Fakes
    ) -> None:
        self._function, self._leaves, self._fakes = function, leaves, fakes
        self._arguments = joint or len(leaves)
        self._joint = bool(joint)

    def tensors(self) -> list[torch.Tensor]:
        return [
            self._fakes.tensor(t.dtype, t.shape, t.strides, t.offset, t.device).requires_grad_(
                t.requires_grad
            )
            for t in self._leaves
            if isinstance(t, TensorType)
        ]

    def __call__(self, *tensors: torch.Tensor, tangent_like: Any = None) -> list[Any]:
        given = iter(tensors)
        args = [
            next(given)
            if isinstance(leaf, TensorType)
            else self._fakes.integer(leaf.size)
            if isinstance(leaf, Size)
            else leaf
            for leaf in self._leaves[: self._arguments]
        ]
        with torch.enable_grad() if self._joint else contextlib.nullcontext():
            results = pytree.tree_leaves(self._function(args))
        for result in results:
            if not isinstance(result, torch.Tensor | None):
                raise InvalidError(f"it returns {result!r}, which is not a tensor")
        results = [result for result in results if result is not None]
        if not self._joint:
            return results
        ends = [result for result in results if result.requires_grad]
        if not ends:
            raise InvalidError("joint_fwd_bwd needs an example input that requires a gradient")
        tangents = list(given) or [tangent_like(end) for end in ends]
        starts = [tensor for tensor in tensors if tensor.requires_grad]
        return [*results, *torch.autograd.grad(ends, starts, tangents, allow_unused=True)]


def _by_tracer(call: _Call, dialect: Dialect) -> tuple[Graph, set[Any]]:
    graph = Graph()

    def size_node(arg: Any) -> Any:
        if isinstance(arg, torch.SymFloat | torch.SymBool):
            raise UnsupportedError(f"it computes the number {arg} from a symbolic size")
        return add(_a_size, (), {}, arg) if isinstance(arg, torch.SymInt) else arg

    def add(target: Any, args: Any, kwargs: Any, value: Any) -> Node:
        args, kwargs = map_aggregate((args, kwargs), size_node)
        node = graph.create_node("call_function", target, args, dict(kwargs))
        node.meta["val"] = value
        return node

    def as_input(tensor: torch.Tensor) -> torch.Tensor:
        node = graph.placeholder("input")
        node.meta["val"] = tensor
        tracer.bind(node, tensor)
        return tensor

    def tangent_like(result: torch.Tensor) -> torch.Tensor:
        with _disable_current_modes(), result.fake_mode:
            return as_input(torch.empty(result.shape, dtype=result.dtype, device=result.device))

    tracer = Tracer(add, dialect.decompositions())
    tensors = [*map(as_input, call.tensors())]
    with tracer:
        results = call(*tensors, tangent_like=tangent_like)
    graph.output([*map(tracer.node_of, results)])
    return graph, tracer.decomposed


def _by_make_fx(call: _Call, dialect: Dialect, tangents: Sequence[torch.Tensor]) -> Graph:
    """It is slower, but it keeps composite ops whole, or else makes a function pure."""

    def run(function: Callable[..., Any], tensors: list[torch.Tensor], table: Any) -> GraphModule:
        return make_fx(function, table, pre_dispatch=dialect.pre_dispatch)(*tensors)

    module = run(lambda *tensors: call(*tensors), [*call.tensors(), *tangents], {})
    for node in module.graph.find_nodes(op="get_attr"):
        args, kwargs = as_full(operator.attrgetter(str(node.target))(module))
        with module.graph.inserting_before(node):
            full = module.graph.call_function(aten.full.default, args, kwargs)
        full.meta["val"] = aten.full.default(*args, **kwargs)
        node.replace_all_uses_with(full)
        module.graph.erase_node(node)
    # torch.tensor() makes these.
    for op in aten.detach_.default, aten.lift_fresh_copy.default:
        for node in module.graph.find_nodes(op="call_function", target=op):
            node.replace_all_uses_with(node.args[0])
            module.graph.erase_node(node)
    if dialect.pre_dispatch:
        return module.graph
    interpret = torch.fx.Interpreter(module).run
    pure = dispatch_functionalize(lambda *xs: (interpret(*xs), xs), FunctionalTensorMode())

    def writing_last(*tensors: torch.Tensor) -> Any:
        results, versions = pure(*tensors)
        for tensor, version in zip(tensors, versions, strict=True):
            if version is not tensor:
                tensor.copy_(version)
        return results

    tensors = [x.detach() for x in (*call.tensors(), *tangents)]
    return run(writing_last, tensors, dialect.decompositions()).graph


def _open(graph: Graph, fakes: Fakes) -> Node | None:
    """Gives the first write that is not the last thing that happens to an argument."""
    Opening(graph, Emitter(graph, fakes), lambda _: True)
    for node in filter(memory.mutates, graph.nodes):
        target = node.args[0] if node.target is aten.copy_.default else None
        if not isinstance(target, Node) or target.op != "placeholder":
            return node
        later = [u for view in memory.views_of(target) for u in view.users if u > node]
        views = (view for view in memory.views_of(target) if view not in (target, node))
        values = [n.meta["val"] for n in node.all_input_nodes]
        if (
            any(user.op != "output" for user in later)
            or any(user > node for view in views for user in view.users)
            or fakes.type_of(values[0]) != fakes.type_of(values[-1])
        ):
            return node
    return None


def trace(
    function: Callable[[list[Any]], Any],
    leaves: Sequence[Any],
    dialect: Dialect,
    fakes: Fakes,
    joint: int = 0,
) -> Trace:
    """`function` takes a list of leaves, with a tensor for each TensorType.

    With `joint` it takes only so many, and its backward pass is traced too.
    """
    call = _Call(function, leaves, joint, fakes)
    with _alone(), fakes.mode:
        graph, decomposed = (None, set()) if dialect.pre_dispatch else _by_tracer(call, dialect)
        if graph is None or _open(graph, fakes):
            inputs = graph.find_nodes(op="placeholder") if graph else []
            given = sum(isinstance(leaf, TensorType) for leaf in leaves)
            graph = _by_make_fx(call, dialect, [node.meta["val"] for node in inputs[given:]])
            if write := _open(graph, fakes):
                raise UnsupportedError(f"it writes by {write.target}, which has no pure form")
    return Trace(graph, fakes, decomposed)
