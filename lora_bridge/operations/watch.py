"""Following a run, so that servers keep its newest whole step."""

from __future__ import annotations

import os
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from ..common.errors import FileError, Finding, LoraBridgeError, explain_os_errors
from ..conversion.options import ReadOptions, WriteOptions
from ..conversion.steps import read_pointer, step_number
from ..servers.connection import Connection
from ..sources.finding import find_adapter
from ..sources.opening import open_one
from ..storage.buckets import BucketPlace, parse_url
from ..storage.file_kinds import CONFIG_FILE
from ..storage.places import LocalPlace, Place, local_path
from .delivery import Delivery, Route
from .push import Push

POLL_SECONDS = 2.0
BUCKET_POLL_SECONDS = 10.0  # its requests cost money
SETTLE_SECONDS = 1.0  # not every trainer marks a step as whole, so its files must also stay still for this long
RETRY_SECONDS = 30.0  # after a step has failed to convert or to load, which is too costly to try at each poll


_APART = 60  # seconds. Steps that were copied here together have their times in any order


class _Saved(NamedTuple):
    """A step's folder, and the name, time and stamp of each of its adapter's files."""

    folder: Path
    files: frozenset[tuple[str, float, object]]

    @property
    def began(self) -> float:
        """When its first file was written."""
        return min((written for _, written, _ in self.files), default=0)

    @property
    def ended(self) -> float:
        """When its last was."""
        return max((written for _, written, _ in self.files), default=0)


def watch(run: str, route: Route, reading: ReadOptions, writing: WriteOptions) -> Iterator[Push | LoraBridgeError]:
    """Without end, yield each push with the servers for which it is news, and each new reason to wait for the run."""
    with Follower(run, route, reading, writing) as follower:
        while True:
            yield from follower.poll()
            time.sleep(BUCKET_POLL_SECONDS if parse_url(run) else POLL_SECONDS)


class Follower(ExitStack):
    """Each poll takes up the run's newest step, and then gives it to each server that lacks it."""

    def __init__(self, run: str, route: Route, reading: ReadOptions, writing: WriteOptions) -> None:
        super().__init__()
        self._run = BucketPlace(url).path if (url := parse_url(run)) else Path(os.path.abspath(local_path(run)))
        self._route, self._reading, self._writing = route._replace(keeps_trained=True), reading, writing
        self._saved: _Saved | None = None
        self._newest: Delivery | None = None
        self._reason_to_wait: tuple[Finding, ...] = ()
        # By URL: the last version that it took, when to try the newest again, and the last failure that was reported.
        self._taken: dict[str, Delivery] = {}
        self._retry_at: dict[str, float] = {}
        self._reported: dict[str, tuple[Finding, ...]] = {}

    def poll(self) -> Iterator[Push | LoraBridgeError]:
        """What is new since the last poll."""
        try:
            self._take_up_newest()
            self._reason_to_wait = ()
        except LoraBridgeError as error:
            if error.findings != self._reason_to_wait:
                self._reason_to_wait = error.findings
                yield error
        wanted: dict[Delivery, list[Connection]] = defaultdict(list)
        for connection in self._route.connections:
            is_due = time.monotonic() >= self._retry_at.get(connection.url, 0)
            if delivery := self._newest if is_due else self._taken.get(connection.url):
                wanted[delivery].append(connection)
        for delivery, connections in wanted.items():
            yield from self._send(delivery, connections)

    def _take_up_newest(self) -> None:
        saved = _latest(self._run)
        if saved == self._saved:
            return
        time.sleep(SETTLE_SECONDS)
        if _latest(saved.folder).files == saved.files:
            delivery = Delivery(open_one(saved.folder, self._reading), self._route, self._writing)
            self.close()  # the one before, of which only what a server took is kept
            self._saved, self._newest = saved, self.enter_context(delivery)
            self._retry_at.clear()

    def _send(self, delivery: Delivery, connections: list[Connection]) -> Iterator[Push]:
        news = []
        for serving, was_tried in delivery.send(connections):
            url, is_newest = serving.url, delivery is self._newest
            if serving.ok:
                self._taken[url] = delivery
            elif was_tried and is_newest:
                self._retry_at[url] = time.monotonic() + RETRY_SECONDS
            if serving.ok and not (was_tried or is_newest):  # it merely still has the last good step
                continue
            if serving.findings != self._reported.get(url) or (serving.ok and was_tried):
                news.append(serving)
            self._reported[url] = serving.findings
        if news:
            yield Push(delivery.name, delivery.version, tuple(news), tuple(delivery.notes))


@explain_os_errors
def _latest(folder: Path) -> _Saved:
    url = parse_url(folder)
    run = BucketPlace(url) if url else LocalPlace(folder)
    if not (url.status() if url else run.exists()):
        raise FileError(f"{run} does not exist yet", "Only a folder on this machine or a URL can be watched.")
    step, saved = _saved_at(run, find_adapter(run).place)
    if step == run or read_pointer(run) or read_pointer(step.parent):
        return saved
    # A new run in a reused folder has lower numbers than the old one, but later files.
    beside = (step.parent / name for name in step.parent.names())
    steps = (one for one in beside if step_number(one) is not None)
    for newest in sorted(steps, key=lambda one: one.saved_at() or 0, reverse=True):
        with suppress(LoraBridgeError):  # it is still being written
            _, other = _saved_at(run, find_adapter(newest).place)
            return other if other.began > saved.ended + _APART else saved
    return saved


def _saved_at(run: Place, adapter: Place) -> tuple[Place, _Saved]:
    within = (one for one in adapter.outwards(len(adapter.location.parts)) if one.location.is_relative_to(run.location))
    step = [run, *(one for one in within if step_number(one) is not None)][-1]
    files = [adapter / name for name in adapter.names()] or [adapter, adapter.parent / CONFIG_FILE]
    stamps = frozenset((str(file), file.saved_at() or 0, file.stamp()) for file in files if file.is_file())
    return step, _Saved(step.path, stamps)
