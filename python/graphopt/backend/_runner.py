"""Compiles one segment."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

import graphopt

from ._options import Options
from ._segments import Segment

_GENERATOR = "random.generator"


@dataclass(frozen=True)
class Runner:
    run: Callable[..., Any]
    rules: dict[str, int]
    notes: list[str]


def _drawing(executable: graphopt.Executable, device: torch.device) -> Callable[..., Any]:
    """Takes each run's key from PyTorch's generator, so whatever seeds or restores that holds."""
    shape = executable.state[_GENERATOR].shape
    lock = threading.Lock()

    def random_segment(*inputs: Any) -> Any:
        with lock:
            executable.state = {_GENERATOR: torch.randint(2**62, shape, device=device)}
            return executable(*inputs)

    return random_segment


def compile_segment(segment: Segment, options: Options) -> Runner:
    graph = graphopt.optimize(graphopt.from_torch(segment.as_module()), **options.rewriting)
    assert graph.report is not None
    device: Any = options.device or segment.device.type
    executable = graphopt.Executable(graph, device=device)

    def plain_segment(*inputs: Any) -> Any:
        return executable(*inputs)

    plan = executable.plan
    notes = [f"{step.description}: {step.fallback}" for step in plan.steps if step.fallback]
    return Runner(
        _drawing(executable, segment.device) if _GENERATOR in executable.state else plain_segment,
        dict(graph.report.rules),
        [*notes, *plan.warnings],
    )
