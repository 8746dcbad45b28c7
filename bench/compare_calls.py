#!/usr/bin/env python3
"""What a call costs beside its kernels: host time, a new length, and peak memory in training."""

import argparse
import ctypes
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from comparison import llama
from torch import Tensor, nn

import graphopt

BACK_ENDS = ("graphopt", "inductor")
SHAPE = llama.Shape(hidden=256, inner=896, heads=4, kv_heads=2, vocabulary=8192, tokens=512)


def fastest_us(calls: dict[str, Callable[[], Any]], repeats: int) -> dict[str, float]:
    """Of each, in turns."""
    best = dict.fromkeys(calls, float("inf"))
    for _ in range(15):
        for name, call in calls.items():
            start = time.perf_counter()
            for _ in range(repeats):
                call()
            best[name] = min(best[name], 1e6 * (time.perf_counter() - start) / repeats)
    return best


def tensors() -> None:
    """A graph negates each of its inputs. Inputs and results each count as a tensor."""
    for count in (5, 50, 500, 5000):
        inputs = ", ".join(f"x{i}: f32[4]" for i in range(count))
        results = ", ".join(f"neg(x{i})" for i in range(count))
        run = graphopt.Executable(graphopt.parse(f"graph({inputs}) {{ return {results} }}"))
        given = {"torch": [torch.ones(4) for _ in range(count)]}
        arrays = {"NumPy": [x.numpy() for x in given["torch"]], **given}
        calls = {name: partial(run, *xs) for name, xs in arrays.items()}
        times = fastest_us(dict(calls), 5000 // count)
        each = ", ".join(f"{us / (2 * count):.2f} with {name}" for name, us in times.items())
        print(f"{2 * count} tensors, µs for each: {each}")


def tiny() -> None:
    x, y = torch.randn(2, 8).unbind()
    compiled = {
        name: torch.compile(lambda x, y: (x * y).relu(), backend=name) for name in BACK_ENDS
    }
    times = fastest_us({name: partial(f, x, y) for name, f in compiled.items()}, 2000)
    print("a tiny graph, µs a call:", ", ".join(f"{us:.1f} {name}" for name, us in times.items()))


class Growing(llama.Layer):
    """Its cache grows by one token in each call."""

    def attend(self, q: Tensor, k: Tensor, v: Tensor, position: Tensor | None) -> Tensor:
        self.cache: Tensor = torch.cat([self.cache, torch.stack([k, v])], dim=-2)
        return nn.functional.scaled_dot_product_attention(q, *self.cache, enable_gqa=True)


def lengths(depth: int = 8) -> None:
    x, rotation = torch.randn(1, 1, SHAPE.hidden), llama.rotations(SHAPE)[:, :1]
    for name in BACK_ENDS:
        layers = [Growing(SHAPE) for _ in range(depth)]
        for layer in layers:
            layer.cache = torch.randn(2, 1, SHAPE.kv_heads, 16, SHAPE.head_width)

        def step(x: Tensor, layers: list[Growing] = layers) -> Tensor:
            for layer in layers:
                x = layer(x, rotation)
            return x

        torch._dynamo.reset()
        compiled, times = torch.compile(step, backend=name), []
        for _ in range(200):
            start = time.perf_counter()
            with torch.no_grad():
                compiled(x)
            times.append(1e3 * (time.perf_counter() - start))
        print(f"a new length with {depth} layers, {name}: {statistics.median(times):.1f} ms")


def _resident_mib(field: str) -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


def peak_mib(back_end: str, depth: int) -> float:
    """The weights, and the most that a warm training step adds to the resident memory."""
    layers = nn.ModuleList(llama.Layer(SHAPE) for _ in range(depth))
    model = nn.ModuleList([layers, head := nn.Linear(SHAPE.hidden, SHAPE.vocabulary, bias=False)])
    x, rotation = torch.randn(2, SHAPE.tokens, SHAPE.hidden), llama.rotations(SHAPE)
    targets = torch.randint(SHAPE.vocabulary, (2 * SHAPE.tokens,))

    def loss(x: Tensor) -> Tensor:
        for layer in layers:
            x = layer(x, rotation)
        return nn.functional.cross_entropy(head(x).flatten(0, 1), targets)

    compiled = torch.compile(loss, backend=back_end)
    for _ in range(2):
        model.zero_grad()
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
        before = _resident_mib("VmRSS")
        compiled(x).backward()
    weights = sum(weight.nbytes for weight in model.parameters()) / 2**20
    return weights + _resident_mib("VmHWM") - before


def memory() -> None:
    # With this, glibc gives every tensor's memory back as soon as it is freed.
    environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536"}
    for depth in (4, 40):
        ours, theirs = (
            json.loads(
                subprocess.check_output(
                    [sys.executable, __file__, "--peak", name, str(depth)], env=environment
                )
            )
            for name in BACK_ENDS
        )
        print(f"training {depth} layers: {ours:.0f} MiB, {ours / theirs:.2f} times Inductor's")


def main() -> None:
    parts = {"tensors": tensors, "tiny": tiny, "lengths": lengths, "memory": memory}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--peak", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    if arguments.peak:
        print(peak_mib(arguments.peak[0], int(arguments.peak[1])))
        return
    for name in arguments.only:
        parts[name]()


if __name__ == "__main__":
    main()
