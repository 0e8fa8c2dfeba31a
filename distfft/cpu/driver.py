"""The generated loop that runs jobs, and the pool of threads that it shares them with.

Workers are native threads that never take the interpreter's lock. They watch a board for a while after a job, so that
they join the next within a microsecond, and then sleep. A job never waits for one that has not woken: whoever has
finished its own share of the items takes the others'.

Each item that the pool has ever had has its own ticket, counted from zero. So a worker that is late finds its job's
tickets taken, and nothing has to be reset between jobs.
"""

import ctypes
import mmap
import os
import threading
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from distfft.array_libraries import host_address
from distfft.cpu import jit
from distfft.cpu.ir import BOOL, I8, I32, I64, POINTER, VOID, Function, Operand, Type, Value, Variable
from distfft.cpu.records import ARGUMENTS_PLACE, JOB, SCRATCH, STEP, TASK, TOTALS_PLACE

MOST_THREADS = 1024
# About a fifth of a millisecond.
SPINS = 2**13
# The pool is a seat for each thread. What different threads write lies in different pairs of cache lines.
_SEAT_BYTES, _CPU_SET_BYTES = 512, 128
_NEXT_TICKET, _IS_ASLEEP, _NUMBER, _POOL, _THREAD, _AVOIDED_CPU, _SEMAPHORE, _CPU_SET = 0, *range(128, 176, 8), 256
# Before the seats is the board: the latest job with the ticket after its last, and how many items have ever been done.
_END, _ITEMS, _THREADS, _JOB, _ARGUMENTS, _DONE, _IS_TAKEN = *range(0, 40, 8), 128, 256

_lock = threading.Lock()
_pool = np.frombuffer(mmap.mmap(-1, (1 + MOST_THREADS) * _SEAT_BYTES, mmap.MAP_PRIVATE), np.uint8)
_POOL_ADDRESS = host_address(_pool)
_started = 1


def runner(job: int, threads: int, owner: object) -> Callable[[tuple[bytes, Any]], None]:
    """Returns what does a chain of jobs on up to that many threads, given the arguments. It keeps `owner` alive."""
    function = _run_function(threads > 1)
    if threads > 1:
        _worker_function()
    record, pool = ctypes.c_void_p(job), ctypes.c_void_p(_POOL_ADDRESS)  # or ctypes converts them at every call

    def run(arguments: tuple[bytes, Any], _: object = owner) -> None:
        if threads > _started:
            _start_workers(threads)
        function(record, arguments[0], pool)

    return run


def entry(threads: int) -> tuple[int, int]:
    """The addresses of what a `runner` calls, and of the pool that it passes. Only a runner starts workers."""
    return ctypes.cast(_run_function(threads > 1), ctypes.c_void_p).value or 0, _POOL_ADDRESS  # type: ignore[arg-type]


@cache
def _run_function(threaded: bool) -> Callable[..., None]:
    function = Function([POINTER] * 3)
    job, arguments = Variable(function.parameters[0]), function.parameters[1]
    with function.repeat() as jobs:
        current = job.get()
        jobs.leave_if(current.convert("ptrtoint", I64).equals(0))
        alone = _share(function, current, arguments) if threaded else function.constant(BOOL, 1)
        with function.when(alone):
            with function.count(_field(current, JOB, "first"), _field(current, JOB, "last")) as item:
                _run_item(current, arguments, item.like(0), item)
            _drain_stores(function)
        job.set(_field(current, JOB, "next", POINTER))
    run: Callable[..., None] = jit.load(function).callable(ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)
    return run


