#!/usr/bin/env python3
"""Writes the table that ends docs/rules.md, with the prover's verdicts.

It fails if a rule is refuted, or if the table has a proof that is now lost. With --check it writes
nothing, and also fails if the table is out of date.
"""

import argparse
import difflib
import json
import re
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
HEADER = "| File | Phases | Numerics | Proved | Tested |\n|---|---|---|---|---|\n"


def verdicts(graphopt: str) -> dict[str, str]:
    done = subprocess.run(
        [graphopt, "rules", "prove", "--json"], stdout=subprocess.PIPE, text=True, check=False
    )
    proofs = json.loads(done.stdout)["rules"] if done.stdout else []
    if done.returncode != 0:
        sys.exit(
            "\n".join(
                f"{p['name']}: {p['reason']}\n{p['counterexample']}"
                for p in proofs
                if "counterexample" in p
            )
        )
    return {proof["name"]: proof["verdict"] for proof in proofs}


def table(graphopt: str) -> str:
    listed = subprocess.check_output([graphopt, "rules", "list"], text=True)
    verdict = verdicts(graphopt)
    rows: dict[tuple[Path, str, str], list[str]] = defaultdict(list)
    paths = {
        name: path.relative_to(ROOT)
        for path in ROOT.glob("patterns/rules/**/*.rules")
        for name in re.findall(r"^rule (\S+)", path.read_text(encoding="utf-8"), re.MULTILINE)
    }
    for name, numerics, phases in re.findall(r"(\S+) +(\w+) +(.+?) +\S+:\d+:\d+\n", listed):
        rows[paths[name], phases, numerics].append(name)

    def those(names: list[str], wanted: str) -> str:
        return ", ".join(f"`{name}`" for name in names if verdict[name] == wanted)

    return HEADER + "".join(
        f"| [{file.name}](../{file}) | {phases} | {numerics} | "
        f"{those(names, 'proved')} | {those(names, 'tested')} |\n"
        for (file, phases, numerics), names in rows.items()
    )


def column(document: str, number: int) -> set[str]:
    rows = document.partition(HEADER)[2].splitlines()
    return {name for row in rows for name in re.findall(r"`(.+?)`", row.split("|")[number])}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("graphopt", help="the path of the command")
    parser.add_argument("--check", action="store_true")
    args = parser.parse_args()
    path = ROOT / "docs" / "rules.md"
    old = path.read_text(encoding="utf-8")
    new = old.partition(HEADER)[0] + table(args.graphopt)
    if lost := column(old, 4) & column(new, 5):
        sys.exit(f"no longer proved: {', '.join(sorted(lost))}")
    if not args.check:
        path.write_text(new, encoding="utf-8")
    elif new != old:
        print(*difflib.unified_diff(old.splitlines(), new.splitlines(), n=0), sep="\n")
        sys.exit(f"docs/rules.md is out of date; run tools/dev/list_rules.py {args.graphopt}")


if __name__ == "__main__":
    main()
