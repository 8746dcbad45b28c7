#!/usr/bin/env python3
"""Times graphopt, PyTorch eager and torch.compile in turn on the same work.

Each figure is the least over all rounds, so that a busy neighbour cannot spoil one runner alone.
Needs torch and numpy. GPT-2 and ResNet-50 need transformers, the FP8 peer of llama_mlp torchao, and
the chart matplotlib; what is missing is shown as missing. The exit status is 1 if graphopt fails
or disagrees with eager.
"""

import argparse
import functools
import math
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from comparison import peers, report
from comparison.case import Case, Outputs, Sizes
from comparison.command import CommandError, Exported
from comparison.models import MODELS, small_mlp
from comparison.workloads import WORKLOADS

CASES = WORKLOADS | MODELS
ROOT = Path(__file__).resolve().parents[1]
# How long each runner is timed for in a round.
TURN_MS = 300


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def worst_error(actual: Outputs, expected: Outputs) -> float:
    if [(one.shape, one.dtype) for one in actual] != [(one.shape, one.dtype) for one in expected]:
        return math.inf
    errors = []
    for got, wanted in zip(actual, expected, strict=True):
        wide = wanted.detach().float()
        distance = (got.detach().to(wide.device).float() - wide).norm() / wide.norm()
        errors.append(float(distance.nan_to_num(math.inf, math.inf)))
    return max(errors)


def export(case: Case, name: str, args: argparse.Namespace) -> Exported:
    flags = ["--device", args.device, "--threads", str(args.threads)]
    return Exported(case, args.files / name, args.graphopt, flags)


def prepare(
    case: Case, row: report.Row, args: argparse.Namespace
) -> dict[str, Callable[[int], float]]:
    """Checks each runner's results. Gives a function for each that times a number of runs."""
    exported = export(case, row.name, args)
    module = case.module.to(args.device)
    inputs = tuple(tensor.to(args.device) for tensor in case.inputs)
    calls = (case.peers or peers.eager_and_compiled)(module, inputs)
    # Every runner's first call starts from the state that was exported.
    state = [(buffer, buffer.clone()) for buffer in module.buffers()]
    timers: dict[str, Callable[[int], float]] = {}
    results: dict[str, Outputs] = {}
    for runner, call in calls.items():
        if call is None or runner in args.without:
            row.absent[runner] = "left out" if call else "missing"
            continue
        for buffer, value in state:
            buffer.copy_(value)
        try:
            results[runner] = call()
        except Exception as error:  # A compiler can fail in any way, and the others go on.
            note(f"{row.name}: {runner} failed: {error}")
            row.absent[runner] = "failed"
            continue
        timers[runner] = functools.partial(
            lambda call, runs: min(peers.time_ms(call, args.device, runs)), call
        )
        if runner == "eager" and row.is_model:
            row.activation_bytes[runner] = peers.activation_bytes(call, args.device)

    for runner, flags in {"graphopt": case.flags, **case.variants}.items():
        try:
            results[runner] = exported.outputs(flags)
            plan = exported.plan(flags)
        except CommandError as error:
            note(f"{row.name}: {error}")
            row.absent[runner] = "failed"
            continue
        timers[runner] = functools.partial(exported.least_ms, flags)
        row.activation_bytes[runner] = plan["peak_bytes"] - exported.given_bytes
        if runner == "graphopt":
            row.moved_bytes = sum(s["bytes_read"] + s["bytes_written"] for s in plan["steps"])

    for runner, outputs in results.items() if "eager" in results else ():
        row.errors[runner] = worst_error(outputs, results["eager"])
        if row.errors[runner] <= case.tolerance:
            continue
        note(f"{row.name}: {runner} is {row.errors[runner]:.2g} from eager")
        # Inductor drops roundings, which must not cost it its place in the table.
        if runner.startswith("graphopt"):
            row.absent[runner] = "wrong"
            del timers[runner]
    return timers


def measure(name: str, args: argparse.Namespace) -> report.Row:
    row = report.Row(name, is_model=name in MODELS)
    torch.manual_seed(0)
    torch.compiler.reset()
    try:
        case = CASES[name](Sizes(gpu=args.device == "cuda", small=args.small))
    except ImportError as error:
        note(f"{name}: {error}")
        row.absent["eager"] = "missing"
        return row
    timers = prepare(case, row, args)
    for _ in range(args.rounds):
        for runner, timer in timers.items():
            least = row.ms.get(runner, math.inf)
            runs = min(max(round(TURN_MS / max(least, 1e-3)), 2), 100)
            row.ms[runner] = min(least, timer(runs))
    note(f"{name}: " + ", ".join(f"{runner} {row.time(runner)} ms" for runner in row.ms))
    return row


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--graphopt", type=Path, default=ROOT / "build/bin/graphopt")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--cases", nargs="+", choices=CASES, help="llama_mlp is a default on cuda")
    parser.add_argument("--without", nargs="+", choices=["torch.compile", "torchao"], default=[])
    parser.add_argument("--small", action="store_true", help="tiny sizes, to try the script")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="an .svg or .png to draw")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="leave the programs there")
    cache = Path.home() / ".cache/graphopt/inductor"
    parser.add_argument("--cache", type=Path, default=cache, metavar="DIR", help="Inductor's")
    args = parser.parse_args()
    if not args.graphopt.is_file():
        parser.error(f"{args.graphopt} is not a file")
    if min(args.threads, args.rounds) < 1:
        parser.error("--threads and --rounds must be at least 1")
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU")
    args.graphopt = args.graphopt.resolve()
    args.cases = args.cases or [n for n in CASES if n != "llama_mlp" or args.device == "cuda"]
    return args


def main() -> int:
    args = parse_arguments()
    with tempfile.TemporaryDirectory() as scratch:
        args.files = args.keep or Path(scratch)
        peers.set_up(args.cache.resolve(), args.threads)
        title = torch.cuda.get_device_name() if args.device == "cuda" else f"{args.threads} threads"
        title += f", torch {torch.__version__}"
        if args.device == "cpu" and "torch.compile" not in args.without:
            title += f", Inductor with {peers.inductor_isa()}"
        rows = [measure(name, args) for name in args.cases]
        print(title, end="\n\n")
        report.print_tables(rows, peers.copy_gb_per_s(args.device))
        try:
            mlp = export(small_mlp(), "small_mlp", args)
            first = min(mlp.first_result_ms() for _ in range(2 * args.rounds))
        except CommandError as error:
            sys.exit(str(error))
        print(f"From the command to the first result of a small MLP: {first:.0f} ms.")
    if args.chart:
        try:
            report.draw(rows, title, args.chart)
        except ImportError as error:
            note(f"No chart: {error}")
    return int(any(runner.startswith("graphopt") for row in rows for runner in row.absent))


if __name__ == "__main__":
    sys.exit(main())
