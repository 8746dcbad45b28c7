"""The ways to run a job, each with its own defaults."""

import dataclasses
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch

from .case import Job

REFERENCE = "eager"
# A runner's name is its tool, and then the FP8 recipe if it has one.
_PLAIN = (REFERENCE, "graphopt", "inductor")
AUTOTUNED = "max_autotune"
_FP8 = (
    *(f"graphopt-{recipe}" for recipe in ("delayed", "current", "rowwise", "mxfp8", "blockwise")),
    *(f"torchao-{recipe}" for recipe in ("tensorwise", "rowwise")),
)


def runners_of(job: Job) -> tuple[str, ...]:
    return (_PLAIN + _FP8 if job.fp8 else _PLAIN) + job.more_runners


def is_graphopt(runner: str) -> bool:
    return runner.startswith("graphopt")


def uses_inductor(runner: str) -> bool:
    return runner.startswith(("inductor", "torchao", AUTOTUNED))


def recipe_of(runner: str) -> str:
    return runner.partition("-")[2]


def compile_for(runner: str, job: Job, device: str, options: Mapping[str, Any], model: Any) -> Any:
    """What the runner calls in place of the model. `options` are further ones for graphopt."""
    recipe = recipe_of(runner)
    if runner == REFERENCE:
        return model
    if job.frozen:
        from torch._inductor import config as inductor

        # Dynamo and graphopt read this too, so it cannot be an option of the one call.
        inductor.freezing = True
    if is_graphopt(runner):
        from graphopt import backend

        options = {**options, "fp8": recipe} if recipe else options
        return torch.compile(model, backend=backend.compile_graph, options=options)
    if recipe:
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training

        config = Float8LinearConfig.from_recipe_name(recipe)
        # The layers are replaced in place, and keep their weights.
        convert_to_float8_training(
            model, config=dataclasses.replace(config, emulate=device == "cpu")
        )
    return torch.compile(model, mode="max-autotune" if runner == AUTOTUNED else None)


def graphopt_report() -> dict[str, Any]:
    """What graphopt has compiled in this process, and what it left to PyTorch."""
    from graphopt import backend

    report = backend.report()
    stayed = Counter(f"{node.op}: {node.reason}" for node in report.fallbacks)
    return {
        "graphs": [graph.kind for graph in report.graphs],
        "segments": sum(graph.segments for graph in report.graphs),
        "share": report.share,
        "in_pytorch": dict(stayed),
        "fp8_converted": sum(len(graph.fp8_converted) for graph in report.graphs),
        "fp8_skipped": [one.reason for graph in report.graphs for one in graph.fp8_skipped],
        "notes": [note for graph in report.graphs for note in graph.notes],
    }


def why_not_graphopt(runner: str, report: Mapping[str, Any]) -> str:
    """Why the runner's time would not be what its name says. Empty if it would."""
    if not report["segments"]:
        return "graphopt compiled nothing"
    if "eager" in report["graphs"]:
        return "a graph ran in eager PyTorch"
    if recipe_of(runner) and not report["fp8_converted"]:
        return "graphopt converted nothing to FP8"
    return ""
