"""A pytest plug-in that makes the ranks of `mpiexec -n N pytest --with-mpi` one test run.

After each phase of a test the ranks meet, release any that wait in a distfft call, and merge their reports. So all
see the same outcomes and stay in step, and rank 0 alone reports.

Every pytest run loads this module. It lies outside the package, so that only a run with several ranks imports that.
"""

import math
import os
import queue
import threading
import time
from collections.abc import Generator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import pytest

# The collective call in which the ranks meet. Its name shows in the errors of those that it releases.
MEETING = "the end of its test"
SESSION_END = "the end of the session"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addini(
        "distfft_grace",
        "seconds that a failed rank waits for ranks that are in no distfft call, before it ends the job",
        default="30",
    )


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config: pytest.Config) -> None:
    if not config.getoption("with_mpi", False):
        return
    import distfft

    try:
        world = distfft.world()
    except distfft.DistFFTError as error:
        raise pytest.UsageError(str(error)) from error
    if world.size > 1:
        with distfft.together(world):  # connects the ranks, which a failed one could not do later
            pass
        config.pluginmanager.register(Ranks(config, world), "distfft-ranks")


class Outcome(NamedTuple):
    """One rank's report on one phase, as it travels."""

    rank: int
    kind: str  # one of PRECEDENCE
    text: str
    serialized: Any


# Of the ranks' outcomes, the first of these is the test's. "released" is a failure only for lack of another cause.
PRECEDENCE = ("failed", "xfailed", "released", "xpassed", "passed", "skipped")


class FirstCalls:
    """Holds a rank back from distfft's first call on a communicator until all of its ranks have come to that.

    The call itself could not be given up, since a rank that has failed does not know the communicator.
    """

    def __init__(self, world: Any) -> None:
        self._comm, self._lock, self._sends = world.Dup(), threading.Lock(), list[Any]()
        # From each rank in this phase: the members of each communicator that it has come to, and at its end None.
        self._heard: list[list[Any]] = [[] for _ in range(world.size)]

    def wait_for_members(self, comm: Any) -> None:
        from distfft import DistFFTError

        groups = comm.group, self._comm.group
        members = groups[0].Translate_ranks(None, groups[1])
        for group in groups:
            group.Free()
        if min(members) < 0:  # some belong to another job
            return
        with self._lock:
            self._sends += [self._comm.isend(members, rank) for rank in members]
        while True:
            with self._lock:
                absent = [rank for rank in members if members not in self._listen(rank)]
                if not absent:
                    for rank in members:
                        self._heard[rank].remove(members)
                    return
                if ended := [rank for rank in absent if None in self._heard[rank]]:
                    raise DistFFTError(f"rank {ended[0]} has come to {MEETING}, not to this call")
            time.sleep(0.001)

    def announce_end_of_phase(self) -> None:
        self._sends += [self._comm.isend(None, rank) for rank in range(self._comm.size)]

    def start_next_phase(self) -> None:
        """Drops this phase's messages. All ranks must have announced its end."""
        for rank, heard in enumerate(self._heard):
            while None not in heard:
                heard.append(self._comm.recv(source=rank))
            heard.clear()
        while self._sends:
            self._sends.pop().wait()

    def _listen(self, rank: int) -> list[Any]:
        while None not in self._heard[rank] and self._comm.iprobe(rank):
            self._heard[rank].append(self._comm.recv(source=rank))
        return self._heard[rank]


