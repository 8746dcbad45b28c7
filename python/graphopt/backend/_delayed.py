"""The state of delayed scaling, which outlives any one compiled graph.

It belongs to the weight, because Dynamo runs one graph for many modules, and many graphs for one.
Graphs only read scales. A backward graph hands in the amaxes of its forward pass and its own, and
the scales change once, when the whole backward pass ends.

A warm step only launches kernels, and changes the state in place, so a CUDA graph can replay it.
"""

import functools
import itertools
import threading
import weakref
import zlib
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.weak import WeakIdKeyDictionary

from graphopt import InvalidError

from ._weights import layer_name, name_in_model, named_weights

PARTS = ("input", "weight", "grad")


@dataclass(frozen=True)
class Recipe:
    margin: int
    history: int
    by_max: bool
    hybrid: bool
    group: Any  # over which amaxes are reduced, or None


_serials = itertools.count()


@dataclass(eq=False)
class Slot:
    """Of one of a layer's three operands. Graphs get copies of its scale, which they may save."""

    layer: str  # empty if it is not known
    part: str
    scale: torch.Tensor
    history: torch.Tensor  # newest first
    serial: int = field(default_factory=lambda: next(_serials))
    # The group in which every rank is known to hold this same state.
    agreed_in: Any = None
    # Whether a CUDA graph has the addresses of its tensors.
    captured: bool = False
    # Whether it has been neither loaded nor used since it started afresh.
    dormant: bool = False


_by_weight = WeakIdKeyDictionary()
_by_serial = weakref.WeakValueDictionary[int, Slot]()
_pending: defaultdict[Recipe, list[tuple[list[Slot], torch.Tensor]]] = defaultdict(list)
_lock = threading.Lock()
# CUDA graphs read these, and nothing tells when the last such graph is gone.
_captured_constants: set[torch.Tensor] = set()


def _is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


