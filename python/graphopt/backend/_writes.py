"""Tells whether a tensor has changed, as a rule without reading it.

A tensor's version misses the writes of fused optimizers and batch norms, those through `.data`, and
all in inference mode. But PyTorch clears a storage's mark of copy-on-write whenever it hands out an
address to write to. While no other storage shares the memory, that moves and copies nothing.
"""

import contextlib
import ctypes
import zlib
from collections.abc import Container, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from graphopt._overlaps import bounds

_C: Any = torch._C
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_SAMPLED_BYTES = 128


@dataclass
class _Memory:
    """Of a storage, which several graphs may have frozen."""

    can_be_marked: bool
    accesses: int = 0  # how often its mark was found cleared


_memories = WeakIdKeyDictionary()


is_watched = _C._is_cow_tensor


def has_storage(arg: object) -> bool:
    return type(arg) in _PLAIN and _C._has_storage(arg)


def watch(tensor: torch.Tensor) -> None:
    # Memory that PyTorch did not allocate, such as a mapped file's, takes no mark.
    with contextlib.suppress(RuntimeError):
        torch._lazy_clone(tensor)


def _checksum(tensor: torch.Tensor) -> int:
    dense = tensor.detach().cpu().contiguous()
    return zlib.crc32((ctypes.c_char * dense.nbytes).from_address(dense.data_ptr()))


def _sample(tensor: torch.Tensor) -> bytes:
    if not (tensor.is_cpu and tensor.numel()):
        return b""
    start, end = bounds(tensor)
    memory = memoryview((ctypes.c_char * (end - start)).from_address(start))
    return bytes(memory[:: len(memory) // _SAMPLED_BYTES | 1])


class _Snapshot:
    """It leaves the tensor watched."""

    def __init__(self, tensor: torch.Tensor) -> None:
        # While it is held, no other storage has its address.
        self._storage = storage = tensor.untyped_storage()
        self.memory = _memories.setdefault(storage, _Memory(True))
        self.memory.accesses += 1
        self._checksum = _checksum(tensor)
        self._has_version = not tensor.is_inference()
        watch(tensor)
        self.memory.can_be_marked = is_watched(tensor)
        self._signs = self._signs_of(tensor)

    def _signs_of(self, tensor: torch.Tensor) -> tuple[int, int, int, int | bytes]:
        """If these are as they were, so are its values. `data_ptr` would clear the mark."""
        return (
            _C._data_address(tensor),
            tensor.storage_offset(),
            tensor._version if self._has_version else 0,
            self.memory.accesses if self.memory.can_be_marked else _sample(tensor),
        )

    def is_of(self, tensor: torch.Tensor, known_unwritten: bool) -> bool:
        """Whether the tensor has the same memory and values."""
        if not known_unwritten and not is_watched(tensor):
            self.memory.accesses += 1
        signs = self._signs_of(tensor)
        if signs == self._signs:
            return True
        if signs[:2] != self._signs[:2] or _checksum(tensor) != self._checksum:
            return False
        self._signs = signs
        watch(tensor)
        return True


class Snapshots:
    """Of the weights of a graph, which each call asks about. It leaves them watched."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._each = list(map(_Snapshot, tensors))
        self._memories = [snapshot.memory for snapshot in self._each]
        self._places = self._places_of(tensors)

    def _places_of(self, tensors: Sequence[torch.Tensor]) -> list[int]:
        """With no Python code for each, since a small model takes less time than that."""
        return [
            *map(_C._data_address, tensors),
            *map(torch.Tensor.storage_offset, tensors),
            *map(attrgetter("accesses"), self._memories),
        ]

    def are_untouched(self, tensors: Sequence[torch.Tensor]) -> bool:
        return all(map(is_watched, tensors)) and self._places_of(tensors) == self._places

    def are_of(self, tensors: Sequence[torch.Tensor], unwritten: Container[int]) -> bool:
        """Whether they have the same memory and values. `unwritten` has ids."""
        known = (id(tensor) in unwritten for tensor in tensors)
        if not all(map(_Snapshot.is_of, self._each, tensors, known)):
            return False
        self._places = self._places_of(tensors)
        return True