class Ranks:
    """The hooks, which are registered only on several ranks."""

    def __init__(self, config: pytest.Config, world: Any) -> None:
        from distfft.transport.communicator import before_connecting
        from distfft.transport.mpi import before_ending

        if capture := config.pluginmanager.get_plugin("capturemanager"):
            before_ending.append(capture.suspend)  # or the reason for ending a job would stay in pytest's buffer

        self._first_calls = FirstCalls(world)
        before_connecting.append(hook := self._first_calls.wait_for_members)
        config.add_cleanup(lambda: before_connecting.remove(hook))
        self._config, self._comm, self._grace = config, world.Dup(), float(config.getini("distfft_grace"))
        self._reports: list[Any] = []  # of collectors, or of subtests, that failed on this rank
        self._in_call = False
        self._skipped_here = ""  # why this rank skips the running test
        self._failure = ""  # how it failed on this rank
        self._cut_short = False  # whether one of its phases did not pass on some rank
        self._left = ""  # says which rank has left the session
        if self._comm.rank:
            config.option.xmlpath = None
            if config.option.basetemp:  # which pytest empties
                config.option.basetemp = f"{Path(config.option.basetemp)}-rank{self._comm.rank}"

    @pytest.hookimpl(wrapper=True)
    def pytest_sessionstart(self) -> Generator[None]:
        plugins = self._config.pluginmanager
        if self._comm.rank and (reporter := plugins.get_plugin("terminalreporter")):
            self._config.add_cleanup((nowhere := Path(os.devnull).open("w")).close)  # noqa: SIM115
            reporter._tw = type(reporter._tw)(nowhere)
        return (yield)

    def pytest_report_header(self) -> str:
        return f"distfft: one run on {self._comm.size} ranks"

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._reports.append(report)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        errors = {report.nodeid: report.longreprtext for report in self._reports}
        names = [item.nodeid for item in session.items]
        everyone = self._exchange("collection", (errors, names), "\n".join(errors.values()))
        for rank, (theirs, _) in enumerate(everyone):
            for name in theirs.keys() - errors.keys():
                errors[name] = text = f"on rank {rank}:\n{theirs[name]}"
                self._config.hook.pytest_collectreport(report=pytest.CollectReport(name, "failed", text, []))
        self._reports.clear()
        if not everyone:
            raise pytest.UsageError(self._left)
        _align_tests(session, [theirs for _, theirs in everyone], had_errors=bool(errors))

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any, request: pytest.FixtureRequest) -> Generator[None, Any, Any]:
        try:
            return (yield)
        except Exception as error:
            if MEETING in str(error):  # pytest would keep it as the fixture's result for later tests
                fixturedef.finish(request)
            raise

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self) -> Generator[None]:
        if self._skipped_here:
            pytest.skip(self._skipped_here)
        self._in_call = True
        try:
            return (yield)
        finally:
            self._in_call = False

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if self._in_call:  # a subtest, which other ranks may not have
            if report.failed:
                self._reports.append(report)
            return report
        own = self._outcome(next(iter(self._reports), report) if report.passed else report)
        self._reports.clear()
        if report.when == "setup":
            # If others run the test, this rank goes through its phases with them.
            self._skipped_here = own.text if report.skipped else ""
            self._failure, self._cut_short = "", False
        if own.kind == "failed":
            self._failure = f"{item.nodeid}\n{own.text}"
        elif own.kind == "released" and self._cut_short and report.when == "teardown":
            own = own._replace(kind="passed")  # it was tearing down a fixture that another rank never had
        if outcomes := self._exchange(report.when, own, self._failure):
            self._cut_short |= any(outcome.kind != "passed" for outcome in outcomes)
            self._merge(report, outcomes)
        else:
            item.session.shouldstop = self._left
        return report

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        while not (statuses := self._exchange(SESSION_END, int(session.exitstatus))):
            pass
        session.exitstatus = max(statuses)

    def _outcome(self, report: pytest.TestReport) -> Outcome:
        kind: str = report.outcome
        if report.passed:
            return Outcome(self._comm.rank, kind, "", None)
        text = report.longrepr[2] if isinstance(report.longrepr, tuple) else report.longreprtext
        if hasattr(report, "wasxfail"):
            kind = "xfailed"
        elif report.failed and text.startswith("[XPASS(strict)]"):
            kind = "xpassed"
        elif report.failed and MEETING in text:
            kind = "released"
        serialized = self._config.hook.pytest_report_to_serializable(config=self._config, report=report)
        return Outcome(self._comm.rank, kind, text, serialized | {"user_properties": []})

    def _merge(self, report: pytest.TestReport, outcomes: Sequence[Outcome]) -> None:
        """Turns this rank's report into that of all."""
        kinds = {outcome.kind for outcome in outcomes}
        kind = min(kinds, key=PRECEDENCE.index)
        if kind == "released" and "skipped" in kinds:  # the test needed a rank that skipped it
            kind = "skipped"
        if kind == "passed":
            if not report.passed:
                report.outcome, report.longrepr = "passed", None
            return
        alike = [outcome for outcome in outcomes if outcome.kind == kind]
        first = alike[0]
        theirs = self._config.hook.pytest_report_from_serializable(config=self._config, data=dict(first.serialized))
        report.outcome, report.longrepr = theirs.outcome, theirs.longrepr
        report.sections = [(f"{title} on rank {first.rank}", text) for title, text in theirs.sections]
        vars(report).pop("wasxfail", None)
        if kind == "xfailed":
            report.wasxfail = theirs.wasxfail
        if report.failed:
            _name_failed_ranks(report, alike)

    def _exchange(self, phase: str, value: Any, failure: str = "") -> list[Any]:
        """Every rank's value, or nothing if a rank has left the session, as by Ctrl-C or `pytest.exit`."""
        if self._left and phase != SESSION_END:
            return []
        self._first_calls.announce_end_of_phase()
        self._meet(failure)
        self._first_calls.start_next_phase()
        phases, values = zip(*self._comm.allgather((phase, value)), strict=True)
        if len(set(phases)) > 1:
            self._left = f"rank {phases.index(SESSION_END)} has left the session"
            return []
        return list(values)

    def _meet(self, failure: str) -> None:
        """Returns once all ranks are here. Another may be waiting on any communicator, so each gets a thread."""
        from distfft.transport.communicator import open_communicators
        from distfft.transport.mpi import end_job

        ended: queue.SimpleQueue[tuple[Any, bool]] = queue.SimpleQueue()
        threads = {each: _attend_meeting(each, ended) for each in open_communicators()}
        while threads:
            try:
                communicator, all_came = ended.get(timeout=self._grace if failure else None)
            except queue.Empty:
                end_job(
                    f"rank {self._comm.rank} failed, and for {self._grace:g} s others have neither finished that test "
                    "nor made a distfft call. They may wait in MPI itself; if they are slow, raise distfft_grace",
                    f"{failure}\n",
                )
            threads.pop(communicator).join()
            if not all_came and communicator in open_communicators():
                threads[communicator] = _attend_meeting(communicator, ended)


