"""What is said of overlap must agree with counting the elements."""

import random

import torch

from graphopt._fx.regions import Region


def draw(choose):
    view = torch.arange(120).view(4, 5, 6)
    for _ in range(choose.randint(1, 3)):
        dim = choose.randrange(3)
        start = choose.randrange(view.shape[dim])
        view = view.narrow(dim, start, choose.randint(1, view.shape[dim] - start))
        view = view.transpose(dim, choose.randrange(3))[:: choose.choice([1, 1, 2])]
    return view


def region(view):
    return Region(view.shape, view.stride(), view.storage_offset(), view.dtype)


def test_regions_that_miss_have_no_element_in_common():
    choose, apart, told = random.Random(0), 0, 0
    for _ in range(3000):
        a, b = draw(choose), draw(choose)
        are_apart, misses = (
            not torch.isin(a.contiguous(), b.contiguous()).any(),
            region(a).misses(region(b)),
        )
        assert are_apart or not misses
        apart, told = apart + are_apart, told + misses
    assert told > apart / 2 > 100


def test_only_overlapping_elements_repeat():
    x, choose = torch.arange(12), random.Random(0)
    assert region(x.expand(2, 12)).may_repeat() and region(x.unfold(0, 3, 2)).may_repeat()
    assert not any(region(draw(choose)).may_repeat() for _ in range(300))
