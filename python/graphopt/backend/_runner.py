"""From a graph of ATen ops to the function that runs it, and what its report is to say."""

import itertools
import logging
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import GraphModule, Node

import graphopt
from graphopt import _core
from graphopt._fx.fakes import Fakes
from graphopt._optimize import optimize_by_engine
from graphopt._plans import Hooks, Plans, Settings

from . import _kernels
from ._division import Division
from ._fx import source_line
from ._host_code import HostCode
from ._options import Options
from ._placement import BETTER, COLLECTIVE, plan_device
from ._reports import Fallback

_NO_DATA = "which moves no data"


@dataclass
class Work:
    """What went into a graph."""

    nodes: int = 0
    segments: int = 0
    fallbacks: list[Fallback] = field(default_factory=list)
    rules: Counter[str] = field(default_factory=Counter)
    notes: Counter[str] = field(default_factory=Counter)

    @property
    def pytorch_computes(self) -> bool:
        """Whether it runs more than what is always left to it."""
        usual = (_NO_DATA, COLLECTIVE, BETTER)
        return any(not fallback.reason.endswith(usual) for fallback in self.fallbacks)


def _warner() -> Callable[[list[str]], None]:
    """Each new shape is planned when it comes, and may bring warnings of its own."""
    told: set[str] = set()

    def warn(warnings: list[str]) -> None:
        for warning in warnings:
            if warning not in told:
                told.add(warning)
                logging.getLogger("graphopt").warning("%s", warning)

    return warn


def _recognizer(tensors: list[torch.Tensor]) -> Callable[..., bool]:
    """It aborts on a nested tensor, which Dynamo does not pass."""
    guards: Any = torch._C._dynamo.guards
    return guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def _fallback(node: Node, reason: str) -> Fallback:
    op = str(node.target) if hasattr(node.target, "namespace") else node.target.__name__
    return Fallback(node.name, op, reason, source_line(node))


def _is_counted(node: Node) -> bool:
    return node.op == "call_function" and "graphopt_bookkeeping" not in node.meta


def compile_module(
    module: GraphModule, mode: Any, options: Options, frozen: Mapping[Node, torch.Tensor]
) -> tuple[Callable[[list[Any]], Any], Work]:
    """`mode` is the fake mode of its values. The function empties the list of its arguments."""
    device = plan_device(module.graph)
    _kernels.prepare(module.graph, Fakes(device, mode))
    division = Division(module.graph, Fakes(device, mode), options, frozen)
    work = Work(nodes=sum(map(_is_counted, module.graph.nodes)))
    view, plans = division.recording.draft, None
    if division.computed:
        graph = optimize_by_engine(
            graphopt.Graph(view.graph()), **options.rules.for_plan, freeze=True
        )
        assert graph.report is not None
        view, work.rules = _core.Draft(graph._core), Counter(graph.report.rules)
        targets = [view.unknown_call(n)[0] for n in view.nodes() if view.op(n) == "graphopt.opaque"]
        keeping = [division.steps[target].keeps for target in targets]
        settings = Settings(options.device or device.type)
        hooks = Hooks(planned=_warner(), recognizer=_recognizer)
        plans = Plans(graph, settings, str(device), hooks, keeping)

        _, _, _, steps, _, warnings = plans.latest.plan()
        work.notes.update(f"{kind}: {fallback}" for kind, *_, fallback in steps if fallback)
        work.notes.update(warnings)
        stretches = itertools.groupby(kind != "host" for kind, *_ in steps)
        work.segments = max(sum(is_own for is_own, _ in stretches), 1)

    code = HostCode(module, division, view, plans)
    reasons = division.reasons | dict.fromkeys(code.repeated, f"it is a view, {_NO_DATA}")
    work.fallbacks += [
        _fallback(node, reasons[node])
        for node in module.graph.nodes
        if node in reasons and _is_counted(node)
    ]
    return code.function(), work
