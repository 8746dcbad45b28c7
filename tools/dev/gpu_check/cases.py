"""Lists the cases of the commands `tests` and `sanitize`. Each is a process of its own."""

import os
import shutil
import sys
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path

from installation import COMMAND, ROOT, output_of

_TESTS = str(ROOT / "bin/graphopt_tests")
_ANSWERS = "OnGpu.TakesEveryProduct*"
# Every schedule and routine, the libraries' buffers, FP8 casts, and replays on side streams.
_SANITIZED = (
    "*Kernels.TakeSizes*",
    "*Kernels.Transpose*",
    "*Kernels.MultiplyEvery*",
    "*CoreOps.TakeInEvery*",
    "*CoreOps.*AtEveryLength*",
    "*CoreOps.Put*",
    "*CoreOps.ConvolveEveryType*",
    "*CudnnAttention.TakesMasks*",
    "*CudnnAttention.ReadsOperands*",
    "*OnePassValues.*",
    "*GroupedProducts.AreConverted*",
    "OnGpu.TakesItsPlace*",
)
# The libraries' own kernels are not ours to find races in. Every call's status is checked anyway.
_SANITIZERS = {
    "memcheck": [],
    "racecheck": ["--kernel-name", "regex=^kernel_[0-9]+$"],
    "synccheck": ["--kernel-name", "regex=^kernel_[0-9]+$"],
}


@dataclass(frozen=True)
class Case:
    name: str
    command: list[str]
    env: dict[str, str]
    # What its output must match. A runner also succeeds when it skips its test, or finds none.
    proof: str


def _cpp(env: dict[str, str], prefix: str = "", **more: str) -> list[Case]:
    nvidia = [folder for site in sys.path for folder in sorted(Path(site).glob("nvidia/*/lib"))]
    search = filter(None, [env.get("LD_LIBRARY_PATH"), *map(str, nvidia)])
    more["LD_LIBRARY_PATH"] = os.pathsep.join(search)
    chosen = "TorchCases.*/cuda" if "GRAPHOPT_CASES" in more else "*/cuda"
    listing = output_of([_TESTS, "--gtest_list_tests", f"--gtest_filter={chosen}"], env | more)
    found, suite = [], ""
    for line in listing.splitlines():
        if not line.startswith(" "):
            suite = line.split()[0]
            continue
        name = suite + line.split()[0]
        command = [_TESTS, f"--gtest_filter={name}", "--gtest_color=no"]
        found.append(Case(prefix + name, command, more, r"\[  PASSED  \] 1 test\."))
    return found


def _python(env: dict[str, str]) -> list[Case]:
    pytest = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", f"--rootdir={ROOT}"]
    # Each case has a core, and the machine's own plugins are no part of the check.
    more = {"OMP_NUM_THREADS": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    listing = output_of([*pytest, "--collect-only", "-k", "not TestStandIn", "python"], env | more)
    return [
        Case(line.partition("::")[2], [*pytest, "--tb=short", line], more, r"\b1 passed")
        for line in listing.splitlines()
        if line.startswith("python/tests/") and "::" in line
    ]


def tests(env: dict[str, str]) -> list[Case]:
    """The slowest come first."""
    verify = [*COMMAND, "verify", "fp8_mlp.pt2", "--device", "cuda"]
    found = [*_python(env), Case("verify", verify, {}, "verified on cuda"), *_cpp(env)]
    if (corpus := ROOT / "corpus").exists():
        found += _cpp(env, "corpus/", GRAPHOPT_CASES=str(corpus))
    return found


def sanitized(env: dict[str, str], stand_in: bool) -> list[Case]:
    """Without compute-sanitizer its cases fail, and the libraries' answers are still recorded."""
    toolkit = Path(env.get("CUDA_HOME", "/usr/local/cuda"))
    search = os.pathsep.join([env.get("PATH", ""), str(toolkit / "bin")])
    program = shutil.which("compute-sanitizer", path=search) or "compute-sanitizer"
    flags = ["--error-exitcode", "1", "--report-api-errors", "no"]
    wrappers = {tool: [program, "--tool", tool, *flags, *own] for tool, own in _SANITIZERS.items()}
    if stand_in:
        # compute-sanitizer starts no program without a driver. The emulator checks each access.
        wrappers = {"emulated": []}
    every = _cpp(env)
    found = [replace(case, name="answers") for case in every if fnmatchcase(case.name, _ANSWERS)]
    for tool, wrapper in wrappers.items():
        found += [
            replace(case, name=f"{tool}/{case.name}", command=wrapper + case.command)
            for case in every
            if any(fnmatchcase(case.name, glob) for glob in _SANITIZED)
        ]
    return found
