"""Results as text and as JSON."""

import json
import math
import os
import re
from argparse import Namespace
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from distfft import DistFFTError
from distfft.cases.overwrites import is_stream
from distfft.cases.running import Result
from distfft.cases.timing import Timing
from distfft.files.storage import write_text

_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def printable(text: str) -> str:
    """Users' text cannot break a line or steer the terminal."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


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
    return f"{count} rank{'s' * (count != 1)}"


def destinations(options: Namespace) -> list[tuple[str, Path]]:
    """The option and file of each report that was asked for. Checked before the run, whose results would be lost."""
    reports = [(f"--{name}", file) for name in ("json", "junit") if (file := getattr(options, name, None))]
    for option, file in reports:
        if file.is_dir() or not os.access(file if is_stream(file) else file.resolve().parent, os.W_OK):
            raise DistFFTError(f"{option} cannot write {file}; name a file in a folder that exists and is writable")
    return reports


def json_text(records: list[dict[str, Any]]) -> str:
    """JSON has no NaN, so an error that is not finite is null."""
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


def write_whole(file: Path, text: str) -> None:
    """Writes a report. A file gets all of it or stays as it was."""
    if is_stream(file):
        file.write_text(text)
    else:
        write_text(file, text)
