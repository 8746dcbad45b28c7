#!/usr/bin/env python3
"""Changes one constant, one op and one condition of each built-in rule, and proves the mutants.

A mutant that does not load or never fires is drawn again. One that is proved is another right rule.
Those that are only tested are the survivors.
"""

import argparse
import json
import random
import re
import resource
import signal
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

TRIES = 6
SECONDS = 8
PAIRS = (
    "add sub, mul div, amax amin, max min, maximum minimum, lt le, gt ge, eq ne, abs neg, "
    "exp exp2, sqrt rsqrt, sum mean, relu abs, sigmoid tanh, erf tanh, silu sigmoid, "
    "softmax log_softmax, cat stack, clamp_min clamp_max, reshape expand, clone neg, mm mul"
)
OTHER_OPS = {a: b for pair in PAIRS.split(", ") for a, b in (pair.split(), pair.split()[::-1])}
OTHER_OPS |= {"+": "-", "-": "+", "*": "/", "/": "*"}
OTHER_WORDS = {"True": "False", "False": "True", "f32": "bf16", "f16": "bf16", "f64": "f32"}
OTHER_TESTS = {"==": "!=", "!=": "==", "<": ">", ">": "<", "<=": ">", ">=": "<", "and": "or"}
NUMBER = r"(?<![\w.])\d+(?:\.\d*)?(?:e-?\d+)?(?![\w.])"

Edit = tuple[int, int, str]


def constants(body: str) -> Iterator[Edit]:
    for found in re.finditer(NUMBER, body):
        text = found[0]
        yield (
            *found.span(),
            str(int(text) + 1) if text.isdigit() else repr(float(text) * 1.01 or 1.0),
        )
    for found in re.finditer(rf"\b({'|'.join(OTHER_WORDS)})\b", body):
        yield *found.span(), OTHER_WORDS[found[0]]


def ops(body: str) -> Iterator[Edit]:
    for found in re.finditer(r"(?<![\w.])\w+(?=\??\()|(?<= )[-+*/](?= )", body):
        if found[0] in OTHER_OPS:
            yield *found.span(), OTHER_OPS[found[0]]


def conditions(body: str) -> Iterator[Edit]:
    for check in re.finditer(r"^  where +(.*(?:\n {10}.*)*)", body, re.MULTILINE):
        yield *check.span(1), "True"
    for found in re.finditer(r"(?<= )(==|!=|<=?|>=?|and)(?=\s)", body):
        yield *found.span(), OTHER_TESTS[found[0]]


KINDS: dict[str, Callable[[str], Iterator[Edit]]] = {
    "constant": constants,
    "op": ops,
    "condition": conditions,
}


def limit_time() -> None:
    resource.setrlimit(resource.RLIMIT_CPU, (SECONDS, SECONDS + 1))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def prove(graphopt: str, text: str) -> dict[str, str] | None:
    """Gives None for a rule that does not load."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "mutant.rules")
        path.write_text(text, encoding="utf-8")
        command = [graphopt, "rules", "prove", "--json", "--rules", str(path)]
        done = subprocess.run(
            command, capture_output=True, text=True, check=False, preexec_fn=limit_time
        )
    if done.returncode == -signal.SIGXCPU:
        return {"verdict": "tested", "reason": f"no verdict in {SECONDS} seconds"}
    if done.returncode not in (0, 1):
        sys.exit(f"graphopt failed on\n{text}\n{done.stderr}")
    return json.loads(done.stdout)["rules"][0] if done.stdout else None


def judge(graphopt: str, head: str, body: str, examples: str) -> dict[str, str] | None:
    """Gives None for a mutant that is no rule, or that never fires."""
    proof = prove(graphopt, head + body + examples)
    # Missing an example would be too easy a way to be caught.
    if proof and proof.get("reason") == "a wrong example":
        proof = prove(graphopt, head + body + "}")
    return None if proof is None or "never fired" in proof.get("reason", "") else proof


def built_in_rules(graphopt: str, only: str) -> Iterator[tuple[str, str, str, str]]:
    """The name, the head, the body and the examples of each rule that is not only for lowering."""
    listed = subprocess.check_output(
        [graphopt, "rules", "list", "--text", "--only", only], text=True
    )
    entry = (
        r"^(\S+) +(exact|rounding) +([a-z, ]+?) +\S+:\d+:\d+\n"
        r"(rule .*?\{)(.*?)((?:  example .*?)?^\})"
    )
    for name, _, phases, head, body, examples in re.findall(
        entry, listed, re.MULTILINE | re.DOTALL
    ):
        if phases != "lower":
            # In that phase the reference device would run by the mutant itself.
            yield (
                name,
                f"phase {phases.split(',')[0]}\n{head.replace(name, 'mutant')}",
                re.sub(r'\s+else "[^"]*"$', "", body, flags=re.MULTILINE),
                examples,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("graphopt", help="the path of the command")
    parser.add_argument("--only", default="*", help="a glob over the rules' names")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    outcomes: Counter[str] = Counter()
    for name, head, body, examples in built_in_rules(args.graphopt, args.only):
        for kind, find in KINDS.items():
            edits = list(find(body))
            random.Random(f"{args.seed} {name} {kind}").shuffle(edits)
            for start, end, new in edits[:TRIES]:
                if proof := judge(args.graphopt, head, body[:start] + new + body[end:], examples):
                    loops = proof.get("reason", "").startswith("it loops")
                    outcome = "loops" if loops else proof["verdict"]
                    outcomes[outcome] += 1
                    line = body[:start].rpartition("\n")[2].strip()[-30:]
                    change = f"{line} [{' '.join(body[start:end].split())[:50]} -> {new}]"
                    why = f": {proof['reason']}" if outcome == "tested" else ""
                    print(f"{outcome:8}{name:34}{change}{why}", flush=True)
                    break
    print(
        f"{outcomes.total()} mutants:",
        ", ".join(f"{n} {what}" for what, n in outcomes.most_common()),
    )


if __name__ == "__main__":
    main()
