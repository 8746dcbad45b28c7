#!/usr/bin/env python3
"""Writes each case back with `graphopt opt -o out.pt2`, and runs the result in PyTorch.

    check_write_back.py build/bin/graphopt tests/fixtures [FOLDER...] [--via .pb] [--programs]

Folders are searched for case.json. The written program is called as the original is, with and
without no_grad. It must give the expected outputs, state and changed inputs, in the original's
nesting and strides, keep its state dict, and share no memory that the original does not.
"""

import argparse
import copy
import json
import logging
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import combinations
from pathlib import Path
from typing import Any

import torch
import torch.utils._pytree as pytree
from safetensors.torch import load_file
from torch._export.verifier import SpecViolationError

Tensors = dict[str, torch.Tensor]


@dataclass
class Run:
    """What a caller can see after one call."""

    tensors: Tensors  # named as in expected.safetensors, with parameters and unchanged inputs
    constants: dict[str, Any]  # the outputs that are not tensors
    nesting: Any


def graphopt(*command: str | Path) -> None:
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode != 0:
        raise RuntimeError(f"graphopt {command[1]}: {done.stderr.strip()}")


def placeholders(program: Any) -> dict[str, Any]:
    """The recorded value of each input that a caller passes."""
    pairs = zip(
        program.graph_signature.input_specs, program.graph.find_nodes(op="placeholder"), strict=True
    )
    return {node.name: node.meta["val"] for spec, node in pairs if spec.kind.name == "USER_INPUT"}


def is_static(tensor: torch.Tensor) -> bool:
    return all(isinstance(size, int) for size in (*tensor.shape, *tensor.stride()))


