"""A call that waits for a server while the caller goes on."""

import contextvars
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")


def started(call: Callable[[], T]) -> Future[T]:
    """Start it in a thread that Ctrl-C need not wait for. Its messages spell options as the caller's do."""
    pool = ThreadPoolExecutor(1)
    future = pool.submit(contextvars.copy_context().run, call)
    pool.shutdown(wait=False)
    return future
