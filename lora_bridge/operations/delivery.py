"""One version of an adapter, on its way to several servers."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple, Self

from ..adapter.adapter import Adapter
from ..common.errors import AdapterError, Finding, LoraBridgeError, ServerError, explain_os_errors
from ..common.messages import option
from ..common.notes import log_notes
from ..conversion.options import WriteOptions
from ..servers.bases import require_same_base, require_same_template
from ..servers.connection import Connection, NoAnswer, connections_to
from ..servers.server import DEFAULT_NAME, TEMPORARY, Export, Server, is_abandoned, require_name
from ..servers.versions import (
    STEP_PLACEHOLDER,
    UPLOADED,
    VERSION_PLACEHOLDER,
    Claims,
    Known,
    Ledger,
    filled_in,
    is_from,
    is_one_of,
    new_version,
    source_of,
    step_of,
    through_folder,
    version_in,
)
from ..storage.tasks import Progress, started
from ..tools.table import connect
from .exports import export_for
from .verify.effects import require_effects

_LISTINGS = 16  # so that two replicas which take turns at random pass for one server once in 65,000 pushes
_NAMES_KEPT = 4  # of a name for each version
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
    """Where versions go, and by which folder. `push` describes the others.

    Attributes:
        through: The shared folder, if the user has named one.
        is_named: The user gave the name, and so means to replace whatever has it.
        keeps_trained: An adapter of zeros replaces no other.
    """

    connections: Sequence[Connection]
    name: str
    through: Path | None
    same_base: bool
    is_named: bool = True
    keeps_trained: bool = False

    @classmethod
    def checked(
        cls,
        url: str | Sequence[str],
        name: str | None,
        through: str | os.PathLike[str] | None,
        same_base: bool,
        timeout: float,
    ) -> Self:
        """From a caller's arguments."""
        adapter_name = DEFAULT_NAME if name is None else name
        require_name(adapter_name)
        shared = None if through is None else through_folder(through)
        return cls(connections_to(url, timeout), adapter_name, shared, same_base, is_named=name is not None)


