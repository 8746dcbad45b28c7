"""A captured graph is one plan, in PyTorch's memory, whatever PyTorch must run in between."""

import copy
import random
import weakref

import pytest
import torch
import torch.nn.functional as F
from compiling import assert_like_eager, compiled, computed_by_pytorch, fresh_compiler  # noqa: F401
from torch import nn
from torch.testing import assert_close

from graphopt import _core, backend

seen = []


@torch.library.custom_op("plans_test::watch", mutates_args=())
def watch(x: torch.Tensor) -> torch.Tensor:
    seen.append((x.data_ptr(), weakref.ref(x.untyped_storage()), [r() for _, r, _ in seen]))
    seen[-1][2][:] = [storage is not None for storage in seen[-1][2]]
    if x.isnan().any():
        raise ValueError("not a number")
    return x + 1


@torch.library.custom_op("plans_test::bump", mutates_args=("x",))
def bump(x: torch.Tensor) -> None:
    x.add_(1)


watch.register_fake(lambda x: x + 1)
watch.register_autograd(lambda _, gradient: watch(gradient) - 1)


@pytest.fixture
def functions(monkeypatch):
    """Those that the extension compiles."""
    made, compile_function = [], _core.compile

    def record(*args, **kwargs):
        made.append(compile_function(*args, **kwargs))
        return made[-1]

    seen.clear()
    monkeypatch.setattr(_core, "compile", record)
    return made


def bytes_moved(function):
    return sum(step[2] + step[3] for step in function.plan()[3])


@pytest.mark.parametrize("device", ["cpu", "reference", "cuda-emu"])
def test_custom_ops_are_steps_of_one_plan_and_hold_nothing(functions, device):
    def function(x):
        for _ in range(4):
            x = watch(x.sin()).cos()
        return x

    x = torch.randn(8)
    expected = function(x)
    seen.clear()
    assert_close(compiled(function, device=device)(x), expected)
    (plan,) = functions
    assert [step[0] for step in plan.plan()[3]].count("host") == 4
    assert device == "cuda-emu" or not any(seen[-1][2])


def test_a_backward_pass_frees_what_was_saved_as_it_goes():
    def function(x):
        return watch(watch(x * 2).sin()).sin().sum()

    saved = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: saved.append(weakref.ref(tensor.untyped_storage())) or tensor, lambda x: x
    ):
        loss = compiled(function)(torch.randn(8, requires_grad=True))
    seen[:] = [(0, storage, []) for storage in saved]
    loss.backward()
    assert [sum(alive[: len(saved)]) for _, _, alive in seen[len(saved) :]] == [1, 0]


@pytest.mark.parametrize(
    "write",
    [
        lambda cache, at, row: cache.index_copy_(2, at, row),
        lambda cache, at, row: cache.__setitem__((slice(None), slice(None), at), row),
        lambda cache, at, row: cache[1].index_copy_(1, at, row[0]),
        lambda cache, at, row: cache[:1, :, 5:6].copy_(row[:1]),
        lambda cache, at, row: cache[1, 2, 7].add_(row[0, 0, 0]),
    ],
)
def test_a_cache_is_written_and_read_where_it_lies(functions, write):
    def function(cache, at, row):
        write(cache, at, row.tanh())
        return watch(cache)

    inputs = torch.randn(2, 4, 256, 8), torch.tensor([5]), torch.randn(2, 4, 1, 8)
    theirs = copy.deepcopy(inputs)
    assert_close(compiled(function)(*inputs), function(*theirs))
    assert_close(inputs, theirs)
    assert seen[0][0] == inputs[0].data_ptr()
    assert bytes_moved(functions[0]) < inputs[0].nbytes / 16


def test_nothing_is_written_if_a_check_or_a_custom_op_fails():
    def function(total, cache, at, x):
        total.add_(x.sum())
        cache.index_copy_(0, at[:1], x[None])
        return watch(x.log()), x[at[1:]]

    optimized, total, cache = compiled(function), torch.zeros(()), torch.zeros(4, 3)
    with pytest.raises(ValueError, match="out of range"):
        optimized(total, cache, torch.tensor([1, 3]), torch.ones(3))
    with pytest.raises(ValueError, match="not a number"):
        optimized(total, cache, torch.tensor([1, 2]), -torch.ones(3))
    assert total == 0 and not cache.any()


def test_an_expanded_input_is_read_where_it_lies(functions):
    x = torch.randn(1, 512).expand(512, 512)
    assert_close(compiled(lambda x: x.amax(0))(x), x[0])
    assert functions[0].plan()[4] < x.numel()


def test_integers_are_arguments(functions):
    def function(x, step):
        return x * abs(step - 7) + step

    def counted(x, start):
        return torch.arange(start, 8) * x.sum()

    x = torch.randn(3).bfloat16()
    for one in function, counted:
        optimized = compiled(one)
        for number in (2, 3, -2, 5, 0, -300):
            assert_close(optimized(x, number), one(x, number), rtol=0, atol=0)
    assert len(functions) == 4 and functions[1].symbols() == []
    assert computed_by_pytorch() == []


def test_a_gradient_without_memory():
    x = torch.linspace(-1, 1, 6, requires_grad=True)
    compiled(lambda x: x.sin() * 2)(x).sgn().sum().backward()
    assert x.grad.tolist() == [0] * 6


