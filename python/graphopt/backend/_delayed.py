"""The state of delayed scaling, which outlives any one compiled graph.

It belongs to the weight, because Dynamo runs one graph for many modules, and many graphs for one.
Graphs only read hints. A backward graph hands in the amaxes of its forward pass and its own, and
the hints change once, when the whole backward pass ends. So a forward pass that is recomputed, or
run without gradients, has the same hints.

A warm step only launches kernels, and changes the state in place, so a CUDA graph can replay it.
"""

import functools
import itertools
import threading
import weakref
import zlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

import graphopt
from graphopt import InvalidError, _core
from graphopt._optimize import fp8_options

from ._weights import Weight


@dataclass(frozen=True)
class Recipe:
    settings: tuple[tuple[str, Any], ...]  # of graphopt.optimize
    history: int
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
    serial: int = -1
    # Whether a CUDA graph has the addresses of its tensors.
    captured: bool = False

    def __post_init__(self) -> None:
        self.renumber()

    def renumber(self) -> None:
        """The amaxes of earlier forward passes then no longer reach it."""
        _by_serial.pop(self.serial, None)
        self.serial = next(_serials)
        _by_serial[self.serial] = self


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


def fitted(history: torch.Tensor, length: int) -> torch.Tensor:
    missing = length - history.shape[0]
    return torch.nn.functional.pad(history, (0, missing)) if missing else history


def slots_of(uses: Sequence[tuple[Weight, str]], device: torch.device) -> list[Slot]:
    """For each weight and part. Those that are new have a hint of 1 and no history."""
    slots, capturing = [], _is_capturing(device)
    for weight, part in uses:
        slot = weight.slots.get(part)
        if slot is None or slot.scale.device != device:
            _check_not_capturing(device)
            # Steps could not write the tensors of inference mode.
            with torch.inference_mode(False):
                one = torch.ones((), dtype=torch.float32, device=device)
                state = (slot.scale, slot.history) if slot else (one, one.new_zeros(1))
                slot = Slot(weight.name, part, *(tensor.to(device) for tensor in state))
            weight.slots[part] = slot
        slot.captured |= capturing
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
            slot.history = fitted(slot.history, recipe.history)
    return torch.stack([s.scale for s in slots]), torch.stack([s.history for s in slots])


def _bits(magnitudes: torch.Tensor) -> torch.Tensor:
    """These have the magnitudes' order with NaN on top, where a collective's max may drop it."""
    return magnitudes.abs().view(torch.int32)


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


def _reduce_over_ranks(bits: torch.Tensor, slots: Sequence[Slot], group: Any) -> None:
    # Layers are matched by position, and a collective aborts on tensors of different sizes.
    mark = zlib.crc32(" ".join(slot.layer + slot.part for slot in slots).encode()) // 2
    marks = _constant((mark, -mark), torch.int32, bits.device).clone()
    dist.all_reduce(marks, dist.ReduceOp.MAX, group)
    torch._assert_async(
        marks[0] == -marks[1],
        "graphopt: the ranks ran different FP8 layers in this step; set fp8_reduce_amax to a "
        "group whose ranks run the same, or to False",
    )
    dist.all_reduce(bits, dist.ReduceOp.MAX, group)


@functools.cache
def _history_step(settings: tuple[tuple[str, Any], ...], device: torch.device) -> Any:
    draft = _core.Draft(_core.fp8_history_step(fp8_options(dict(settings))))
    draft.set_metadata("torch.device", str(device))
    return graphopt.Executable(graphopt.Graph(draft.graph()))


def _update(recipe: Recipe, seen: Sequence[Slot], amaxes: torch.Tensor) -> None:
    positions = {slot: i for i, slot in enumerate(dict.fromkeys(seen))}
    slots = list(positions)
    bits, device = _bits(amaxes), amaxes.device
    if len(slots) < len(seen):
        index = _constant((positions[slot] for slot in seen), torch.int64, device)
        bits = bits.new_zeros(len(slots)).scatter_reduce_(0, index, bits, "amax")
    if recipe.group is not None:
        _reduce_over_ranks(bits, slots, recipe.group)
    wide = (recipe.hybrid and slot.part == "grad" for slot in slots)
    formats = (torch.float8_e5m2 if is_wide else torch.float8_e4m3fn for is_wide in wide)
    limits = _constant((torch.finfo(one).max for one in formats), torch.float32, device)
    scales, histories = _stacked(slots, recipe)
    scales, histories = _history_step(recipe.settings, device)(
        scales[:, None], histories, bits.view(torch.float32)[:, None], limits[:, None]
    )
    _store(slots, scales[:, 0], histories)
