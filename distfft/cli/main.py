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


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="distfft", description="Fast Fourier transforms spread over MPI ranks.")
    parser.add_argument("--version", action="version", version=f"distfft {distfft.__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True)
    run = subparsers.add_parser("run", help="run cases and validate their results")
    run.add_argument("cases", nargs="*", type=Path, metavar="CASE", help="files or folders (default: a built-in case)")
    bench = subparsers.add_parser("bench", help="time cases")
    bench.add_argument("--repeats", type=_positive, default=10, help="timed calls (default: %(default)s)")
    explain = subparsers.add_parser("explain", help="show a case's plan and memory, without starting a job")
    explain.add_argument("--ranks", "-n", type=_positive, help="default: as many as the case names")
    explain.add_argument("--ranks-per-node", type=_positive, default=64, help="default: %(default)s")
    convert = subparsers.add_parser(
        "convert", help="print case files as rocFFT's test tokens, and tokens as case files"
    )
    explain.add_argument("--gbits", type=_amount, default=100.0, help="a node's bandwidth in Gbit/s (default: 100)")
    explain.add_argument("--latency-us", type=_amount, default=2.0, help="of a message (default: 2)")
    serve, submit = _add_service_commands(subparsers)
    doctor = subparsers.add_parser("doctor", help="try MPI, the engines and the GPUs on each host")
    for command in bench, explain, convert:
        command.add_argument("cases", nargs="*", type=Path, metavar="CASE", help="files or folders")
    for command in run, bench, explain, convert:
        command.add_argument("--token", action="append", default=[], help="one of rocFFT's test tokens")
        command.add_argument("--tokens", action="append", default=[], type=Path, metavar="FILE", help="a token a line")
    for command in run, bench, explain, submit:
        command.add_argument("-k", "--filter", metavar="PATTERN", help="only cases whose names contain or match this")
    for command in run, bench, doctor, serve:
        command.add_argument("-n", dest="launch", type=_positive, metavar="RANKS", help="start this many ranks")
    for command in run, bench, serve:
        command.add_argument("--fold", action="store_true", help="wrap ranks and GPUs onto those present")
        command.add_argument("--tune", action="store_true", help="measure the planner's choices, or recall the winner")
        command.add_argument(
            "--strict", action="store_true", help="on rocm-native, fail unless rocFFT does all the work"
        )
    for command in run, submit:
        command.add_argument("--junit", type=Path, metavar="FILE", help="write a JUnit XML report there")
    for command in run, bench, submit:
        command.add_argument("--json", type=Path, metavar="FILE", help="write the results there")
    for command in run, bench, explain, serve:
        command.add_argument(
            "--backend", choices=BACKENDS, default="auto", help="auto takes a GPU if all ranks have one"
        )
        command.add_argument("--threads", type=_positive, help="per rank (default: the cores bound to it alone)")
    return parser


def _add_service_commands(subparsers: Any) -> tuple[argparse.ArgumentParser, argparse.ArgumentParser]:
    serve = subparsers.add_parser("serve", help="stand by, and run the cases that are submitted to a folder")
    submit = subparsers.add_parser("submit", help="queue cases for a service")
    status = subparsers.add_parser("status", help="show a folder's services and submissions")
    cancel = subparsers.add_parser("cancel", help="take submissions out of the queue")
    stop = subparsers.add_parser("stop", help="end a folder's services after their current cases")
    for command in serve, submit, status, cancel, stop:
        command.add_argument("folder", type=Path, metavar="DIR")
    submit.add_argument("cases", nargs="+", type=Path, metavar="CASE", help="files or folders")
    submit.add_argument("--wait", action="store_true", help="for the results, which set the exit status")
    submit.add_argument("--timeout", type=_amount, metavar="SECONDS", help="the longest wait for each file")
    status.add_argument("numbers", nargs="*", type=_positive, metavar="NUMBER", help="show these with their results")
    cancel.add_argument("numbers", nargs="+", type=_positive, metavar="NUMBER")
    stop.add_argument("--wait", action="store_true", help="until they have ended")
    return serve, submit


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs one command, and returns its exit status."""
    arguments = sys.argv[1:] if arguments is None else arguments
    options = _parser().parse_args(arguments)
    if options.command in ("bench", "explain", "convert") and not (options.cases or options.token or options.tokens):
        _parser().error(f"{options.command} needs a case or a token")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
    try:
        if getattr(options, "launch", None):
            relaunch(options.launch, arguments)
        module = "service_commands" if "folder" in options else "doctor" if options.command == "doctor" else "commands"
        return getattr(importlib.import_module(f"distfft.cli.{module}"), options.command)(options)
    except DistFFTError as error:
        print(f"distfft: {error}", file=sys.stderr)
        return 2  # as argparse does for bad input