def test_random_programs_that_write_and_call_pytorch():
    """Their steps read, write and view any tensor so far, in graphopt and in PyTorch."""
    steps = [
        lambda a, b: a * 2 + b,
        lambda a, b: (a @ b).tanh(),
        lambda a, b: a.t(),
        lambda a, b: watch(a),
        lambda a, b: a.mul_(0.5),
        lambda a, b: a[1].copy_(b[2] + 1).expand(3, 3) + b,
        lambda a, b: bump(a) or a - b,
        lambda a, b: a.as_strided((3, 3), (1, 3)) + b,
        lambda a, b: a.copy_(watch(b)),
    ]
    for seed in range(25):
        draw = random.Random(seed)
        program = [(draw.choice(steps), *draw.choices(range(3 + i), k=2)) for i in range(6)]
        returned = draw.choices(range(9), k=3)

        def function(*values, program=program, returned=returned):
            values = list(values)
            for step, a, b in program:
                values.append(step(values[a], values[b]))
            return [values[i] for i in returned]

        torch._dynamo.reset()
        ours = [torch.randn(3, 3) for _ in range(3)]
        theirs = copy.deepcopy(ours)
        results = compiled(function)(*ours), ours
        expected = function(*theirs), theirs
        assert_close(results, expected, msg=lambda text, seed=seed: f"seed {seed}: {text}")


@pytest.mark.parametrize("mode", ["reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"])
def test_modes(mode):
    model = nn.Linear(8, 8)
    assert_like_eager(model, torch.compile(model, backend="graphopt", mode=mode), torch.randn(4, 8))
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match="expected a mode of"):
        torch.compile(torch.sin, backend="graphopt", mode="fast")(torch.ones(1))


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(8, 8))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls.add_(1)
        return F.linear(x, self.weight.tanh()) * self.calls.exp()


def tanh_is_in_every_run(function):
    return any("tanh" in step[1] for step in function.plan()[3])


@pytest.mark.parametrize("by_option", [False, True])
def test_frozen_weights_are_worked_on_once(functions, by_option):
    models, x = [Scaled(), Scaled()], torch.randn(2, 8)
    eager = copy.deepcopy(models)
    options = {"freeze": True} if by_option else {}
    with torch._inductor.config.patch(freezing=not by_option), torch.no_grad():
        optimized = [compiled(model, **options) for model in models]
        for step in range(3):
            for ours, theirs in zip(optimized, eager, strict=True):
                if step == 2:
                    ours.weight.mul_(2), theirs.weight.mul_(2)
                assert_close(ours(x), theirs(x))
    assert len(functions) == 4 and not any(map(tanh_is_in_every_run, functions))


def fused_step(model, x):
    model(x).square().sum().backward()
    torch.optim.AdamW(model.parameters(), 0.05, fused=True).step()


def normalized():
    return nn.Sequential(nn.Conv2d(4, 8, 3), nn.BatchNorm2d(8)).eval()


@pytest.mark.parametrize("memory", ["own", "inference", "foreign"])
def test_frozen_weights_follow_writes_that_no_version_counts(memory, monkeypatch):
    writes = [
        lambda model, x: model.train()(x * 5 + 3),
        lambda model, _: model[0].weight.data.mul_(2),
        lambda model, _: model.load_state_dict(normalized().state_dict()),
        *([] if memory == "inference" else [fused_step]),
    ]
    with torch.inference_mode(memory == "inference"):
        model = normalized()
        for tensor in (*model.parameters(), *model.buffers()) if memory == "foreign" else ():
            tensor.data = torch.from_dlpack(tensor.detach().clone())
        address = model[0].weight.data_ptr()

        def function(x, written):
            written.add_(1)
            return model(x)

        optimized, calls = compiled(function, freeze=True), torch.zeros(())
        for write in (None, *writes):
            x = torch.randn(2, 4, 6, 6)
            if write:
                write(model, x)
            with torch.no_grad():
                assert_close(model.eval()(x), optimized(x, calls), rtol=1e-4, atol=1e-4)
        # An address that is only read compiles nothing, and a warm call does not read the weights.
        assert model[0].weight.data_ptr() == address
        with torch.no_grad():
            optimized(x, calls)
            monkeypatch.setattr("graphopt.backend._writes._checksum", None)
            optimized(x, calls)
    assert len(backend.report().graphs) == 1 + len(writes)


@pytest.mark.parametrize(("options", "gradients"), [({}, False), ({"freeze": True}, True)])
def test_weights_are_otherwise_read_in_every_call(functions, options, gradients):
    model, x = Scaled().requires_grad_(False), torch.randn(2, 8)
    eager, optimized = copy.deepcopy(model), compiled(model, **options)
    with torch.set_grad_enabled(gradients):
        for _ in range(2):
            assert_close(optimized(x), eager(x))
            model.weight.data.mul_(2), eager.weight.data.mul_(2)
    assert all(map(tanh_is_in_every_run, functions))
    assert len(backend.report().graphs) == 1


def test_a_warm_call_notices_a_weight_whose_memory_has_changed():
    model, x = nn.Linear(8, 8).requires_grad_(False), torch.randn(2, 8)
    optimized, shape = compiled(model), model.weight.shape
    unaligned = torch.frombuffer(bytearray(4 * shape.numel() + 1), dtype=torch.float32, offset=1)
    for data in (
        torch.randn(shape),
        torch.randn(*shape, 2)[..., 0],
        torch.randn(shape)._neg_view(),
        unaligned.view(shape).copy_(torch.randn(shape)),
    ):
        model.weight.data = data
        for _ in range(2):
            assert_close(optimized(x), model(x))
