"""Times `graphopt opt` on the chain as a .pt2 with source lines, which is the path that users take.

PyTorch takes many minutes to export so long a graph, so the command writes the file itself.
"""

import json
import re
import statistics
import subprocess
from pathlib import Path

from rewriters import NODES_PER_BLOCK, WrongResult, blocks_in, expect

# Node for node as Chain() in bench/families.cc builds it. `x` comes from the block before.
_BLOCK = """\
a = cast(x, f32); b = mul(a, scale); c = clamp(b, -448.0, 448.0); delayed = cast(c, e4m3fn)
d = abs(x); amax = max(d); e = sin(x); f = abs(e); g = max(f); h = cast(g, f32); i = reciprocal(h)
j = mul(i, 448.0); k = cast(e, f32); l = mul(k, j); m = clamp(l, -448.0, 448.0)
current = cast(m, e4m3fn); n = cos(e); o = permute(n, [1, 0]); p = permute(o, [1, 0]); q = neg(p)
r = cast(q, f32); s = cast(r, bf16); t = relu(s); u = tanh(s); v = add(t, u); y = sigmoid(v)"""


def _text(blocks: int) -> str:
    statements = _BLOCK.replace("\n", "; ").split("; ")
    expect("the block's nodes", len(statements), NODES_PER_BLOCK)
    names = "|".join(statement.partition(" ")[0] for statement in statements)
    lines = (f'{one} @ "chain.py:{10 + i}"' for i, one in enumerate(statements))
    block = re.sub(rf"\b({names})\b(?!\()", r"\1_{0}", "\n".join(lines))
    block = re.sub(r"\bx\b", "y_{1}", block)
    body = "\n".join(block.format(i, i - 1) for i in range(1, blocks + 1))
    outputs = "".join(f"delayed_{i}, amax_{i}, current_{i}, " for i in range(1, blocks + 1))
    return f"graph(y_0: bf16[16, 16], scale: f32[]) {{\n{body}\nreturn {outputs}y_{blocks}\n}}\n"


def _opt(graphopt: Path, *words: str | Path) -> None:
    done = subprocess.run([graphopt, "opt", *words], capture_output=True, text=True, check=False)
    if done.returncode != 0:
        raise WrongResult(f"{graphopt} failed:\n{done.stderr[:2000]}")


def us_per_node(graphopt: Path, nodes: int, repeats: int, folder: Path) -> float:
    """By the report's wall time from the loaded graph to the final one."""
    blocks = blocks_in(nodes)
    text, program, report = (folder / f"command.{end}" for end in ("graph", "pt2", "json"))
    text.write_text(_text(blocks), encoding="utf-8")
    _opt(graphopt, text, "--disable", "*", "-o", program)
    times_us = []
    for _ in range(repeats):
        _opt(graphopt, program, "--report", report)
        told = json.loads(report.read_text())
        expect("delayed casts fused", told["rules"].get("fp8.delayed_amax", 0), blocks)
        # The file has no node for two permutes that cancel.
        times_us.append(1e6 * float(told["seconds"]["rewrite"]) / int(told["nodes_before"]))
    return statistics.median(times_us)
