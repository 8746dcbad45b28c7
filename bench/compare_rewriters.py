#!/usr/bin/env python3
"""Measures graphopt's rewriter beside MLIR's and PyTorch's, and holds it to its targets.

    bench/compare_rewriters.py [--python PYTHON_WITH_TORCH]

Everything runs in turn, on one thread. A peer that is not installed is shown as missing. The exit
status is 1 if a target is missed, or if a peer did not make the expected rewrites.
"""

import argparse
import json
import operator
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from rewriters import WrongResult, command, mlir

FAMILIES = ("chain", "fan_out", "far_scale", "residual", "one_point")
PEERS = ("mlir", "inductor", "load")
COMPARISONS = {"<": operator.lt, "<=": operator.le, ">=": operator.ge}
HERE = Path(__file__).resolve().parent
DEFAULT_BENCH = HERE.parent / "build/bin/graphopt_bench_rewrite"


@dataclass
class Sizes:
    """In nodes. graphopt_bench_rewrite has graphs of 1,000, 100,000 and 1,000,000."""

    compared: int
    largest: int
    pt2: int


FULL = Sizes(compared=100_000, largest=1_000_000, pt2=10_000)
SMALL = Sizes(compared=1000, largest=1000, pt2=260)


@dataclass
class Row:
    name: str
    figures: str
    value: float | str  # or why there is none
    comparison: str
    target: float

    def verdict(self, sizes: Sizes) -> str:
        if isinstance(self.value, str):
            return self.value
        if sizes != FULL:
            return "not judged"
        return "met" if COMPARISONS[self.comparison](self.value, self.target) else "MISSED"