def _align_tests(session: pytest.Session, names_by_rank: Sequence[list[str]], *, had_errors: bool) -> None:
    """Gives all ranks equally many tests, in rank 0's order. Only an error in collecting excuses a difference."""
    first = names_by_rank[0]
    if any(len(names) != len(first) for names in names_by_rank):
        common = set(first).intersection(*names_by_rank)
        if not had_errors:
            odd = sorted({name for names in names_by_rank for name in names} - common)
            raise pytest.UsageError(f"the ranks collected different tests; only some have {odd[:5]}")
        session.items[:] = [item for item in session.items if item.nodeid in common]
    # Parameters from a set come in another order in each process. Names that hold the rank keep their places.
    if {item.nodeid for item in session.items} <= set(first):
        places = {name: place for place, name in enumerate(first)}
        session.items.sort(key=lambda item: places[item.nodeid])


def _name_failed_ranks(report: pytest.TestReport, failures: Sequence[Outcome]) -> None:
    """Adds to the first failure's report which ranks failed, and each traceback that differs from it."""
    first, *others = failures
    ranks = f"{'ranks' if others else 'rank'} {', '.join(str(outcome.rank) for outcome in failures)}"
    different = {outcome.text: outcome.rank for outcome in others[::-1] if outcome.text != first.text}
    sections = [(f"failed on {ranks}", f"The traceback above is that of rank {first.rank}.")]
    sections += [(f"rank {rank}", text) for text, rank in reversed(different.items())]
    traceback: Any = report.longrepr
    if crash := getattr(traceback, "reprcrash", None):
        crash.message = f"{ranks}: {crash.message}"
        for title, text in sections:
            traceback.addsection(title, text)
    else:
        report.longrepr = "\n\n".join([first.text, *(f"{title}: {text}" for title, text in sections)])


def _attend_meeting(communicator: Any, ended: "queue.SimpleQueue[tuple[Any, bool]]") -> threading.Thread:
    """Makes one collective call in a new thread. Ranks that are in another call get an error, and so come later."""
    from distfft import DistFFTError

    def attend() -> None:
        all_came = False
        try:
            with suppress(DistFFTError):
                with communicator.check_collectively(MEETING, math.inf):
                    pass
                all_came = True
        finally:
            ended.put((communicator, all_came))

    thread = threading.Thread(target=attend, daemon=True)
    thread.start()
    return thread
