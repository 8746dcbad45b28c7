"""From an ExportedProgram or a GraphModule to a graph."""

import json
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.utils import _pytree as pytree

from graphopt import _core
from graphopt._borrowed import Borrowed
from graphopt._errors import InvalidError, UnsupportedError
from graphopt._fx.calls import value_of
from graphopt._fx.importing import Importing
from graphopt._signature import kind_key
from graphopt._torch.arrays import TorchArrays, check_plain
from graphopt._torch.saving import add_missing_dtypes, program_text

_NUMBERS = (torch.SymInt, torch.SymFloat, torch.SymBool, int, float)
# For each input that is no user's: PyTorch's word for its kind, its qualified name, whether it is
# persistent, and the tensor.
_Weights = Mapping[Node, tuple[str, str, bool, Any]]
_Reading = tuple[_core.Graph, Borrowed, Callable[[], str | None] | None]


def read(program: Any, example_inputs: Sequence[Any] | None) -> _Reading:
    add_missing_dtypes()
    if isinstance(program, ExportedProgram):
        if example_inputs is not None:
            raise TypeError("an ExportedProgram takes no example_inputs")
        return _read_exported(program)
    if not isinstance(program, GraphModule):
        raise TypeError(
            f"expected an ExportedProgram or a GraphModule, found {type(program).__name__}; "
            "torch.export.export makes one"
        )
    if example_inputs is not None:
        if not isinstance(example_inputs, tuple | list):
            raise TypeError("example_inputs must be a tuple or a list")
        if _needs_tracing(program) or not _was_recorded_for(program, example_inputs):
            return _read_exported(torch.export.export(program, tuple(example_inputs)))
    elif node := _needs_tracing(program):
        raise InvalidError(
            f"'{node.name}' is not an ATen op with meta['val'], so example_inputs are needed"
        )
    return *_read_module(program), None


def _needs_tracing(module: GraphModule) -> Node | None:
    """The first node that cannot be read as it is."""
    for node in module.graph.nodes:
        value = node.meta.get("val")
        if node.op in ("call_module", "call_method"):
            return node
        if node.op == "output" or node.op == "get_attr":
            continue
        if "val" not in node.meta and node.users and node.target is not operator.getitem:
            return node
        is_op = isinstance(node.target, torch._ops.OperatorBase) or node.target is operator.getitem
        if node.op == "call_function" and not is_op and not isinstance(value, _NUMBERS):
            return node
    return None


def _was_recorded_for(module: GraphModule, example_inputs: Sequence[Any]) -> bool:
    """Whether the examples have the types in the graph, as far as those are not symbolic."""
    recorded = [value_of(node) for node in module.graph.find_nodes(op="placeholder")]
    examples = pytree.tree_leaves(example_inputs)
    return len(recorded) == len(examples) and all(
        isinstance(example, torch.Tensor)
        and (value.dtype, value.ndim, value.device) == (example.dtype, example.ndim, example.device)
        and all(
            isinstance(a, torch.SymInt) or isinstance(b, torch.SymInt) or a == b
            for a, b in zip(value.shape, example.shape, strict=True)
        )
        for value, example in zip(recorded, examples, strict=True)
        if isinstance(value, torch.Tensor)
    )