def laid_out_as(recorded: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    if not is_static(recorded):
        return values.clone()
    tensor = torch.empty_strided(recorded.shape, recorded.stride(), dtype=recorded.dtype)
    once = tuple(slice(None) if stride else slice(1) for stride in tensor.stride())
    tensor[once] = values[once].view(recorded.dtype)
    return tensor


def call(program: Any, caller: Any, values: dict[str, Any], grad: bool) -> Run:
    """Runs `program` with the arguments that `caller` takes. This changes its state."""
    inputs = {
        name: laid_out_as(value, values[name])
        if isinstance(value, torch.Tensor)
        else values.get(name, value)
        for name, value in placeholders(caller).items()
    }
    args, kwargs = pytree.tree_unflatten(list(inputs.values()), caller.call_spec.in_spec)
    module = program.module()
    with torch.set_grad_enabled(grad):
        leaves, nesting = pytree.tree_flatten(module(*args, **kwargs))
    outputs = {f"output_{i}": leaf for i, leaf in enumerate(leaves)}
    seen = outputs | {f"input.{name}": value for name, value in inputs.items()}
    for named in (module.named_parameters, module.named_buffers):
        seen |= {f"state.{name}": value for name, value in named(remove_duplicate=False)}
    return Run(
        {name: value for name, value in seen.items() if isinstance(value, torch.Tensor)},
        {name: value for name, value in outputs.items() if not isinstance(value, torch.Tensor)},
        nesting,
    )


def mismatch(got: torch.Tensor, want: torch.Tensor, tolerance: float) -> str | None:
    if (got.dtype, got.shape) != (want.dtype, want.shape):
        return f"is {got.dtype}{list(got.shape)}, expected {want.dtype}{list(want.shape)}"
    if tolerance == 0 and not got.is_floating_point():
        return None if got.tolist() == want.tolist() else "differs"
    a, b = got.detach().double(), want.detach().double()
    finite = a.isfinite() & b.isfinite()
    if not torch.allclose(a[~finite], b[~finite], equal_nan=True):
        return "has other NaNs or infinities"
    error, norm = (a - b)[finite].norm().item(), b[finite].norm().item()
    return f"is off by {error:.3g} in a norm of {norm:.3g}" if error > tolerance * norm else None


def shared_pairs(tensors: Tensors) -> set[tuple[str, str]]:
    memory = {name: t.untyped_storage().data_ptr() for name, t in tensors.items() if t.numel()}
    return {(a, b) for a, b in combinations(sorted(memory), 2) if memory[a] == memory[b]}


def strides_of(tensor: torch.Tensor) -> list[int]:
    pairs = zip(tensor.shape, tensor.stride(), strict=True)
    return [stride for size, stride in pairs if size > 1 and tensor.numel()]


def stride_problems(original: Any, got: Run) -> Iterator[str]:
    specs = original.graph_signature.output_specs
    pairs = zip(specs, original.graph.output_node().args[0], strict=True)
    for i, node in enumerate(node for spec, node in pairs if "MUTATION" not in spec.kind.name):
        name = f"output_{i}"
        if name in got.tensors and is_static(node.meta["val"]):
            found, recorded = strides_of(got.tensors[name]), strides_of(node.meta["val"])
            if found != recorded:
                yield f"{name} has strides {found}, expected {recorded}"


def state_problems(original: Any, written: Any) -> Iterator[str]:
    def traits(program: Any) -> set[tuple[Any, ...]]:
        state = program.module().state_dict(keep_vars=True)
        return {(name, type(t), t.requires_grad, t.device) for name, t in state.items()}

    before, after = traits(original), traits(written)
    # Where nothing is trained, folding may use parameters up.
    is_frozen = not any(requires_grad for _, _, requires_grad, _ in before)
    gone = {t for t in before - after if is_frozen and t[1] is torch.nn.Parameter}
    if changed := (before ^ after) - gone:
        yield f"the state dict differs in {sorted({name for name, *_ in changed})}"
    state = {name: t for name, t in original.state_dict.items() if name in written.state_dict}
    tied = {(a, b) for a, b in shared_pairs(state) if state[a].is_set_to(state[b])}
    if untied := tied - shared_pairs(written.state_dict):
        yield f"no longer tied: {sorted(untied)}"


def convention_problems(original: Any, before: Run, got: Run) -> Iterator[str]:
    if got.nesting != before.nesting or got.constants != before.constants:
        yield f"returned {got.nesting} with {got.constants}"
    if new := shared_pairs(got.tensors) - shared_pairs(before.tensors):
        yield f"newly shared memory: {sorted(new)}"
    yield from stride_problems(original, got)


def result_problems(got: Run, expected: Tensors, tolerances: dict[str, float]) -> Iterator[str]:
    for name, want in expected.items():
        if name not in got.tensors:
            yield f"{name} is missing"
        elif why := mismatch(got.tensors[name], want, tolerances.get(name, tolerances["default"])):
            yield f"{name} {why}"


def write_back(options: argparse.Namespace, model: Path, out: Path, *flags: str | Path) -> None:
    steps = [model, *([out.with_suffix(options.via)] if options.via else []), out]
    for source, target in zip(steps, steps[1:], strict=False):
        graphopt(options.graphopt, "opt", source, *flags, "-o", target)
    graphopt(options.graphopt, "print", out)


def reference_run(options: argparse.Namespace, model: Path, inputs: Path) -> Run:
    results = model.with_suffix(".safetensors")
    flags: list[str | Path] = ["--inputs", inputs, "--outputs", results]
    graphopt(options.graphopt, "run", model, "--no-opt", "--device", "reference", *flags)
    return Run(load_file(results), {}, None)


def load_original(model: Path) -> Any:
    """None for a trace, or for a file that PyTorch saves but cannot load."""
    try:
        return torch.export.load(model) if model.suffix == ".pt2" else None
    except SpecViolationError as error:
        print(f"note: {model} is checked only by its results, as PyTorch says: {error}")
        return None


def with_own_state(program: Any) -> Any:
    """Copying is far faster than loading again. Tied weights stay tied."""
    twin = copy.copy(program)
    memo: dict[int, Any] = {}

    def copied(tensor: torch.Tensor) -> torch.Tensor:
        data = copy.deepcopy(tensor.detach(), memo)
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        return torch.nn.Parameter(data, tensor.requires_grad) if is_parameter else data

    twin._state_dict = {name: copied(tensor) for name, tensor in program.state_dict.items()}
    twin._constants = {name: copied(tensor) for name, tensor in program.constants.items()}
    return twin


def case_problems(options: argparse.Namespace, folder: Path, scratch: Path) -> Iterator[str]:
    case = json.loads((folder / "case.json").read_text())
    model, out = next(folder.glob("model.*")), scratch / "out.pt2"
    write_back(options, model, out, "--inputs", folder / "inputs.safetensors")
    inputs, expected = (load_file(folder / f"{n}.safetensors") for n in ("inputs", "expected"))
    original = load_original(model)
    before, refusal = None, None
    try:
        before = call(original, original, inputs, grad=False) if original else None
    except (NotImplementedError, ValueError) as error:
        print(f"note: {model} is checked only by its results, as it has ops that need a GPU")
        refusal = repr(error)
    written = torch.export.load(out)
    if original:
        yield from state_problems(original, written)
    for grad in (False, True):
        try:
            program = written if grad else with_own_state(written)
            got = call(program, original or written, inputs, grad)
        except (NotImplementedError, ValueError) as error:
            if repr(error) != refusal:
                raise
            print(f"note: what was written for {model} needs a GPU too, so graphopt runs it")
            got = reference_run(options, out, folder / "inputs.safetensors")
            yield from result_problems(got, expected, case["tolerance"])
            return
        if before:
            yield from convention_problems(original, before, got)
        for name in case.get("as_bytes", {}).keys() & got.tensors.keys():
            got.tensors[name] = got.tensors[name].view(torch.uint8)
        unchanged = {
            f"input.{name}": values.view(got.tensors[f"input.{name}"].dtype)
            for name, values in inputs.items()
            if f"input.{name}" in got.tensors
        }
        yield from result_problems(got, unchanged | expected, case["tolerance"])


def program_problems(options: argparse.Namespace, make: Any, scratch: Path) -> Iterator[str]:
    """Here the original, run beside the written program, gives the expected results."""
    model, out = scratch / "model.pt2", scratch / "out.pt2"
    exported, calls = make()
    torch.export.save(exported, model)
    write_back(options, model, out)
    loaded = torch.export.load(out)
    yield from state_problems(exported, loaded)
    for grad in (False, True):
        original, written = with_own_state(exported), with_own_state(loaded)
        for args in calls:
            inputs = dict(zip(placeholders(original), pytree.tree_leaves(args), strict=True))
            before, got = (
                call(original, original, inputs, False),
                call(written, original, inputs, grad),
            )
            yield from convention_problems(original, before, got)
            yield from result_problems(got, before.tensors, {"default": 1e-5})


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("graphopt", type=lambda path: Path(path).resolve())
    parser.add_argument("folders", type=Path, nargs="*")
    parser.add_argument("--via", choices=[".pb", ".graph"], help="go through this format first")
    parser.add_argument(
        "--programs", action="store_true", help="also check those in write_back_programs.py"
    )
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)

    checks: dict[str, Callable[[Path], Iterator[str]]] = {
        str(path.parent): partial(case_problems, options, path.parent)
        for folder in options.folders
        for path in sorted(folder.rglob("case.json"))
        if json.loads(path.read_text()).get("runnable", True)
    }
    if options.programs:
        from write_back_programs import PROGRAMS

        checks |= {name: partial(program_problems, options, f) for name, f in PROGRAMS.items()}
    if not checks:
        parser.error("nothing to check")

    failed = 0
    for name, check in checks.items():
        with tempfile.TemporaryDirectory() as scratch:
            try:
                problems = list(dict.fromkeys(check(Path(scratch))))
            except Exception as error:  # PyTorch raises every kind
                problems = [f"{type(error).__name__}: {str(error)[:600]}"]
        for problem in problems:
            print(f"FAIL {name}: {problem}", flush=True)
        failed += bool(problems)
    print(f"write-back: {len(checks) - failed} passed, {failed} failed")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
