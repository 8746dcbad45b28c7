#!/usr/bin/env python3
"""Checks that includes run one way, and that public headers include nothing private.

Usage: check_includes.py FILE...   with paths from the project's root
"""

import re
import sys
from pathlib import Path

# What each library may include besides itself. The other folders sit on top of them all.
BELOW = {
    "ir": set(),
    "patterns": {"ir"},
    "kernels": {"ir"},
    "runtime": {"ir", "patterns", "kernels"},
}
ON_TOP = {"tools", "python", "tests", "bench", "examples"}


def fault(path: Path, header: str) -> str | None:
    parts = header.split("/")
    public = parts[0] == "graphopt"
    owner, user = parts[1] if public else parts[0], path.parts[0]
    if ".." in parts:
        return "an include is named from the project's root"
    if "include" in path.parts and not public and owner != "absl" and "." in header:
        return "a public header includes only public headers, Abseil and the standard library"
    allowed = BELOW.get(user, set(BELOW)) | {user} | ({"bench"} if user == "tests" else set())
    if owner in ON_TOP | set(BELOW) and owner not in allowed:
        return f"{user} must not include {owner}"
    return None


def main() -> int:
    faults = 0
    for path in map(Path, sys.argv[1:]):
        for number, line in enumerate(path.read_text(encoding="utf-8").splitlines(), 1):
            include = re.match(r'\s*#\s*include\s*["<](.+?)[">]', line)
            if include and (reason := fault(path, include[1])):
                print(f"{path}:{number}: {include[1]}: {reason}")
                faults += 1
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
