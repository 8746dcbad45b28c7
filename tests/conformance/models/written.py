"""Compares a program that `opt` wrote with its original, both loaded by PyTorch."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from opinfo.write_back import writes_parameters
from safetensors.torch import load_file
from torch.export import ExportedProgram
from torch.fx import GraphModule

from .cases import weight_gradients


def parameters(program: ExportedProgram) -> dict[str, Any]:
    return {name: (p.requires_grad, p.tolist()) for name, p in program.named_parameters()}


def nodes(program: ExportedProgram) -> list[tuple[str, ...]]:
    modules = (m for m in program.graph_module.modules() if isinstance(m, GraphModule))
    facts = ("stack_trace", "nn_module_stack")
    return [
        (node.format_node(), *(str(node.meta.get(fact)) for fact in facts))
        for module in modules
        for node in module.graph.nodes
    ]


def differences(case: Path, written: Path, bare: Path, bounds: dict[str, float]) -> Iterator[str]:
    """`bare` was written with no rule."""
    original, improved, same = map(torch.export.load, (case / "model.pt2", written, bare))
    if nodes(same) != nodes(original):
        yield "the nodes differ, although no rule was enabled"
    if parameters(improved) != parameters(original):
        yield "the parameters differ"
    is_joint = not any(name.startswith("gradient.") for name in bounds)
    if is_joint or writes_parameters(original):
        return
    inputs = load_file(case / "inputs.safetensors")
    given = [inputs[name] for name in original.graph_signature.user_inputs]
    _, keywords = original.call_spec.in_spec.unflatten(given)
    want, got = (
        weight_gradients(program.module(check_guards=False), keywords)
        for program in (original, improved)
    )
    if want.keys() != got.keys():
        yield f"only one of them has {sorted(want.keys() ^ got.keys())}"
    for name in want.keys() & got.keys():
        error, norm = (got[name] - want[name]).norm(), want[name].norm()
        if not error <= bounds[name] * norm:
            yield f"{name} is off by {error:.3g} with a norm of {norm:.3g}"
