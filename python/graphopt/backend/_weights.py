"""The names that a graph's inputs have in the user's model, and the layer filters that see them."""

import inspect
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch._dynamo.eval_frame import OptimizedModule
from torch._dynamo.guards import install_guard
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch.fx import GraphModule
from torch.nn.parallel import DistributedDataParallel
from torch.utils.weak import WeakIdKeyDictionary

from graphopt import InvalidError

# Tied weights have several.
_names_in_model = WeakIdKeyDictionary()
_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")


def layer_name(weight_name: str) -> str:
    return weight_name.removesuffix(".weight")


def name_in_model(weight: object) -> str:
    return _names_in_model.get(weight, ("",))[0]


def named_weights(
    model: torch.nn.Module, *, remove_duplicate: bool
) -> Iterator[tuple[str, torch.Tensor]]:
    """Its parameters and buffers, by the names that they had before anything wrapped it."""
    while isinstance(model, OptimizedModule | DistributedDataParallel):
        model = model._orig_mod if isinstance(model, OptimizedModule) else model.module
    for name, weight in itertools.chain(
        model.named_parameters(remove_duplicate=remove_duplicate),
        model.named_buffers(remove_duplicate=remove_duplicate),
    ):
        yield _WRAPPERS.sub("", name), weight


@dataclass(frozen=True)
class Filter:
    only: tuple[str, ...]
    skip: tuple[str, ...]

    def objection(self, names: Sequence[str]) -> str:
        """Why the layer whose weight has these names is left out, or nothing."""
        for glob in self.skip:
            if _matches(glob, names):
                return f"it matches '{glob}', which is to be skipped"
        if self.only and not any(_matches(glob, names) for glob in self.only):
            return "it is not among the chosen layers"
        return ""


def _matches(glob: str, names: Sequence[str]) -> bool:
    spellings = [spelling for name in names for spelling in (name, layer_name(name))]
    return glob in spellings or any(fnmatchcase(spelling, glob) for spelling in spellings)


@dataclass(frozen=True)
class Argument:
    """An input of the graph that Dynamo captured."""

    names: tuple[str, ...]
    # Whether it is a module's parameter or buffer, and so the same object in every step.
    is_weight: bool
    # Tells it from all others in the process, also after a recompile.
    key: object


def _compiled_model() -> torch.nn.Module | None:
    """The outermost compiled module that is being called.

    After a graph break Dynamo starts afresh in a submodule, and knows only that one's names.
    """
    model = None
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code is torch.nn.Module._wrapped_call_impl.__code__:
            module = frame.f_locals["self"]
            if isinstance(module, OptimizedModule) or module._compiled_call_impl is not None:
                model = module
        frame = frame.f_back
    return model


def _path(source: str) -> str:
    """`0.weight` for `L['net']._modules['0']._parameters['weight']`, and `w` for `L['w']`."""
    steps = re.findall(r"\._(?:modules|parameters|buffers)\['([^']*)'\]", source)
    return ".".join(steps or re.findall(r"\w+", source)[1:])


def _guard_verdict(source: Any, weight: torch.Tensor, layers: Filter) -> None:
    """Keeps Dynamo from reusing this graph for a layer that the filters treat otherwise."""
    left_out = bool(layers.objection(_names_in_model[weight]))

    def holds(other: object) -> bool:
        names = _names_in_model.get(other) if isinstance(other, torch.Tensor) else None
        return names is not None and bool(layers.objection(names)) == left_out

    def fp8_filter(builder: Any, guard: Any) -> None:
        text = f"graphopt's FP8 filters {'skip' if left_out else 'take'} {source.name}"
        builder.get_guard_manager(guard).add_lambda_guard(holds, [text], None)

    install_guard(source.make_guard(fp8_filter))


def describe_arguments(module: GraphModule, layers: Filter) -> list[Argument]:
    """Call it while Dynamo compiles. A glob that matches nothing in the model is an error."""
    if (model := _compiled_model()) is not None:
        found = WeakIdKeyDictionary()
        for name, weight in named_weights(model, remove_duplicate=False):
            found[weight] = (*found.get(weight, ()), name)
        _names_in_model.update(found)
        known = [name for weight, names in found.items() if weight.dim() > 1 for name in names]
        for glob in (*layers.only, *layers.skip):
            if not _matches(glob, known):
                listed = ", ".join(map(layer_name, known)) or "none"
                raise InvalidError(f"no layer matches '{glob}'; the model has {listed}")

    # DDP hands over pieces of the graph, whose inputs keep only their names.
    translator = InstructionTranslator.current_tx()
    captured = {node.name: node.meta["grapharg"] for node in translator.output.placeholders}
    arguments = []
    for node in module.graph.find_nodes(op="placeholder"):
        key = (translator.f_code, node.name)
        given = captured.get(node.name)
        if given is None or given.source is None or not isinstance(given.example, torch.Tensor):
            arguments.append(Argument((node.name,), False, key))
            continue
        tensor, source = given.example, given.source.name
        names = _names_in_model.get(tensor) if model is not None else None
        if names and tensor.dim() > 1 and (layers.only or layers.skip):
            _guard_verdict(given.source, tensor, layers)
        is_weight = bool(names) or isinstance(tensor, torch.nn.Parameter) or "._buffers[" in source
        arguments.append(Argument(names or (_path(source),), is_weight, key))
    return arguments