def _mutable(value: Any) -> Any:
    """With Python's containers in place of FX's."""
    if isinstance(value, dict):
        return {key: _mutable(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_mutable(item) for item in value]
    return tuple(map(_mutable, value)) if isinstance(value, tuple) else value


def _borrowed(name: str, tensor: Any) -> tuple[_core.Tensor, str, int]:
    if not isinstance(tensor, torch.Tensor):
        raise UnsupportedError(f"the constant '{name}' is a {type(tensor).__name__}, not a tensor")
    try:
        check_plain(tensor)
    except UnsupportedError as error:
        raise UnsupportedError(f"the weight '{name}': {error}") from None
    # Under torch.compile, even a view of a real tensor would be a fake one.
    with torch.utils._python_dispatch._disable_current_modes():
        elements = TorchArrays("cpu").lend(tensor.detach().cpu())
    return elements, str(tensor.untyped_storage()._cdata), tensor.storage_offset()


def _named_tuples(spec: Any) -> Iterator[tuple[str, Sequence[str]]]:
    if pytree.is_namedtuple_class(spec.context):
        name = pytree.SUPPORTED_SERIALIZED_TYPES[spec.context].serialized_type_name
        yield name, spec.context._fields
    for child in spec.children():
        yield from _named_tuples(child)


def _convention(module: GraphModule, names: Sequence[str] | None, **specs: Any) -> dict[str, Any]:
    convention: dict[str, Any] = {key: pytree.treespec_dumps(spec) for key, spec in specs.items()}
    return convention | {
        "arg_names": names or [],
        "named_tuples": dict(found for spec in specs.values() for found in _named_tuples(spec)),
        "custom": json.dumps(module.meta.get("custom", {}), skipkeys=True, default=str),
    }


def _import(
    importing: Importing,
    graph: torch.fx.Graph,
    weights: _Weights,
    guards: Sequence[str],
    outputs: Sequence[tuple[Any, str, str]],
    convention: Mapping[str, Any],
) -> tuple[_core.Graph, Borrowed]:
    """An output is an argument, PyTorch's word for its kind, and what it is written to or for."""
    numbers: dict[str, str] = {}
    firsts: dict[str, Node] = {}
    for node in graph.nodes:
        if node in weights:
            kind, target, persistent, tensor = weights[node]
            if firsts.setdefault(target, node) is node:
                weight = target, persistent, *_borrowed(target, tensor)
                # The node has the weight as the trace left it, perhaps with a history from a write.
                importing.add_input(node, value_of(node), kind, weight, tensor.requires_grad)
            else:
                importing.add_same_input(node, firsts[target])
        elif node.op == "placeholder" and (stands_for := importing.add_input(node, value_of(node))):
            numbers[kind_key(node.name)] = stands_for
    for guard in guards:
        importing.add_guard(guard)
    for node in graph.nodes:
        if node.op == "call_function":
            importing.add_call(node)
    for output in outputs:
        importing.add_output(*output)
    draft = importing.finish(**convention)
    for key, stands_for in numbers.items():
        draft.set_metadata(key, stands_for)
    return draft.graph(), Borrowed.of({target: x for _, target, _, x in weights.values()})


def _read_exported(exported: ExportedProgram) -> _Reading:
    graph, signature = exported.graph, exported.graph_signature
    known = {**exported.state_dict, **exported.constants}
    weights = {}
    for node, spec in zip(graph.find_nodes(op="placeholder"), signature.input_specs, strict=True):
        kind = spec.kind.name.lower().replace("constant_tensor", "tensor_constant")
        if spec.target in known:
            weights[node] = kind, spec.target, spec.persistent is not False, known[spec.target]
        elif kind != "user_input":
            raise UnsupportedError(f"inputs of the kind '{kind}' are not supported")
    returned = zip(
        pytree.tree_leaves(graph.output_node().args), signature.output_specs, strict=True
    )
    outputs = [(arg, spec.kind.name.lower(), spec.target or "") for arg, spec in returned]
    call = exported.module_call_graph[0].signature
    convention = _convention(
        exported.graph_module, call.forward_arg_names, in_spec=call.in_spec, out_spec=call.out_spec
    )
    guards = getattr(exported, "_guards_code", None) or ()
    importing = Importing(graph.nodes, exported.range_constraints)
    importing.track_tensors()
    return *_import(importing, graph, weights, guards, outputs, convention), program_text(exported)


def _read_module(module: GraphModule) -> tuple[_core.Graph, Borrowed]:
    graph = module.graph
    buffers = {name for name, _ in module.named_buffers(remove_duplicate=False)}
    weights = {}
    for node in graph.find_nodes(op="get_attr"):
        if isinstance(tensor := value_of(node), torch.nn.Parameter):
            weights[node] = "parameter", node.target, True, tensor
        elif isinstance(tensor, torch.Tensor):
            is_buffer = node.target in buffers and not node.target.startswith("_tensor_constant")
            weights[node] = "buffer" if is_buffer else "tensor_constant", node.target, True, tensor
    leaves, returned = pytree.tree_flatten(_mutable(graph.output_node().args[0]))
    convention = _convention(module, None, out_spec=returned)
    # Such a module flattens its own arguments.
    if info := getattr(graph._codegen, "pytree_info", None):
        passed = info.in_spec.unflatten([0] * info.in_spec.num_leaves)
        has_keywords = (
            len(passed) == 2 and isinstance(passed[0], tuple) and isinstance(passed[1], dict)
        )
        spec = pytree.tree_structure(passed if has_keywords else (tuple(passed), {}))
        names = [name for name in info.orig_args if name != "self"]
        convention = _convention(module, names, in_spec=spec, out_spec=info.out_spec or returned)
    outputs = [(leaf, "user_output", "") for leaf in leaves]
    return _import(Importing(graph.nodes), graph, weights, (), outputs, convention)