def _run_item(job: Value, arguments: Value, thread: Value, item: Value) -> None:
    function, start = job.function, (arguments + 8 * SCRATCH).load(POINTER) + _field(job, JOB, "scratch_offset")
    scratch = start + thread * _field(job, JOB, "scratch_stride")
    (scratch + ARGUMENTS_PLACE).store(arguments)
    (scratch + TOTALS_PLACE).store(_field(job, JOB, "totals") + item * _field(job, JOB, "totals_stride"))
    starts = _field(job, JOB, "starts", POINTER) + item * 8
    tasks = Variable(starts.load(POINTER))
    with function.repeat() as loop:
        task = tasks.get()
        loop.leave_if(task >= (starts + 8).load(POINTER))
        scratch.store(function.constant(I8.times(128), 0))  # the slots that are always zero, of any width
        lanes, vector = _field(task, TASK, "lanes"), _field(task, TASK, "vector_lanes")
        with (
            function.count(0, _field(task, TASK, "rows")) as row,
            function.count(0, lanes, _field(task, TASK, "tile_lanes")) as lane,
        ):
            valid = function.intrinsic("smin", lanes - lane, vector)
            steps = Variable(_field(task, TASK, "steps", POINTER))
            kernel = (valid < vector).select(valid.like(STEP["partial"]), STEP["full"])
            with function.repeat() as chain:
                step = steps.get()
                function.call((step + kernel).load(POINTER), VOID, step, task, scratch, lane, row, valid)
                steps.set(_field(step, STEP, "next", POINTER))
                chain.leave_if(steps.get().convert("ptrtoint", I64).equals(0))
        tasks.set(task + _field(task, TASK, "size"))


def _share(function: Function, job: Value, arguments: Value) -> Value:
    """Emits the threaded run of a job. Returns whether it is still to be done, since it could not have the pool."""
    pool, threads = function.parameters[2], _field(job, JOB, "threads")
    taken = Variable(function.constant(BOOL, 0))
    with function.when(threads > 1):
        taken.set(_atomic("xchg", pool + _IS_TAKEN, 1).equals(0))
    with function.when(taken.get()):
        items = _field(job, JOB, "last") - _field(job, JOB, "first")
        end = _read(pool + _END) + items
        for place, value in (_ITEMS, items), (_THREADS, threads), (_JOB, job), (_ARGUMENTS, arguments):
            function.emit(VOID, f"store atomic {value}, {pool + place} release, align 8")
        _atomic("xchg", pool + _END, end)
        _work(pool, threads.like(0), end)
        with function.repeat() as waiting:
            waiting.leave_if(~_spin_while(function, lambda: _read(pool + _DONE) < end))
            function.call("sched_yield", I32)
        _atomic("xchg", pool + _IS_TAKEN, 0)
    return ~taken.get()


def _work(pool: Value, thread: Value, end: Value) -> None:
    """Emits a thread's part in the job whose tickets end there."""
    function, items, threads = pool.function, _read(pool + _ITEMS), _read(pool + _THREADS)
    job, arguments = (_read(pool + place).convert("inttoptr", POINTER) for place in (_JOB, _ARGUMENTS))
    # If it is not done yet, no later job has been written over what was read.
    with function.when((_read(pool + _DONE) < end) & (thread < threads)):
        # Waking takes microseconds, so each wakes only two others.
        with function.count(thread * 2 + 1, function.intrinsic("smin", thread * 2 + 3, threads)) as other:
            _wake(_seat(pool, other))
        with function.count(thread, thread + threads) as turn:
            owner, done = turn.apply("urem", threads), Variable(turn.like(0))
            first, last = (end - items + (items * each).apply("udiv", threads) for each in (owner, owner + 1))
            with function.repeat() as share:
                seen = _read(counter := _seat(pool, owner) + _NEXT_TICKET)
                share.leave_if((ticket := function.intrinsic("smax", seen, first)) >= last)
                with function.when(_replaces(counter, seen, ticket + 1)):
                    _run_item(job, arguments, thread, _field(job, JOB, "last") - (end - ticket))
                    done.set(done.get() + 1)
            with function.when(done.get() > 0):
                _drain_stores(function)
                _atomic("add", pool + _DONE, done.get())


def _seat(pool: Value, thread: Value) -> Value:
    return pool + (thread + 1) * _SEAT_BYTES


def _wake(seat: Value) -> None:
    """Wakes a sleeping worker on another processor. In a virtual machine, Linux would queue it behind this one."""
    function = seat.function
    with function.when(_read(seat + _IS_ASLEEP).equals(1)), function.when(_replaces(seat + _IS_ASLEEP, 1, 0)):
        cpu = function.call("sched_getcpu", I32).convert("zext", I64) & (8 * _CPU_SET_BYTES - 1)
        with function.when(~cpu.equals((seat + _AVOIDED_CPU).load(I64))):
            word = seat + _CPU_SET + (cpu >> 6) * 8
            allowed = word.load(I64)
            word.store(allowed & ~(cpu.like(1) << (cpu & 63)))
            # It refuses an empty set, and then changes nothing.
            arguments = (seat + _THREAD).load(I64), cpu.like(_CPU_SET_BYTES), seat + _CPU_SET
            function.call("pthread_setaffinity_np", I32, *arguments)
            word.store(allowed)
            (seat + _AVOIDED_CPU).store(cpu)
        function.call("sem_post", I32, seat + _SEMAPHORE)


