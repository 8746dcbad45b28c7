"""From an ExportedProgram or a GraphModule to a graph."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.utils import _pytree as pytree

from graphopt import _core
from graphopt._borrowed import Borrowed
from graphopt._errors import InvalidError
from graphopt._torch.program import SYMBOLIC, Json, Program, flat_signature, to_json, value_of


def read(program: Any, example_inputs: Sequence[Any] | None) -> tuple[_core.Graph, Borrowed]:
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
    return _read_module(program)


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
        if (
            node.op == "call_function"
            and not is_op
            and not isinstance(value, (*SYMBOLIC, int, float))
        ):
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


def _copy(module: GraphModule) -> tuple[Program, dict[str, tuple[str, torch.Tensor]], Any]:
    """Makes inputs of tensor attributes, and flattens the outputs.

    Also gives each such input's target and tensor, and the outputs' nesting.
    """
    program = Program(module, [node.meta.get("val") for node in module.graph.nodes])
    copies: dict[Node, Node] = {}
    attributes: dict[str, tuple[str, torch.Tensor]] = {}
    by_target: dict[str, Node] = {}
    nesting = None
    for node in module.graph.nodes:
        attribute = operator.attrgetter(node.target)(module) if node.op == "get_attr" else None
        if node.op == "placeholder":
            copies[node] = program.add_input(node.name, value_of(node))
        elif isinstance(attribute, torch.Tensor):
            if node.target not in by_target:
                by_target[node.target] = program.add_input(node.name, attribute)
                attributes[by_target[node.target].name] = (node.target, attribute)
            copies[node] = by_target[node.target]
        elif node.op == "output":
            leaves, nesting = pytree.tree_flatten(_mutable(node.args[0]))
            program.graph.output(torch.fx.map_arg(leaves, copies.__getitem__))
        else:
            copies[node] = program.add_copy(node, copies)
    return program, attributes, nesting


def _mutable(value: Any) -> Any:
    """With Python's containers in place of FX's."""
    if isinstance(value, dict):
        return {key: _mutable(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_mutable(item) for item in value]
    return tuple(map(_mutable, value)) if isinstance(value, tuple) else value


def _read_exported(exported: ExportedProgram) -> tuple[_core.Graph, Borrowed]:
    program, _, _ = _copy(exported.graph_module)
    serializer = program.serializer
    module = {
        "graph": program.serialize(),
        "signature": to_json(serializer.serialize_signature(exported.graph_signature)),
        "module_call_graph": to_json(
            serializer.serialize_module_call_graph(exported.module_call_graph[:1])
        ),
        "treespec_namedtuple_fields": to_json(serializer.treespec_namedtuple_fields),
    }
    known = {**exported.state_dict, **exported.constants}
    weights = {
        spec.target: known[spec.target]
        for spec in exported.graph_signature.input_specs
        if spec.target in known
    }
    guards = getattr(exported, "_guards_code", None) or ()
    return program.read(module, weights, exported.range_constraints, guards), Borrowed.of(weights)


def _read_module(module: GraphModule) -> tuple[_core.Graph, Borrowed]:
    program, attributes, returned = _copy(module)
    graph = program.serialize()
    buffers = {name for name, _ in module.named_buffers(remove_duplicate=False)}
    specs: dict[str, Json] = {}
    for name, (target, tensor) in attributes.items():
        if isinstance(tensor, torch.nn.Parameter):
            kind = "parameter"
        elif target in buffers and not target.startswith("_tensor_constant"):
            kind = "buffer"
        else:
            kind = "tensor_constant"
        specs[name] = {kind: {f"{kind}_name": target}}
    names = [node.name for node in program.graph.nodes if node.op == "placeholder"]

    nesting: Json = {"out_spec": pytree.treespec_dumps(returned)}
    # Such a module flattens its own arguments.
    if info := getattr(module.graph._codegen, "pytree_info", None):
        passed = info.in_spec.unflatten([0] * info.in_spec.num_leaves)
        has_keywords = (
            len(passed) == 2 and isinstance(passed[0], tuple) and isinstance(passed[1], dict)
        )
        spec = pytree.tree_structure(passed if has_keywords else (tuple(passed), {}))
        nesting = {
            "in_spec": program.serializer.serialize_treespec(spec),
            "out_spec": program.serializer.serialize_treespec(info.out_spec or returned),
            "forward_arg_names": [name for name in info.orig_args if name != "self"],
        }
    description = {
        "graph": graph,
        "signature": flat_signature(graph, names, specs),
        "module_call_graph": [{"signature": nesting}],
    }
    weights = dict(attributes.values())
    return program.read(description, weights), Borrowed.of(weights)
