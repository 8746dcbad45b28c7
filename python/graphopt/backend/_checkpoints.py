"""Saving and loading the state of delayed scaling."""

from collections.abc import Mapping

import torch
from torch import nn

from graphopt import InvalidError

from ._choices import Choice, choice_of
from ._delayed import Slot, fitted, slots_of
from ._options import DEFAULT_HISTORY, options_by_weight
from ._weights import Weight, layer_name, weights_of

_PARTS = ("input", "weight", "grad")


def _planned_lengths(model: nn.Module) -> dict[Weight, int]:
    """Of the histories of the weights in compiled modules, by their options. 0 is for no state."""
    return {
        weight: options.delayed.history if options.delayed and not own.objection else 0
        for weight, (options, own) in options_by_weight(model).items()
    }


def fp8_state_dict(model: nn.Module) -> dict[str, torch.Tensor]:
    """Copies of the delayed scales and amax histories of the model's layers, by name.

    The keys and shapes are the same before the first step as after it.
    """
    weights, planned = weights_of(model), _planned_lengths(model)
    known = (slot.history.shape[0] for weight in weights for slot in weight.slots.values())
    usual = max((length for length in known if length > 1), default=DEFAULT_HISTORY)
    state = {}
    for weight, places in weights.items():
        length, device = planned.get(weight, usual), places[0].tensor.device
        wanted = any(place.may_be_linear for place in places) and length > 0
        if not weight.slots and (not wanted or choice_of(weight, Choice()).objection):
            continue
        one = torch.ones((), dtype=torch.float32, device="cpu" if device.type == "meta" else device)
        for part in _PARTS:
            slot = weight.slots.get(part)
            scale, history = (slot.scale, slot.history) if slot else (one, one.new_zeros(1))
            prefix = f"fp8.{layer_name(places[0].name)}.{part}"
            state[f"{prefix}_scale"] = scale.clone()
            state[f"{prefix}_amax_history"] = fitted(history, length or usual).clone()
    return state


def _take(left: dict[str, torch.Tensor], prefix: str) -> tuple[torch.Tensor, torch.Tensor] | None:
    if f"{prefix}_scale" not in left and f"{prefix}_amax_history" not in left:
        return None
    found = []
    for name, rank in ((f"{prefix}_scale", 0), (f"{prefix}_amax_history", 1)):
        if not isinstance(tensor := left.pop(name, None), torch.Tensor):
            raise InvalidError(f"the state has no tensor '{name}'")
        if tensor.dtype != torch.float32 or tensor.dim() != rank:
            raise InvalidError(
                f"expected '{name}' to be float32 of rank {rank}, "
                f"found {tensor.dtype} of rank {tensor.dim()}"
            )
        found.append(tensor.detach())
    if not 0 < found[0].item() < float("inf"):
        raise InvalidError(f"expected '{prefix}_scale' to be finite and positive")
    return found[0], found[1]


def _overwrite(slot: Slot, scale: torch.Tensor, history: torch.Tensor) -> None:
    if history.shape[0] > slot.history.shape[0] and not slot.captured:
        slot.history = slot.history.new_empty(history.shape)
    slot.scale.copy_(scale)
    slot.history.copy_(fitted(history, slot.history.shape[0]))
    slot.renumber()


def load_fp8_state_dict(model: nn.Module, state: Mapping[str, torch.Tensor]) -> None:
    """Replaces all that `fp8_state_dict` gives, before or after compiling or capturing.

    Layers that it leaves out start afresh. After an error nothing has changed.
    """
    left = dict(state)
    loaded = {
        (weight, places[0].name, part): _take(left, f"fp8.{layer_name(places[0].name)}.{part}")
        for weight, places in weights_of(model).items()
        for part in _PARTS
    }
    if left:
        raise InvalidError(f"the model has no layer for '{next(iter(left))}'")
    with torch.inference_mode(False):
        for (weight, name, part), given in loaded.items():
            slot = weight.slots.get(part)
            if given:
                slot = slot or slots_of([(weight, part)], given[0].device)[0]
                slot.layer = name
                _overwrite(slot, *given)
            elif slot:
                _overwrite(slot, torch.ones_like(slot.scale), slot.history.new_zeros(1))