def run(*given: object) -> str:
    words = [str(word) for word in given]
    print("running", " ".join(words), file=sys.stderr, flush=True)
    paths = os.pathsep.join(filter(None, [str(HERE), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": paths}
    try:
        done = subprocess.run(words, capture_output=True, text=True, env=environment, check=False)
    except OSError as error:
        sys.exit(f"cannot run {words[0]}: {error.strerror}")
    if done.returncode != 0:
        sys.exit(f"{done.stderr}{words[0]} failed with status {done.returncode}")
    return done.stdout


def absent_peers(args: argparse.Namespace) -> dict[str, str]:
    """The peers that will not run, each with the reason."""
    absent = {}
    if not shutil.which(args.mlir_opt):
        absent["mlir"] = f"missing: {args.mlir_opt}"
    probe = "import importlib.util; print(importlib.util.find_spec('torch') is not None)"
    if run(args.python, "-c", probe).strip() != "True":
        absent |= dict.fromkeys(("inductor", "load"), "missing: torch")
    return absent | dict.fromkeys(args.skip, "skipped")


class Ours:
    """Runs of graphopt_bench_rewrite, round after round, so that a busy spell spoils no one alone.

    Each has its own process, and so does not inherit the heap that a larger graph left.
    """

    def __init__(self, args: argparse.Namespace, sizes: Sizes, pt2: Path | None) -> None:
        self.more_rules = f"RewriteWithMoreRules/{sizes.compared}"
        self.peak_memory = f"PeakMemory/{sizes.largest}/iterations:1"
        both = sorted({sizes.compared, sizes.largest})
        names = [self.more_rules, *(f"Rewrite/{name}/{size}" for name in FAMILIES for size in both)]
        names = [*names, *(["Load"] if pt2 else [])] * args.repeats + [self.peak_memory]
        bench = [args.bench, "--benchmark_format=json", *([f"--pt2={pt2}"] if pt2 else [])]
        self.runs = [
            json.loads(run(*bench, f"--benchmark_filter=^{name}$"))["benchmarks"][0]
            for name in names
        ]
        for result in self.runs:
            if result.get("error_occurred"):
                sys.exit(f"{result['name']}: {result['error_message']}")

    def median(self, name: str, field: str = "cpu_time") -> float:
        """Times are in milliseconds."""
        return statistics.median(float(each[field]) for each in self.runs if each["name"] == name)


def speedup(name: str, ours: float, theirs: float | str, unit: str, target: float) -> Row:
    name = f"speed-up over {name}"
    if isinstance(theirs, str):
        return Row(name, f"{ours:.2f} {unit}", theirs, ">=", target)
    return Row(name, f"{ours:.2f} against {theirs:.2f} {unit}", theirs / ours, ">=", target)


def compare_with_peers(
    args: argparse.Namespace, sizes: Sizes, folder: Path
) -> tuple[Ours, list[Row]]:
    def in_torch(module: str, *words: object) -> str:
        return run(args.python, "-m", f"rewriters.{module}", *words)

    absent = absent_peers(args)
    pt2 = args.pt2
    if pt2 is None and "load" not in absent:
        pt2 = folder / "chain.pt2"
        in_torch("pt2", "write", pt2, sizes.pt2)
    ours = Ours(args, sizes, pt2)

    chain = f"Rewrite/chain/{sizes.compared}"
    # MLIR reports wall time, and the drivers of PyTorch CPU time.
    wall_us, cpu_us = (
        1e3 * ours.median(chain, clock) / ours.median(chain, "nodes")
        for clock in ("real_time", "cpu_time")
    )
    nodes, repeats = sizes.compared, args.repeats
    mlir_us = absent.get("mlir") or mlir.us_per_node(args.mlir_opt, nodes, repeats, folder)
    command_us = command.us_per_node(args.bench.with_name("graphopt"), nodes, repeats, folder)
    inductor_us = absent.get("inductor") or float(in_torch("inductor", nodes, repeats))
    load_ms = absent.get("load") or float(in_torch("pt2", "load", pt2, sizes.pt2))
    return ours, [
        speedup("MLIR's --canonicalize", wall_us, mlir_us, "µs a node", 1),
        speedup("MLIR, through the command", command_us, mlir_us, "µs a node", 1.5),
        speedup("Inductor's hand patterns", cpu_us, inductor_us, "µs a node", 20),
        speedup("torch.export.load", ours.median("Load"), load_ms, "ms", 50)
        if pt2
        else Row("speed-up over torch.export.load", "", load_ms, ">=", 50),
    ]


def own_rows(ours: Ours, sizes: Sizes) -> list[Row]:
    def growth(name: str, before: str, after: str, comparison: str, target: float) -> Row:
        first, second = ours.median(before), ours.median(after)
        return Row(name, f"{first:.0f} to {second:.0f} ms", second / first, comparison, target)

    rows = [
        growth(
            f"{name}: ten times the size",
            f"Rewrite/{name}/{sizes.compared}",
            f"Rewrite/{name}/{sizes.largest}",
            "<=",
            15,
        )
        for name in FAMILIES
        if sizes.largest > sizes.compared
    ]
    chain = f"Rewrite/chain/{sizes.compared}"
    rows.append(growth("1,000 more rules", chain, ours.more_rules, "<", 1.5))
    peak = ours.median(ours.peak_memory, "bytes_per_node")
    rows.append(Row("peak heap bytes a node", f"at {sizes.largest:,} nodes", peak, "<", 500))
    return rows


def print_table(rows: list[Row], sizes: Sizes) -> None:
    lines = [["measure", "figures", "result", "target", "verdict"]]
    for row in rows:
        value = "" if isinstance(row.value, str) else f"{row.value:.2f}"
        target = f"{row.comparison} {row.target:g}"
        lines.append([row.name, row.figures, value, target, row.verdict(sizes)])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    for line in lines:
        print("|", " | ".join(map(str.ljust, line, widths)), "|")


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--python", default=sys.executable, help="an interpreter with torch")
    parser.add_argument("--mlir-opt", default="mlir-opt-19")
    parser.add_argument("--bench", type=Path, default=DEFAULT_BENCH, help="graphopt's benchmark")
    parser.add_argument("--pt2", type=Path, help="a 10,000-node chain, to spare exporting one")
    parser.add_argument("--skip", nargs="+", action="extend", default=[], choices=PEERS)
    parser.add_argument("--small", action="store_true", help="tiny graphs, to try the script")
    parser.add_argument("--repeats", type=int, default=3, help="runs to take the median of")
    args = parser.parse_args()
    if args.repeats < 1:
        parser.error("--repeats must be at least 1")
    if args.small and args.pt2:
        parser.error("--small exports its own chain, and takes no --pt2")
    return args


def main() -> int:
    args = parse_args()
    sizes = SMALL if args.small else FULL
    with tempfile.TemporaryDirectory() as folder:
        try:
            ours, rows = compare_with_peers(args, sizes, Path(folder))
        except WrongResult as error:
            sys.exit(str(error))
    rows += own_rows(ours, sizes)
    print_table(rows, sizes)
    return int(any(row.verdict(sizes) == "MISSED" for row in rows))


if __name__ == "__main__":
    sys.exit(main())
