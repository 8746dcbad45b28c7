import pytest

import graphopt

RULES = """
rule proofs.twice exact { match neg(neg(x: f32)) replace x }
rule proofs.wrong exact { match neg(sub(a: f32, b: f32)) replace sub(b, a) }
rule proofs.lossy lossy { match tanh(x: f32) replace x }
"""


def test_gives_each_rule_of_a_file_its_verdict(tmp_path):
    path = tmp_path / "my.rules"
    path.write_text(RULES)
    twice, wrong, lossy = graphopt.prove_rules(path)
    assert twice and twice.name == "proofs.twice" and "up to rank 4" in twice.scope
    assert not wrong and wrong.verdict == "refuted" and "is now" in wrong.counterexample
    assert not lossy and lossy.verdict == "tested" and "lossy" in lossy.reason
    with pytest.raises(graphopt.InvalidError, match="proofs.twice"):
        graphopt.prove_rules(only="proofs.twice")


def test_proves_a_file_that_is_loaded_and_built_in_rules(tmp_path):
    path = tmp_path / "loaded.rules"
    path.write_text("rule proofs.loaded exact { match abs(abs(x: f64[7, 7, 13])) replace abs(x) }")
    graphopt.load_rules(path)
    assert [(one.name, one.verdict) for one in graphopt.prove_rules(path)] == [
        ("proofs.loaded", "proved")
    ]
    assert [one.verdict for one in graphopt.prove_rules(only="cast.no_op")] == ["proved"]
