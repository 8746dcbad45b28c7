"""Runs a .pt2 that graphopt wrote in PyTorch."""

import logging
from pathlib import Path

import torch

from .calls import Tensor
from .capture import TYPES, stored
from .pack import Pack

DTYPES = {name: dtype for dtype, (name, _) in TYPES.items()}

# A file that fails to load is reported by its exception; the log repeats it at length.
logging.getLogger("torch.export").setLevel(logging.ERROR)


def restored(tensor: Tensor, strides: list[int]) -> torch.Tensor:
    result = torch.empty_strided(tensor.shape, strides, dtype=DTYPES[tensor.dtype])
    if tensor.data:
        flat = torch.frombuffer(bytearray(tensor.data), dtype=result.dtype)
        result.copy_(flat.view(tensor.shape))
    return result


def run_in_pytorch(path: Path, pack: Pack) -> dict[str, Tensor]:
    """Gives the outputs, and the inputs after the run, named as by `graphopt run`."""
    types = pack.graph["tensor_values"]
    inputs = {
        name: restored(tensor, [stride["as_int"] for stride in types[name]["strides"]])
        for name, tensor in pack.inputs.items()
    }
    outputs = torch.export.load(path).module()(*inputs.values())
    results = {f"output_{i}": stored(output) for i, output in enumerate(outputs)}
    return results | {f"input.{name}": stored(tensor) for name, tensor in inputs.items()}
