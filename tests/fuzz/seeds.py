"""Writes the fuzzers' first inputs, a folder for each reader, from the project's own files.

    tests/fuzz/seeds.py GRAPHOPT FOLDER

A whole fixture is slow to plan, and most changes to it only make one type wrong. So graphs and rule
files are also cut into single calls and single rules.
"""

import io
import json
import re
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
FIXTURES = ROOT / "tests" / "fixtures"
TYPED_NAME = re.compile(r"(\w+): (\w+\[[^\]]*\])")
EXAMPLES_OF_AN_OP = 4


def single_calls(text):
    """Yields an op and a graph for each statement of a printed graph."""
    types = dict(TYPED_NAME.findall(text))
    symbols = "".join(re.findall(r"^symbol .*\n", text, re.MULTILINE))
    for results, op, args in re.findall(
        r'^  (\w+: .*?) = ([\w.]+)(\(.*?\))(?: @ ".*)?$', text, re.M
    ):
        operands = dict.fromkeys(name for name in re.findall(r"(\w+)[,)\]]", args) if name in types)
        inputs = ", ".join(f"{name}: {types[name]}" for name in operands)
        names = ", ".join(name for name, _ in TYPED_NAME.findall(results))
        yield op, f"{symbols}graph({inputs}) {{ {names} = {op}{args} return {names} }}"


def graphs_of_tests():
    for source in sorted((ROOT / "tests").glob("*.cc")):
        yield from re.findall(r'R"\(\s*((?:symbol|graph\().*?\})\s*\)"', source.read_text(), re.S)


def without_notes(node):
    """A program without its stack traces, which are most of its bytes."""
    if isinstance(node, dict):
        return {key: {} if key == "metadata" else without_notes(item) for key, item in node.items()}
    return [without_notes(item) for item in node] if isinstance(node, list) else node


def members(path):
    """An archive in the form that readers.cc packs again."""
    with zipfile.ZipFile(path) as archive:
        for name in archive.namelist():
            data = archive.read(name)
            if name.endswith(("model.json", "program.json")):
                data = json.dumps(without_notes(json.loads(data)), separators=(",", ":")).encode()
            if "sample_inputs" not in name and "example_inputs" not in name:
                yield name, data


def pickles(archives):
    for _, data in (member for path in archives for member in members(path)):
        if data.startswith(b"PK"):
            with zipfile.ZipFile(io.BytesIO(data)) as inner:
                yield from (inner.read(name) for name in inner.namelist() if name.endswith(".pkl"))


def single_rules(calls):
    """Each built-in rule as a user's, with a graph that has the op at its root."""
    for path in sorted((ROOT / "patterns" / "rules").glob("*.rules")):
        for rule in re.findall(r"^rule .*?^\}$", path.read_text(), re.M | re.S):
            root = re.search(r"match\s+([\w.]+)\(", rule)
            graph = calls.get(root[1], [""])[0] if root else ""
            rule = re.sub(r"^rule \w+(.*?)( priority \S+)? \{", r"rule mine\1 priority 99 {", rule)
            yield rule + (f"\n====\n{graph}" if graph else "")


def header_first(data):
    length = int.from_bytes(data[:8], "little")
    return data[8 : 8 + length] + b"\n" + data[8 + length :]


def main():
    graphopt, folder = sys.argv[1], Path(sys.argv[2])
    archives = sorted(FIXTURES.rglob("*.pt2"))

    def stored(pattern):
        return [path.read_bytes() for path in sorted(FIXTURES.rglob(pattern))]

    def as_pb(text):
        source, target = folder / "seed.graph", folder / "seed.pb"
        source.write_text(text)
        command = [graphopt, "opt", source, "-o", target, "--disable", "*"]
        return subprocess.run(command, capture_output=True).returncode == 0 and target.read_bytes()

    calls = {}
    for path in archives:
        printed = subprocess.run([graphopt, "print", path], capture_output=True, text=True)
        for op, graph in single_calls(printed.stdout):
            calls.setdefault(op, []).append(graph)
    spread = [graphs[:: -(-len(graphs) // EXAMPLES_OF_AN_OP)] for graphs in calls.values()]
    packed = [
        b"".join(b"\n==== %s\n%s" % (name.encode(), data) for name, data in members(path))
        for path in archives
    ]
    seeds = {
        "graph": [*(graph for some in spread for graph in some), *graphs_of_tests()],
        "rules": [*single_rules(calls), *stored("*.rules")],
        "pb": [*filter(None, (as_pb(some[-1]) for some in spread)), *stored("*.pb")],
        "pt2": [*packed, *stored("programs/*.pt2")],
        "pickle": [*pickles(archives), *stored("*.pkl")],
        "trace": stored("*.trace"),
        "safetensors": [
            form(data) for data in stored("*.safetensors") for form in (bytes, header_first)
        ],
    }
    seeds["graph"] += stored("*.graph")
    for reader, inputs in seeds.items():
        (folder / reader).mkdir(exist_ok=True)
        for number, data in enumerate(inputs):
            data = data.encode() if isinstance(data, str) else data
            if len(data) <= 32_000:
                (folder / reader / f"seed-{number}").write_bytes(data)


if __name__ == "__main__":
    main()
