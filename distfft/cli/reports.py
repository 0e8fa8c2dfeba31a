"""What the commands report: results as text, JSON and JUnit XML."""

import json
import math
import os
import re
import sys
from argparse import Namespace
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from distfft import DistFFTError
from distfft.cases.running import Result, Timing
from distfft.files.storage import is_stream, write_text

_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
has_lost_output = False


def printable(text: str) -> str:
    """Escapes users' text, so that it cannot break a line or steer the terminal."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


def show(text: str, end: str = "\n") -> None:
    """Prints. If a pipe has closed or a disk is full, the command goes on without its standard output."""
    global has_lost_output
    try:
        print(text, end=end)
    except OSError as error:
        with Path(os.devnull).open("w") as nowhere:
            os.dup2(nowhere.fileno(), sys.stdout.fileno())
        if not isinstance(error, BrokenPipeError):
            has_lost_output = True
            print(f"distfft: cannot write to standard output: {error.strerror}", file=sys.stderr)


def result_text(result: Result) -> str:
    facts = [_ranks(result.ranks), *filter(None, [result.engine])]
    if result.l2_error is not None:
        facts.append(f"L2 error {result.l2_error:.1e}")
    if result.linf_error is not None:
        facts.append(f"largest {result.linf_error:.1e}")
    # A compiler's log has several lines. Indented, none can pass for a result.
    message = "".join(f"\n{'':10}{printable(line)}" for line in result.message.splitlines())
    return f"{result.status:10}{printable(result.name)} ({', '.join(facts)}){message}"


def tally(results: Sequence[Result]) -> str:
    return ", ".join(f"{count} {status}" for status, count in Counter(result.status for result in results).items())


def error_text(name: str, message: str) -> str:
    return f"{'error':10}{printable(name)}\n{'':10}{printable(message)}"


def timing_text(timing: Timing) -> str:
    lines = [
        f"{printable(timing.name)} ({_ranks(timing.ranks)}, {timing.engine})",
        f"  {'median':12} {timing.seconds * 1e3:10.3f} ms, {timing.gflops:.2f} GFlop/s",
        *(f"    {phase:10} {seconds * 1e3:10.3f} ms" for phase, seconds in timing.phases.items()),
        f"  {'peak memory':12} {timing.peak_memory_bytes / 2**20:10.1f} MiB per rank, "
        f"with {timing.workspace_bytes / 2**20:.1f} MiB of workspace",
    ]
    return "\n".join(lines)


def _ranks(count: int) -> str:
    return "1 rank" if count == 1 else f"{count} ranks"


def destinations(options: Namespace) -> list[tuple[str, Path]]:
    """Returns the option and file of each report. Raises now, before any work, if one cannot be written."""
    reports = [(f"--{name}", file) for name in ("json", "junit") if (file := getattr(options, name, None))]
    for option, file in reports:
        if not _is_writable(file):
            raise DistFFTError(f"{option} cannot write {file}; name a file in a folder that exists and is writable")
    return reports


def _is_writable(file: Path) -> bool:
    try:
        places = [file] * file.exists() + [file.resolve().parent] * (not is_stream(file))
        return not file.is_dir() and all(os.access(each, os.W_OK) for each in places)
    except (OSError, RuntimeError):  # the latter for a loop of links
        return False


def json_text(records: list[dict[str, Any]]) -> str:
    """Formats records as JSON, with null for numbers that are not finite."""
    finite = [
        {key: None if isinstance(value, float) and not math.isfinite(value) else value for key, value in record.items()}
        for record in records
    ]
    return json.dumps(finite, indent=2) + "\n"


def junit_text(results: Sequence[Result]) -> str:
    counts = Counter(result.status for result in results)
    totals = {
        "tests": len(results),
        "failures": counts["failed"],
        "errors": counts["error"],
        "skipped": counts["unchecked"],
    }
    suites = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(
        suites, "testsuite", {key: str(count) for key, count in totals.items()}, name="distfft"
    )
    for result in results:
        about = {"name": printable(result.name), "classname": f"{result.backend}.{result.ranks}_ranks"}
        case = ElementTree.SubElement(suite, "testcase", about, time=f"{result.seconds or 0:.6f}")
        if tag := {"failed": "failure", "error": "error", "unchecked": "skipped"}.get(result.status):
            ElementTree.SubElement(case, tag, message=printable(result.message))
    ElementTree.indent(suites)
    return ElementTree.tostring(suites, "us-ascii", xml_declaration=True).decode() + "\n"


def save_results(options: Namespace, results: Sequence[Result]) -> bool:
    """Writes the reports that were asked for. False if one could not be written."""
    saved = not options.json or save(options.json, json_text([asdict(result) for result in results]))
    return (not options.junit or save(options.junit, junit_text(results))) and saved


def save(file: Path, text: str) -> bool:
    """Writes one report, or says why not. A file gets all of it or stays as it was."""
    try:
        if is_stream(file):
            with file.open("a") as stream:
                stream.write(text)
        else:
            write_text(file, text)
    except OSError as error:
        print(f"distfft: cannot write {file}: {error.strerror}", file=sys.stderr)
        return False
    return True
