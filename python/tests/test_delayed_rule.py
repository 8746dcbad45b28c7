"""The delayed-scaling rule, written in Python. GRAPHOPT_CORPUS names a folder of more cases."""

import json
import os
from pathlib import Path

import pytest
import torch
from rule_support import DELAYED, FP8, assert_same, quantize, register_delayed
from safetensors.torch import load_file

import graphopt
from graphopt.pattern_matcher import clear_replacements

FIXTURES = Path(__file__).parents[2] / "tests/fixtures/cases"


@pytest.fixture(scope="module", autouse=True)
def delayed_rule():
    register_delayed(dtypes=FP8)
    yield
    clear_replacements()


def stated_sites(case):
    return json.loads((case / "case.json").read_text()).get("facts", {}).get("delayed_amax_sites")


def corpus():
    folder = os.environ.get("GRAPHOPT_CORPUS")
    if not folder:
        return [pytest.param(None, marks=pytest.mark.skip(reason="GRAPHOPT_CORPUS is not set"))]
    cases = [path.parent for path in sorted(Path(folder).glob("*/*/model.pt2"))]
    chosen = [c for c in cases if stated_sites(c) is not None]
    assert any(map(stated_sites, chosen)), f"{folder} has no delayed-scaling case"
    return [pytest.param(case, id=case.name) for case in chosen]


def results(graph, case):
    executable = graphopt.Executable(graph, device="reference")
    return executable(**load_file(case / "inputs.safetensors")), dict(executable.state)


def check_case(case, sites):
    graph = graphopt.load(case / "model.pt2")
    optimized = graphopt.optimize(graph)
    assert optimized.report.rules.get(DELAYED, 0) == sites
    assert DELAYED not in optimized.report.refused
    if sites and json.loads((case / "case.json").read_text()).get("runnable", True):
        plain = graphopt.optimize(graph, disable=DELAYED)
        assert_same(results(optimized, case), results(plain, case))
    assert DELAYED not in graphopt.optimize(optimized).report.rules


@pytest.mark.parametrize("case", corpus())
def test_fires_as_often_as_a_corpus_case_states(case):
    check_case(case, stated_sites(case))


@pytest.mark.parametrize("name", ["dynamic_look_alikes", "torchao_mlp", "symbolic_sizes"])
def test_fires_as_often_as_a_fixture_states(name):
    check_case(FIXTURES / name, stated_sites(FIXTURES / name))


def test_meets_the_spellings_that_mean_the_same():
    # Of the 45 sites, 12 divide, leave out the clamp, or round the product to 16 bits, and so
    # compute something else. In f32, where the last changes nothing, 2 of them do match.
    check_case(FIXTURES / "delayed_spellings", 45 - 12 + 2)


def test_explains_a_dynamic_scale_by_its_path():
    class Dynamic(torch.nn.Module):
        def forward(self, x):
            return quantize(x, 448 / x.abs().max())

    graph = graphopt.from_torch(torch.export.export(Dynamic(), (torch.randn(4, 8),)))
    explanation = graphopt.explain(graph, DELAYED)
    assert not explanation.fired
    assert "depends on" in explanation.misses[0].reason
