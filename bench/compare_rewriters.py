#!/usr/bin/env python3
"""Measures graphopt's rewriter beside MLIR's and PyTorch's, and holds it to its targets.

    python3 bench/compare_rewriters.py --peers DIR --python PYTHON_WITH_TORCH

DIR holds the peers' scripts: chain.py, bench_rewrite_mlir.py, bench_rewrite_torch.py and
bench_load.py. Everything runs in turn, on one thread. The exit status is 1 if a target is missed.
"""

import argparse
import json
import operator
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

SMALL, LARGE, PT2_NODES = 100_000, 1_000_000, 10_000
FAMILIES = ("chain", "fan_out", "far_scale", "residual", "one_point")
MORE_RULES = f"RewriteWithMoreRules/{SMALL}"
PEAK_MEMORY = f"PeakMemory/{LARGE}/iterations:1"
COMPARISONS = {"<": operator.lt, "<=": operator.le, ">=": operator.ge}
DEFAULT_BENCH = Path(__file__).resolve().parent.parent / "build/bin/graphopt_bench_rewrite"


@dataclass
class Row:
    name: str
    figures: str
    value: float | None  # None if the peer was skipped
    comparison: str
    target: float

    def verdict(self) -> str:
        if self.value is None:
            return "skipped"
        return "met" if COMPARISONS[self.comparison](self.value, self.target) else "MISSED"


def run_json(*command: object) -> dict[str, Any]:
    words = [str(word) for word in command]
    print("running", " ".join(words), file=sys.stderr, flush=True)
    try:
        done = subprocess.run(words, capture_output=True, text=True, check=False)
    except OSError as error:
        sys.exit(f"cannot run {words[0]}: {error.strerror}")
    if done.returncode != 0:
        sys.exit(f"{done.stderr}{words[0]} failed with status {done.returncode}")
    return dict(json.loads(done.stdout))


class Ours:
    """Runs of graphopt_bench_rewrite, round after round, so that a busy spell spoils no one alone.

    Each has its own process, and so does not inherit the heap that a larger graph left.
    """

    def __init__(self, args: argparse.Namespace, pt2: Path | None) -> None:
        names = [f"Rewrite/{name}/{size}" for name in FAMILIES for size in (SMALL, LARGE)]
        names = [MORE_RULES, *names, *(["Load"] if pt2 else [])] * args.repeats + [PEAK_MEMORY]
        command = [args.bench, "--benchmark_format=json", *([f"--pt2={pt2}"] if pt2 else [])]
        self.runs = [
            run_json(*command, f"--benchmark_filter=^{name}$")["benchmarks"][0] for name in names
        ]
        for run in self.runs:
            if run.get("error_occurred"):
                sys.exit(f"{run['name']}: {run['error_message']}")

    def median(self, name: str, field: str = "cpu_time") -> float:
        """Times are in milliseconds."""
        return statistics.median(float(run[field]) for run in self.runs if run["name"] == name)


def speedup(name: str, ours: float, theirs: float | None, unit: str, target: float) -> Row:
    if theirs is None:
        return Row(name, f"{ours:.2f} {unit}", None, ">=", target)
    return Row(name, f"{ours:.2f} against {theirs:.2f} {unit}", theirs / ours, ">=", target)


def peer_rows(args: argparse.Namespace, ours: Ours, pt2: Path | None) -> list[Row]:
    chain = f"Rewrite/chain/{SMALL}"
    # MLIR reports wall time, and the PyTorch scripts CPU time.
    wall_us, cpu_us = (
        1e3 * ours.median(chain, clock) / ours.median(chain, "nodes")
        for clock in ("real_time", "cpu_time")
    )
    repeats = f"--repeats={args.repeats}"
    mlir = inductor = None
    if "mlir" not in args.skip:
        script = args.peers / "bench_rewrite_mlir.py"
        found = run_json(
            sys.executable, script, f"--mlir-opt={args.mlir_opt}", f"--ops={SMALL}", repeats
        )
        mlir = found["results"][0]["pass_us_per_op"]
    if "inductor" not in args.skip:
        script = args.peers / "bench_rewrite_torch.py"
        found = run_json(args.python, script, "--engine=inductor-hand", f"--nodes={SMALL}", repeats)
        inductor = found["results"][0]["us_per_node"]
    rows = [
        speedup("speed-up over MLIR's --canonicalize", wall_us, mlir, "µs a node", 1),
        speedup("speed-up over Inductor's hand patterns", cpu_us, inductor, "µs a node", 20),
    ]
    if pt2:
        load_ms = None
        if "load" not in args.skip:
            found = run_json(args.python, args.peers / "bench_load.py", pt2, "--repeats=1")
            load_ms = 1e3 * found["load_cpu_s"]
        rows.append(
            speedup("speed-up over torch.export.load", ours.median("Load"), load_ms, "ms", 50)
        )
    return rows


def own_rows(ours: Ours) -> list[Row]:
    def growth(name: str, before: str, after: str, comparison: str, target: float) -> Row:
        first, second = ours.median(before), ours.median(after)
        return Row(name, f"{first:.0f} to {second:.0f} ms", second / first, comparison, target)

    rows = [
        growth(
            f"{name}: ten times the size",
            f"Rewrite/{name}/{SMALL}",
            f"Rewrite/{name}/{LARGE}",
            "<=",
            15,
        )
        for name in FAMILIES
    ]
    rows.append(growth("1,000 more rules", f"Rewrite/chain/{SMALL}", MORE_RULES, "<", 1.5))
    peak = ours.median(PEAK_MEMORY, "bytes_per_node")
    rows.append(Row("peak heap bytes a node", f"at {LARGE:,} nodes", peak, "<", 500))
    return rows


def print_table(rows: list[Row]) -> None:
    lines = [["measure", "figures", "result", "target", "verdict"]]
    for row in rows:
        value = "" if row.value is None else f"{row.value:.2f}"
        lines.append(
            [row.name, row.figures, value, f"{row.comparison} {row.target:g}", row.verdict()]
        )
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    for line in lines:
        print("|", " | ".join(map(str.ljust, line, widths)), "|")


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--peers", type=Path, help="the folder of the peers' scripts")
    parser.add_argument("--python", default=sys.executable, help="an interpreter with torch")
    parser.add_argument("--mlir-opt", default="mlir-opt-19")
    parser.add_argument("--bench", type=Path, default=DEFAULT_BENCH, help="graphopt's benchmark")
    parser.add_argument("--pt2", type=Path, help="a 10,000-node chain, to spare exporting one")
    parser.add_argument(
        "--skip", nargs="+", action="extend", default=[], choices=["mlir", "inductor", "load"]
    )
    parser.add_argument("--repeats", type=int, default=3, help="runs to take the median of")
    args = parser.parse_args()
    if args.repeats < 1:
        parser.error("--repeats must be at least 1")
    if args.peers is None and set(args.skip) != {"mlir", "inductor", "load"}:
        parser.error("--peers is needed, unless every peer is skipped")
    return args


def main() -> int:
    args = parse_args()
    with tempfile.TemporaryDirectory() as folder:
        pt2 = args.pt2
        if pt2 is None and "load" not in args.skip:
            pt2 = Path(folder) / "chain.pt2"
            run_json(args.python, args.peers / "chain.py", f"--nodes={PT2_NODES}", f"--out={pt2}")
        ours = Ours(args, pt2)
        rows = peer_rows(args, ours, pt2) + own_rows(ours)
    print_table(rows)
    return int(any(row.verdict() == "MISSED" for row in rows))


if __name__ == "__main__":
    sys.exit(main())
