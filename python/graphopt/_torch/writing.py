"""From a graph to an ExportedProgram."""

import json
from collections.abc import Mapping
from typing import Any

import torch
from torch._export.verifier import load_verifier
from torch.export import ExportedProgram
from torch.export import graph_signature as specs
from torch.fx import Node

from graphopt import _core
from graphopt._fx.building import Building
from graphopt._fx.stored import Json
from graphopt._signature import Signature, Slot
from graphopt._torch.saving import add_missing_dtypes, read_meta, read_modules

_aten = torch.ops.aten
_INPUT_KINDS = {
    "parameter": specs.InputKind.PARAMETER,
    "buffer": specs.InputKind.BUFFER,
    "tensor_constant": specs.InputKind.CONSTANT_TENSOR,
}
_NUMBERS = {
    torch.SymInt: specs.SymIntArgument,
    torch.SymFloat: specs.SymFloatArgument,
    torch.SymBool: specs.SymBoolArgument,
}


def write(
    graph: _core.Graph, rules: _core.Registry, signature: Signature
) -> tuple[ExportedProgram, list[str]]:
    """Also gives the notes."""
    add_missing_dtypes()
    text, symbols, weights, notes = graph.describe(rules)
    program = json.loads(text)
    stored = program["graph_module"]
    inputs, outputs = (
        [next(iter(spec.items())) for spec in stored["signature"][key]]
        for key in ("input_specs", "output_specs")
    )
    # A symbol's name may have gained an ending in the graph, or a start in the program.
    spelled = {n: size for name, size in symbols.items() for n in (name.rstrip("_"), f"s_{name}")}
    building = Building(spelled | symbols, read_meta)
    module = building.module(stored["graph"], [spec.get("name", "") for _, spec in inputs])
    given = list(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
    passed = [node for node, (kind, _) in given if kind not in _INPUT_KINDS]
    for node, slot in zip(passed, signature.slots, strict=True):
        if slot.is_number:
            _take_number(node, slot)
    module.meta = {key: json.loads(held) for key, held in stored.get("metadata", {}).items()}
    module.meta["treespec_namedtuple_fields"] = {
        name: held["field_names"]
        for name, held in stored.get("treespec_namedtuple_fields", {}).items()
    }

    input_specs = [
        specs.InputSpec(
            _INPUT_KINDS.get(kind, specs.InputKind.USER_INPUT),
            _argument(node),
            _target(spec),
            spec.get("persistent"),
        )
        for node, (kind, spec) in given
    ]
    output_specs = [
        specs.OutputSpec(specs.OutputKind[kind.upper()], _argument(arg), _target(spec))
        for arg, (kind, spec) in zip(module.graph.output_node().args[0], outputs, strict=True)
    ]
    state, constants = _weights(input_specs, [node.meta["val"] for node, _ in given], weights)
    return ExportedProgram(
        root=module,
        graph=module.graph,
        graph_signature=specs.ExportGraphSignature(input_specs, output_specs),
        state_dict=state,
        range_constraints=building.ranges(),
        module_call_graph=read_modules(stored["module_call_graph"]),
        constants=constants,
        verifiers=[*map(load_verifier, program["verifiers"])],
    ), notes


def _target(spec: Json) -> str | None:
    return next((name for key, name in spec.items() if key.endswith("_name")), None)


def _argument(arg: Any) -> Any:
    name, value = (arg.name, arg.meta["val"]) if isinstance(arg, Node) else ("", arg)
    if isinstance(value, torch.Tensor):
        return specs.TensorArgument(name)
    if type(value) in _NUMBERS:
        return _NUMBERS[type(value)](name)
    return specs.ConstantArgument(name, value)


def _weights(
    inputs: list[Any], values: list[Any], weights: Mapping[str, tuple[_core.Tensor, str]]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The state dict and the constants. They are copies, as the program may be trained."""
    state: dict[str, Any] = {}
    constants: dict[str, Any] = {}
    copies: dict[str, torch.Tensor] = {}
    for spec, like in zip(inputs, values, strict=True):
        if spec.target is None:
            continue
        elements, first = weights[spec.target]
        if first not in copies:
            copies[first] = torch.empty_strided(
                like.shape, like.stride(), dtype=like.dtype, device=like.device
            )
            if like.numel() > 0:
                flat = torch.frombuffer(elements.bytes(), dtype=torch.uint8).view(like.dtype)
                copies[first].copy_(flat.view(like.shape))
        if spec.kind == specs.InputKind.PARAMETER:
            state[spec.target] = torch.nn.Parameter(copies[first], like.requires_grad)
        else:
            (state if spec.persistent else constants)[spec.target] = copies[first]
    return state, constants


def _take_number(node: Node, slot: Slot) -> None:
    """Makes a placeholder take the number that its tensor stands for, and build that tensor."""
    graph, tensor = node.graph, node.meta["val"]
    with graph.inserting_before(next(n for n in graph.nodes if n.op != "placeholder")):
        shape, fill = ([node, 0], 0) if slot.kind == "size" else ([], node)
        built = graph.call_function(
            _aten.full.default, (shape, fill), {"dtype": tensor.dtype, "device": tensor.device}
        )
    built.meta["val"] = tensor
    for user in list(node.users):
        if user is not built:
            user.replace_input_with(node, built)
    if slot.kind != "size":
        sizes = tensor.fake_mode.shape_env
        node.meta["val"] = {
            "int64": sizes.create_unbacked_symint,
            "float64": sizes.create_unbacked_symfloat,
            "bool": sizes.create_unbacked_symbool,
        }[slot.dtype]()
        return
    node.meta["val"] = tensor.shape[0]
    for user in list(built.users):
        # The signature names the outputs.
        returned = any(later.op == "output" for later in user.users)
        if user.target is _aten.sym_size.int and user.args[1] == 0 and not returned:
            user.replace_all_uses_with(node)
            graph.erase_node(user)
    if not built.users:
        graph.erase_node(built)
