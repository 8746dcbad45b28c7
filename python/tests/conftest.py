import os
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


@pytest.fixture(scope="session", autouse=True)
def own_kernel_cache(tmp_path_factory):
    os.environ["GRAPHOPT_CACHE_DIR"] = str(tmp_path_factory.mktemp("kernels"))


@pytest.fixture
def example():
    """An FP8 training step, exported with its weights."""
    return ROOT / "examples" / "fp8_mlp.pt2"
