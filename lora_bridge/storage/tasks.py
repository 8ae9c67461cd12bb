"""Work on two threads that stops within one step. A thread pool would refuse work once the main thread has ended."""

from __future__ import annotations

import contextvars
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Literal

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


def run_all(
    tasks: Iterable[Task], total: int = 0, progress: Progress | None = None, threads: Literal[1, 2] = 2
) -> None:
    """Share the tasks with one more thread, so that one computes while the other writes. Each holds one task's data.

    A failure, or Ctrl-C, ends both after the step in hand. `progress` is called on the caller's thread only.
    """
    waiting, stop, helping = deque(tasks), threading.Event(), threading.Lock()
    own, helped = 0, 0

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

    def help_out() -> None:
        nonlocal helped
        with helping:
            for amount in steps():
                helped += amount

    with in_background(help_out, stop) if threads == 2 else nullcontext():
        for amount in steps():
            own += amount
            if progress:
                progress(own + helped, total)
        with helping:  # its last task must end before `stop` is set
            stop.set()
    if progress:
        progress(own + helped, total)
