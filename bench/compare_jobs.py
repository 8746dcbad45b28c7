#!/usr/bin/env python3
"""Times whole jobs through torch.compile: graphopt beside eager PyTorch, Inductor and torchao.

Needs torch and graphopt; the CPU's jobs also transformers, and the torchao runners torchao.
The exit status is 1 if a runner fails or does not run, or if graphopt disagrees with eager.
"""

# ruff: noqa: E402
import time

# Importing PyTorch from a cold disk takes a good part of --total.
STARTED = time.monotonic()

import argparse
import importlib.util
import json
import math
import os
import signal
import sys
import tempfile
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch
from comparison import peers
from comparison.case import Job
from comparison.cpu_jobs import CPU_JOBS
from comparison.devices import DEVICES, copy_gb_per_s
from comparison.gpu_jobs import GPU_JOBS
from comparison.results import Journal, summary
from comparison.runners import REFERENCE, is_graphopt, runners_of, uses_inductor
from comparison.schedule import Schedule, Settings
from comparison.workloads import WORKLOADS


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected at least 1, found {text}")
    return int(text)


def seconds(text: str) -> float:
    if not 0 < float(text) <= 1e6:
        raise argparse.ArgumentTypeError(f"expected more than 0 and at most 1e6, found {text}")
    return float(text)


def json_object(text: str) -> dict[str, Any]:
    if not isinstance(value := json.loads(text), dict):
        raise argparse.ArgumentTypeError(f"expected a JSON object, found {text}")
    return value


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--device", choices=DEVICES, default="cpu", help="each has its own jobs")
    add("--gpu-jobs", action="store_true", help="the jobs of --device cuda, on any device")
    add("--small", action="store_true", help="tiny sizes, to try the script")
    add("--cases", nargs="+", metavar="GLOB", help="the jobs to run, in place of the usual ones")
    add("--runners", nargs="+", default=["*"], metavar="GLOB", help="eager always runs too")
    add("--list", action="store_true", help="print the chosen jobs and runners, and stop")
    add("--out", type=Path, metavar="DIR", help="append to speed.jsonl and speed.log there")
    add("--total", type=seconds, metavar="SECONDS", help="for the run: 450 on cuda, else none")
    add("--limit", type=seconds, metavar="SECONDS", help="for each pair: 180 on cuda, else 900")
    add("--rounds", type=count, default=3, help="turns that each runner is timed for")
    add("--threads", type=count, default=torch.get_num_threads(), help="of each runner")
    cores = len(os.sched_getaffinity(0))
    add("--at-once", type=count, default=cores, metavar="N", help="pairs that compile together")
    add("--options", type=json_object, default={}, metavar="JSON", help="for graphopt's back end")
    add("--cache", type=Path, metavar="DIR", help="the compilers'; by default each pair's is empty")
    return parser


def matching(names: Iterable[str], globs: list[str], flag: str) -> set[str]:
    names = list(dict.fromkeys(names))
    for glob in globs:
        if not any(fnmatchcase(name, glob) for name in names):
            raise ValueError(f"{flag}: '{glob}' matches none of {', '.join(names)}")
    return {name for name in names if any(fnmatchcase(name, glob) for glob in globs)}


def choose(args: argparse.Namespace) -> dict[Job, list[str]]:
    """The jobs, each with its runners."""
    jobs = GPU_JOBS if args.gpu_jobs or args.device == "cuda" else CPU_JOBS
    cases = args.cases or [job.name for job in jobs if job.is_usual]
    names = matching((job.name for job in jobs), cases, "--cases")
    jobs = [job for job in jobs if job.name in names]
    wanted = matching((one for job in jobs for one in runners_of(job)), args.runners, "--runners")
    return {
        job: [runner for runner in runners_of(job) if runner in wanted or runner == REFERENCE]
        for job in jobs
        if wanted.intersection(runners_of(job))
    }


def share_bytecode(folder: Path) -> None:
    """If PyTorch is installed without bytecode, each worker would compile all its Python again."""
    if not Path(importlib.util.cache_from_source(torch.__file__)).exists():
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        os.environ["PYTHONPYCACHEPREFIX"] = str(folder)


def compare(jobs: dict[Job, list[str]], args: argparse.Namespace, scratch: Path) -> int:
    device, on_gpu = DEVICES[args.device], args.device == "cuda"
    cache = args.cache and args.cache.resolve()
    share_bytecode((cache or scratch) / "bytecode")
    torch.set_num_threads(args.threads)
    setting = {"device": device.name(), "torch": torch.__version__}
    title = f"{device.name()}, torch {torch.__version__}"
    if not on_gpu and any(uses_inductor(one) for runners in jobs.values() for one in runners):
        peers.use_cache(cache or scratch)
        setting["inductor_isa"] = peers.inductor_isa()
        title += f", Inductor with {setting['inductor_isa']}"
    setting |= {"small": args.small, "options": args.options}
    title += ", small sizes" * args.small + f", options {args.options}" * bool(args.options)
    if any(job.name in WORKLOADS for job in jobs):
        setting["copy_gb_per_s"] = copy_gb_per_s(device)
        device.finish()
        title += f". A copy reads and writes {setting['copy_gb_per_s']:.0f} GB/s"

    journal = Journal(args.out, setting)
    settings = Settings(
        device=device,
        arguments={name: getattr(args, name) for name in ("device", "small", "threads", "options")},
        rounds=args.rounds,
        at_once=args.at_once,
        limit_s=args.limit or (180 if on_gpu else 900),
        deadline=STARTED + (args.total or (450 if on_gpu else math.inf)),
        scratch=scratch,
        cache=cache,
    )
    Schedule(settings, journal).run(jobs)
    found = {(result.job, result.runner): result for result in journal.results}
    results = [found[job.name, runner] for job, runners in jobs.items() for runner in runners]
    print(f"{title}.\n\n{summary(results)}")
    # Inductor drops roundings, which must not count against the comparison.
    timed = [result.status in ("ok", "wrong") for result in results]
    right = [result.status == "ok" for result in results if is_graphopt(result.runner)]
    return int(not all(timed + right))


def main() -> int:
    parser = make_parser()
    args = parser.parse_args()
    try:
        jobs = choose(args)
        if args.list:
            for job, runners in jobs.items():
                print(f"{job.name}: {' '.join(runners)}")
            return 0
        if args.device == "cuda" and not torch.cuda.is_available():
            parser.error("PyTorch finds no GPU")
        for folder in filter(None, (args.out, args.cache)):
            folder.mkdir(parents=True, exist_ok=True)
    except (ValueError, OSError) as error:
        parser.error(str(error))
    # Leaving by an exception ends the workers and removes their files.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        return compare(jobs, args, Path(scratch))


if __name__ == "__main__":
    sys.exit(main())
