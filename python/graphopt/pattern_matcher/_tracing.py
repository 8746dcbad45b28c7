"""Traces a Python function, for given types, into graphopt's graph."""

import contextlib
import dataclasses
import functools
import logging
import operator
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import tracing
from torch.fx import GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes

from graphopt import _core
from graphopt._errors import Error, InvalidError, UnsupportedError
from graphopt._fx import unknown
from graphopt._fx.fakes import Fakes
from graphopt._fx.recording import Recording, mutates
from graphopt._torch.arrays import dtype_name

aten = torch.ops.aten
Decompositions = Callable[[], Mapping[Any, Any]]


@dataclasses.dataclass(frozen=True)
class Dialect:
    """How far PyTorch has taken a graph's ops apart."""

    decompositions: Decompositions = dict
    pre_dispatch: bool = False


@functools.cache
def _core_aten() -> Mapping[Any, Any]:
    return torch._decomp.core_aten_decompositions()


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


@dataclasses.dataclass
class Trace:
    """The inputs of both graphs are the tensors among the arguments."""

    written: _core.Draft
    canonical: _core.Draft
    # Why, for each call that graphopt has no op for.
    unknown: list[str]
    module: GraphModule
    fakes: Fakes
    _cases: dict[str, _core.Draft] = dataclasses.field(default_factory=dict)

    def at(self, fixed: dict[int, int]) -> _core.Draft:
        """The canonical graph with numbers for some symbols. Raises if an op refuses them."""
        if repr(fixed) not in self._cases:
            case = _record(self.module, self.fakes.with_numbers(fixed))
            if len(case.unknown) > len(self.unknown):
                raise InvalidError(case.unknown[0])
            self._cases[repr(fixed)] = case.canonical
        return self._cases[repr(fixed)]

    def output_types(self) -> list[tuple[str, tuple[int, ...]]]:
        return [self.written.type(value) for value in self.written.outputs()]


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


def _to_fx(
    function: Callable[..., Any], leaves: Sequence[Any], dialect: Dialect, fakes: Fakes
) -> GraphModule:
    def flat(*tensors: torch.Tensor) -> list[Any]:
        given = iter(tensors)
        args = [next(given) if isinstance(leaf, TensorType) else leaf for leaf in leaves]
        return [leaf for leaf in pytree.tree_leaves(function(args)) if leaf is not None]

    def run(body: Callable[..., Any]) -> GraphModule:
        types = [leaf for leaf in leaves if isinstance(leaf, TensorType)]
        tensors = [fakes.tensor(type_.dtype, type_.shape) for type_ in types]
        table = dialect.decompositions()
        with fakes.mode:
            return make_fx(body, table, pre_dispatch=dialect.pre_dispatch)(*tensors)

    with _alone():
        module = run(flat)
        # torch.tensor() makes these, and they mean nothing without autograd.
        for node in module.graph.find_nodes(op="call_function", target=aten.detach_.default):
            node.target = aten.detach.default
        # The trace is what shows the writes inside PyTorch's own ops, such as rms_norm.
        if any(map(mutates, module.graph.nodes)) and not dialect.pre_dispatch:
            module = run(torch.func.functionalize(torch.fx.Interpreter(module).run))
    for node in filter(mutates, module.graph.nodes):
        raise UnsupportedError(f"it writes an argument, by {node.target}")
    if guard := fakes.guarded():
        raise UnsupportedError(f"it is traced only for the sizes at which {guard}")
    return module


def _needed(graph: torch.fx.Graph) -> list[Node]:
    needed = {graph.output_node()}
    for node in reversed(graph.nodes):
        if node in needed:
            needed.update(_data_inputs(node))
    return [node for node in graph.nodes if node in needed or node.op == "placeholder"]


def _data_inputs(node: Node) -> list[Node]:
    return [n for n in node.all_input_nodes if not isinstance(n.meta.get("val"), torch.SymInt)]


def _add_constant(recording: Recording, node: Node, constant: object) -> None:
    if not isinstance(constant, torch.Tensor) or constant.numel() != 1:
        raise UnsupportedError("it uses a tensor of several elements that is not an argument")
    with _alone():
        number = constant.item()
    type_ = dtype_name(constant.dtype), tuple(constant.shape)
    args = [("size", "ints", type_[1]), ("fill_value", type(number).__name__, number)]
    recording.values[node] = recording.add_call(aten.full.default, args, type_)


def trace(
    function: Callable[[list[Any]], Any], leaves: Sequence[Any], dialect: Dialect, fakes: Fakes
) -> Trace:
    """`function` takes the list of `leaves`, with a tensor for each TensorType."""
    return _record(_to_fx(function, leaves, dialect, fakes), fakes)


def _record(module: GraphModule, fakes: Fakes) -> Trace:
    recording = Recording(fakes)
    reasons = []
    for node in _needed(module.graph):
        if node.op == "placeholder":
            recording.add_input(node)
        elif node.op == "get_attr":
            _add_constant(recording, node, operator.attrgetter(str(node.target))(module))
        elif node.op == "output":
            for result in pytree.tree_leaves(node.args):
                if not isinstance(result, Node) or result not in recording.values:
                    raise InvalidError(f"it returns {result!r}, which is not a tensor")
                recording.draft.add_output(recording.value_of(result))
        elif not recording.add_item(node):
            try:
                recording.add_known(node, one_node=False)
            except Error as error:
                if not isinstance(node.target, torch._ops.OpOverload):
                    raise UnsupportedError(f"it computes a number by {node.name}") from error
                position_of = recording.tensor_inputs(node).index
                recording.add_unknown(node, *unknown.write(node, position_of, fakes))
                reasons.append(f"graphopt cannot match {node.target}: {error}")
    canonical = recording.draft.copy()
    canonical.canonicalize()
    return Trace(recording.draft, canonical, reasons, module, fakes)
