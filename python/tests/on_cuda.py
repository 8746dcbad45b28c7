"""What the tests of CUDA tensors share."""

import contextlib
import os
from pathlib import Path

import pytest
import torch
import torch_on_stand_in as stand_in


@pytest.fixture(autouse=True)
def library_log(tmp_path, monkeypatch):
    """Fails the test if a library refuses what its manual allows."""
    if not torch.cuda.is_available():
        assert "GRAPHOPT_REQUIRE_GPU" not in os.environ, "PyTorch finds no GPU"
        pytest.skip("PyTorch finds no GPU")
    if stand_in.LOADED:
        stand_in.install()
        stand_in.set_to("")
    log = Path(os.environ.get("GRAPHOPT_LIBRARY_LOG", tmp_path / "answers.tsv"))
    monkeypatch.setenv("GRAPHOPT_LIBRARY_LOG", str(log))
    log.touch()
    with log.open() as file:
        file.read()
        yield log
        assert [line for line in file if line.split("\t")[2] == "refused"] == []


def _waits_and_own_allocations():
    pytorchs = torch.cuda.memory_stats()["num_device_alloc"]
    return stand_in.count("waits"), stand_in.count("allocations") - pytorchs


@contextlib.contextmanager
def neither_waiting_nor_allocating():
    """But for PyTorch's allocator. On a GPU it sees PyTorch's waits, and a capture the rest."""
    if stand_in.LOADED:
        before = _waits_and_own_allocations()
        yield
        assert _waits_and_own_allocations() == before
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
