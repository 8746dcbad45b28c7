"""Inputs that share memory, of which one is written."""

import itertools

import numpy as np
import pytest
import torch
from compiling import compiled, computed_by_pytorch, fresh_compiler  # noqa: F401
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import graphopt
from graphopt import backend
from graphopt._overlaps import overlaps


def reads_afterwards(a, b):
    a.mul_(2)
    return a + b


def returns_the_other(a, b):
    a.mul_(2)
    return b.view(2, 2)


def writes_both(a, b):
    b.add_(1)
    return a.mul_(2) + 0


def reads_before(a, b):
    return a.add_(b * 3) + 0


def executable(function):
    traced = make_fx(function)(torch.zeros(4), torch.zeros(4))
    return graphopt.Executable(graphopt.optimize(graphopt.from_torch(traced)))


def assert_same_on_parts(ours, theirs, first, second):
    got, wanted = torch.arange(8.0), torch.arange(8.0)
    assert_close(ours(got[first], got[second]), theirs(wanted[first], wanted[second]))
    assert_close(got, wanted)


def test_overlap_is_exact():
    whole = np.zeros((4, 6), np.float32)
    cuts = np.s_[:, :3], np.s_[:, 3:], np.s_[::2], np.s_[::-2], np.s_[1, ::-1], np.s_[:0], 3
    views = [whole[cut] for cut in cuts] + [whole.T[1::2], whole.view(np.uint8)[:, 11:12]]
    for a, b in itertools.product(views, repeat=2):
        wanted = [(0, 1)] if np.shares_memory(a, b) else []
        assert list(overlaps({0: a, 1: b}, {0})) == wanted
        if min(a.strides + b.strides) >= 0:
            assert list(overlaps({0: torch.from_numpy(a), 1: torch.from_numpy(b)}, {0})) == wanted


@pytest.mark.parametrize("function", [reads_afterwards, returns_the_other, writes_both])
def test_an_overlap_that_the_program_would_see_is_refused(function):
    run = executable(function)
    for whole in (torch.arange(8.0), np.arange(8, dtype=np.float32)):
        with pytest.raises(graphopt.UnsupportedError, match="is written and overlaps input"):
            run(whole[:4], whole[2:6])
        assert whole.tolist() == list(range(8))
    assert_same_on_parts(run, function, np.s_[::2], np.s_[1::2])


def test_an_overlap_that_is_read_before_the_write_runs():
    assert_same_on_parts(executable(reads_before), reads_before, np.s_[:4], np.s_[2:6])


def test_a_text_graph_reads_before_it_writes():
    text = "graph(a: f32[4], b: f32[4]) { write a = neg(a) %s return add(a, b) }"
    whole = torch.arange(6.0)
    assert graphopt.run(graphopt.parse(text % ""), whole[:4], whole[2:]).tolist() == [2, 4, 6, 8]
    with pytest.raises(graphopt.UnsupportedError, match="overlaps"):
        graphopt.run(graphopt.parse(text % "write b = exp(b)"), whole[:4], whole[2:])


def test_the_back_end_leaves_a_new_overlap_to_pytorch():
    optimized = compiled(reads_afterwards)
    assert_same_on_parts(optimized, reads_afterwards, np.s_[:4], np.s_[4:])
    assert computed_by_pytorch() == []
    assert_same_on_parts(optimized, reads_afterwards, np.s_[:4], np.s_[2:6])
    assert "overlaps others differently" in str(backend.report())


@pytest.mark.parametrize("traced", [np.s_[2:6], np.s_[4:], np.s_[1::2]])
def test_the_back_end_assumes_only_the_sharing_that_it_traced(traced):
    optimized = compiled(reads_afterwards)
    assert_same_on_parts(optimized, reads_afterwards, np.s_[::2], traced)
    assert [graph.kind for graph in backend.report().graphs] == ["inference"]
    assert_same_on_parts(optimized, reads_afterwards, np.s_[1::2], traced)
    ours, theirs = ((torch.arange(8.0)[::2], torch.ones(8)[traced]) for _ in range(2))
    assert_close(optimized(*ours), reads_afterwards(*theirs))


def test_the_back_end_notices_an_overlap_of_two_storages():
    def result(function):
        whole = np.arange(6, dtype=np.float32)
        return function(torch.from_numpy(whole[:4]), torch.from_numpy(whole[2:]))

    assert_close(result(compiled(reads_afterwards)), result(reads_afterwards))


def test_the_back_end_can_be_called_without_dynamo():
    def function(a, b):
        return (a.mul_(2) + b,)

    direct = backend.compile_graph(torch.fx.symbolic_trace(function), [*map(torch.ones, (4, 4))])
    for second in np.s_[4:], np.s_[2:6]:
        assert_same_on_parts(direct, function, np.s_[:4], second)
