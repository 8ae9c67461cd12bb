"""Work on threads that stops within one step. A thread pool would refuse work once the main thread has ended."""

from __future__ import annotations

import contextvars
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import TypeVar

Progress = Callable[[int, int], None]  # the amount done, and the amount in all
Task = Iterable[int]  # does a short step of its work for each item, and yields the amount that it did


@contextmanager
def in_background(work: Callable[[], None], stop: threading.Event) -> Iterator[None]:
    """Run `work` beside the body, and then set `stop` and wait for it. If it fails, that sets `stop` and is raised.

    The work must be help that the body can do without: an interpreter that is exiting may start no thread.
    """
    failures: list[BaseException] = []

    def run() -> None:
        try:
            work()
        except BaseException as error:
            failures.append(error)
            stop.set()

    thread = threading.Thread(target=contextvars.copy_context().run, args=[run])
    try:
        with suppress(RuntimeError):
            thread.start()
        yield
    finally:
        stop.set()
        if thread.ident is not None:
            thread.join()
    if failures:
        raise failures[0]


def run_all(tasks: Iterable[Task], total: int = 0, progress: Progress | None = None, threads: int = 2) -> None:
    """Share the tasks with more threads, so that one computes while another writes. Each holds one task's data.

    A failure, or Ctrl-C, ends all after the step in hand. `progress` is called on the caller's thread only.
    """
    waiting, stop = deque(tasks), threading.Event()
    done, busy = [0] * threads, [threading.Lock() for _ in range(threads)]

    def steps() -> Iterator[int]:
        while not stop.is_set():
            try:
                task = waiting.popleft()
            except IndexError:
                return
            for amount in task:
                yield amount
                if stop.is_set():
                    return

    def help_out(number: int) -> None:
        with busy[number]:
            for amount in steps():
                done[number] += amount

    with ExitStack() as helpers:
        for number in range(1, threads):
            helpers.enter_context(in_background(partial(help_out, number), stop))
        for amount in steps():
            done[0] += amount
            if progress:
                progress(sum(done), total)
        for lock in busy:  # their last tasks must end before `stop` is set
            with lock:
                pass
    if progress:
        progress(sum(done), total)


def usable_cores() -> int:
    """Those that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


T = TypeVar("T")


def started(call: Callable[[], T]) -> Future[T]:
    """Start it in a thread that Ctrl-C need not wait for. Its messages spell options as the caller's do."""
    pool = ThreadPoolExecutor(1)
    future = pool.submit(contextvars.copy_context().run, call)
    pool.shutdown(wait=False)
    return future
