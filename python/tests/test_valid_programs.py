"""Programs that PyTorch runs, at the edges of what an export records."""

import json
import math
import zipfile

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional
from torch.testing import assert_close

import graphopt

ONES = torch.ones(4)
INDEX = torch.tensor([1, 7])
# Each fails its check on ONES and INDEX.
FAILING = {
    "index": lambda x, i: x[i],
    "constant index": lambda x, i: torch.arange(3.0)[torch.arange(2) + 5],
    "masked_scatter": lambda x, i: x.masked_scatter(x > 0, i.float()),
    "index_put": lambda x, i: x.index_put((x > 0,), i.float()),
    "repeat_interleave": lambda x, i: x[:2].repeat_interleave(i, output_size=3),
    "embedding_bag": lambda x, i: functional.embedding_bag(i * 0, x[:, None], i.flip(0)),
    "cross_entropy": lambda x, i: functional.cross_entropy(x.view(2, 2), i),
    "division": lambda x, i: i // (i - 1),
    "bernoulli": lambda x, i: torch.bernoulli(x + 1),
    "normal": lambda x, i: torch.normal(x, -x),
}


def exported(function, *inputs, shapes=None):
    module = type("Module", (nn.Module,), {"forward": lambda _, *args: function(*args)})()
    return torch.export.export(module, inputs, dynamic_shapes=shapes and (shapes,))


@pytest.fixture
def graphs(tmp_path):
    """Of a program: read live, and from its file by way of the text form, rewritten."""

    def read(program):
        torch.export.save(program, tmp_path / "in.pt2")
        graphopt.save(graphopt.load(tmp_path / "in.pt2"), tmp_path / "in.graph")
        return graphopt.from_torch(program), graphopt.optimize(graphopt.load(tmp_path / "in.graph"))

    return read


def test_a_check_counts_only_in_the_branch_that_is_taken(graphs):
    def choose(which, x, index):
        def one(number, failing):
            branch = lambda x, i: failing(x, i).sum().float()  # noqa: E731
            return torch.cond(which == number, branch, lambda x, i: x.sum(), (x, index))

        return sum(one(number, failing) for number, failing in enumerate(FAILING.values()))

    for graph in graphs(exported(choose, torch.tensor(-1), ONES, INDEX)):
        for device in ("cpu", "reference"):
            run = graphopt.Executable(graph, device=device)
            assert run(torch.tensor(-1), ONES, INDEX) == 4 * len(FAILING)
            for number in range(len(FAILING)):
                with pytest.raises(graphopt.InvalidError):
                    run(torch.tensor(number), ONES, INDEX)


def test_a_nested_cond_fails_only_on_its_path(graphs):
    def nested(outer, x, index, also):
        def inner(x, i):
            return torch.cond(x[i[:1]] > 0, lambda: x[i] * 2, lambda: x[:2] * 3)

        picked = torch.cond(outer, lambda x, i: x[:2] * 4, inner, (x, index))
        return picked + torch.cond(also, lambda: x[index] * 2, lambda: x[:2] * 0)

    yes, no = torch.tensor(True), torch.tensor(False)
    for graph in graphs(exported(nested, yes, ONES, INDEX, no)):
        run = graphopt.Executable(graph)
        assert run(yes, ONES, INDEX.flip(0), no).tolist() == [4, 4]
        assert run(no, -ONES, INDEX, no).tolist() == [-3, -3]
        assert run(no, ONES, INDEX % 4, yes).tolist() == [4, 4]
        for inputs in (
            (no, ONES, INDEX, no),
            (no, -ONES, INDEX.flip(0), no),
            (yes, ONES, INDEX, yes),
        ):
            with pytest.raises(graphopt.InvalidError, match="out of range"):
                run(*inputs)


def test_a_cond_is_written_whole_though_a_constant_in_it_is_folded(tmp_path):
    def function(x, index):
        return torch.cond(index.max() < 4, lambda: (x * ONES.exp())[index], lambda: index * 2.0)

    x = torch.zeros(4)
    torch.export.save(exported(function, x, INDEX), tmp_path / "in.pt2")
    graph = graphopt.optimize(graphopt.load(tmp_path / "in.pt2"))
    assert "fold.constants" in graph.report.rules
    graphopt.save(graph, tmp_path / "out.pt2")
    assert torch.export.load(tmp_path / "out.pt2").module()(x, INDEX).tolist() == [2, 14]


def test_a_branch_may_be_invalid_at_sizes_that_do_not_take_it(graphs):
    def guarded(x, index, wanted):
        def of_elements(x, i):
            return x[i].sum() + x.max() + x[-1] + x.argmin() + x.index_select(0, i).sum()

        by_size = torch.cond(x.shape[0] > 0, of_elements, lambda x, i: x.sum() - 1, (x, index))
        return by_size, torch.cond(wanted, lambda: x.amax(), lambda: x.sum() - 2)

    yes, no, index = torch.tensor(True), torch.tensor(False), INDEX % 4
    program = exported(guarded, ONES, index, yes, shapes=({0: Dim("n", min=0)}, None, None))
    for graph in graphs(program):
        for device in ("cpu", "reference"):
            run = graphopt.Executable(graph, device=device)
            assert run(torch.ones(0), index, no) == (-1, -2)
            assert run(torch.ones(5), index, yes) == (6, 1)
            with pytest.raises(graphopt.InvalidError, match="amax"):
                run(torch.ones(0), index, yes)


