"""The generated loop that runs jobs, and the pool of threads that it shares them with.

Workers are native threads that never take the interpreter's lock. Each watches a mailbox for a while after a job, so
that it joins the next within a microsecond, and then sleeps. A job never waits for one that has not woken: whoever
has finished its own items takes the others'.
"""

import ctypes
import mmap
import os
import threading
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from distfft.callbacks.tables import host_address
from distfft.cpu import jit
from distfft.cpu.ir import BOOL, I8, I32, I64, POINTER, VOID, Function, Type, Value, Variable
from distfft.cpu.records import ARGUMENTS_PLACE, JOB, SCRATCH, STEP, TASK, TOTALS_PLACE

MOST_THREADS = 1024
# About a fifth of a millisecond.
SPINS = 2**13
IDLE, POSTED, WORKING, ASLEEP = range(4)
# The pool is a mailbox for each thread. The first is the caller's, whose state says whether a job has the pool.
_MAILBOX_BYTES, _CPU_SET_BYTES = 512, 128
_STATE, _JOB, _ARGUMENTS, _NUMBER, _POOL, _SEMAPHORE, _NEXT_ITEM, _LAST_ITEM = 0, 8, 16, 24, 32, 64, 128, 136
_THREAD, _AVOIDED_CPU, _CPU_SET = 40, 48, 256

_lock = threading.Lock()
_pool = np.frombuffer(mmap.mmap(-1, MOST_THREADS * _MAILBOX_BYTES, mmap.MAP_PRIVATE), np.uint8)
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
            scratch = _scratch(current, arguments, function.constant(I64, 0))
            with function.count(_field(current, JOB, "first"), _field(current, JOB, "last")) as item:
                _run_item(function, current, scratch, item)
            _drain_stores(function)
        job.set(_field(current, JOB, "next", POINTER))
    run: Callable[..., None] = jit.load(function).callable(ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)
    return run


def _scratch(job: Value, arguments: Value, thread: Value) -> Value:
    """Finds a thread's scratch memory, and writes what the kernels expect there."""
    start = (arguments + 8 * SCRATCH).load(POINTER) + _field(job, JOB, "scratch_offset")
    scratch = start + thread * _field(job, JOB, "scratch_stride")
    (scratch + ARGUMENTS_PLACE).store(arguments)
    scratch.store(job.function.constant(I8.times(128), 0))
    return scratch


def _run_item(function: Function, job: Value, scratch: Value, item: Value) -> None:
    starts = _field(job, JOB, "starts", POINTER) + item * 8
    vector = _field(job, JOB, "vector_lanes")
    (scratch + TOTALS_PLACE).store(_field(job, JOB, "totals") + item * _field(job, JOB, "totals_stride"))
    tasks = Variable(starts.load(POINTER))
    with function.repeat() as loop:
        task = tasks.get()
        loop.leave_if(task >= (starts + 8).load(POINTER))
        lanes = _field(task, TASK, "lanes")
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
        taken.set(_exchange_if(pool + _STATE, IDLE, WORKING).equals(IDLE))
    with function.when(taken.get()):
        first = _field(job, JOB, "first")
        count = _field(job, JOB, "last") - first
        with function.count(0, threads) as thread:
            mailbox = pool + thread * _MAILBOX_BYTES
            (mailbox + _NEXT_ITEM).store(first + (count * thread).apply("udiv", threads))
            (mailbox + _LAST_ITEM).store(first + (count * (thread + 1)).apply("udiv", threads))
        (pool + _JOB).store(job)
        (pool + _ARGUMENTS).store(arguments)
        with function.count(1, threads) as thread:
            mailbox = pool + thread * _MAILBOX_BYTES
            with function.when(_atomic("xchg", mailbox + _STATE, POSTED).equals(ASLEEP)):
                _wake(function, mailbox)
        _work(function, pool, function.constant(I64, 0))
        with function.count(1, threads) as thread:
            state = pool + thread * _MAILBOX_BYTES + _STATE
            _exchange_if(state, POSTED, IDLE)
            with function.repeat() as waiting:
                waiting.leave_if(~_spin_while(function, lambda: _read(state).equals(WORKING)))
                function.call("sched_yield", I32)
        _atomic("xchg", pool + _STATE, IDLE)
    return ~taken.get()


