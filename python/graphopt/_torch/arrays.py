"""Torch tensors as the inputs and results of a run."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch.utils.dlpack import to_dlpack

from graphopt import _core
from graphopt._errors import InvalidError, UnsupportedError
from graphopt._places import Sizes, check_place

# What the runtime's kernels and cuBLASLt's plans take for granted of an address on a GPU.
_GPU_ALIGNMENT = 16


@cache
def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def check_plain(tensor: torch.Tensor) -> None:
    """Refuses a tensor whose memory does not simply hold its elements."""
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise UnsupportedError(f"a {type(tensor).__name__} has no elements that graphopt can read")
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        raise UnsupportedError("sparse, nested and quantized tensors are not supported")
    if tensor.numel() > 0 and tensor.data_ptr() == tensor.storage_offset() * tensor.itemsize:
        raise UnsupportedError("a tensor has no memory")


class TorchArrays:
    is_torch = True
    plain_types: tuple[type, ...] = (torch.Tensor, torch.nn.Parameter)

    def __init__(self, device: str) -> None:
        self._device = torch.device(device)
        self.gpu = self._device.index if self._device.type == "cuda" else -1
        self.stream: Callable[[], int] | None = None
        if self.gpu >= 0:
            torch.cuda.init()
            self.stream = partial(torch._C._cuda_getCurrentRawStream, self.gpu)

    def named(self, dtype: str) -> torch.dtype:
        return getattr(torch, dtype)

    def dtype(self, array: torch.Tensor) -> str:
        return dtype_name(array.dtype)

    def plain(self, name: str, array: Any, written: bool) -> torch.Tensor:
        check_place(name, array, str(self._device))
        if array._is_zerotensor():
            return torch.zeros(array.shape, dtype=array.dtype, device=self._device)
        check_plain(array)
        with torch._C.DisableTorchFunctionSubclass():
            array = array.detach().resolve_neg()
        alignment = _GPU_ALIGNMENT if self.gpu >= 0 else array.itemsize
        return array.clone() if array.data_ptr() % alignment else array

    def maker(self, dtype: str, shape: Sizes, strides: Sizes) -> Callable[[], torch.Tensor]:
        # These skip the dispatcher, and take a third of the time. A GPU must be the current one.
        guards = torch._C._dynamo.guards
        empty = guards._empty_strided_cuda if self.gpu >= 0 else guards._empty_strided_cpu
        return partial(empty, shape, strides, self.named(dtype))

    def view(self, array: torch.Tensor, dtype: str, shape: Sizes, strides: Sizes) -> torch.Tensor:
        return array.detach().as_strided(shape, strides)

    def copy(self, array: torch.Tensor, dtype: str, shape: Sizes, strides: Sizes) -> torch.Tensor:
        if (array.dtype, array.shape) != (self.named(dtype), shape):
            raise InvalidError(
                f"an op gave {dtype_name(array.dtype)}{list(array.shape)}, "
                f"but was traced to give {dtype}{list(shape)}"
            )
        return self.maker(dtype, shape, strides)().copy_(array.detach())

    def write(self, array: torch.Tensor, contents: torch.Tensor) -> None:
        array.detach().copy_(contents)

    def note_written(self, arrays: Sequence[torch.Tensor]) -> None:
        torch.autograd.graph.increment_version(arrays)

    def lend(self, array: torch.Tensor) -> _core.Tensor:
        dtype = dtype_name(array.dtype)
        array = array.detach()
        if array.data_ptr() % array.itemsize or array.is_neg() or not array.is_contiguous():
            array = array.clone(memory_format=torch.contiguous_format)
        # Older releases of DLPack have no FP8.
        if dtype.startswith("float8"):
            array = array.view(torch.uint8)
        return _core.borrow(to_dlpack(array), dtype)

    def scalar(self, dtype: str, number: Any) -> torch.Tensor:
        return torch.full((), number, dtype=self.named(dtype), device=self._device)

    def from_core(self, tensor: _core.Tensor) -> torch.Tensor:
        array = torch.empty(tensor.shape, dtype=self.named(tensor.dtype), device=self._device)
        if array.numel() > 0:
            elements = torch.frombuffer(tensor.bytes(), dtype=torch.uint8)
            array.view(-1).view(torch.uint8).copy_(elements)
        return array
