#!/usr/bin/env python3
"""Tests graphopt on PyTorch's OpInfo samples, and prints the share of Core ATen that passes.

The first run records each ATen call that the samples make, with PyTorch's results: directly, in
place, in their backward passes and in the core decompositions. Calls on complex, sparse or FP8
tensors, or on one of over 2^20 elements, are left out. Later runs need only the cache and NumPy.

An overload passes if it has calls and each gives PyTorch's result: integers exactly, and floats
within the defaults of torch.testing.assert_close or the tolerance that the op's OpInfo states.
Where PyTorch promises less, the check does too: `empty` has only a type, and `topk` and unstable
sorts may break ties either way. A call that fails is graded:

  wrong     another result
  crashed   a signal or a hang
  refused   an error message
  rounding  not PyTorch's result, but as near as that to what PyTorch computes in f64

Arguments after `--` go to graphopt.
"""

import argparse
import fnmatch
import os
import re
import sys
import tempfile
from collections import Counter
from pathlib import Path

from opinfo.calls import DTYPES, Cache, Call, Index
from opinfo.compare import Grade, Verdict
from opinfo.runner import Runner, keep, spread

MAX_DETAIL_LENGTH = 300
GROUPS = {
    "core": "Core ATen",
    "kernel": "Other ops with a kernel",
    "composite": "Other composite ops",
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("graphopt", type=Path)
    add("ops", nargs="*", metavar="GLOB", help="ops or overloads, such as 'index*' or add.Tensor")
    add("--cache", type=Path, default=Path("build/opinfo"), help="where recorded calls are kept")
    add("--groups", nargs="+", choices=GROUPS, default=list(GROUPS))
    add("--dtypes", nargs="+", choices=DTYPES, default=["f32", "i64", "bool", "bf16"])
    add("--samples", type=int, metavar="N", help="at most N calls for each overload and dtype")
    add(
        "--edge-cases",
        action="store_true",
        help="use the OpInfos' reference inputs instead: NaN, infinities, extremes, mixed dtypes",
    )
    add("--device", default="cpu")
    add("--write-back", action="store_true", help="run what `opt -o out.pt2` writes in PyTorch")
    add("--show", type=int, default=1, metavar="N", help="failing calls to show for each overload")
    add("--keep", type=Path, metavar="DIR", help="write the calls that are shown there, as files")
    add(
        "--at-least",
        type=float,
        metavar="PERCENT",
        help="succeed if this share of Core ATen passes; without it, every overload must pass",
    )
    split = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    args = parser.parse_intermixed_args(sys.argv[1:split])
    args.flags = sys.argv[split + 1 :] + ([] if args.write_back else ["--device", args.device])
    if not args.graphopt.is_file():
        parser.error(f"{args.graphopt} is not a file")
    if args.samples is not None and args.samples < 1:
        parser.error("--samples must be at least 1")
    if args.at_least is not None and (args.ops or args.edge_cases or "core" not in args.groups):
        parser.error("--at-least needs all of Core ATen")
    return args


def load_indexes(cache: Cache, dtypes: list[str]) -> list[Index]:
    for dtype in dtypes:
        if not cache.has(dtype):
            # Samples with no degrees of freedom make PyTorch's C++ code warn by the hundred.
            os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
            from opinfo.record import record  # Imported here, since PyTorch is slow to load.

            record(cache, dtype)
    return [cache.index(dtype) for dtype in dtypes]


def select(indexes: list[Index], args: argparse.Namespace) -> dict[str, list[str]]:
    """Gives the overloads to test, by group."""
    core = set(indexes[0].core)
    composite = {op for index in indexes for op in index.composite} - core
    kernel = {op for index in indexes for op in index.recorded} - core - composite
    if args.edge_cases:  # Most OpInfos have none.
        core &= {op for index in indexes for op in index.recorded}
    groups = {"core": core, "kernel": kernel, "composite": composite}

    def matches(op: str, glob: str) -> bool:
        glob = glob.removeprefix("aten.")
        return fnmatch.fnmatchcase(op, glob) or fnmatch.fnmatchcase(op.partition(".")[0], glob)

    for glob in args.ops:
        if not any(matches(op, glob) for group in args.groups for op in groups[group]):
            print(f"no recorded overload matches {glob}", file=sys.stderr)
    return {
        group: sorted(op for op in groups[group] if any(matches(op, g) for g in args.ops or "*"))
        for group in args.groups
    }


def distinct_first(failures: list[tuple[Call, Verdict]]) -> list[tuple[Call, Verdict]]:
    """Orders failures so that the first few show different faults, the worst and smallest first."""
    ranked: list[tuple[int, int, int, Call, Verdict]] = []
    seen: Counter[str] = Counter()
    for call, verdict in sorted(failures, key=lambda pair: len(pair[0].text)):
        kind = re.sub(r"\[.*?\]|-?\d[\d.e+-]*", "", verdict.detail)
        ranked.append((seen[kind], -verdict.grade, len(ranked), call, verdict))
        seen[kind] += 1
    return [(call, verdict) for *_, call, verdict in sorted(ranked)]


def check(op: str, calls: list[Call], runner: Runner, args: argparse.Namespace) -> Grade:
    """Prints what fails, and gives the worst grade."""
    tried = list(runner.run(calls))
    failures = [(call, verdict) for call, verdict in tried if verdict.grade != Grade.PASSED]
    if not failures:
        return Grade.PASSED
    counts = Counter(verdict.grade for _, verdict in failures)
    summary = ", ".join(f"{counts[grade]} {grade.name.lower()}" for grade in sorted(counts)[::-1])
    print(f"FAIL {op}: {summary} of {len(tried)}{' tried' if len(tried) < len(calls) else ''}")
    for number, (call, verdict) in enumerate(distinct_first(failures)[: args.show]):
        print(f"    {call.text}")
        print(f"    {verdict.grade.name.lower()}: {verdict.detail[:MAX_DETAIL_LENGTH]}", flush=True)
        if args.keep:
            keep(call, verdict, args.keep / f"{op}.{number}")
    return max(counts)


def main() -> int:
    args = parse_arguments()
    cache = Cache(args.cache, args.edge_cases)
    indexes = load_indexes(cache, args.dtypes)
    left_out = {op: reason for index in indexes for op, reason in index.left_out.items()}
    groups = {group: ops for group, ops in select(indexes, args).items() if ops}
    if not groups:
        return 2

    shares, lines = {}, []
    with tempfile.TemporaryDirectory() as scratch:
        runner = Runner(args.graphopt.resolve(), args.flags, Path(scratch), args.write_back)
        for group, ops in groups.items():
            print(f"== {GROUPS[group]}")
            outcomes: Counter[str] = Counter()
            call_count = 0
            for op in ops:
                lists = (spread(cache.calls(dtype, op), args.samples) for dtype in args.dtypes)
                if calls := [call for of_dtype in lists for call in of_dtype]:
                    outcomes[check(op, calls, runner, args).name.lower()] += 1
                else:
                    print(f"FAIL {op}: {left_out.get(op, 'no sample calls it')}")
                    outcomes["untested"] += 1
                call_count += len(calls)
            passed = outcomes.pop("passed", 0)
            shares[group] = 100 * passed / len(ops)
            rest = "".join(f", {count} {outcome}" for outcome, count in sorted(outcomes.items()))
            lines.append(
                f"{GROUPS[group]}: {passed} of {len(ops)} overloads pass ({shares[group]:.1f}%)"
                f"{rest}; {call_count} calls"
            )
    where = "written back" if args.write_back else f"on {args.device}"
    print(
        f"== torch {indexes[0].torch_version}, {' '.join(args.dtypes)}, {where}", *lines, sep="\n"
    )
    if args.at_least is not None:
        return 0 if shares["core"] >= args.at_least else 1
    return 0 if min(shares.values()) == 100 else 1


if __name__ == "__main__":
    sys.exit(main())
