"""What a run needs of an array library, and NumPy's way to do it."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, Protocol

from graphopt import _core
from graphopt._errors import InvalidError, UnsupportedError
from graphopt._places import Sizes, check_place


class Arrays(Protocol):
    """The arrays of one library on one device. The extension calls these."""

    is_torch: bool
    plain_types: tuple[type, ...]
    gpu: int  # -1 on the host
    # Gives the CUDA stream that orders work on these arrays.
    stream: Callable[[], int] | None

    def named(self, dtype: str) -> Any: ...

    def dtype(self, array: Any) -> str: ...

    def plain(self, name: str, array: Any, written: bool) -> Any:
        """The input of this name in a form that a plan can use, which is a copy if it must be."""

    def maker(self, dtype: str, shape: Sizes, strides: Sizes) -> Callable[[], Any]:
        """What makes new arrays, which are dense."""

    def view(self, array: Any, dtype: str, shape: Sizes, strides: Sizes) -> Any: ...

    def copy(self, array: Any, dtype: str, shape: Sizes, strides: Sizes) -> Any: ...

    def write(self, array: Any, contents: Any) -> None: ...

    def note_written(self, arrays: Sequence[Any]) -> None: ...

    def lend(self, array: Any) -> _core.Tensor:
        """The array in row-major order. It is copied only if its memory is otherwise."""

    def scalar(self, dtype: str, number: Any) -> Any: ...

    def from_core(self, tensor: _core.Tensor) -> Any: ...


class NumpyArrays:
    is_torch = False
    gpu = -1
    stream: Callable[[], int] | None = None

    def __init__(self) -> None:
        import numpy

        self._numpy: Any = numpy
        self.plain_types: tuple[type, ...] = (numpy.ndarray,)

    def named(self, dtype: str) -> Any:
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

    def _dense(self, array: Any) -> Any:
        return self._numpy.require(array, array.dtype.newbyteorder("="), ["C", "A", "E"])

    def plain(self, name: str, array: Any, written: bool) -> Any:
        check_place(name, array, "numpy")
        if written and not array.flags.writeable:
            raise InvalidError(f"input '{name}' is read-only, and the graph writes it")
        return self._dense(array)

    def maker(self, dtype: str, shape: Sizes, strides: Sizes) -> Callable[[], Any]:
        named = self.named(dtype)
        steps = tuple(stride * named.itemsize for stride in strides)
        return partial(self._numpy.ndarray, shape, named, None, 0, steps if all(shape) else None)

    def view(self, array: Any, dtype: str, shape: Sizes, strides: Sizes) -> Any:
        steps = [stride * array.itemsize for stride in strides]
        return self._numpy.lib.stride_tricks.as_strided(array, shape, steps)

    def copy(self, array: Any, dtype: str, shape: Sizes, strides: Sizes) -> Any:
        made = self.maker(dtype, shape, strides)()
        made[...] = array
        return made

    def write(self, array: Any, contents: Any) -> None:
        array[...] = contents

    def note_written(self, arrays: Sequence[Any]) -> None:
        """NumPy counts no writes."""

    def lend(self, array: Any) -> _core.Tensor:
        return _core.borrow(self._dense(array).view(f"u{array.itemsize}"), array.dtype.name)

    def scalar(self, dtype: str, number: Any) -> Any:
        return self._numpy.array(number, dtype)

    def from_core(self, tensor: _core.Tensor) -> Any:
        elements = self._numpy.frombuffer(tensor.bytes(), self.named(tensor.dtype))
        return elements.reshape(tensor.shape)


@cache
def arrays_at(place: str) -> Arrays:
    if place == "numpy":
        return NumpyArrays()
    from graphopt._torch.arrays import TorchArrays

    return TorchArrays(place)


@cache
def library_at(place: str) -> _core.Library:
    return _core.Library(arrays_at(place))
