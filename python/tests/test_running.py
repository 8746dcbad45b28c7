"""How tensors get into a run and out of it."""

import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import graphopt

COUNTER = """graph(count: f32[] = buffer("count"), x: f32[4096]) {
    next = add(count, 1.0)
    write count = next
    return mul(x, next)
  }
  data count "AAAAAA=="
"""


def compiled(text, **options):
    return graphopt.Executable(graphopt.parse(text), **options)


def copies_during(function):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function()
    return sum(event.name == "aten::copy_" for event in profile.events())


@pytest.mark.parametrize("device", ["reference", "cpu", "cuda-emu"])
def test_kept_results_are_never_overwritten(device):
    run = compiled("graph(x: f32[5]) { y = neg(x)\n return y, y, x }", device=device)
    inputs = list(torch.randn(4, 5))
    results = [run(x) for x in inputs]
    assert_close(results, [(-x, -x, x) for x in inputs])
    assert len({tensor.data_ptr() for tensor in (*results[0], inputs[0])}) == 4
    assert run.plan.device == device and run.plan.steps[0].bytes_read == 20


@pytest.mark.parametrize(
    "name", ["bool", "uint8", "int64", "float16", "bfloat16", "float8_e4m3fn", "float8_e8m0fnu"]
)
def test_every_kind_of_dtype_passes_both_ways(name):
    run = compiled(f"graph(x: {name}[2]) {{ y = cast(x, f64)\n return y, cast(y, {name}) }}")
    values = [1, 1] if name == "bool" else [1, 4]
    x = torch.tensor(values).float().to(getattr(torch, name))
    wide, same = run(x)
    assert wide.tolist() == same.double().tolist() == values and same.dtype == x.dtype
    array = np.array(values, getattr(ml_dtypes, name, name))
    wide, same = run(array)
    assert wide.tolist() == same.astype("d").tolist() == values and same.dtype == array.dtype


def test_inputs_are_read_and_written_where_they_lie():
    def function(x):
        return x.add_(1).sin()

    def channels_last():
        return torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)

    pure = graphopt.Executable(graphopt.from_torch(make_fx(lambda x: x.sin())(channels_last())))
    x = channels_last().requires_grad_()
    assert copies_during(lambda: pure(x)) == 0
    assert pure(x).stride() == x.stride() and not pure(x).requires_grad
    other = torch.randn(2, 3, 4, 5)
    for strided in other, other[:1].expand(2, -1, -1, -1), torch.randn(2, 3, 4, 10)[..., 1::2]:
        assert copies_during(lambda strided=strided: pure(strided)) == 0
        assert_close(pure(strided), strided.sin())

    writing = graphopt.Executable(graphopt.from_torch(make_fx(function)(channels_last())))
    for ours in channels_last(), other, torch.randn(2, 3, 4, 10)[..., 1::2]:
        theirs = ours.clone()
        assert_close(writing(ours), function(theirs))
        assert_close(ours, theirs)
        assert_close(pure(ours.numpy()), ours.sin().numpy())


def test_odd_memory():
    run = compiled("graph(x: f32[3], none: f32[0]) { return add(x, 1.0), none }")
    values = np.array([1, 2, 3], "f")
    misaligned = bytearray(b"\0" + values.tobytes())
    for x in (
        np.frombuffer(misaligned, "f", offset=1),
        np.frombuffer(values.tobytes(), "f"),
        values.astype(">f4"),
        values[::-1].copy()[::-1],
    ):
        assert run(x, values[:0])[0].tolist() == [2, 3, 4]
    for x in (
        torch.frombuffer(misaligned, dtype=torch.float32, offset=1),
        torch._neg_view(-torch.tensor(values)),
        torch.nn.Parameter(torch.tensor(values)),
    ):
        assert run(x, torch.empty(0))[0].tolist() == [2, 3, 4]
    assert run(torch.ones(1).expand(3), torch.empty(0))[0].tolist() == [2, 2, 2]


