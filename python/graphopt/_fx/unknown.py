"""The calls of graphopt.opaque nodes, which ir/internal/ops/opaque.h describes."""

import itertools
import json
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from graphopt._errors import UnsupportedError
from graphopt._fx import calls, stored
from graphopt._fx.fakes import Fakes


def write(node: Node, position_of: Callable[[Node], int], fakes: Fakes) -> tuple[str, list[int]]:
    """The call's text, and the symbolic sizes that it names. `position_of` takes an operand."""
    sizes: dict[int, int] = {}
    results = itertools.count()

    def operand_name(operand: Node) -> str:
        value = calls.value_of(operand)
        if isinstance(value, torch.SymInt | torch.SymBool):
            return f"#{sizes.setdefault(fakes.size(value), len(sizes))}"
        if isinstance(value, torch.SymFloat):
            raise UnsupportedError(f"'{operand.name}' is a float that may vary")
        return f"%{position_of(operand)}"

    def result_name(_: str, value: Any) -> str:
        if not isinstance(value, torch.Tensor):
            raise UnsupportedError("unknown ops that give a number are not supported")
        return f"={next(results)}"

    call = stored.write_call(node, operand_name, result_name)
    return json.dumps(call, separators=(",", ":")), list(sizes)