@dataclass
class _Visit:
    """How far we have come with one server.

    Attributes:
        ledger: What it has been given: its claims in the shared folder, unless it turns out to take uploads.
        folder: What it is known to serve under the name.
        replacing: Held while the name may have no adapter.
    """

    connection: Connection
    ledger: Ledger
    server: Server | None = None
    folder: str | None = None
    findings: tuple[Finding, ...] = ()
    notes: list[str] = field(default_factory=list)
    was_tried: bool = False
    replacing: threading.Lock = field(default_factory=threading.Lock)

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
        name: What requests are to call it.
        notes: What converting and sending it found worth saying.
    """

    def __init__(self, adapter: Adapter, route: Route, options: WriteOptions) -> None:
        self.version, self.notes = new_version(step_of(adapter)), list[str](adapter.notes)
        self.name, self._source = filled_in(route.name, step_of(adapter), self.version), source_of(adapter)
        self._adapter, self._route, self._options = adapter, route, options
        self._exports: dict[Path, Export] = {}
        self._untaken: dict[str, Ledger] = {}  # by URL
        self._interrupted = threading.Event()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._exports = {path: export for path, export in self._exports.items() if export.tensors is None}
        for ledger in self._untaken.values():
            with suppress(OSError):
                ledger.release(self.version)

    def send(self, connections: Sequence[Connection], progress: Progress | None = None) -> list[tuple[Serving, bool]]:
        """Load it into each of these that lacks it. Returns what each has, and whether we got as far as trying."""
        through = through_folder(self._route.through)
        visits = [_Visit(one, Claims(through, one.url, self._route.name)) for one in connections]
        for asked in [started(partial(self._ask, visit)) for visit in visits]:
            asked.result()
        with ExitStack() as locks:
            loads = []
            for visit in visits:
                if visit.server and not (visit.findings or self._has_it(visit)):
                    visit.was_tried = True
                    with visit.keeping_findings():
                        self._claim(visit, locks)
                        loads.append((visit, visit.server, self._export(visit.server, visit.ledger, progress)))
            try:
                for loaded in [started(partial(self._load, *load)) for load in loads]:
                    loaded.result()
            except BaseException:
                self._finish_replacing(visits)
                raise
        notes = [note for visit in visits for note in visit.notes if note not in self.notes]
        log_notes(notes)
        self.notes += [*notes, *(note for visit in visits if visit.server for note in visit.server.notes)]
        return [(visit.serving(), visit.was_tried) for visit in visits]

    def _finish_replacing(self, visits: Sequence[_Visit]) -> None:
        """After Ctrl-C, no load begins. One that has unloaded the name must end, or the name would have no adapter."""
        self._interrupted.set()
        for visit in (visit for visit in visits if visit.replacing.locked()):
            log_notes([f"waiting for {visit.connection.url} to have an adapter called {self.name} again"])
            with visit.replacing:
                pass

    def _has_it(self, visit: _Visit) -> bool:
        return visit.folder is not None and version_in(visit.folder) == self.version

    def _ask(self, visit: _Visit) -> None:
        """What it is, what it serves, and whether it can take this adapter. Nothing is converted for one that can't."""
        with visit.keeping_findings():
            server = visit.server = connect(visit.connection)
            adapters = server.adapters()
            visit.folder = adapters.get(self.name)
            if self.name in server.base_names:
                raise ServerError(f"{server} calls its base {self.name}", "Give the adapter another name.")
            if not self._has_it(visit):
                if server.takes_uploads(has_shared_folder=self._route.through is not None):
                    visit.ledger = server.receipts
                visit.notes = require_same_base(server, self._adapter, self._route.same_base)
                server.require_takes(self._adapter)
                require_same_template(server, self._adapter)
                self._require_replaceable(server, visit.ledger, adapters)

    def _require_replaceable(self, server: Server, ledger: Ledger, adapters: Mapping[str, str]) -> None:
        name, previous = self.name, adapters.get(self.name)
        if previous is not None and not (self._route.is_named or is_from(previous, self._source)):
            raise ServerError(
                f"{server} has an adapter called {name}, from {version_in(previous)}, that has another source",
                f"To replace it, pass {option('name', name)}. To keep it, pass another name.",
            )
        if (previous is not None or name in ledger.known(adapters).names) and server.caches_by_name():
            placeholder = VERSION_PLACEHOLDER if STEP_PLACEHOLDER in self._route.name else STEP_PLACEHOLDER
            pattern = f"{self._route.name}-{placeholder}"
            raise ServerError(
                f"{server} keys its prefix cache by name, so cached prompts would keep the earlier {name}",
                f"Give each version a name of its own, with {option('name', pattern)}.",
                "Or start it with --no-enable-prefix-caching, or upgrade to vLLM 0.31.",
            )
        has_others = any(is_one_of(other, self._route.name) for other in adapters)
        if self._route.keeps_trained and has_others and not self._is_trained:
            problem = f"every B of {self.version} is zero, so it does not replace the adapter that {server} has"
            raise AdapterError(problem, "A later step will. To serve this one, push it without following the run.")

    @cached_property
    def _is_trained(self) -> bool:
        with suppress(LoraBridgeError):  # converting it will say what is wrong
            return any(bool(piece.load_all(site).b.any()) for site, piece in self._adapter.each_piece())
        return True

    @explain_os_errors
    def _claim(self, visit: _Visit, locks: ExitStack) -> None:
        locks.enter_context(visit.ledger.locked())
        self._untaken[visit.connection.url] = visit.ledger
        visit.ledger.add(self.version)

    def _export(self, server: Server, ledger: Ledger, progress: Progress | None) -> Export:
        """One for each kind and release of server, and for each way of reaching it."""
        path = ledger.path_of(self.version, self._source) / "-".join([server.format, *server.export_options.values()])
        if path not in self._exports or (self._exports[path].tensors is None and not path.is_dir()):
            self._exports[path], notes = export_for(server, self._adapter, path, self._options, progress)
            self.notes += [note for note in notes if note not in self.notes]
        return self._exports[path]

    def _load(self, visit: _Visit, server: Server, export: Export) -> None:
        with visit.keeping_findings():
            adapters = server.adapters()
            previous = visit.folder = adapters.get(self.name)
            self._clear_leftovers(visit, server, adapters)
            try:
                self._prove(server, export, visit.ledger, visit.ledger.known(adapters))
            except LoraBridgeError as error:
                if not isinstance(error, NoAnswer):
                    self._require_one_server(server, export)  # replicas would seem to drop, or not to know, a name
                raise
            with visit.replacing if previous else nullcontext():
                if self._interrupted.is_set():
                    return
                self._send_load(visit, server, export, previous)
            self._confirm(visit, server, export, previous)

    def _send_load(self, visit: _Visit, server: Server, export: Export, previous: str | None) -> None:
        visit.folder = None  # unknown, until the server lists it again
        del self._untaken[server.url]  # with no answer, or after Ctrl-C, it may yet take it
        try:
            server.load(self.name, export, previous)
        except NoAnswer as error:
            raise NoAnswer(error.findings[0].problem, *error.findings[0].advice, _MAY_YET_LOAD) from None
        except LoraBridgeError as error:
            visit.findings = error.findings

    def _confirm(self, visit: _Visit, server: Server, export: Export, previous: str | None) -> None:
        """The server's list of adapters decides how the load ended, whatever it answered."""
        adapters = _listed_by_all(server, self.name)
        visit.folder = adapters.get(self.name)
        if self._has_it(visit):
            visit.findings = ()
            self._clear_earlier(visit, server, adapters, previous)
        elif visit.findings:
            self._untaken[server.url] = visit.ledger
        else:
            problem = f"{server} took {export.path}, but does not list it as {self.name}"
            raise ServerError(problem, "If several servers share this URL, give the URL of each.")

    @explain_os_errors
    def _prove(self, server: Server, export: Export, ledger: Ledger, known: Known) -> None:
        """A server may load modules and never apply them, so each kind that is new to it must show an effect."""
        applied = require_effects(server, export, known.applies)
        names = known.names | {self.name} if server.caches_by_name() else set()
        ledger.record(self.version, self._source, Known(known.applies | applied, names))

    def _require_one_server(self, server: Server, export: Export) -> None:
        with ExitStack() as loaded:
            try:
                name = loaded.enter_context(server.temporarily(export))
            except LoraBridgeError:
                return
            _listed_by_all(server, name)

    def _clear_leftovers(self, visit: _Visit, server: Server, adapters: Mapping[str, str]) -> None:
        """Those of pushes that were killed, or whose answer was lost."""
        with suppress(OSError):  # the next push tries again
            temporary = {name: path for name, path in adapters.items() if name.startswith(TEMPORARY)}
            # With no lock, an upload may be another push's, which is still using it.
            in_folders = {name: path for name, path in temporary.items() if not path.startswith(UPLOADED)}
            for name in {*visit.ledger.pushed_among(in_folders), *filter(is_abandoned, temporary)}:
                server.discard(name)
            visit.ledger.keep_only({self.version, *map(version_in, adapters.values())}, and_newest=2)

    def _clear_earlier(self, visit: _Visit, server: Server, adapters: Mapping[str, str], previous: str | None) -> None:
        """Requests that were accepted before this push still carry the folder of what it has unloaded."""
        with suppress(OSError):
            versions = {name: path for name, path in adapters.items() if is_one_of(name, self._route.name)}
            for name in visit.ledger.pushed_among(versions)[:-_NAMES_KEPT]:
                server.discard(name)
            visit.ledger.keep_only({version_in(folder) for folder in (*adapters.values(), previous or "")})


def _listed_by_all(server: Server, name: str) -> dict[str, str]:
    """Just after a load under this name. A load balancer may give each request to another replica."""
    listings = [server.adapters() for _ in range(_LISTINGS)]
    if len({adapters.get(name) for adapters in listings}) > 1:
        problem = f"several servers answer at {server.url}, and a load reaches only one of them"
        raise ServerError(problem, "Give the URL of each replica.")
    return listings[-1]