def test_a_dynamic_dim_may_be_0_or_1(graphs):
    def function(x):
        return (x @ x.t()).softmax(1).flatten() + x.sum()

    shapes = ({0: Dim.AUTO, 1: Dim.DYNAMIC},)
    for graph in graphs(exported(function, torch.ones(4, 3), shapes=shapes)):
        for x in (torch.randn(1, 3), torch.randn(3, 1), torch.randn(1, 1), torch.randn(0, 2)):
            assert_close(graphopt.run(graph, x), function(x))


def test_a_size_is_computed_where_its_record_takes_it_for_positive(graphs):
    def function(x):
        n = x.shape[0]
        picked = torch.cond(n != 0, lambda: x.sum() + 1, lambda: x.sum() - 1)
        return picked, x.sum() + (n >= 1), torch.cond(n * 2 < 1, lambda: x + 1, lambda: x + 2).sum()

    for graph in graphs(exported(function, ONES, shapes=({0: Dim.AUTO},))):
        assert graphopt.run(graph, torch.zeros(0)) == (-1, 0, 0)
        assert graphopt.run(graph, torch.zeros(3)) == (1, 1, 6)


def test_a_size_that_the_export_built_in_is_not_used_where_it_is_wrong(graphs):
    for graph in graphs(exported(lambda x: torch.ones_like(x[:2]), ONES, shapes=({0: Dim.AUTO},))):
        assert graphopt.run(graph, torch.zeros(3)).tolist() == [1, 1]
        with pytest.raises(graphopt.InvalidError, match="slice"):
            graphopt.run(graph, torch.zeros(1))


def test_sizes_are_scaled_in_doubles(graphs, tmp_path):
    def function(x):
        resized = [
            functional.interpolate(x, scale_factor=0.7, mode="linear"),
            functional.interpolate(x, scale_factor=1.1, recompute_scale_factor=True),
        ]
        lengths = (math.trunc(x.shape[2] / 1.1), math.trunc(x.shape[2] * 0.7 + 0.5))
        return [y.transpose(0, 2).flatten() for y in resized], [*map(torch.arange, lengths)]

    for graph in graphs(exported(function, torch.ones(1, 2, 30), shapes=({2: Dim.AUTO},))):
        graphopt.save(graph, tmp_path / "out.pt2")
        runs = graphopt.Executable(graph), torch.export.load(tmp_path / "out.pt2").module()
        # In doubles, 90 * 0.7 is below 63, and 33 / 1.1 below 30.
        for x in (torch.randn(1, 2, length) for length in (10, 33, 45, 90)):
            for run in (*runs, graphopt.to_torch(graph).module()):
                assert_close(run(x), function(x))


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_last_states_as_torch_2_11_records_them(kind, tmp_path):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.head = kind(4, 6, num_layers=2), nn.Linear(6, 3)

        def forward(self, x):
            state = self.layer(x)[1]
            h = state[0] if kind is nn.LSTM else state
            return state, self.head(h[-1]), torch.ones_like(h), h.flatten(1)

    model, x = Model(), torch.randn(5, 3, 4)
    torch.export.save(torch.export.export(model, (x,)), tmp_path / "new.pt2")
    extra_dim = {"getitem_1": 1, "getitem_2": 1, "select": 0, "linear": 0, "ones_like": 1}
    with (
        zipfile.ZipFile(tmp_path / "new.pt2") as new,
        zipfile.ZipFile(tmp_path / "old.pt2", "w") as old,
    ):
        for name in new.namelist():
            data = new.read(name)
            if name.endswith("models/model.json"):
                document = json.loads(data)
                metas = document["graph_module"]["graph"]["tensor_values"]
                is_old = len(metas["getitem_1"]["sizes"]) == 4
                for key in () if is_old else extra_dim.keys() & metas.keys():
                    metas[key]["sizes"].insert(extra_dim[key], {"as_int": 1})
                    metas[key]["strides"].insert(extra_dim[key], metas[key]["strides"][0])
                data = json.dumps(document)
            old.writestr(name, data)
    live = graphopt.from_torch(torch.export.load(tmp_path / "old.pt2"))
    for graph in (graphopt.load(tmp_path / "old.pt2"), live):
        assert_close(graphopt.run(graph, x), model(x))


def test_an_empty_dim_is_split(graphs):
    def function(x):
        return [piece + 1 for piece in (*x.split(0), *x.split(2), *x.chunk(3), *x.split([0, 0]))]

    x = torch.ones(0, 4)
    for graph in graphs(exported(function, x)):
        assert_close(graphopt.run(graph, x), function(x))


def test_autocast_casts_a_mask_only_where_it_is_on(graphs):
    def function(x, mask):
        attend = lambda: functional.scaled_dot_product_attention(x, x, x, mask)  # noqa: E731
        with torch.autocast("cpu", dtype=torch.bfloat16):
            cast = attend()
            with torch.autocast("cpu", enabled=False):
                return cast, attend()

    # In bf16 the first row is hidden altogether, and gives zeros.
    x, mask = torch.ones(1, 1, 2, 8).bfloat16(), torch.zeros(2, 2)
    mask[0] = torch.finfo(torch.float32).min
    for graph in graphs(exported(function, x, mask)):
        assert [y[0, 0, :, 0].tolist() for y in graphopt.run(graph, x, mask)] == [[0, 1], [1, 1]]
