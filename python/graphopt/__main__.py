"""Hands over to the graphopt command, which lies inside the package."""

import os
import signal
import sys


def main() -> None:
    command = os.path.join(os.path.dirname(__file__), "bin", "graphopt")
    # Python ignores these, and the command would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execv(command, ["graphopt", *sys.argv[1:]])


if __name__ == "__main__":
    main()