@cache
def _worker_function() -> int:
    function = Function([POINTER])
    (seat,) = function.parameters
    pool, thread = (seat + _POOL).load(POINTER), (seat + _NUMBER).load(I64)
    latest = Variable(thread.like(0))

    def is_idle() -> Value:
        return _read(pool + _END).equals(latest.get()) | (thread >= _read(pool + _THREADS))

    with function.repeat():
        with function.when(_spin_while(function, is_idle)):
            _atomic("xchg", seat + _IS_ASLEEP, 1)
            with function.when(is_idle()):
                function.call("sem_wait", I32, seat + _SEMAPHORE)
            _atomic("xchg", seat + _IS_ASLEEP, 0)
        latest.set(_read(pool + _END))
        _work(pool, thread, latest.get())
    code = jit.load(function)
    # Workers outlive the interpreter's shutdown, so their code and their seats must never be freed.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((code, _pool)))
    return code.address


def _start_workers(threads: int) -> None:
    global _started
    with _lock:
        libc, start = ctypes.CDLL(None), ctypes.c_void_p(_worker_function())
        for number in range(_started, threads):
            seat = _pool[(1 + number) * _SEAT_BYTES :][:_SEAT_BYTES]
            words, address = seat.view(np.int64), host_address(seat)
            words[_NUMBER // 8], words[_POOL // 8] = number, _POOL_ADDRESS
            words[_AVOIDED_CPU // 8] = -1
            libc.sched_getaffinity(0, _CPU_SET_BYTES, ctypes.c_void_p(address + _CPU_SET))
            libc.sem_init(ctypes.c_void_p(address + _SEMAPHORE), 0, 0)
            # Where the system refuses a thread, the others take its items.
            libc.pthread_create(ctypes.c_void_p(address + _THREAD), None, start, ctypes.c_void_p(address))
            _started = number + 1


def _forget_workers() -> None:
    """A forked child has none. It starts its own when it next runs a pass."""
    global _lock, _started
    _pool[: (1 + _started) * _SEAT_BYTES] = 0
    _lock, _started = threading.Lock(), 1


def _field(pointer: Value, record: dict[str, int], name: str, type: Type = I64) -> Value:
    """Not a constant load, since a worker may see many records at one address."""
    return (pointer + record[name]).load(type)


def _read(pointer: Value) -> Value:
    return pointer.function.emit(I64, f"load atomic i64, {pointer} seq_cst, align 8")


def _atomic(operation: str, pointer: Value, operand: Operand) -> Value:
    """Returns what was there."""
    return pointer.function.emit(I64, f"atomicrmw {operation} {pointer}, {_word(pointer, operand)} seq_cst")


def _replaces(pointer: Value, expected: Operand, new: Operand) -> Value:
    """Writes the new word if the expected one is there, and returns whether it was."""
    words = f"{_word(pointer, expected)}, {_word(pointer, new)}"
    pair = pointer.function.emit(I64, f"cmpxchg {pointer}, {words} seq_cst seq_cst")
    return pointer.function.emit(BOOL, f"extractvalue {{i64, i1}} {pair.name}, 1")


def _word(pointer: Value, operand: Operand) -> Value:
    return pointer.function.constant(I64, 0).like(operand)


def _spin_while(function: Function, condition: Callable[[], Value]) -> Value:
    """Returns whether the condition still held when it gave up."""
    spins = Variable(function.constant(I64, 0))
    with function.repeat() as loop:
        loop.leave_if(~condition() | (spins.get() >= SPINS))
        spins.set(spins.get() + 1)
        if jit.processor().is_x86:
            function.call("llvm.x86.sse2.pause", VOID)
    return spins.get() >= SPINS


def _drain_stores(function: Function) -> None:
    """Streaming stores are weakly ordered. This makes them visible before a barrier says that they are."""
    if jit.processor().is_x86:
        function.call("llvm.x86.sse.sfence", VOID)
    else:
        function.emit(VOID, "fence seq_cst")


os.register_at_fork(after_in_child=_forget_workers)
