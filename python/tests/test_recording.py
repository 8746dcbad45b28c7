"""FX graphs that are recorded a node at a time, to be run."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import graphopt
from graphopt._fx.fakes import Fakes
from graphopt._fx.recording import Recording

aten = torch.ops.aten


def record(function, *inputs, mode="fake"):
    """Numbers among the inputs become 0-D tensors."""
    graph = make_fx(function, tracing_mode=mode)(*inputs).graph
    first = next(iter(graph.nodes)).meta["val"]
    recording = Recording(Fakes(first.device, first.fake_mode), to_run=True)
    for node in graph.nodes:
        value = node.meta.get("val")
        if node.op == "placeholder" and isinstance(value, torch.Tensor):
            recording.add_input(node)
        elif node.op == "placeholder":
            dtype = "int64" if isinstance(value, torch.SymInt) else "float64"
            recording.numbers[node] = recording.draft.add_input(node.name, (dtype, ()))
        elif node.op == "output":
            for result in node.all_input_nodes:
                recording.draft.add_output(recording.value_of(result))
        elif not recording.add_item(node) and not isinstance(value, torch.SymInt | torch.SymFloat):
            recording.add_known(node)
    return recording


def run(recording, *inputs):
    return graphopt.run(graphopt.Graph(recording.draft.graph()), *inputs)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x.t() + 1).as_strided((2, 2), (1, 3), 1),
        lambda x: (x + 1)[1:, ::2].as_strided((3, 2), (2, 1)),
        lambda x: aten.as_strided_scatter(x.t() + 1, x[:2, :2] * 0, (2, 2), (4, 1), 1),
        lambda x: (x + 1)[1:].view(torch.int32),
    ],
)
def test_calls_that_depend_on_strides_mean_what_was_traced(function):
    x = torch.arange(12.0).view(3, 4)
    assert_close(run(record(function, x), x), function(x))


def test_a_number_promotes_as_pythons_do():
    def function(x, n):
        return x * n, x.sum() + n

    x = torch.arange(4, dtype=torch.int8)
    recording = record(function, x, 3, mode="symbolic")
    assert_close(run(recording, x, torch.tensor(-5)), function(x, -5))


def test_every_size_is_taken():
    recording = record(
        lambda x: x.new_ones(torch.sym_int(torch.sym_sqrt(x.shape[0]))),
        torch.ones(3),
        mode="symbolic",
    )
    ((name, meaning),) = (s for s in recording.fakes.symbols().items() if not s[1].is_Symbol)
    assert name in recording.draft.symbols()
    assert meaning.subs(dict.fromkeys(meaning.free_symbols, 12)) == 3

    recording = record(lambda x, n: torch.arange(n, 8), torch.ones(3), 2, mode="symbolic")
    parts = [meaning for meaning in recording.fakes.symbols().values() if not meaning.is_Symbol]
    assert [part.subs(dict.fromkeys(part.free_symbols, -2)) for part in parts] == [0, 2]


def test_a_refused_call_adds_nothing():
    graph = make_fx(lambda x: x.add_(1), tracing_mode="fake")(torch.ones(3)).graph
    x, call, _ = graph.nodes
    recording = Recording(Fakes(torch.device("cpu"), x.meta["val"].fake_mode), to_run=True)
    recording.add_input(x)
    with pytest.raises(graphopt.UnsupportedError, match="writes an operand"):
        recording.add_known(call)
    assert recording.draft.nodes() == []


def test_the_two_zeros_are_different_calls():
    x = torch.ones(2)
    signs = run(record(lambda x: (x * 0.0, x * -0.0), x), x)
    assert [bool(result.signbit().all()) for result in signs] == [False, True]


def test_a_backward_pass_gets_statistics_that_were_not_rounded():
    def function(x):
        y, mean, rstd = aten.native_layer_norm(x, [8], None, None, 1e-5)
        mask = [True, False, False]
        return aten.native_layer_norm_backward(y, x, [8], mean.detach(), rstd, None, None, mask)[0]

    draft = record(function, torch.randn(4, 8).bfloat16()).draft
    (backward,) = (node for node in draft.nodes() if "backward" in draft.op(node))
    args = {name: held for name, _, held in draft.args(backward)}
    assert draft.type(args["mean"])[0] == draft.type(args["rstd"])[0] == "float32"
