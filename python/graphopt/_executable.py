"""Running a graph."""

import operator
import sys
import threading
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from graphopt._arrays import Arrays, arrays_at, library_at
from graphopt._borrowed import WeightMemory
from graphopt._errors import InvalidError
from graphopt._graph import Graph, checked
from graphopt._overlaps import WriteOrder
from graphopt._places import check_place, place_of
from graphopt._plans import Hooks, Plans, Settings
from graphopt._reports import Plan, Step
from graphopt._signature import Slot

Device = Literal["auto", "cuda", "cuda-emu", "cpu", "reference"]
_MAX_THREADS = 1024


def _torch() -> Any:
    return sys.modules.get("torch")


def _as_array(slot: Slot, value: Any, arrays: Arrays) -> Any:
    """The tensor that stands for a Python number in the graph."""
    if slot.kind == "number":
        return arrays.scalar(
            slot.dtype, float(value) if slot.dtype == "float64" else operator.index(value)
        )
    if operator.index(value) < 0:
        raise InvalidError(f"input '{slot.name}': expected a size, found {value}")
    return arrays.maker(slot.dtype, (operator.index(value), 0), (1, 1))()


class Executable:
    """A graph made ready for many runs, with its own copy of the buffers that it writes.

    `device` is by default where the program was recorded. `threads` follows PyTorch's number if
    torch is imported, and else OpenMP's. `seed` is that of random ops, and `sm` the GPU that
    "cuda-emu" stands in for. Calls from several threads take turns.
    """

    def __init__(
        self,
        graph: Graph,
        *,
        device: Device | None = None,
        threads: int | None = None,
        seed: int = 0,
        sm: int = 90,
    ) -> None:
        for name, value, least, most in (
            ("threads", 1 if threads is None else threads, 1, _MAX_THREADS),
            ("seed", seed, 0, 2**64 - 1),
            ("sm", sm, 75, 999),
        ):
            if not least <= operator.index(value) <= most:
                raise InvalidError(f"{name} must be from {least} to {most}, found {value}")
        self._signature = checked(graph)._signature
        recorded = self._signature.device
        self._device = device or ("cuda" if recorded.startswith("cuda") else "cpu")
        self._borrowed = graph._borrowed.read()
        self._lock = threading.Lock()
        self._place = "cpu" if _torch() else "numpy"
        order = WriteOrder(graph._core.metadata())
        settings = Settings(self._device, threads or 0, sm, seed)
        settings = settings._replace(borrows_weights=self._borrowed.shares_memory)
        self._plans = Plans(graph, settings, recorded, Hooks(may_overlap=order.check))
        order.arguments = arguments = self._plans.latest.arguments()

        # Positions among the signature's slots.
        slots = self._signature.slots
        positions = {slot.name: i for i, slot in enumerate(slots)}
        self._taken = [positions[name] for name, _ in arguments]
        self._written = [positions[name] for name, written in arguments if written]
        weights = self._borrowed.tensors
        self._weights = WeightMemory(weights, weights if self._written else ())
        self._buffers = WeightMemory(weights, self._plans.latest.written_weights())
        self._numbers = [i for i, slot in enumerate(slots) if slot.is_number]
        self._fixed = [i for i, slot in enumerate(slots) if slot.kind == "fixed"]
        self._first_array = next((i for i in sorted(self._taken) if not slots[i].is_number), None)
        self._number_outputs = [int(n.partition("_")[2]) for n in self._signature.number_outputs]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Takes and gives what the program did. Results are new, and belong to the caller."""
        slots, values = self._signature.slots, list(self._signature.flatten(args, kwargs))
        place = self._place_of(values)
        for i in self._fixed:
            (name, _, _, fixed), value = slots[i], values[i]
            if place_of(value) or (value != fixed and repr(value) != repr(fixed)):
                raise InvalidError(f"input '{name}' is fixed at {fixed}, found {value}")
        with self._lock, self._plans.on_gpu():
            for i in self._numbers:
                values[i] = _as_array(slots[i], values[i], arrays_at(place))
            self._check_weights()
            for memory, positions in ((self._weights, self._written), (self._buffers, self._taken)):
                for i in positions if memory else ():
                    memory.check_apart(slots[i].name, values[i])
            arguments = [values[i] for i in self._taken]
            outputs = self._plans.current().run(library_at(place), arguments, ())
            self._place = place
        if self._written:
            arrays_at(place).note_written([values[i] for i in self._written])
        for i in self._number_outputs:
            outputs[i] = outputs[i].item() if place_of(outputs[i]) else outputs[i]
        return self._signature.nest(outputs)

    @property
    def state(self) -> dict[str, Any]:
        """A copy, on the host, of all that one run hands to the next. Assign to restore it."""
        with self._lock, self._plans.on_gpu():
            state = self._plans.latest.get_state()
        arrays = arrays_at("numpy" if self._place == "numpy" else "cpu")
        return {name: arrays.from_core(tensor) for name, tensor in state.items()}

    @state.setter
    def state(self, state: Mapping[str, Any]) -> None:
        lent = {}
        for name, array in state.items():
            if place_of(array) is None:
                raise TypeError(f"state '{name}': expected a tensor, found {type(array).__name__}")
            on_host = array if place_of(array) == "numpy" else array.cpu()
            lent[name] = arrays_at(place_of(on_host) or "").lend(on_host)
        with self._lock, self._plans.on_gpu():
            self._plans.latest.set_state(lent)

    @property
    def plan(self) -> Plan:
        """That of the latest run, or before any, of the example sizes."""
        with self._lock:
            device, name, setup, steps, peak_bytes, warnings = self._plans.latest.plan()
        setup, steps = ([Step(*step) for step in group] for group in (setup, steps))
        return Plan(device, name, setup, steps, peak_bytes, warnings)

    def _place_of(self, values: Sequence[Any]) -> str:
        """That of the first array. The others are held to it when they are read."""
        gpu = None if self._plans.gpu is None else f"cuda:{self._plans.gpu}"
        if self._first_array is None:
            on_gpu = gpu and self._signature.device.startswith("cuda")
            return gpu if gpu and on_gpu else "cpu" if _torch() else "numpy"
        name = self._signature.slots[self._first_array].name
        place = check_place(name, values[self._first_array])
        if place not in ("numpy", "cpu", gpu):
            raise InvalidError(f"the inputs are in {place}, but this runs on {gpu or self._device}")
        return place

    def _check_weights(self) -> None:
        """A run would mix a weight's new values with what was computed from its old ones."""
        if not (changed := self._borrowed.changed()):
            return
        own = self._plans.latest.get_state()
        for name in changed:
            if f"state.{name}" not in own:
                raise InvalidError(
                    f"the weight '{name}' was written after graphopt read it; call from_torch "
                    "again, or use the torch.compile back end, which follows weights"
                )
        self._borrowed = self._borrowed.without(changed)


def run(graph: Graph, /, *args: Any, device: Device | None = None, **kwargs: Any) -> Any:
    """Compiles the graph as it is, and runs it once. For more runs, keep an `Executable`."""
    return Executable(graph, device=device)(*args, **kwargs)
