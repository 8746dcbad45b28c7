"""What graphopt says of its work."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Fp8Product:
    """A matrix product that an FP8 recipe met."""

    node: str
    source: str
    layer: str  # empty if it belongs to none, and then so is the role
    role: str
    a: str  # the operands' types, if it was converted
    b: str
    padded: bool
    reason: str  # why not, if it was skipped
    note: str = ""  # how a converted one departs from the recipe, or what a GPU runs instead


@dataclass(frozen=True)
class Report:
    """What `optimize` did."""

    nodes_before: int
    nodes_after: int
    rules: dict[str, int]  # rewrites made, by rule
    ops: dict[str, int]  # nodes left, by op
    refused: dict[str, str]  # for a rule that matched but could not be applied, the first reason
    fp8_converted: list[Fp8Product]
    fp8_skipped: list[Fp8Product]
    fp8_weights_stored: int


@dataclass(frozen=True)
class Site:
    """A node at which a rule fired or nearly did."""

    node: str
    source: str
    reason: str  # for a miss, what failed


@dataclass(frozen=True)
class Explanation:
    """What became of one rule."""

    disabled: str  # if the options keep it from running, why
    fired: list[Site]
    misses: list[Site]  # nearest first


@dataclass(frozen=True)
class Step:
    """One launch or library call."""

    kind: str
    description: str
    bytes_read: int
    bytes_written: int
    fallback: str  # if it does not run as the graph asks, how and why


@dataclass(frozen=True)
class Plan:
    """The steps of a run."""

    device: str
    device_name: str
    setup: list[Step]  # on constants alone, so taken only once
    steps: list[Step]
    peak_bytes: int
    warnings: list[str]