@functools.lru_cache(maxsize=256)
def _uploaded(values: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    return torch.tensor(values, dtype=dtype, device=device)


def _constant(values: Iterable[float], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Making it waits for the device, so that is done only when the values first come."""
    constant = _uploaded(tuple(values), dtype, device)
    if _is_capturing(device):
        _captured_constants.add(constant)
    return constant


def _check_not_capturing(device: torch.device) -> None:
    """Each replay would make the state anew."""
    if _is_capturing(device):
        raise InvalidError("delayed scaling must take one whole step before a step is captured")


def _fitted(history: torch.Tensor, length: int) -> torch.Tensor:
    missing = length - history.shape[0]
    return torch.nn.functional.pad(history, (0, missing)) if missing else history


def slots_of(uses: Sequence[tuple[object, str]], device: torch.device) -> list[Slot]:
    """For each weight and part. Those that are new have a scale of 1 and no history."""
    slots, capturing = [], _is_capturing(device)
    for weight, part in uses:
        parts = _by_weight.setdefault(weight, {})
        slot = parts.get(part)
        if slot is None:
            _check_not_capturing(device)
            one = torch.ones((), dtype=torch.float32, device=device)
            slot = parts[part] = Slot(name_in_model(weight), part, one, one.new_zeros(1))
            _by_serial[slot.serial] = slot
        elif slot.scale.device != device:
            _check_not_capturing(device)
            slot.scale, slot.history = slot.scale.to(device), slot.history.to(device)
            slot.captured = False
        slot.captured |= capturing
        slot.dormant = False
        slots.append(slot)
    return slots


def _store(slots: Sequence[Slot], scales: torch.Tensor, histories: torch.Tensor) -> None:
    targets = [slot.scale for slot in slots] + [slot.history for slot in slots]
    torch._foreach_copy_(targets, scales.unbind() + histories.unbind())


def _stacked(slots: Sequence[Slot], recipe: Recipe) -> tuple[torch.Tensor, torch.Tensor]:
    for slot in slots:
        if slot.history.shape[0] != recipe.history:
            _check_not_capturing(slot.history.device)
            if slot.captured:
                raise InvalidError(
                    f"expected an fp8_history of {slot.history.shape[0]}, with which a CUDA graph "
                    f"has captured the layer, found {recipe.history}"
                )
            slot.history = _fitted(slot.history, recipe.history)
    return torch.stack([s.scale for s in slots]), torch.stack([s.history for s in slots])


def _bits(magnitudes: torch.Tensor) -> torch.Tensor:
    """These have the magnitudes' order with NaN on top, where a collective's max may drop it."""
    return magnitudes.abs().view(torch.int32)


def make_agree(slots: Sequence[Slot], recipe: Recipe) -> None:
    """Gives every rank one state, in case they have loaded different ones. Steps keep it so."""
    # Any replay may follow a load.
    always = _is_capturing(slots[0].scale.device)
    slots = [slot for slot in dict.fromkeys(slots) if always or slot.agreed_in is not recipe.group]
    if not slots:
        return
    scales, histories = _stacked(slots, recipe)
    # The least scale clips nothing that another would keep.
    state = torch.cat([-_bits(scales)[:, None], _bits(histories)], dim=1)
    dist.all_reduce(state, dist.ReduceOp.MAX, recipe.group)
    _store(slots, (-state[:, 0]).view(torch.float32), state[:, 1:].view(torch.float32))
    for slot in () if always else slots:
        slot.agreed_in = recipe.group


def record(recipe: Recipe, serials: torch.Tensor, *amaxes: torch.Tensor) -> None:
    """Called in a backward pass, with one amax for each slot. The serials are on the CPU."""
    # A backward pass may outlive its module.
    slots = [_by_serial.get(serial) for serial in serials.tolist()]
    found = torch.cat(amaxes)
    if None in slots:
        alive = (i for i, slot in enumerate(slots) if slot)
        found = found[_constant(alive, torch.int64, found.device)]
    with _lock:
        _pending[recipe].append(([slot for slot in slots if slot], found))
    torch.autograd.Variable._execution_engine.queue_callback(_end_step)


def _end_step() -> None:
    with _lock, torch.no_grad():
        while _pending:
            recipe = next(iter(_pending))
            by_device = defaultdict(list)
            for slots, amaxes in _pending.pop(recipe):
                by_device[amaxes.device].append((slots, amaxes))
            for records in by_device.values():
                if seen := [slot for slots, _ in records for slot in slots]:
                    _update(recipe, seen, torch.cat([amaxes for _, amaxes in records]))


def _reduce_over_ranks(bits: torch.Tensor, slots: Sequence[Slot], group: Any) -> torch.Tensor:
    # Layers are matched by position, so the same collective checks that they are the same layers.
    mark = zlib.crc32(" ".join(slot.layer + slot.part for slot in slots).encode()) // 2
    message = torch.cat([bits, bits.new_full((1,), mark), bits.new_full((1,), -mark)])
    dist.all_reduce(message, dist.ReduceOp.MAX, group)
    torch._assert_async(
        message[-2] == -message[-1],
        "graphopt: the ranks ran different FP8 layers in this step; set fp8_reduce_amax to a "
        "group whose ranks run the same, or to False",
    )
    return message[:-2]


def _update(recipe: Recipe, seen: Sequence[Slot], amaxes: torch.Tensor) -> None:
    positions = {slot: i for i, slot in enumerate(dict.fromkeys(seen))}
    slots = list(positions)
    bits = _bits(amaxes)
    if len(slots) < len(seen):
        index = _constant((positions[slot] for slot in seen), torch.int64, bits.device)
        bits = bits.new_zeros(len(slots)).scatter_reduce_(0, index, bits, "amax")
    if recipe.group is not None:
        bits = _reduce_over_ranks(bits, slots, recipe.group)
    for slot in slots:
        if slot.agreed_in is not recipe.group:
            slot.agreed_in = None

    scales, histories = _stacked(slots, recipe)
    histories = torch.cat([bits.view(torch.float32)[:, None], histories[:, :-1]], dim=1)
    counted = histories if recipe.by_max else histories[:, :1]
    largest = counted.nan_to_num(0, 0).amax(dim=1)
    limits = {part: torch.finfo(torch.float8_e4m3fn).max for part in PARTS}
    if recipe.hybrid:
        limits["grad"] = torch.finfo(torch.float8_e5m2).max
    tops = (limits[slot.part] / 2**recipe.margin for slot in slots)
    f32 = torch.finfo(torch.float32)
    fitted = (_constant(tops, scales.dtype, scales.device) / largest).clamp(f32.tiny, f32.max)
    _store(slots, torch.where(largest > 0, fitted, scales), histories)


def fp8_state_dict(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Copies of the delayed scales and amax histories of the model's layers, by name."""
    state = {}
    for name, weight in named_weights(model, remove_duplicate=True):
        for part, slot in _by_weight.get(weight, {}).items():
            if slot.captured or not slot.dormant:
                state[f"fp8.{layer_name(name)}.{part}_scale"] = slot.scale.clone()
                state[f"fp8.{layer_name(name)}.{part}_amax_history"] = slot.history.clone()
    return state


def _overwrite(slot: Slot, scale: torch.Tensor, history: torch.Tensor) -> None:
    if history.shape[0] > slot.history.shape[0] and not slot.captured:
        slot.history = slot.history.new_empty(history.shape)
    slot.scale.copy_(scale)
    slot.history.copy_(_fitted(history, slot.history.shape[0]))
    slot.agreed_in = None
    # The amaxes of an earlier forward pass are not this state's.
    del _by_serial[slot.serial]
    slot.serial = next(_serials)
    _by_serial[slot.serial] = slot


def load_fp8_state_dict(model: torch.nn.Module, state: Mapping[str, torch.Tensor]) -> None:
    """Replaces all that `fp8_state_dict` gives, before or after compiling or capturing.

    Layers that it leaves out start afresh. After an error nothing has changed.
    """
    left = dict(state)
    loaded = {}
    weights = list(named_weights(model, remove_duplicate=True))
    for (name, _), part in itertools.product(weights, PARTS):
        prefix = f"fp8.{layer_name(name)}.{part}"
        scale, history = left.pop(f"{prefix}_scale", None), left.pop(f"{prefix}_amax_history", None)
        if scale is None and history is None:
            continue
        for suffix, tensor, rank in (("scale", scale, 0), ("amax_history", history, 1)):
            if not isinstance(tensor, torch.Tensor):
                raise InvalidError(f"the state has no tensor '{prefix}_{suffix}'")
            if tensor.dtype != torch.float32 or tensor.dim() != rank:
                raise InvalidError(
                    f"expected '{prefix}_{suffix}' to be float32 of rank {rank}, "
                    f"found {tensor.dtype} of rank {tensor.dim()}"
                )
        assert scale is not None and history is not None
        if not 0 < scale.item() < float("inf"):
            raise InvalidError(f"expected '{prefix}_scale' to be finite and positive")
        loaded[name, part] = scale.detach(), history.detach()
    if left:
        raise InvalidError(f"the model has no layer for '{next(iter(left))}'")
    # Steps could not write the tensors of inference mode.
    with torch.inference_mode(False):
        for (name, weight), part in itertools.product(weights, PARTS):
            slot = _by_weight.get(weight, {}).get(part)
            if given := loaded.get((name, part)):
                slot = slot or slots_of([(weight, part)], given[0].device)[0]
                _overwrite(slot, *given)
                slot.layer, slot.dormant = name, False
            elif slot:
                _overwrite(slot, torch.ones_like(slot.scale), slot.history.new_zeros(1))
                slot.dormant = True
