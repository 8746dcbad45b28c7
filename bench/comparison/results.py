"""What compare_jobs.py finds, as lines of JSON and as a table."""

import dataclasses
import json
import math
import statistics
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from .runners import AUTOTUNED, is_graphopt
from .tables import figure, markdown, note

Status = Literal["ok", "wrong", "failed", "not run"]
# Of a failure's output, the end is kept.
_LOG_CHARACTERS = 50_000


@dataclass
class Result:
    """Of one job with one runner."""

    job: str
    runner: str
    status: Status = "not run"
    reason: str = ""
    ms: float | None = None
    first_s: float | None = None
    # The worst output's distance from eager's, as a share of its norm, and the most it may be.
    error: float | None = None
    tolerance: float | None = None
    # On a GPU the peak includes `outside_bytes`, which is not from PyTorch's allocator.
    peak_bytes: int | None = None
    outside_bytes: int | None = None
    # The rest of it, which is known even if that reading failed.
    inside_bytes: int | None = None
    # If memory bounds the job: its bytes, and the rate of moving them as a share of a copy's.
    needed_bytes: int | None = None
    copy_share: float | None = None
    # From graphopt's back end.
    report: dict[str, Any] | None = None


class Journal:
    """Keeps results, and appends each to the files of a folder. `setting` goes into every line."""

    def __init__(self, folder: Path | None, setting: dict[str, Any]) -> None:
        self.results: list[Result] = []
        self._folder, self._setting = folder, setting

    def add(self, result: Result) -> None:
        if result.status not in ("ok", "wrong"):
            result.ms = None
        if result.ms and result.needed_bytes:
            gb_per_s = result.needed_bytes / result.ms / 1e6
            result.copy_share = gb_per_s / self._setting["copy_gb_per_s"]
        self.results.append(result)
        outcome = _first_line(result.reason) if result.reason else f"{figure(result.ms or 0)} ms"
        note(f"{result.job}, {result.runner}: {result.status}: {outcome}")
        line = dataclasses.asdict(result) | self._setting
        if result.error == math.inf:  # JSON has no such number.
            line["error"] = "inf"
        self._append("speed.jsonl", json.dumps(line))

    def log(self, result: Result, output: str) -> None:
        text = f"== {result.job}, {result.runner}: {result.reason}\n{output[-_LOG_CHARACTERS:]}"
        if self._folder:
            self._append("speed.log", text)
        else:
            note(text)

    def _append(self, name: str, text: str) -> None:
        if self._folder:
            with (self._folder / name).open("a") as file:
                print(text, file=file)


def _first_line(reason: str) -> str:
    return reason.partition("\n")[0][:160]


def _speeds(results: list[Result], peer: str) -> dict[tuple[str, str], float]:
    """By job and runner, as multiples of the peer's speed. A wrong result of graphopt has none."""
    theirs = {one.job: one.ms for one in results if one.runner == peer and one.ms}
    return {
        (one.job, one.runner): theirs[one.job] / one.ms
        for one in results
        if one.ms and one.job in theirs and (one.status == "ok" or not is_graphopt(one.runner))
    }


def _shown(value: float | None, style: str, unit: int = 1) -> str:
    return "" if value is None else format(value / unit, style)


def summary(results: list[Result]) -> str:
    peers = dict.fromkeys(one.runner for one in results if not is_graphopt(one.runner))
    speeds = {peer: _speeds(results, peer) for peer in peers}
    rows = []
    for one in results:
        time = [figure(one.ms)] if one.ms else []
        row = {"Job": one.job, "Runner": one.runner}
        row["ms"] = ", ".join(time if one.status == "ok" else [*time, one.status])
        for peer in peers:
            row[f"Speed / {peer}"] = _shown(speeds[peer].get((one.job, one.runner)), ".2f")
        row["Of copy speed"] = _shown(one.copy_share, ".0%")
        row["First result, s"] = _shown(one.first_s, ".1f")
        row["Peak, MiB"] = _shown(one.peak_bytes, ".0f", 2**20)
        row["Of that outside PyTorch"] = _shown(one.outside_bytes, ".0f", 2**20)
        row["Error"] = _shown(one.error, ".1e")
        row["Nodes in graphopt"] = _shown(one.report["share"] if one.report else None, ".0%")
        rows.append(row)
    lines = [markdown(rows), ""]

    jobs = len({one.job for one in results})
    for peer in ("inductor", AUTOTUNED, "eager"):
        ours = [x for (_, runner), x in speeds.get(peer, {}).items() if runner == "graphopt"]
        if ours:
            lines.append(
                f"graphopt against {peer}, on {len(ours)} of {jobs} jobs: "
                f"{statistics.geometric_mean(ours):.2f} times the speed in the geometric mean, "
                f"from {min(ours):.2f} to {max(ours):.2f}."
            )
    lines += [
        f"{one.job}, {one.runner}: {one.status}: {_first_line(one.reason)}"
        for one in results
        if one.status in ("wrong", "failed")
    ]
    return "\n".join(lines)
