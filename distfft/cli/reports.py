"""Results as text and as JSON."""

import json
import math
import os
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from distfft import DistFFTError
from distfft.cases.files import SUFFIXES
from distfft.cases.running import Result
from distfft.cases.timing import Timing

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


def check_destination(option: str, file: Path, taken: Sequence[Path]) -> None:
    """Before the run, so that its results are not lost, and a forgotten argument does not overwrite a case."""
    if file.suffix.lower() in SUFFIXES or (
        file.resolve() in [other.resolve() for other in taken] and not _is_stream(file)
    ):
        raise DistFFTError(
            f"{option} would overwrite {file}, a case, its data or another report; name a file of its own"
        )
    if file.is_dir() or not os.access(file if _is_stream(file) else file.resolve().parent, os.W_OK):
        raise DistFFTError(f"{option} cannot write {file}; name a file in a folder that exists and is writable")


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
    """Or not at all."""
    if _is_stream(file):
        file.write_text(text)
        return
    file = file.resolve()
    draft = file.with_name(f".{file.name}.{os.getpid()}")
    try:
        draft.write_text(text)
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)


def _is_stream(file: Path) -> bool:
    """A pipe or a device, which must be written to rather than replaced."""
    return file.exists() and not file.is_file()
