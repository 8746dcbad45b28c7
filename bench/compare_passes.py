#!/usr/bin/env python3
"""Times Python rules on the FX graph of a Llama, in graphopt's matcher and in Inductor's.

Two of the rules fire, three times in each layer. The others are fusions that it lacks.
"""

import argparse
import importlib
import itertools
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from comparison import llama
from torch import Tensor
from torch._inductor.decomposition import select_decomp_table
from torch._subclasses import FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensorMode, dispatch_functionalize
from torch.fx.experimental.proxy_tensor import make_fx

from graphopt.inductor import PostGradPass

MATCHERS = {"graphopt": "graphopt.pattern_matcher", "Inductor": "torch._inductor.pattern_matcher"}
_EPSILON = torch.tensor(1e-5).item()  # as nn.RMSNorm rounds it
Rule = tuple[Callable[..., Any], Callable[..., Any], list[Tensor]]


# The graph is never run, so it needs no kernel.
torch.library.define("bench::fused", "(Tensor x, Tensor y, int which) -> Tensor")
torch.library.register_fake("bench::fused", lambda x, y, which: torch.empty_like(x))


def trace_llama(layers: int) -> torch.fx.GraphModule:
    shape = llama.LLAMA_3_8B
    with FakeTensorMode(), torch.no_grad():
        layer = llama.Layer(shape)
        named = dict(layer.named_parameters())
        weights = [{name: torch.empty(w.shape) for name, w in named.items()} for _ in range(layers)]

        def model(x: Tensor, rotation: Tensor, weights: list[dict[str, Tensor]]) -> Tensor:
            for own in weights:
                x = torch.func.functional_call(layer, own, (x, rotation))
            return x

        inputs = torch.empty(1, 512, shape.hidden), torch.empty(2, 512, shape.head_width // 2)
        pure = dispatch_functionalize(model, FunctionalTensorMode())
        return make_fx(lambda *args: pure(*args), select_decomp_table())(*inputs, weights)


def rules() -> Iterator[Rule]:
    x, weight = torch.empty(1, 4, 8), torch.empty(8)

    def rule(search: Callable[[Tensor, Tensor], Tensor], second: Tensor) -> Rule:
        which = next(numbers)
        return search, lambda x, y: torch.ops.bench.fused(x, y, which), [x, second]

    def norm(x: Tensor, y: Tensor) -> Tensor:
        squares = x.pow(2).mean([2], keepdim=True)
        return x * torch.ops.aten.add.Scalar(squares, _EPSILON).rsqrt() * y

    def around(outer: Any, inner: Any, join: Any) -> Rule:
        return rule(lambda x, y: outer(join(inner(x), y)), torch.empty_like(x))

    numbers = itertools.count()
    yield rule(norm, weight)
    yield rule(lambda x, y: F.silu(x) * y, torch.empty_like(x))
    unary = [F.silu, F.gelu, torch.relu, torch.tanh, torch.sigmoid, torch.exp, torch.rsqrt]
    for outer, inner, join in itertools.product(unary, unary, [torch.mul, torch.add]):
        yield around(outer, inner, join)


def measure(name: str, layers: int, count: int) -> dict[str, float]:
    """In ms of CPU time, after another rule has made both load what they need."""
    matcher = importlib.import_module(MATCHERS[name])

    def timed(work: Callable[[], Any]) -> tuple[float, Any]:
        start = time.process_time()
        result = work()
        return 1e3 * (time.process_time() - start), result

    def register(chosen: list[Rule]) -> Any:
        group = matcher.PatternMatcherPass()
        for rule in chosen:
            matcher.register_replacement(*rule, matcher.fwd_only, group)
        return group

    negation: Rule = lambda x: x.neg().neg(), lambda x: x * 1, [torch.empty(3)]
    register([negation]).apply(make_fx(negation[0], tracing_mode="fake")(torch.empty(3)))
    module = trace_llama(layers)
    figures: dict[str, float] = {"nodes": len(module.graph.nodes)}
    idle = register([negation])
    figures["a pass that matches nothing"], _ = timed(lambda: idle.apply(module.graph))
    figures["registering"], group = timed(lambda: register([*itertools.islice(rules(), count)]))
    figures["applying"], figures["rewrites"] = timed(lambda: group.apply(module.graph))
    figures["both"] = figures["registering"] + figures["applying"]
    if name == "graphopt":
        graph = trace_llama(layers).graph
        figures["PostGradPass, with the built-in rules"], _ = timed(lambda: PostGradPass()(graph))
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--rules", type=int, default=100)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--worker", choices=MATCHERS, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        print(json.dumps(measure(args.worker, args.layers, args.rules)))
        return
    runs: dict[str, list[dict[str, float]]] = {name: [] for name in MATCHERS}
    for _, name in itertools.product(range(args.rounds), MATCHERS):
        command = [sys.executable, *sys.argv, "--worker", name]
        runs[name].append(json.loads(subprocess.check_output(command)))
    ours, theirs = (
        {key: statistics.median(r[key] for r in of) for key in of[0]} for of in runs.values()
    )
    if not ours["rewrites"] == theirs["rewrites"] == 3 * args.layers:
        sys.exit(f"graphopt made {ours['rewrites']} rewrites, and Inductor {theirs['rewrites']}")
    print(f"{ours.pop('nodes'):.0f} nodes, {ours.pop('rewrites'):.0f} rewrites")
    for key, ms in ours.items():
        beside = (
            f", Inductor {theirs[key]:.1f} ms, ratio {theirs[key] / ms:.2f}"
            if key in theirs
            else ""
        )
        print(f"{key}: graphopt {ms:.1f} ms{beside}")


if __name__ == "__main__":
    main()