def _wake(function: Function, mailbox: Value) -> None:
    """Wakes a worker on another processor. In a virtual machine, Linux would queue it behind the caller."""
    cpu = function.call("sched_getcpu", I32).convert("zext", I64) & (8 * _CPU_SET_BYTES - 1)
    with function.when(~cpu.equals((mailbox + _AVOIDED_CPU).load(I64))):
        word = mailbox + _CPU_SET + (cpu >> 6) * 8
        allowed = word.load(I64)
        word.store(allowed & ~(cpu.like(1) << (cpu & 63)))
        # It refuses an empty set, and then changes nothing.
        arguments = (mailbox + _THREAD).load(I64), cpu.like(_CPU_SET_BYTES), mailbox + _CPU_SET
        function.call("pthread_setaffinity_np", I32, *arguments)
        word.store(allowed)
        (mailbox + _AVOIDED_CPU).store(cpu)
    function.call("sem_post", I32, mailbox + _SEMAPHORE)


def _work(function: Function, pool: Value, thread: Value) -> None:
    job = (pool + _JOB).load(POINTER)
    scratch = _scratch(job, (pool + _ARGUMENTS).load(POINTER), thread)
    threads = _field(job, JOB, "threads")
    with function.count(thread, thread + threads) as owner:
        mailbox = pool + owner.apply("urem", threads) * _MAILBOX_BYTES
        last = (mailbox + _LAST_ITEM).load(I64)
        with function.repeat() as items:
            items.leave_if(_read(mailbox + _NEXT_ITEM) >= last)
            item = _atomic("add", mailbox + _NEXT_ITEM, 1)
            items.leave_if(item >= last)
            _run_item(function, job, scratch, item)
    _drain_stores(function)


@cache
def _worker_function() -> int:
    function = Function([POINTER])
    (mailbox,) = function.parameters
    state = mailbox + _STATE
    with function.repeat():
        _spin_while(function, lambda: ~_read(state).equals(POSTED))
        with function.when(_exchange_if(state, POSTED, WORKING).equals(POSTED)):
            _work(function, (mailbox + _POOL).load(POINTER), (mailbox + _NUMBER).load(I64))
            _atomic("xchg", state, IDLE)
            _spin_while(function, lambda: ~_read(state).equals(POSTED))
        with function.when(~_exchange_if(state, IDLE, ASLEEP).equals(POSTED)):
            function.call("sem_wait", I32, mailbox + _SEMAPHORE)
    code = jit.load(function)
    # Workers outlive the interpreter's shutdown, so their code and their mailboxes must never be freed.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((code, _pool)))
    return code.address


def _start_workers(threads: int) -> None:
    global _started
    with _lock:
        libc, start = ctypes.CDLL(None), ctypes.c_void_p(_worker_function())
        for number in range(_started, threads):
            mailbox = _pool[number * _MAILBOX_BYTES :][:_MAILBOX_BYTES]
            words, address = mailbox.view(np.int64), host_address(mailbox)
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
    _pool[: _started * _MAILBOX_BYTES] = 0
    _lock, _started = threading.Lock(), 1


def _field(pointer: Value, record: dict[str, int], name: str, type: Type = I64) -> Value:
    """Not a constant load, since a worker may see many records at one address."""
    return (pointer + record[name]).load(type)


def _read(pointer: Value) -> Value:
    return pointer.function.emit(I64, f"load atomic i64, {pointer} acquire, align 8")


def _atomic(operation: str, pointer: Value, operand: int) -> Value:
    return pointer.function.emit(I64, f"atomicrmw {operation} {pointer}, i64 {operand} seq_cst")


def _exchange_if(pointer: Value, expected: int, new: int) -> Value:
    """Returns what was there."""
    pair = pointer.function.emit(I64, f"cmpxchg {pointer}, i64 {expected}, i64 {new} seq_cst seq_cst")
    return pointer.function.emit(I64, f"extractvalue {{i64, i1}} {pair.name}, 0")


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
