"""Which of the model's weights a tensor is, and what it is called there."""

import contextlib
import copy
import inspect
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch
from torch import nn
from torch._dynamo.eval_frame import OptimizedModule
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch.fx import GraphModule
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
_NOT_LINEAR = (nn.Embedding, nn.EmbeddingBag, nn.LayerNorm, nn.RMSNorm, nn.modules.conv._ConvNd)


@dataclass(eq=False)
class Weight:
    """A place in a module. It outlasts the tensor there, which FSDP swaps during a call."""

    # Its delayed state by part, and what each filter makes of it.
    slots: dict[str, Any] = field(default_factory=dict)
    choices: dict[Any, Any] = field(default_factory=dict)
    # Whether gradients were on, for each kind of call in which it has been accounted for.
    accounted: set[bool] = field(default_factory=set)
    name: str = ""
    chosen: tuple[str, bool] | None = None  # by choose_fp8_layers
    travels: str = ""  # the recipe by which FSDP gathers it in FP8


class Place(NamedTuple):
    name: str  # as it was before anything wrapped the model
    module: nn.Module
    tensor: torch.Tensor

    @property
    def may_be_linear(self) -> bool:
        is_matrix = isinstance(self.tensor, nn.Parameter) and self.tensor.dim() > 1
        return is_matrix and not isinstance(self.module, _NOT_LINEAR)

    @property
    def may_be_experts(self) -> bool:
        return self.may_be_linear and self.tensor.dim() == 3 and min(self.tensor.shape) > 1


_by_tensor = WeakIdKeyDictionary()
_by_module = WeakIdKeyDictionary()
_CHOSEN = "_graphopt_fp8_choices"


class _Chosen(dict[str, tuple[str, bool]]):
    """An attribute of a module, so that its copies have its weights' choices too."""

    def __init__(self, parameters: dict[str, Any]) -> None:
        self._parameters = parameters

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Chosen":
        # A compiled function may reach the copy's parameters without calling a module.
        twin = _Chosen(copy.deepcopy(self._parameters, memo))
        twin.update(self)
        for key, tensor in twin._parameters.items():
            if key in self and tensor is not None:
                _by_tensor.setdefault(tensor, Weight(chosen=self[key]))
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickled model must load without graphopt."""
        return dict, (dict(self),)


def set_chosen(weight: Weight, places: list[Place], choice: tuple[str, bool]) -> None:
    weight.chosen = choice
    for name, module, _ in places:
        chosen = _Chosen(module._parameters)
        chosen.update({**vars(module).get(_CHOSEN, {}), name.rpartition(".")[2]: choice})
        vars(module)[_CHOSEN] = chosen


def layer_name(weight_name: str) -> str:
    return weight_name.removesuffix(".weight")


def weights_of(model: nn.Module) -> dict[Weight, list[Place]]:
    """Its parameters and buffers. A tied one has several places."""
    while isinstance(model, OptimizedModule | DistributedDataParallel):
        model = model._orig_mod if isinstance(model, OptimizedModule) else model.module
    found: dict[Weight, list[Place]] = {}
    # `to_empty` cannot swap a sharded tensor to which there is a weak reference.
    on_meta: dict[torch.Tensor, Weight] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        own = _by_module.setdefault(module, {})
        for key, tensor in (module._parameters | module._buffers).items():
            if tensor is not None and not nn.parameter.is_lazy(tensor):
                chosen = vars(module).get(_CHOSEN, {}).get(key)
                known = on_meta if tensor.is_meta else _by_tensor
                weight = known.get(tensor) or own.get(key) or Weight(chosen=chosen)
                own[key] = known[tensor] = weight
                name = _WRAPPERS.sub("", f"{path}.{key}".lstrip("."))
                found.setdefault(weight, []).append(Place(name, module, tensor))
    return found


def frames() -> Iterator[FrameType]:
    """From the innermost."""
    frame = inspect.currentframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def compile_wrapper() -> dict[str, Any]:
    """The variables of Dynamo's wrapper of the outermost compiled call, if there is one."""
    calls = [frame for frame in frames() if frame.f_code.co_name == "compile_wrapper"]
    return dict(calls[-1].f_locals) if calls else {}


def _running_modules() -> list[nn.Module]:
    code = nn.Module._wrapped_call_impl.__code__
    return [frame.f_locals["self"] for frame in frames() if frame.f_code is code]


