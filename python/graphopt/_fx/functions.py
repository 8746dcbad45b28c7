"""One call of a PyTorch op as a graph of its own, which equal calls share."""

import functools
from typing import NamedTuple

from graphopt import _core
from graphopt._errors import Error, UnsupportedError
from graphopt._fx.calls import Argument, renumbered
from graphopt._fx.fakes import Layout, default_dtype


class Call(NamedTuple):
    target: str
    # A value is a position in `operands`.
    args: tuple[Argument, ...]
    positional: int
    operands: tuple[Layout, ...]
    # The positions of the operands that stand for Python's numbers.
    numbers: tuple[int, ...]
    results: tuple[Layout | None, ...]


def function_of(call: Call, rules: _core.Registry | None) -> _core.Draft:
    """Its inputs are the operands, and its outputs the results. Nobody may change it.

    Raises unless the call is pure, and with `rules`, unless the runtime can run it by those.
    """
    # The two zeros are equal, but for their text.
    floats = repr([held for _, kind, held in call.args if kind == "float"])
    function = _judge(call, floats, default_dtype(), rules)
    if isinstance(function, Error):
        raise type(function)(*function.args)
    return function


@functools.lru_cache(maxsize=4096)
def _judge(
    call: Call, _floats: str, default: str, rules: _core.Registry | None
) -> _core.Draft | Error:
    try:
        function = _import(call, default)
        if function.write_backs():
            raise UnsupportedError("it writes an operand")
        if rules is not None:
            _core.check_runnable(function.graph(), rules)
    except Error as error:
        return type(error)(*error.args)
    return function


def _import(call: Call, default: str) -> _core.Draft:
    importer = _core.Importer(default)
    tensors = []
    for i, layout in enumerate(call.operands):
        tensors.append(importer.declare(f"operand_{i}", *layout))
        importer.add_input(tensors[i])
        if i in call.numbers:
            tensor = [("self", "value", tensors[i])]
            tensors[i] = importer.add_number("_operator.pos", tensor, "", layout.dtype, "")
    args = renumbered(call.args, tensors.__getitem__)
    results = [layout and importer.declare("result", *layout) for layout in call.results]
    if why := importer.try_call(call.target, args, call.positional, results, ""):
        raise UnsupportedError(f"{call.target.removeprefix('torch.ops.')}: {why}")
    for result in results:
        if result is not None:
            importer.add_output("user_output", ("", "value", result))
    return importer.finish()
