"""`python -m distfft.compat program.py ...` runs a program, or `-m module`, with distfft standing in for mpi4py_fft."""

import os
import sys
from pathlib import Path

USAGE = "usage: python -m distfft.compat (program.py | -m module | -c code) [argument ...]"


def main(arguments: list[str]) -> None:
    """Becomes a new interpreter with the stand-ins first on its path, which the program's children inherit."""
    if not arguments:
        sys.exit(USAGE)
    if arguments[0] in ("-h", "--help"):
        print(__doc__, USAGE, sep="\n")
        return
    path = [str(Path(__file__).with_name("stand_ins")), *filter(None, [os.environ.get("PYTHONPATH")])]
    command = [sys.executable, *_interpreter_options(sys.orig_argv[1 : -len(arguments)]), *arguments]
    os.execve(sys.executable, command, os.environ | {"PYTHONPATH": os.pathsep.join(path)})


def _interpreter_options(words: list[str]) -> list[str]:
    """Removes `-m distfft.compat` from their end. Python also takes it joined to other options, as in `-um`."""
    *options, last = words
    joined = last if last.startswith("-") else options.pop()
    flags = joined.partition("m")[0]
    return options if flags == "-" else [*options, flags]


if __name__ == "__main__":
    main(sys.argv[1:])
