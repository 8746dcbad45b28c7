"""What a run needs of an array library, and NumPy's way to do it."""

import sys
from collections.abc import Sequence
from functools import cache
from typing import Any, Protocol

from graphopt import _core
from graphopt._errors import UnsupportedError

# A tensor's dims from the outermost in memory to the innermost. None means row-major.
Order = Sequence[int] | None


class Arrays(Protocol):
    """The arrays of one library on one device."""

    def dtype(self, array: Any) -> str: ...

    def lend(self, array: Any, order: Order) -> _core.Tensor:
        """The array with its dims in this order. It is copied only if its memory is otherwise."""

    def empty(self, dtype: str, shape: Sequence[int], order: Order) -> Any: ...

    def scalar(self, dtype: str, number: Any) -> Any: ...

    def from_core(self, tensor: _core.Tensor) -> Any: ...

    def write(self, array: Any, contents: Any) -> None: ...

    def stream(self) -> int | None:
        """The CUDA stream that orders work on these arrays. None on the host."""


class NumpyArrays:
    def __init__(self) -> None:
        import numpy

        self._numpy: Any = numpy

    def _named(self, dtype: str) -> Any:
        if hasattr(self._numpy, dtype):
            return self._numpy.dtype(dtype)
        try:
            import ml_dtypes
        except ImportError:
            raise UnsupportedError(
                f"NumPy has no {dtype}: install ml_dtypes, or pass torch tensors"
            ) from None
        return self._numpy.dtype(getattr(ml_dtypes, dtype))

    def dtype(self, array: Any) -> str:
        return str(array.dtype.name)

    def lend(self, array: Any, order: Order) -> _core.Tensor:
        if order is not None:
            array = array.transpose(order)
        dense = self._numpy.require(array, array.dtype.newbyteorder("="), ["C", "A", "E"])
        return _core.borrow(dense.view(f"u{dense.itemsize}"), array.dtype.name)

    def empty(self, dtype: str, shape: Sequence[int], order: Order) -> Any:
        if order is None:
            return self._numpy.empty(shape, self._named(dtype))
        array = self._numpy.empty([shape[dim] for dim in order], self._named(dtype))
        return array.transpose(self._numpy.argsort(order))

    def scalar(self, dtype: str, number: Any) -> Any:
        return self._numpy.array(number, dtype)

    def from_core(self, tensor: _core.Tensor) -> Any:
        elements = self._numpy.frombuffer(tensor.bytes(), self._named(tensor.dtype))
        return elements.reshape(tensor.shape)

    def write(self, array: Any, contents: Any) -> None:
        array[...] = contents

    def stream(self) -> int | None:
        return None


def place_of(array: Any) -> str | None:
    """A torch tensor's device, "numpy" for an array, and None for anything else."""
    torch: Any = sys.modules.get("torch")
    if torch and isinstance(array, torch.Tensor):
        return "cpu" if array.is_cpu else str(array.device)
    numpy: Any = sys.modules.get("numpy")
    return "numpy" if numpy and isinstance(array, numpy.ndarray | numpy.generic) else None


@cache
def arrays_at(place: str) -> Arrays:
    if place == "numpy":
        return NumpyArrays()
    from graphopt._torch.arrays import TorchArrays

    return TorchArrays(place)
