"""Runs a .pt2 that graphopt wrote in PyTorch."""

import logging
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves

from .calls import Failure, Tensor
from .capture import TYPES, stored

DTYPES = {name: dtype for dtype, (name, _) in TYPES.items()}

# A file that fails to load is reported by its exception; the log repeats it at length.
logging.getLogger("torch.export").setLevel(logging.ERROR)


def restored(tensor: Tensor, recorded: torch.Tensor) -> torch.Tensor:
    """Keeps the recorded strides, unless they are symbolic."""
    result = torch.empty(tensor.shape, dtype=DTYPES[tensor.dtype])
    if all(isinstance(count, int) for count in (*recorded.shape, *recorded.stride())):
        result = torch.empty_strided(tensor.shape, recorded.stride(), dtype=result.dtype)
    if tensor.data:
        flat = torch.frombuffer(bytearray(tensor.data), dtype=result.dtype)
        result.copy_(flat.view(tensor.shape))
    return result


def writes_parameters(program: torch.export.ExportedProgram) -> bool:
    """PyTorch runs a functional program that does so only with gradients off."""
    return any(
        spec.kind.name == "PARAMETER_MUTATION" for spec in program.graph_signature.output_specs
    )


def run_in_pytorch(path: Path, given: dict[str, Tensor]) -> dict[str, Tensor]:
    """Gives the outputs, and the inputs and buffers afterwards, named as by `graphopt run`."""
    try:
        program = torch.export.load(path)
        placeholders = program.graph.find_nodes(op="placeholder")
        layouts = {node.name: node.meta["val"] for node in placeholders}
        names = program.graph_signature.user_inputs
        inputs = {name: restored(given[name], layouts[name]) for name in names}
        args, kwargs = program.call_spec.in_spec.unflatten(list(inputs.values()))
        module = program.module()
        with torch.set_grad_enabled(not writes_parameters(program)):
            outputs = tree_leaves(module(*args, **kwargs))
    except Exception as error:
        cause = error.__cause__ or error
        detail = " ".join(str(cause).split())
        raise Failure(f"PyTorch raised {type(cause).__name__}: {detail}") from None
    results = {f"output_{i}": output for i, output in enumerate(outputs)}
    results |= {f"input.{name}": tensor for name, tensor in inputs.items()}
    results |= {f"state.{name}": buffer for name, buffer in module.named_buffers()}
    return {name: stored(value) for name, value in results.items() if torch.is_tensor(value)}
