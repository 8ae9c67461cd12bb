"""One version of an adapter, on its way to several servers."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple, Self

from ..adapter import Adapter
from ..conversion.options import WriteOptions
from ..errors import Finding, LoraBridgeError, explain_os_errors, warn
from ..formats.table import FormatName
from ..formats.trainers.steps import STEP_DEPTH, step_number
from ..servers import connect
from ..servers.background import in_background
from ..servers.bases import require_same_base
from ..servers.connection import Connection, NoAnswer, connections_to
from ..servers.server import Export, Server, require_name
from ..servers.versions import Claims, new_version, through_folder, version_in
from ..storage.tasks import Progress
from .convert import convert

_MAY_YET_LOAD = "It may yet load the new version, so push again before you sample."


@dataclass(frozen=True)
class Serving:
    """What one server has after a push.

    Attributes:
        url: The server.
        ok: It has the version that was pushed.
        version: What it serves under the name: a version of ours, or any other folder. None if it has no adapter of
            that name, or did not say.
        findings: Why it does not have the version that was pushed.
    """

    url: str
    ok: bool
    version: str | None
    findings: tuple[Finding, ...] = ()


class Route(NamedTuple):
    """Where versions go, and by which folder. `push` describes each."""

    connections: Sequence[Connection]
    name: str
    through: Path
    same_base: bool

    @classmethod
    def checked(
        cls,
        url: str | Sequence[str],
        name: str,
        through: str | os.PathLike[str] | None,
        same_base: bool,
        timeout: float,
    ) -> Self:
        """From a caller's arguments."""
        require_name(name)
        return cls(connections_to(url, timeout), name, through_folder(through), same_base)


@dataclass
class _Visit:
    """How far we have come with one server. `folder` is what it is known to serve under the name."""

    connection: Connection
    claims: Claims
    server: Server | None = None
    folder: str | None = None
    findings: tuple[Finding, ...] = ()
    notes: list[str] = field(default_factory=list)
    was_tried: bool = False

    @contextmanager
    def keeping_findings(self) -> Iterator[None]:
        """One server's failure does not stop the others."""
        try:
            yield
        except LoraBridgeError as error:
            self.findings += error.findings

    def serving(self) -> Serving:
        """How it ended."""
        version = None if self.folder is None else version_in(self.folder)
        return Serving(self.connection.url, not self.findings, version, self.findings)


class Delivery:
    """A new version of the adapter, for a `with` block. At its end, what no server took is removed.

    Attributes:
        version: Its name.
        notes: What converting and sending it found worth saying.
    """

    def __init__(self, adapter: Adapter, route: Route, options: WriteOptions) -> None:
        self.version, self.notes = new_version(_step_of(adapter)), list(adapter.notes)
        self._adapter, self._route, self._options = adapter, route, options
        self._exports: dict[FormatName, Export] = {}
        self._untaken: dict[str, Claims] = {}  # by URL

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        for claims in self._untaken.values():
            with suppress(OSError):
                claims.release(self.version)

    def send(self, connections: Sequence[Connection], progress: Progress | None = None) -> list[tuple[Serving, bool]]:
        """Load it into each of these that lacks it. Returns what each has, and whether we got as far as trying."""
        visits = [_Visit(one, Claims(self._route.through, one.url, self._route.name)) for one in connections]
        for asked in [in_background(partial(self._ask, visit)) for visit in visits]:
            asked.result()
        with ExitStack() as locks:
            loads = []
            for visit in visits:
                if visit.server and not (visit.findings or self._has_it(visit)):
                    visit.was_tried = True
                    with visit.keeping_findings():
                        self._claim(visit, locks)
                        loads.append((visit, visit.server, self._export(visit.server.format, progress)))
            for loaded in [in_background(partial(self._load, *load)) for load in loads]:
                loaded.result()
        notes = [note for visit in visits for note in visit.notes if note not in self.notes]
        self.notes += notes
        warn(notes)
        return [(visit.serving(), visit.was_tried) for visit in visits]

    def _has_it(self, visit: _Visit) -> bool:
        return visit.folder is not None and version_in(visit.folder) == self.version

    def _ask(self, visit: _Visit) -> None:
        """What it is, what it serves, and whether it can take this adapter. Nothing is converted for one that can't."""
        with visit.keeping_findings():
            server = visit.server = connect(visit.connection)
            visit.folder = server.adapters().get(self._route.name)
            if self._route.name in server.base_names:
                raise LoraBridgeError(f"{server} calls its base {self._route.name}", "Give the adapter another name.")
            if not self._has_it(visit):
                visit.notes = require_same_base(server, self._adapter, self._route.same_base)
                server.require_takes(self._adapter)

    @explain_os_errors
    def _claim(self, visit: _Visit, locks: ExitStack) -> None:
        locks.enter_context(visit.claims.locked())
        self._untaken[visit.connection.url] = visit.claims
        visit.claims.add(self.version)

    def _export(self, to: FormatName, progress: Progress | None) -> Export:
        folder = self._route.through / self.version / to
        if to not in self._exports or not folder.is_dir():
            rank, lossy = self._options.rank, self._options.lossy
            done = convert(self._adapter, folder, to=to, rank=rank, lossy=lossy, progress=progress)
            self._exports[to] = Export(folder, done.config, self._adapter)
            self.notes += [note for note in done.notes if note not in self.notes]
        return self._exports[to]

    def _load(self, visit: _Visit, server: Server, export: Export) -> None:
        name, visit.folder = self._route.name, None
        with visit.keeping_findings():
            previous = server.adapters().get(name)
            del self._untaken[server.url]  # with no answer, or after Ctrl-C, it may yet take it
            try:
                server.load(name, export, previous)
            except NoAnswer as error:
                raise LoraBridgeError(error.findings[0].problem, *error.findings[0].advice, _MAY_YET_LOAD) from None
            except LoraBridgeError as error:
                visit.findings = error.findings
            adapters = server.adapters()
            visit.folder = adapters.get(name)
            if self._has_it(visit):
                with suppress(OSError):  # the next push tries again
                    # Requests that vLLM accepted before this push still carry the previous path.
                    visit.claims.keep_only({version_in(folder) for folder in (*adapters.values(), previous or "")})
            elif visit.findings:
                self._untaken[server.url] = visit.claims
            else:
                problem = f"{server} took {export.folder}, but does not list it as {name}"
                raise LoraBridgeError(problem, "If several servers share this URL, give the URL of each.")


def _step_of(adapter: Adapter) -> int | None:
    folder = adapter.origin.folder
    around = [] if folder is None else [folder.absolute(), *folder.absolute().parents[:STEP_DEPTH]]
    return next((number for number in map(step_number, around) if number is not None), None)