def test_bad_inputs():
    run = compiled(
        "graph(x: f32[3], at: i64[1]) { write x = neg(x)\n return index_select(x, 0, at) }"
    )
    x, at = torch.ones(3), torch.tensor([0])
    with torch._subclasses.FakeTensorMode():
        fake = torch.ones(3)
    for inputs, error, message in [
        ((x.double(), at), ValueError, r"input 'x': expected f32\[3\], found f64\[3\]"),
        ((x[:2], at), ValueError, r"found f32\[2\]"),
        ((x, at + 3), ValueError, "out of"),
        ((x,), TypeError, "'at' is missing; the graph takes x, at"),
        ((x, at, at), TypeError, "found 3 inputs"),
        ((x, [0]), TypeError, "input 'at': expected a torch tensor or a NumPy array"),
        ((x, at.numpy()), ValueError, "others are in cpu"),
        ((x.to("meta"), at.to("meta")), ValueError, "inputs are in meta"),
        ((np.broadcast_to(np.float32(1), 3), at.numpy()), ValueError, "read-only"),
        ((x.cfloat(), at), NotImplementedError, "complex64"),
        ((x.to_sparse(), at), NotImplementedError, "sparse"),
        ((fake, at), NotImplementedError, "FakeTensor"),
    ]:
        with pytest.raises(error, match=message):
            run(*inputs)
    assert x.tolist() == [1, 1, 1]
    with pytest.raises(graphopt.InvalidError, match="device: expected one of"):
        compiled(COUNTER, device="tpu")
    with pytest.raises(graphopt.InvalidError, match="threads must be"):
        compiled(COUNTER, threads=0)


def test_threads_take_turns_on_one_executable():
    run = compiled(COUNTER)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(run, [torch.ones(4096)] * 200))
    assert sorted(result.unique().item() for result in results) == list(range(1, 201))


@pytest.mark.parametrize("work", ["optimize", "compile", "run"])
def test_the_gil_is_released(work):
    graph = graphopt.parse("graph(x: f32[64, 64]) { return mm(x, x) }")
    run, x = graphopt.Executable(graph), np.ones((64, 64), "f")
    call = {
        "optimize": lambda: graphopt.optimize(graph),
        "compile": lambda: graphopt.Executable(graph),
        "run": lambda: run(x),
    }[work]
    call()
    gate, passed = threading.Lock(), []
    gate.acquire()
    other = threading.Thread(target=lambda: passed.append(gate.acquire()))
    interval = sys.getswitchinterval()
    # The other thread then gets the GIL only if this one gives it up.
    sys.setswitchinterval(1000)
    try:
        other.start()
        gate.release()
        assert any(call() is not None and passed for _ in range(100_000))
    finally:
        sys.setswitchinterval(interval)
        other.join()


def test_the_number_of_threads_follows_torchs():
    run, fixed, x = compiled(COUNTER), compiled(COUNTER, threads=1), torch.ones(4096)
    before = torch.get_num_threads()
    try:
        for step, threads in enumerate([3, 2], 1):
            torch.set_num_threads(threads)
            assert run(x)[0] == fixed(x)[0] == step
            assert run.plan.device_name.startswith(f"{threads} threads")
            assert fixed.plan.device_name.startswith("1 thread")
    finally:
        torch.set_num_threads(before)


def test_a_wrong_state_changes_nothing():
    run = compiled(COUNTER)
    run.state = {"state.count": np.float32(6)}
    with pytest.raises(graphopt.InvalidError, match="lacks 'state.count'"):
        run.state = {}
    assert run(torch.ones(4096))[0] == 7


def test_a_signal_stops_a_call_before_its_first_write():
    steps = "".join(f"y{i + 1} = tanh(mm(y{i}, y0))\n" for i in range(200))
    run = compiled(
        f"graph(y0: f32[512, 512], total: f32[]) {{ {steps} write total = sum(y200)\n return }}"
    )
    x, total = torch.ones(512, 512), torch.zeros(())
    before = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        # This timer counts the process's own work, and so fires during the call.
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_VIRTUAL, 0.02)
            run(x, total)
    finally:
        signal.signal(signal.SIGVTALRM, before)
    assert total == 0


def test_a_written_input_counts_the_write():
    x = torch.ones(4)
    compiled("graph(x: f32[4]) { write x = neg(x)\n return }")(x)
    assert x.tolist() == [-1] * 4 and x._version == 1


def test_thousands_of_arguments_go_by_position():
    inputs = ", ".join(f"x{i}: i64[]" for i in range(2000))
    run = compiled(f"graph({inputs}) {{ return {', '.join(f'neg(x{i})' for i in range(2000))} }}")
    assert [y.item() for y in run(*map(np.array, range(2000)))] == list(range(0, -2000, -1))
