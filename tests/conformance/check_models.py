#!/usr/bin/env python3
"""Runs graphopt on some thirty architectures at toy sizes, and compares with eager PyTorch.

Each is exported in four forms: `default`, as torch.export leaves it; `core`, in Core ATen;
`dynamic`, run at another size than it was exported at; and `joint`, with a loss and its backward
pass. The forms `eager`, `eager_core` and `eager_dynamic` are the first three with attention that is
written out. A case is written once, which needs torch and transformers. Checking needs only NumPy.

A result may be off by 1e-5 of its norm, or by ten times the distance between PyTorch's own in f32
and in f64. A written `.pt2` must also have the original's parameters and gradients, and with no
rule its nodes. Arguments after `--` go to graphopt.
"""

import argparse
import fnmatch
import functools
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from opinfo.arguments import make_parser, parse
from opinfo.calls import Failure, Tensor
from opinfo.compare import values
from opinfo.tensor_files import read_tensors

FORMS = ["default", "core", "dynamic", "joint"]
EAGER_FORMS = {"eager": "default", "eager_core": "core", "eager_dynamic": "dynamic"}
LEAST_SHARE_RAISED = 0.95
# Holds PyTorch's error in place of a case, so that the export is not tried again.
NOT_EXPORTED = "not_exported.txt"


def export_missing(folder: Path, globs: list[str], forms: list[str]) -> None:
    # Imported here, since PyTorch is slow to load.
    from models.architectures import ARCHITECTURES
    from models.cases import Architecture

    for name in ARCHITECTURES:
        cases = {form: folder / name / form for form in forms if is_selected(name, globs)}
        missing = {form: case for form, case in cases.items() if not is_written(case)}
        if not missing:
            continue
        print(f"exporting {name}", file=sys.stderr)
        architecture = functools.cache(functools.partial(Architecture, name))
        for form, case in missing.items():
            try:
                architecture(form in EAGER_FORMS).write(EAGER_FORMS.get(form, form), case)
            except Exception as error:  # Export has no error type of its own.
                case.mkdir(parents=True, exist_ok=True)
                (case / NOT_EXPORTED).write_text(f"{type(error).__name__}: {error}\n")


def is_selected(name: str, globs: list[str]) -> bool:
    return any(fnmatch.fnmatchcase(name, glob) for glob in globs or ["*"])


def is_written(case: Path) -> bool:
    return (case / "case.json").exists() or (case / NOT_EXPORTED).exists()


def mismatch(got: Tensor | None, want: Tensor, tolerance: float) -> str | None:
    if got is None:
        return "is missing"
    if got[:2] != want[:2]:
        return f"is {got.dtype}{list(got.shape)}, expected {want.dtype}{list(want.shape)}"
    if got.data == want.data:
        return None
    found, expected = values(got).astype("f8"), values(want).astype("f8")
    error, norm = np.linalg.norm(found - expected), np.linalg.norm(expected)
    if error <= tolerance * norm:  # False for NaN.
        return None
    return f"is off by {error:.3g} with a norm of {norm:.3g}; {tolerance:.3g} of that is allowed"


def call(*command: str | Path) -> None:
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode != 0:
        raise Failure(f"exit status {done.returncode}: {done.stderr.strip()}")


def results(case: Path, args: argparse.Namespace, scratch: Path) -> dict[str, Tensor]:
    graphopt, model = args.graphopt.resolve(), case / "model.pt2"
    inputs, outputs = case / "inputs.safetensors", scratch / "outputs.safetensors"
    if args.through:
        rewritten = scratch / f"rewritten.{args.through}"
        call(graphopt, "opt", model, "-o", rewritten, *args.flags)
        model = rewritten
    if args.through != "pt2":
        files = ("--inputs", inputs, "--outputs", outputs)
        call(graphopt, "run", model, *files, "--device", args.device, *args.flags)
        return read_tensors(outputs)
    from opinfo.write_back import run_in_pytorch  # Imported here, since PyTorch is slow to load.

    return run_in_pytorch(model, read_tensors(inputs))


def check(case: Path, args: argparse.Namespace, scratch: Path) -> None:
    got, expected = results(case, args, scratch), read_tensors(case / "expected.safetensors")
    tolerances = json.loads((case / "case.json").read_text())["tolerance"]
    problems = [
        f"{name} {problem}"
        for name, want in expected.items()
        if (problem := mismatch(got.get(name), want, tolerances[name]))
    ]
    if args.through == "pt2":
        from models.written import differences  # Imported here, since PyTorch is slow to load.

        bare = scratch / "bare.pt2"
        call(args.graphopt.resolve(), "opt", case / "model.pt2", "-o", bare, "--disable", "*")
        problems += differences(case, scratch / "rewritten.pt2", bare, tolerances)
    if problems:
        raise Failure(f"{problems[0]} (and {len(problems) - 1} more)")


def main() -> int:
    parser = make_parser(__doc__)
    add = parser.add_argument
    add("models", nargs="*", metavar="GLOB", help="architectures, such as t5 or 'gpt*'")
    add("--cases", type=Path, default=Path("build/models"), help="where the cases are kept")
    add("--forms", nargs="+", choices=[*FORMS, *EAGER_FORMS], default=FORMS)
    add("--through", choices=["pb", "graph", "pt2"], help="run what `opt` writes; pt2, in PyTorch")
    add("--sites", action="store_true", help="with pt2, count the layers that were raised")
    add("--no-export", action="store_true", help="check only the cases that are there")
    add("--no-skip", action="store_true", help="fail if PyTorch cannot export a case")
    args = parse(parser)
    if args.sites and args.through != "pt2":
        parser.error("--sites needs --through pt2")

    if not args.no_export:
        export_missing(args.cases, args.models, args.forms)
    names = sorted(
        path.name for path in args.cases.glob("*") if is_selected(path.name, args.models)
    )
    cases = [args.cases / name / form for name in names for form in args.forms]
    passed = failed = skipped = 0
    sites: dict[str, dict[str, Any]] = {form: {} for form in args.forms}
    with tempfile.TemporaryDirectory() as scratch:
        for case in filter(is_written, cases):
            label = case.relative_to(args.cases)
            if not (case / "case.json").exists():
                reason = (case / NOT_EXPORTED).read_text().partition("\n")[0]
                print(f"SKIP {label}: PyTorch failed on it: {reason}")
                skipped += 1
                continue
            try:
                check(case, args, Path(scratch))
                passed += 1
                if args.sites:
                    from models.sites import written_out

                    both = case / "model.pt2", Path(scratch, "rewritten.pt2")
                    sites[case.name][case.parent.name] = tuple(map(written_out, both))
            except Failure as problem:
                print(f"FAIL {label}: {problem}", flush=True)
                failed += 1
    if args.sites:
        from models.sites import print_table

        if (share := print_table(sites)) < LEAST_SHARE_RAISED:
            print(f"FAIL: only {share:.0%} of one form's layers were raised")
            failed += 1
    where = "written back" if args.through == "pt2" else f"on {args.device}"
    print(f"models {where}: {passed} passed, {failed} failed, {skipped} skipped")
    return 0 if passed and not failed and not (skipped and args.no_skip) else 1


if __name__ == "__main__":
    sys.exit(main())
