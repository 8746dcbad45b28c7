"""Two processes under torchrun, with gloo on the loopback interface."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from llama import batch, make_llama, train

SHARD_ELEMENTS = 8 * 16


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    address = ["--master-addr=127.0.0.1", f"--master-port={port}", "--local-addr=127.0.0.1"]
    subprocess.run(
        [*torchrun, *address, Path(__file__).with_name("two_ranks.py"), folder],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
        check=True,
    )
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


def assert_equal(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=0)


def test_ddp_agrees_with_one_process(ranks):
    first, second = (rank["ddp"] for rank in ranks)
    model = make_llama(depth=1)
    expected = train(model, [batch(step) for step in range(len(first["losses"]))])
    torch.testing.assert_close((first["losses"] + second["losses"]) / 2, expected)
    torch.testing.assert_close(first["weights"], model.state_dict(), rtol=0, atol=1e-4)
    assert_equal(first["weights"], second["weights"])
    assert first["graphs"] > 2


def test_ddp_ranks_that_reduce_amaxes_have_one_delayed_state(ranks):
    first, second = (rank["ddp_fp8"] for rank in ranks)
    assert_equal(first["state"], second["state"])
    assert first["state"]["fp8.blocks.0.down.grad_amax_history"].count_nonzero() == 4
    assert not any("head" in name for name in first["state"])
    torch.testing.assert_close(first["losses"], ranks[0]["ddp"]["losses"], rtol=0.02, atol=0)


@pytest.mark.parametrize("case", ["reduced", "columns", "constant", "current"])
def test_fp8_travels_if_all_ranks_have_one_scale(ranks, case):
    if case == "columns" and torch.__version__ < "2.12":
        pytest.skip("PyTorch 2.11 leaves a gather along another dim than 0 out of the graph")
    for rank in ranks:
        seen = rank["gathers"][case]
        assert (seen["moved"], seen["gathered"]) == (1, [SHARD_ELEMENTS])
        assert_equal(seen["result"], seen["expected"])


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        ("input", "the scale may differ between ranks"),
        ("local_amax", "the scale may differ between ranks"),
        ("rank_constant", "the ranks' graphs compute other scales"),
        ("both_dtypes", "also used in its own dtype"),
    ],
)
def test_bf16_travels_otherwise(ranks, case, reason):
    for rank in ranks:
        seen = rank["gathers"][case]
        assert (seen["moved"], seen["gathered"]) == (0, [2 * SHARD_ELEMENTS])
        assert reason in seen["report"]
        assert_equal(seen["result"], seen["expected"])


def test_delayed_scaling_gathers_weights_in_half_the_bytes(ranks):
    for rank in ranks:
        fp8, bf16 = rank["sharded"], rank["sharded_bf16"]
        assert (fp8["gathered"], bf16["gathered"]) == ([256, 256], [512, 512])
        assert_equal((fp8["results"], fp8["state"]), (bf16["results"], bf16["state"]))


def test_only_what_is_gathered_in_fp8_takes_an_all_reduce(ranks):
    # Any others are how gloo scatters the gradients.
    assert ranks[0]["sharded"]["reduces"] == ranks[0]["sharded_bf16"]["reduces"] + 2


def test_ranks_that_resume_from_different_states_gather_by_one_scale(ranks):
    for rank in ranks:
        assert_equal(rank["resumed_apart"]["results"], rank["sharded"]["results"])


def test_a_constant_may_change_on_one_rank(ranks):
    for rank in ranks:
        for result, expected in rank["changing_constant"]:
            assert_equal(result, expected)


def test_ranks_may_run_different_layers_unless_they_reduce_amaxes(ranks):
    for rank in ranks:
        steps, message = rank["uneven_stages"]
        assert steps == 1 and "the ranks ran different FP8 layers" in message


@pytest.mark.parametrize("recipe", ["current", "delayed"])
def test_fsdp_gathers_layers_in_half_the_bytes_for_the_same_losses(ranks, recipe):
    block = make_llama().blocks[0]
    matrices, norms = (sum(w.numel() for w in block.parameters() if w.dim() == n) for n in (2, 1))
    for rank in ranks:
        seen = rank["fsdp"][recipe]
        fp8, bf16 = seen["fp8"], seen["bf16"]
        # The root's gather comes first. Each block has one for each pass, of half its elements.
        assert bf16["gathered"][1:] == [matrices + norms] * 4
        assert fp8["gathered"] == [bf16["gathered"][0]] + [matrices // 2 + norms] * 4
        assert fp8["reduces"] == bf16["reduces"] + 2
        assert fp8["losses"] == bf16["losses"] and fp8["losses"][2:] == seen["resumed"]
        assert len(seen["layers"]) == 14
        assert seen["types"] == {("DTensor", "Tensor", "torch.float32")}


def test_fsdp_gathers_uneven_shards_in_fp8(ranks):
    for rank in ranks:
        assert_equal(*rank["uneven_shards"])


def test_an_audit_says_that_gathered_weights_were_rounded(ranks):
    for rank in ranks:
        assert "audit without gather_in_fp8" in rank["audited_while_gathered"][0]


def test_a_weight_travels_in_fp8_only_to_its_own_cast(ranks):
    for rank in ranks:
        assert "FSDP gathers weight in FP8, but the graph reads it" in rank["read_twice"]
        assert "expected the recipe 'current' or 'delayed'" in rank["by_rows"]
