"""Delayed scaling through torch.compile: its hints, and the state that holds them."""

import copy
import random

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from compiling import compiled, error, fresh_compiler, step  # noqa: F401
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint

import graphopt
from graphopt import backend


def assert_equal(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=0)


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(32, 48), nn.GELU(), nn.Linear(48, 16))


@pytest.mark.parametrize("device", ["cpu", "cuda-emu"])
def test_it_is_as_accurate_as_current_scaling_whatever_its_state(device):
    model = nn.Sequential(nn.Linear(64, 80, False), nn.Linear(80, 48, False))
    delayed = compiled(model, fp8="delayed", device=device)
    current = compiled(copy.deepcopy(model), fp8="current", device=device)
    exact, chance = copy.deepcopy(model).double(), random.Random(0)

    def results(model, x, tangent):
        x = x.clone().requires_grad_()
        y = model(x)
        return [t.double() for t in (y, *torch.autograd.grad(y, [x, *model.parameters()], tangent))]

    for _ in range(25):
        x, tangent = (torch.randn(288, n) * 10 ** chance.uniform(-12, 12) for n in (64, 48))
        state = backend.fp8_state_dict(delayed)
        swapped = {name.replace(".0.", ".1."): v for name, v in state.items() if ".0." in name}
        backend.load_fp8_state_dict(delayed, chance.choice([state, state, swapped, {}]))
        found = results(delayed, x, tangent), results(current, x, tangent)
        for ours, peers, wanted in zip(
            *found, results(exact, x.double(), tangent.double()), strict=True
        ):
            assert error(ours, wanted) < min(1.5 * error(peers, wanted), 0.125)


@pytest.mark.parametrize("margin", [3, 64])
def test_a_margin_costs_no_accuracy(margin):
    model = nn.Sequential(nn.Linear(32, 32, False))
    optimized = compiled(model, fp8="delayed", fp8_margin=margin)
    for size in (1, 1, 0.1, 10):
        x = size * torch.randn(64, 32)
        assert error(step(optimized, x)[0], model(x)) < 0.045


def test_layers_that_share_a_function_are_each_accurate():
    linear = compiled(lambda x, w: F.linear(x, w), fp8="delayed")
    weight = torch.randn(32, 32, requires_grad=True)
    inputs = [size * torch.randn(32, 32) for size in (100, 1e-4)]
    for _ in range(2):
        results = [linear(x, weight) for x in inputs]
        sum(results).sum().backward()
        assert all(
            1e-2 < error(y, x @ weight.T) < 0.06 for y, x in zip(results, inputs, strict=True)
        )


@pytest.mark.parametrize("reentrant", [False, True])
def test_no_grad_and_a_checkpoint_repeat_the_training_pass(reentrant):
    model, seen = compiled(mlp(), fp8="delayed"), []

    def block(x):
        seen.append(model(x))
        return seen[-1]

    for size in (8, 1, 1e-3):
        x = size * torch.randn(16, 32, requires_grad=True)
        with torch.inference_mode():
            expected = model(x)
        with torch.utils.checkpoint.set_checkpoint_early_stop(False):
            checkpoint(block, x, use_reentrant=reentrant).square().sum().backward()
        assert_equal(seen[-2:], [expected] * 2)


@pytest.mark.parametrize("algorithm", ["max", "most_recent"])
def test_delayed_scales_are_those_that_a_graph_keeps_itself(algorithm):
    options = {"fp8": "delayed", "fp8_history": 3, "fp8_margin": 1, "fp8_amax": algorithm}
    text = "graph(x: f32[16, 16], w: f32[16, 16]) { return linear(x, w) }"
    executable = graphopt.Executable(graphopt.optimize(graphopt.parse(text), **options))
    model = nn.Sequential(nn.Linear(16, 16, bias=False))
    optimized = compiled(model, **options)
    for size in (4, 0, float("nan"), 1, float("inf"), 0.5, 0, 0, 0, 1e-40):
        x = size * torch.randn(16, 16)
        executable(x, model[0].weight)
        step(optimized, x)
        ours = {name.replace(".0.", ".w."): v for name, v in backend.fp8_state_dict(model).items()}
        theirs = {name.removeprefix("state."): v for name, v in executable.state.items()}
        torch.testing.assert_close(
            {name: ours[name] for name in theirs}, theirs, rtol=0, atol=0, equal_nan=True
        )


def test_state_moves_once_a_backward_pass_whatever_graphs_run():
    model = mlp()
    optimized = compiled(model, fp8="delayed", fp8_history=4)

    def history():
        return backend.fp8_state_dict(model)["fp8.0.input_amax_history"].tolist()

    step(optimized, torch.full((16, 32), 1.0))
    step(optimized, torch.full((24, 32), 2.0))
    assert len(backend.report().graphs) == 4
    (
        optimized(torch.full((7, 32), 4.0)).sum() + optimized(torch.full((9, 32), 3.0)).sum()
    ).backward()
    assert history() == [4, 2, 1, 0]
    optimized(torch.full((7, 32), 9.0))
    with torch.no_grad():
        optimized(torch.full((7, 32), 9.0))
    step(optimized, torch.full((16, 32), 5.0))
    assert history() == [5, 4, 2, 1]


class Stack(nn.Module):
    """Dynamo compiles one graph for all of its blocks."""

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = nn.Linear(16, 16)

        def forward(self, x):
            torch._dynamo.graph_break()
            return self.linear(x)

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(self.Block() for _ in range(4))

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x


