"""The command line. It imports a command only when that runs, so that starting ranks with -n is quick."""

import argparse
import importlib
import io
import math
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import distfft
from distfft import DistFFTError
from distfft.cli.launcher import relaunch

BACKENDS = ("auto", "cpu", "cuda", "rocm", "rocm-native")


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive integer, not {text!r}")
    return int(text)


def _amount(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"expected a positive number, not {text!r}")


# The options that several commands take.
_SHARED_OPTIONS: dict[str, dict[str, Any]] = {
    "--token": {"action": "append", "default": [], "help": "one of rocFFT's test tokens"},
    "--tokens": {"action": "append", "default": [], "type": Path, "metavar": "FILE", "help": "a token a line"},
    "-k": {"metavar": "PATTERN", "help": "only cases whose names contain or match this"},
    "-n": {"dest": "launch", "type": _positive, "metavar": "RANKS", "help": "start this many ranks"},
    "--backend": {"choices": BACKENDS, "default": "auto", "help": "auto takes a GPU if all ranks have one"},
    "--threads": {"type": _positive, "help": "per rank (default: the cores bound to it alone)"},
    "--fold": {"action": "store_true", "help": "wrap ranks and GPUs onto those present"},
    "--tune": {"action": "store_true", "help": "measure the planner's choices, or recall the winner"},
    "--strict": {"action": "store_true", "help": "on rocm-native, fail unless rocFFT does all the work"},
    "--json": {"type": Path, "metavar": "FILE", "help": "write the results there"},
    "--junit": {"type": Path, "metavar": "FILE", "help": "write a JUnit XML report there"},
}
_JOB_OPTIONS = ("-n", "--backend", "--threads", "--fold", "--tune", "--strict")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="distfft", description="Fast Fourier transforms spread over MPI ranks.")
    parser.add_argument("--version", action="version", version=f"distfft {distfft.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    _add_case_commands(commands)
    _add_service_commands(commands)
    doctor = commands.add_parser("doctor", help="try MPI, the engines and the GPUs on each host")
    doctor.set_defaults(module="doctor")
    _add_options(doctor, "-n")
    return parser


def _add_case_commands(commands: Any) -> None:
    def add(name: str, summary: str, *shared: str, cases: str = "files or folders") -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary)
        command.set_defaults(module="commands")
        command.add_argument("cases", nargs="*", type=Path, metavar="CASE", help=cases)
        _add_options(command, "--token", "--tokens", *shared)
        return command

    built_in = "files or folders (default: a built-in case)"
    add("run", "run cases and validate their results", "-k", *_JOB_OPTIONS, "--json", "--junit", cases=built_in)

    bench = add("bench", "time cases", "-k", *_JOB_OPTIONS, "--json")
    bench.add_argument("--repeats", type=_positive, default=10, help="timed calls (default: %(default)s)")

    explain = add("explain", "show a case's plan and memory, without starting a job", "-k", "--backend", "--threads")
    explain.add_argument("--ranks", "-n", type=_positive, help="default: as many as the case names")
    explain.add_argument("--ranks-per-node", type=_positive, default=64, help="default: %(default)s")
    explain.add_argument("--gbits", type=_amount, default=100.0, help="a node's bandwidth in Gbit/s (default: 100)")
    explain.add_argument("--latency-us", type=_amount, default=2.0, help="of a message (default: 2)")

    add("convert", "print case files as rocFFT's test tokens, and tokens as case files")


def _add_service_commands(commands: Any) -> None:
    def add(name: str, summary: str, *shared: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary)
        command.set_defaults(module="service_commands")
        command.add_argument("folder", type=Path, metavar="DIR")
        _add_options(command, *shared)
        return command

    add("serve", "stand by, and run the cases that are submitted to a folder", *_JOB_OPTIONS)

    submit = add("submit", "queue cases for a service", "-k", "--json", "--junit")
    submit.add_argument("cases", nargs="+", type=Path, metavar="CASE", help="files or folders")
    submit.add_argument("--wait", action="store_true", help="for the results, which set the exit status")
    submit.add_argument("--timeout", type=_amount, metavar="SECONDS", help="the longest wait for each file")

    status = add("status", "show a folder's services and submissions")
    status.add_argument("numbers", nargs="*", type=_positive, metavar="NUMBER", help="show these with their results")

    cancel = add("cancel", "take submissions out of the queue")
    cancel.add_argument("numbers", nargs="+", type=_positive, metavar="NUMBER")

    stop = add("stop", "end a folder's services after their current cases")
    stop.add_argument("--wait", action="store_true", help="until they have ended")


def _add_options(command: argparse.ArgumentParser, *names: str) -> None:
    for name in names:
        command.add_argument(*(["-k", "--filter"] if name == "-k" else [name]), **_SHARED_OPTIONS[name])


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs one command, and returns its exit status."""
    arguments = sys.argv[1:] if arguments is None else arguments
    parser = _parser()
    options = parser.parse_args(arguments)
    if options.command in ("bench", "explain", "convert") and not (options.cases or options.token or options.tokens):
        parser.error(f"{options.command} needs a case or a token")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
    try:
        if getattr(options, "launch", None):
            relaunch(options.launch, arguments)
        module = importlib.import_module(f"distfft.cli.{options.module}")
        status = getattr(module, options.command)(options)
        return status or 2 * importlib.import_module("distfft.cli.reports").has_lost_output
    except DistFFTError as error:
        print(f"distfft: {error}", file=sys.stderr)
        return 2  # as argparse does for bad input
