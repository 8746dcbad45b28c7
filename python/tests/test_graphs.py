"""Loading, rewriting and saving, none of which needs PyTorch."""

import subprocess
import sys

import numpy as np
import pytest

import graphopt

MLP = """graph(up: f32[32, 16] = parameter("up.weight"),
               down: f32[16, 32] = parameter("down.weight"),
               x: f32[16, 16]) { return linear(relu(linear(x, up)), down) }"""
UNDONE = "graph(x: f32[3]) { return sinh(asinh(x)), sinh(x) }"
RULE = "rule mine.undo lossy { match sinh(asinh(x)) replace x }"


def python(code):
    subprocess.run([sys.executable, "-c", code], check=True)


def test_works_without_importing_torch(example):
    python(f"""
import sys, graphopt, numpy
assert graphopt.optimize(graphopt.load({str(example)!r})).report.rules
assert graphopt.run(graphopt.parse("graph(x: i64[]) {{ return neg(x) }}"), numpy.int64(2)) == -2
assert "torch" not in sys.modules
""")


def test_torch_may_be_imported_afterwards():
    python("""
import graphopt
graph = graphopt.parse("graph(x: f32[64, 64]) { return mm(x, x) }")
run = graphopt.Executable(graph, threads=2)
import torch
x = torch.randn(64, 64)
torch.testing.assert_close(run(x), x @ x, atol=1e-4, rtol=0)
""")


def test_the_command_is_in_the_package():
    command = [sys.executable, "-m", "graphopt"]
    version = subprocess.check_output([*command, "--version"], text=True)
    assert version == f"graphopt {graphopt.__version__}\n"
    assert subprocess.run([*command, "nonsense"], capture_output=True).returncode == 2


def test_optimize_gives_a_copy_with_a_report(example, tmp_path):
    graph = graphopt.load(example)
    before = str(graph)
    optimized = graphopt.optimize(graph)
    assert str(graph) == before and graph.report is None
    report = optimized.report
    assert report.nodes_before > report.nodes_after == sum(report.ops.values())
    assert graphopt.optimize(optimized).report.rules == {}
    assert graphopt.optimize(graph, max_rewrites=0).report.rules == {}
    rule = max(report.rules, key=report.rules.get)
    assert rule not in graphopt.optimize(graph, disable=rule).report.rules
    for name in "graph.pb", "graph.graph":
        graphopt.save(optimized, tmp_path / name)
        assert str(graphopt.load(tmp_path / name)) == str(optimized)


def test_fp8_options_reach_the_recipe():
    graph = graphopt.optimize(graphopt.parse(MLP), fp8="delayed", fp8_skip="down", fp8_history=5)
    assert [product.layer for product in graph.report.fp8_converted] == ["up"]
    assert [product.layer for product in graph.report.fp8_skipped] == ["down"]
    run = graphopt.Executable(graph)
    run(up=np.ones((32, 16), "f"), down=np.ones((16, 32), "f"), x=np.full((16, 16), 3, "f"))
    histories = [array for name, array in run.state.items() if "history" in name]
    assert sorted((array.size, array.max()) for array in histories) == [(5, 1), (5, 3)]


@pytest.mark.parametrize(
    "options, error, message",
    [
        ({"numerics": "fast"}, ValueError, "numerics: expected one of exact, rounding, lossy"),
        ({"only": ["nothing.*"]}, ValueError, r"nothing\.\*"),
        ({"fp8": True}, TypeError, "fp8 cannot be True"),
        ({"fp8_margin": 1}, ValueError, "fp8_margin needs fp8"),
        ({"fp8": "current", "fp8_margin": 1}, ValueError, "only for fp8='delayed'"),
        ({"fp8": "delayed", "fp8_history": 0}, ValueError, "history length from 1"),
        ({"max_rewrites": -1}, ValueError, "0 or more"),
        ({"colour": 1}, TypeError, "no option 'colour'"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        graphopt.optimize(graphopt.parse(MLP), **options)


def test_rule_files_and_explanations(tmp_path):
    path = tmp_path / "mine.rules"
    path.write_text(RULE)
    graph = graphopt.parse(UNDONE)
    options = {"rules": [path, path], "numerics": "lossy"}
    assert graphopt.optimize(graph, **options).report.rules == {"mine.undo": 1}
    assert graphopt.optimize(graph, numerics="lossy").report.rules == {}
    explanation = graphopt.explain(graph, "mine.undo", **options)
    assert len(explanation.fired) == 1 and "asinh" in explanation.misses[0].reason
    assert "lossy" in graphopt.explain(graph, "mine.undo", rules=path).disabled
    python(f"""
import graphopt
for _ in range(2):
    graphopt.load_rules({str(path)!r})
graph = graphopt.optimize(graphopt.parse({UNDONE!r}), numerics="lossy")
assert graph.report.rules == {{"mine.undo": 1}}
""")


def test_errors_have_the_librarys_message(tmp_path):
    with pytest.raises(graphopt.InvalidError, match="<graph>:1:10: .*'f17'"):
        graphopt.parse("graph(x: f17[1]) { return x }")
    with pytest.raises(graphopt.Error, match="absent.pt2"):
        graphopt.load(tmp_path / "absent.pt2")
    (tmp_path / "bad.graph").write_bytes(b"graph(\xff\xfe")
    with pytest.raises(graphopt.InvalidError, match="bad.graph:1:"):
        graphopt.load(tmp_path / "bad.graph")
    (tmp_path / "bad.rules").write_text("rule mine.bad exact { match nonsense(x) replace x }")
    with pytest.raises(graphopt.InvalidError, match="bad.rules:1:.*nonsense"):
        graphopt.load_rules(tmp_path / "bad.rules")
    with pytest.raises(graphopt.UnsupportedError, match="can be written as"):
        graphopt.save(graphopt.parse(MLP), tmp_path / "graph.onnx")
    with pytest.raises(TypeError, match="expected a graphopt.Graph"):
        graphopt.optimize("model.pt2")
