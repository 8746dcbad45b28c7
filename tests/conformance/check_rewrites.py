#!/usr/bin/env python3
"""Checks what `graphopt opt` leaves of each corpus case, and the bytes that plans move.

In each case fp8.delayed_amax fires as often as case.json says, no batch norm is left, and a second
`opt` fires nothing and writes the same bytes.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

# Room for scales and reduction scratch; one more pass over a tensor is far above it.
MAX_TRAFFIC_RATIO = 1.05


def call(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def case_problems(graphopt: Path, case: Path) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as scratch:
        once, twice, report = (Path(scratch, name) for name in ("1.pb", "2.pb", "report.json"))
        model, inputs = next(case.glob("model.*")), case / "inputs.safetensors"
        call(graphopt, "opt", model, "--inputs", inputs, "-o", once, "--report", report)
        first = json.loads(report.read_text())
        call(graphopt, "opt", once, "-o", twice, "--report", report)
        fired_again = json.loads(report.read_text())["rules"]
        # A report also counts the folds that only a run makes. The bytes show any other.
        fired_again.pop("fold.constants", None)
        if fired_again:
            yield f"a second opt fired {fired_again}"
        if once.read_bytes() != twice.read_bytes():
            yield "a second opt wrote other bytes"
    if left := [op for op in first["ops"] if "batch_norm" in op]:
        yield f"batch norm is left: {', '.join(left)}"
    fired = first["rules"].get("fp8.delayed_amax", 0)
    facts = json.loads((case / "case.json").read_text()).get("facts", {})
    if fired != facts.get("delayed_amax_sites", fired):
        yield f"fp8.delayed_amax fired {fired} times, expected {facts['delayed_amax_sites']}"


def traffic_problems(graphopt: Path, workload: Path, needed: int) -> Iterator[str]:
    plan = call(graphopt, "plan", workload, "--device", "cuda", "--json")
    moved = sum(step["bytes_read"] + step["bytes_written"] for step in json.loads(plan)["steps"])
    print(f"{workload.stem}: {moved} bytes, {moved / needed:.4f} times the {needed} needed")
    # Fewer bytes than are needed would mean that the plan miscounts.
    if not needed <= moved <= MAX_TRAFFIC_RATIO * needed:
        yield f"the ratio must be between 1 and {MAX_TRAFFIC_RATIO}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("graphopt", type=Path)
    parser.add_argument("corpus", type=Path, help="a folder that is searched for case.json")
    parser.add_argument("--workloads", type=Path, help="holds NAME.pt2 and needed_bytes.json")
    args = parser.parse_args()
    cases = sorted(path.parent for path in args.corpus.rglob("case.json"))
    if not cases:
        parser.error(f"no case in {args.corpus}")

    graphopt = args.graphopt.resolve()
    checks = [(case.name, case_problems(graphopt, case)) for case in cases]
    if args.workloads:
        for name, needed in json.loads((args.workloads / "needed_bytes.json").read_text()).items():
            checks.append(
                (name, traffic_problems(graphopt, args.workloads / f"{name}.pt2", needed))
            )
    failed = 0
    for name, check in checks:
        try:
            problems = list(check)
        except subprocess.CalledProcessError as error:
            problems = [f"graphopt {error.cmd[1]} exited with {error.returncode}"]
        for problem in problems:
            print(f"FAIL {name}: {problem}")
        failed += bool(problems)
    print(f"rewrites: {len(checks) - failed} passed, {failed} failed")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