def test_modules_that_share_a_graph_have_their_own_state_and_names():
    model = Stack()
    optimized = compiled(model, fp8="delayed", fp8_skip=["blocks.2.*"])
    step(optimized, torch.randn(16, 16, requires_grad=True).clone())
    assert len(backend.report().graphs) == 4
    state = backend.fp8_state_dict(model)
    assert {name.split(".")[2] for name in backend.fp8_state_dict(optimized)} == {"0", "1", "3"}
    for i in (0, 1, 3):
        amax = model.blocks[i].linear.weight.abs().max()
        assert state[f"fp8.blocks.{i}.linear.weight_amax_history"][:2].tolist() == [amax, 0]


@pytest.mark.parametrize("recipe", ["delayed", "rowwise"])
def test_checkpointing_changes_nothing(recipe):
    plain, inner = compiled(mlp(), fp8=recipe), mlp()
    recomputing = compiled(lambda x: checkpoint(inner, x, use_reentrant=False), fp8=recipe)
    for x in torch.randn(2, 16, 32):
        torch.testing.assert_close(
            torch.autograd.grad(recomputing(x).square().sum(), list(inner.parameters())),
            step(plain, x)[1],
        )
    state = backend.fp8_state_dict(plain)
    assert bool(state) == (recipe == "delayed")
    torch.testing.assert_close({name: backend.fp8_state_dict(inner)[name] for name in state}, state)


def test_resuming_is_the_same_as_not_stopping(tmp_path):
    inputs = [size * torch.randn(16, 32) for size in (1, 3, 2)]
    model = compiled(mlp(), fp8="delayed")
    step(model, inputs[0])
    torch.save(backend.fp8_state_dict(model), tmp_path / "fp8.pt")
    expected = [step(model, x) for x in inputs[1:]]

    resumed = mlp()
    backend.load_fp8_state_dict(resumed, torch.load(tmp_path / "fp8.pt"))
    resumed = compiled(resumed, fp8="delayed")
    torch.testing.assert_close([step(resumed, x) for x in inputs[1:]], expected, rtol=0, atol=0)
    assert_equal(backend.fp8_state_dict(resumed), backend.fp8_state_dict(model))

    state = backend.fp8_state_dict(resumed)
    for damage, message in [
        ({"fp8.7.input_scale": torch.ones(())}, "no layer for 'fp8.7.input_scale'"),
        ({"fp8.2.grad_scale": torch.ones(2)}, "float32 of rank 0"),
        ({"fp8.2.grad_scale": torch.zeros(())}, "finite and positive"),
        ({"fp8.2.grad_amax_history": None}, "no tensor"),
    ]:
        with pytest.raises(graphopt.InvalidError, match=message):
            backend.load_fp8_state_dict(resumed, state | damage)
    torch.testing.assert_close(backend.fp8_state_dict(resumed), state, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint_fills_in_a_fresh_models_state(tmp_path):
    options = {"fp8": "delayed", "fp8_history": 5, "fp8_skip": "2"}
    trained, resumed = compiled(mlp(), **options), mlp()
    resumed.compile(backend="graphopt", options=options)
    step(trained, torch.randn(16, 32))
    dcp.save(backend.fp8_state_dict(trained), checkpoint_id=tmp_path, no_dist=True)
    state = backend.fp8_state_dict(resumed)
    dcp.load(state, checkpoint_id=tmp_path, no_dist=True)
    backend.load_fp8_state_dict(resumed, state)
    assert len(state) == 6 and state["fp8.0.grad_amax_history"][0] > 0
    assert_equal(backend.fp8_state_dict(resumed), backend.fp8_state_dict(trained))
    mlp().load_state_dict(resumed.state_dict())


def test_the_state_of_the_first_release_loads():
    model = compiled(mlp(), fp8="delayed", fp8_history=2)
    stored = {
        "fp8.0.input_scale": torch.tensor(22.4),
        "fp8.0.input_amax_history": torch.tensor([20.0, 3]),
    }
    backend.load_fp8_state_dict(model, stored)
    assert_equal({name: backend.fp8_state_dict(model)[name] for name in stored}, stored)
    x = torch.randn(16, 32)
    assert error(step(model, x)[0], mlp()(x)) < 0.06


@pytest.fixture
def mesh(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield init_device_mesh("cpu", (1,))
    dist.destroy_process_group()


def test_the_state_follows_the_weights_that_fsdp_swaps(mesh):
    def blocks(sharded):
        model = nn.Sequential(*(compiled(block, fp8="delayed") for block in (mlp()[:1], mlp()[1:])))
        for module in (*model, model) if sharded else ():
            fully_shard(module, mesh=mesh)
        return model

    plain, sharded, resumed = blocks(False), blocks(True), blocks(True)
    x = torch.randn(16, 32)
    for model in (plain, sharded):
        step(model, x)
    assert_equal(backend.fp8_state_dict(sharded), backend.fp8_state_dict(plain))
    backend.load_fp8_state_dict(resumed, backend.fp8_state_dict(sharded))
    for model in (plain, resumed):
        step(model, 2 * x)
    state = backend.fp8_state_dict(resumed)
    assert_equal(state, backend.fp8_state_dict(plain))
    assert state["fp8.1.2.weight_amax_history"].count_nonzero() == 2
