"""Tells whether a tensor has changed, as a rule without reading it.

A tensor's version misses the writes of fused optimizers and batch norms, those through `.data`, and
all in inference mode. But PyTorch clears a storage's mark of copy-on-write whenever it hands out an
address to write to. While no other storage shares the memory, that moves and copies nothing.
"""

import contextlib
import ctypes
import zlib
from dataclasses import dataclass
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


class Snapshot:
    """It leaves the tensor watched."""

    def __init__(self, tensor: torch.Tensor) -> None:
        # While it is held, no other storage has its address.
        self._storage = storage = tensor.untyped_storage()
        self._memory = _memories.setdefault(storage, _Memory(True))
        self._memory.accesses += 1
        self._checksum = _checksum(tensor)
        self._has_version = not tensor.is_inference()
        watch(tensor)
        self._memory.can_be_marked = is_watched(tensor)
        self._signs = self._signs_of(tensor)

    def _signs_of(self, tensor: torch.Tensor) -> tuple[int, int, int, int | bytes]:
        """If these are as they were, so are its values. `data_ptr` would clear the mark."""
        return (
            _C._data_address(tensor),
            tensor.storage_offset(),
            tensor._version if self._has_version else 0,
            self._memory.accesses if self._memory.can_be_marked else _sample(tensor),
        )

    def is_of(self, tensor: torch.Tensor, known_unwritten: bool) -> bool:
        """Whether the tensor has the same memory and values."""
        if not known_unwritten and not is_watched(tensor):
            self._memory.accesses += 1
        signs = self._signs_of(tensor)
        if signs == self._signs:
            return True
        if signs[:2] != self._signs[:2] or _checksum(tensor) != self._checksum:
            return False
        self._signs = signs
        watch(tensor)
        return True
