"""What graphopt takes from PyTorch's own serializer."""

import json
import logging
from collections.abc import Callable
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule

from graphopt._fx.stored import ENUMS, Json


def _calls_of(program: ExportedProgram) -> list[Any]:
    modules = (m for m in program.graph_module.modules() if isinstance(m, GraphModule))
    return [(n, n.name, n.target, n.args, n.kwargs) for m in modules for n in m.graph.nodes]


def program_text(program: ExportedProgram) -> Callable[[], str | None]:
    """Gives the program's JSON when it is asked, since that takes longer than reading it."""
    calls = _calls_of(program)

    def text() -> str | None:
        from torch._export.serde import schema, serialize

        try:
            if _calls_of(program) != calls:
                raise serialize.SerializeError("it was changed after from_torch")
            serializer = serialize.GraphModuleSerializer(
                program.graph_signature, program.module_call_graph
            )
            stored = schema.ExportedProgram(
                graph_module=serializer.serialize(program.graph_module),
                opset_version={"aten": torch._C._get_max_operator_version()},
                range_constraints=serialize.serialize_range_constraints(program.range_constraints),
                schema_version=schema.SchemaVersion(*schema.SCHEMA_VERSION),
                verifiers=[verifier.dialect for verifier in program.verifiers],
                guards_code=program._guards_code,
            )
        except serialize.SerializeError as error:
            logging.getLogger("graphopt").warning(
                "the original program cannot be handed back: %s", error
            )
            return None
        return json.dumps(serialize._dataclass_to_dict(stored), cls=serialize.EnumEncoder)

    return text


def read_modules(entries: list[Json]) -> list[Any]:
    from torch._export.serde import schema, serialize

    stored = [serialize._dict_to_dataclass(schema.ModuleCallEntry, entry) for entry in entries]
    return list(serialize.GraphModuleDeserializer().deserialize_module_call_graph(stored))


def read_meta(stored: Json) -> dict[str, Any]:
    from torch._export.serde import serialize

    return dict(serialize.GraphModuleDeserializer().deserialize_metadata(stored))


def add_missing_dtypes() -> None:
    """Older releases have the type of MXFP8's scales and two others, but no numbers for them."""
    if torch.__version__ < (2, 14):
        from torch._export.serde import serialize

        for number, dtype in ENUMS["scalar_type"].items():
            serialize._TORCH_TO_SERIALIZE_DTYPE.setdefault(dtype, number)
            serialize._SERIALIZE_TO_TORCH_DTYPE.setdefault(number, dtype)
