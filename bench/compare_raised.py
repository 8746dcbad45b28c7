#!/usr/bin/env python3
"""Times models of transformers whose attention is written out, before and after graphopt.

`written` runs the exported program and what `opt` makes of it, both in plain PyTorch. `training`
runs both passes through the back end, beside the twin that calls scaled_dot_product_attention.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.profiler import ProfilerActivity, profile

MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "gpt2": ("GPT2Model", {"attn_pdrop": 0.0, "resid_pdrop": 0.0, "embd_pdrop": 0.0}),
    "llama": ("LlamaModel", {"intermediate_size": 2048, "num_key_value_heads": 4}),
}
VOCABULARY = 1024


class Model(nn.Module):
    def __init__(self, name: str, attention: str, args: argparse.Namespace) -> None:
        super().__init__()
        torch.manual_seed(0)
        kind = getattr(transformers, MODELS[name][0])
        sizes = {"hidden_size": 768, "num_attention_heads": 12, "num_hidden_layers": args.layers}
        tokens = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2}
        own = {"max_position_embeddings": args.tokens, "use_cache": False, **MODELS[name][1]}
        self.model = kind(
            kind.config_class(attn_implementation=attention, **sizes, **tokens, **own)
        )

    def forward(self, *inputs: Tensor) -> Any:
        return self.model(**dict(zip(("input_ids", "attention_mask"), inputs, strict=False)))[0]


def fastest_ms(functions: Sequence[Callable[[], object]], rounds: int) -> list[float]:
    """In turn, so that a busy spell spoils no one alone. With one thread it is CPU time."""
    clock = time.process_time if torch.get_num_threads() == 1 else time.perf_counter
    times: list[list[float]] = [[] for _ in functions]
    for _ in range(rounds + 1):
        for function, own in zip(functions, times, strict=True):
            start = clock()
            function()
            own.append(1e3 * (clock() - start))
    return [min(own[1:]) for own in times]


def peak_mb(function: Callable[[], object]) -> float:
    """Of what PyTorch's allocator hands out during a call."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as seen:
        function()
    events = [e for e in seen.profiler.kineto_results.events() if e.name() == "[memory]"]
    held = peak = 0
    for event in sorted(events, key=lambda e: e.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak / 1e6


def written(name: str, inputs: tuple[Tensor, ...], args: argparse.Namespace) -> str:
    program = torch.export.export(Model(name, "eager", args).eval(), inputs)
    with tempfile.TemporaryDirectory() as folder:
        before, after = Path(folder, "before.pt2"), Path(folder, "after.pt2")
        torch.export.save(program, before)
        subprocess.run([args.graphopt, "opt", before, "-o", after], check=True, capture_output=True)
        old, new = program.module(), torch.export.load(after).module()
    calls = [lambda: old(*inputs), lambda: new(*inputs)]
    with torch.no_grad():
        torch.testing.assert_close(new(*inputs), old(*inputs), atol=1e-4, rtol=1e-4)
        (slow, fast), (large, small) = fastest_ms(calls, args.rounds), map(peak_mb, calls)
    speed = f"{slow:.0f} to {fast:.0f} ms, {slow / fast:.2f} times as fast"
    return f"{speed}; {large:.0f} to {small:.0f} MB"


def training(name: str, inputs: tuple[Tensor, ...], args: argparse.Namespace) -> str:
    def step_of(attention: str) -> Callable[[], object]:
        model = Model(name, attention, args)
        run = torch.compile(model, backend="graphopt", dynamic=False)
        return lambda: torch.autograd.grad(run(*inputs).square().mean(), list(model.parameters()))

    torch._dynamo.reset()
    raised, twin = fastest_ms([step_of("eager"), step_of("sdpa")], args.rounds)
    return f"{raised:.0f} ms, and its twin {twin:.0f} ms: {twin / raised:.2f} times as fast"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--graphopt", type=Path, default=Path(__file__).resolve().parents[1] / "build/bin/graphopt")
    add("--models", nargs="+", choices=list(MODELS), default=list(MODELS))
    add("--parts", nargs="+", choices=["written", "training"], default=["written", "training"])
    add("--masks", nargs="+", choices=["none", "padded"], default=["none", "padded"])
    add("--tokens", type=int, default=2048)
    add("--layers", type=int, default=2)
    add("--rounds", type=int, default=3)
    args = parser.parse_args()
    tokens = torch.arange(args.tokens)[None] * 7 % VOCABULARY
    left_padded = (torch.arange(args.tokens)[None] >= args.tokens // 8).long()
    for part in args.parts:
        for name in args.models:
            for mask in args.masks:
                inputs = (tokens,) if mask == "none" else (tokens, left_padded)
                told = (written if part == "written" else training)(name, inputs, args)
                print(f"{part} {name}, mask {mask}: {told}", flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
