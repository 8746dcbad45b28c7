"""What the code around a captured graph does, of which a graph break leaves no sign in it."""

import dis
import inspect
from collections.abc import Iterator, Mapping
from types import CodeType, FrameType
from typing import Any

from torch import nn
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.utils import orig_code_map

from ._weights import frames

_PICKING = frozenset(
    {"topk", "sort", "argsort", "kthvalue", "argmax", "argmin", "amax", "max"}
    | {"multinomial", "Categorical", "gumbel_softmax"}
)
_CALL_DEPTH = 2


def _names(code: CodeType, first_line: int) -> Iterator[tuple[str, bool]]:
    """The names that it loads from there on, and whether each is an attribute."""
    for instruction in dis.get_instructions(code):
        line = instruction.positions and instruction.positions.lineno
        if instruction.opcode in dis.hasname and (line or 0) >= first_line:
            yield instruction.argval, instruction.opname != "LOAD_GLOBAL"


def _picks(
    code: CodeType, first_line: int, scope: Mapping[str, Any], owner: object, depth: int = 0
) -> bool:
    for name, is_attribute in _names(code, first_line):
        if name in _PICKING and (is_attribute or name in scope):
            return True
        callee = scope.get(name)
        if is_attribute:
            children = owner._modules if isinstance(owner, nn.Module) else {}
            callee = children.get(name, inspect.getattr_static(owner, name, None))
        its_owner = owner
        # A module with weights has its own scores to pick by.
        if isinstance(callee, nn.Module) and next(callee.parameters(), None) is None:
            its_owner, callee = callee, type(callee).forward
        if depth < _CALL_DEPTH and inspect.isfunction(callee):
            callee = inspect.unwrap(callee)
            if inspect.isfunction(callee) and _picks(
                callee.__code__, 0, callee.__globals__, its_owner, depth + 1
            ):
                return True
    return False


def _callers() -> Iterator[FrameType]:
    """The user's frames from the one that Dynamo is tracing up to the compiled call."""
    outside_compiler = False
    for frame in frames():
        if frame.f_code.co_name == "compile_wrapper":
            break
        is_library = frame.f_globals.get("__name__", "").startswith(("torch.", "graphopt."))
        if outside_compiler and not is_library:
            yield frame
        outside_compiler |= frame.f_code.co_qualname == "CatchErrorsWrapper.__call__"


def picks_later() -> bool:
    """Whether the rest of the traced function, or of its caller, names an op that picks.

    Call it while Dynamo compiles.
    """
    traced = InstructionTranslator.current_tx()
    if traced.output.compile_subgraph_reason.graph_break and _picks(
        traced.f_code, traced.lineno, traced.f_globals, traced.f_locals.get("self")
    ):
        return True
    name = traced.f_code.co_name
    for frame in _callers():
        # What resumes after a break is called by the part of the same function before it.
        is_same = name.startswith("torch_dynamo_resume_in_")
        name = frame.f_code.co_name
        if not is_same:
            code = orig_code_map.get(frame.f_code, frame.f_code)
            return _picks(code, frame.f_lineno, frame.f_globals, frame.f_locals.get("self"))
    return False