def weight_of(tensor: torch.Tensor) -> Weight:
    """Call it while the model runs."""
    if (weight := _by_tensor.get(tensor)) is None:
        for module in _running_modules():
            weights_of(module)
            if tensor in _by_tensor:
                break
        weight = _by_tensor.setdefault(tensor, Weight())
    return weight


def compiled_call(module: nn.Module) -> Any:
    """What torch.compile has made of the module's call, if anything."""
    if isinstance(module, OptimizedModule):
        return vars(module).get("_forward", module.forward)
    return module._compiled_call_impl


def compiled_model() -> nn.Module | None:
    """The outermost compiled module that is being called.

    After a graph break Dynamo starts afresh in a submodule, and knows only that one's names.
    """
    return next(filter(compiled_call, reversed(_running_modules())), None)


@dataclass(frozen=True)
class Argument:
    """An input of the graph that Dynamo captured."""

    names: tuple[str, ...]
    # Stands in for it, unless it is a module's parameter or buffer.
    anchor: Weight | None
    source: Any = None  # Dynamo's
    may_be_weight: bool = True
    target: str = ""  # if the graph holds it, and calls do not pass it


_anchors: dict[object, Weight] = {}


def _path(source: str) -> str:
    """`0.weight` for `L['net']._modules['0']._parameters['weight']`, and `w` for `L['w']`."""
    steps = re.findall(r"\._(?:modules|parameters|buffers)\['([^']*)'\]", source)
    return ".".join(steps or re.findall(r"\w+", source)[1:])


def _passed_weights(code: CodeType) -> set[int] | None:
    """The ids of what may be weights, other than parameters and buffers. None stands for all.

    A module holds its weights. A function may be given them, but after a graph break the inputs
    of its graphs are also what it has computed.
    """
    call = compile_wrapper()
    function = call.get("fn")
    model: Any = compiled_model()
    if model is None:
        model = getattr(function, "__self__", None)
    if isinstance(model, nn.Module):
        # Hooks such as those of pruning compute `weight` before each call.
        return {
            id(held)
            for module in model.modules()
            for name, held in vars(module).items()
            if isinstance(held, torch.Tensor) and (held.is_leaf or "weight" in name)
        }
    if function is None or getattr(function, "__code__", None) is code:
        return None
    given = [call["args"], call["kwargs"]]
    if inspect.isfunction(function := inspect.unwrap(function)):
        with contextlib.suppress(ValueError):  # a variable that it shares has no value yet
            given += [[*scope.values()] for scope in inspect.getclosurevars(function)[:2]]
    return set(map(id, tree_leaves(given)))


def held_weights(module: GraphModule) -> dict[str, torch.Tensor]:
    """Under Inductor's `freezing` they are attributes of the graph, and not its inputs."""
    return {
        **dict(module.named_parameters(remove_duplicate=False)),
        **dict(module.named_buffers(remove_duplicate=False)),
    }


def describe_arguments(
    module: GraphModule, in_model: dict[Weight, list[Place]]
) -> list[tuple[Argument, Weight]]:
    """Call it while Dynamo compiles. Each comes with the weight that it is in this call."""
    # DDP hands over pieces of the graph, whose inputs keep only their names.
    translator = InstructionTranslator.current_tx()
    captured = {node.name: node.meta["grapharg"] for node in translator.output.placeholders}
    arguments, passed = [], _passed_weights(translator.f_code)
    for node in module.graph.find_nodes(op="placeholder"):
        given = captured.get(node.name)
        path, may_be_weight = node.name, False
        if given and given.source and isinstance(tensor := given.example, torch.Tensor):
            source = given.source.name
            path, places = _path(source), in_model.get(_by_tensor.get(tensor), [])
            if places or isinstance(tensor, nn.Parameter) or "._buffers[" in source:
                names = tuple(place.name for place in places) or (path,)
                arguments.append((Argument(names, None, given.source), weight_of(tensor)))
                continue
            is_passed = passed is None or id(tensor) in passed
            may_be_weight = is_passed or isinstance(tensor._base, nn.Parameter)
        # It may be a new tensor in every call, so it is told by its place in the code.
        anchor = _anchors.setdefault((translator.f_code, node.name), Weight())
        arguments.append((Argument((path,), anchor, None, may_be_weight), anchor))
    for target, held in held_weights(module).items():
        names = tuple(place.name for place in in_model.get(_by_tensor.get(held), [])) or (target,)
        arguments.append((Argument(names, None, target=target), weight_of(held)))
    return arguments
