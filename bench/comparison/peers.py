"""Times and measures PyTorch at its best."""

import ctypes
import functools
import os
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch import Tensor, nn

from .case import Call


def set_up(cache: Path, threads: int) -> None:
    # Inductor keeps its precompiled header among the temporary files.
    cache.mkdir(parents=True, exist_ok=True)
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = tempfile.tempdir = str(cache)
    torch.set_num_threads(threads)
    # graphopt never turns f32 into TF32.
    torch.backends.cudnn.allow_tf32 = False
    # glibc would return each large result to the kernel, and the next call would fault it in again.
    trim_threshold, mmap_max = -1, -4
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(mmap_max, 0)
        mallopt(trim_threshold, -1)


def inductor_isa() -> str:
    """Stops if Inductor's probe of the C++ compiler failed, after which it writes scalar code."""
    from torch._inductor import cpu_vec_isa

    isa = cpu_vec_isa.pick_vec_isa()
    if isa is cpu_vec_isa.invalid_vec_isa:
        sys.exit(
            "Inductor writes scalar code here, so a comparison with it would be unfair. With "
            "conda-forge's PyTorch, set LD_PRELOAD to lib/libsleef.so in its environment."
        )
    return str(isa)


def eager_and_compiled(module: nn.Module, inputs: tuple[Tensor, ...]) -> dict[str, Call | None]:
    compiled = torch.compile(module, fullgraph=True, dynamic=False)
    return {
        "eager": functools.partial(module, *inputs),
        "torch.compile": functools.partial(compiled, *inputs),
    }


def time_ms(call: Call, device: str, runs: int) -> list[float]:
    """One time for each run, after one to warm up."""
    if device == "cuda":
        # Nothing waits between runs, so Python's share overlaps the GPU's.
        marks = [torch.cuda.Event(enable_timing=True) for _ in range(runs + 1)]
        for mark in marks:
            call()
            mark.record()
        torch.cuda.synchronize()
        return [start.elapsed_time(end) for start, end in zip(marks, marks[1:], strict=False)]
    times = []
    for _ in range(runs + 1):
        start = time.perf_counter()
        call()
        times.append(1e3 * (time.perf_counter() - start))
    return times[1:]


def activation_bytes(call: Call, device: str) -> int:
    """The most that a call holds at once, beyond what was there before."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        call()
    events = profile.profiler.kineto_results.events()
    held = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        if event.name() == "[memory]":
            held += event.nbytes()
            peak = max(peak, held)
    return peak


def copy_gb_per_s(device: str) -> float:
    """Bytes read plus bytes written, in a copy far larger than any cache."""
    source = torch.ones(1 << (28 if device == "cuda" else 26), device=device)
    target = torch.empty_like(source)
    return 2 * source.nbytes / min(time_ms(lambda: (target.copy_(source),), device, 10)) / 1e6
