"""Lets older releases of PyTorch save and load the programs that users exchange with graphopt."""

import torch

from graphopt._fx.stored import ENUMS


def add_missing_dtypes() -> None:
    """They have the type of MXFP8's scales and two others, but not the numbers for a file."""
    if torch.__version__ < (2, 14):
        from torch._export.serde import serialize

        for number, dtype in ENUMS["scalar_type"].items():
            serialize._TORCH_TO_SERIALIZE_DTYPE.setdefault(dtype, number)
            serialize._SERIALIZE_TO_TORCH_DTYPE.setdefault(number, dtype)
